"""Whether a run that resumes a capture goes on with the same work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from torch import nn

from hookkit.tools._storage.codec import Json, kinds_in

_UNKNOWN = "lazy"


def parameter_shapes(model: nn.Module) -> list[str]:
    """Without their names, which a wrapper such as `torch.compile` changes."""
    return [
        _UNKNOWN if nn.parameter.is_lazy(each) else str(list(each.shape))
        for each in model.parameters()
    ]


def other_shapes(stored: Sequence[str], shapes: Sequence[str]) -> str | None:
    """How two models differ, if they do."""
    for number, (old, new) in enumerate(zip_longest(stored, shapes, fillvalue="absent")):
        if old != new and _UNKNOWN not in (old, new):
            return f"it is from another model, whose parameter {number} is {old}, and not {new}"
    return None


def other_kind(
    stored: Iterable[Json], value: Json, path: str, describe: Callable[[Any], str]
) -> str | None:
    """How a value differs in dtype or rank from the stored ones, unless it is like one of them."""
    new, difference = kinds_in(value, describe, path), None
    for each in stored:
        old = kinds_in(each, describe, path)
        leaf = next((leaf for leaf in new if old.get(leaf, new[leaf]) != new[leaf]), None)
        if leaf is not None:
            difference = difference or f"{old[leaf]} at {leaf!r}, and now gives {new[leaf]}"
        elif old:
            return None
    return difference
