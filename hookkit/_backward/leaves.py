"""The structure of a call's arguments or output, without their tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hookkit._tree.containers import NEVER_CONTAINERS
from hookkit._tree.walk import Leaves, Outline, leaves_under, outline_of
from hookkit._types import Args, Kwargs


class LeafIndex:
    """The leaves by number. A tensor's *slot* is the number of the first leaf that holds it."""

    __slots__ = ("distinct", "only_tuples", "outlines", "paths", "slots")

    def __init__(self, outlines: tuple[Outline, ...], leaves: Leaves) -> None:
        first: dict[int, int] = {}
        self.outlines = outlines
        self.paths = [path for path, _ in leaves]
        self.slots = [first.setdefault(id(tensor), at) for at, (_, tensor) in enumerate(leaves)]
        self.distinct = [*first.values()]
        self.only_tuples = False
        """Whether the only containers are plain tuples, which nobody can change."""


Indexed = tuple[LeafIndex, list[Tensor]]
"""An index, and the tensor at each of its leaves."""


def index_of(values: dict[str, object], *, with_outlines: bool = True) -> Indexed:
    """Index some values, each given by its path."""
    found: Leaves = []
    if with_outlines:
        outlines = tuple([outline_of(value, path, found) for path, value in values.items()])
    else:
        outlines, found = (), [leaf for item in values.items() for leaf in leaves_under(*item)]
    return LeafIndex(outlines, found), [tensor for _, tensor in found]


# Most calls pass tensors, plain values and tuples of those, laid out as at the call before.
_known: dict[object, LeafIndex] = {}
_MOST_KNOWN = 1024


def index_arguments(args: Args, kwargs: Kwargs) -> Indexed:
    tensors: list[Tensor] = []
    layout = _layout((*args, *kwargs.values()) if kwargs else args, tensors, {})
    key = layout if layout is None else (layout, *kwargs)
    index = _known.get(key)
    return (
        _index_anew(key, {"args": args, "kwargs": dict(kwargs)})
        if index is None
        else (index, tensors)
    )


def index_output(output: Any, *, with_outlines: bool) -> Indexed:
    tensors: list[Tensor] = []
    layout = _layout((output,), tensors, {})
    if layout is None:
        return index_of({"output": output}, with_outlines=with_outlines)
    index = _known.get(key := ("output", layout))
    return _index_anew(key, {"output": output}) if index is None else (index, tensors)


def _index_anew(key: object, values: dict[str, object]) -> Indexed:
    index, tensors = index_of(values)
    if key is not None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        index.only_tuples, _known[key] = True, index
    return index, tensors


def _layout(
    values: Iterable[Any], tensors: list[Tensor], slots: dict[int, int], depth: int = 0
) -> tuple[Any, ...] | None:
    """All that an index depends on, as a key. `None` if there is a container other than a tuple."""
    layout: list[Any] = []
    for value in values:
        cls = type(value)
        if cls in NEVER_CONTAINERS:
            layout.append(None)
        elif cls is Tensor or isinstance(value, Tensor):
            layout.append(slots.setdefault(id(value), len(tensors)))
            tensors.append(value)
        elif (
            cls is not tuple
            or depth > 8
            or (inner := _layout(value, tensors, slots, depth + 1)) is None
        ):
            return None
        else:
            layout.append(inner)
    return tuple(layout)


ONE_TENSOR = index_of({"output": Tensor()})[0]
"""The index of an output that is a bare tensor."""
