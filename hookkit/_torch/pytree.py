"""torch's registry of containers."""

from __future__ import annotations

import dataclasses
from typing import Any, Final

from torch.utils import _pytree

PYTREE_CLASSES: Final[dict[type, Any]] = getattr(_pytree, "SUPPORTED_NODES", {})
"""The classes registered with torch's pytree, each with `flatten_fn` and `unflatten_fn`."""


def pytree_keys(value: object) -> list[Any] | None:
    """The names that a pytree class gives its children, if it gives any."""
    flatten = PYTREE_CLASSES[type(value)].flatten_with_keys_fn
    if flatten is None:
        return None
    return [getattr(key, dataclasses.fields(key)[0].name) for key, _ in flatten(value)[0]]
