"""Numbering the tensors in a call's arguments or output, so that gradients can take their places.

A backward hook gets gradients in the structure that the tensors had. A `LeafIndex` remembers that
structure without keeping the tensors alive. "Leaf" here is a tensor within containers, and not a
leaf of autograd's graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor

from hookkit._tree.containers import NEVER_CONTAINERS, SCALARS, is_plain_dict
from hookkit._tree.walk import Branch, Leaves, Outline, fill, leaves_under, outline_of
from hookkit._types import Args, Kwargs


class LeafIndex:
    """Where the tensors were in some values. A tensor's *slot* is the number of its first leaf.

    args = (a, [b, a])    paths     args.0, args.1.0, args.1.1
                          slots     0, 1, 0
                          distinct  0, 1
    """

    __slots__ = ("distinct", "flat", "only_tuples", "outlines", "paths", "slots")

    def __init__(self, outlines: tuple[Outline, ...], leaves: Leaves) -> None:
        first: dict[int, int] = {}
        self.outlines = outlines
        self.paths = [path for path, _ in leaves]
        self.slots = [first.setdefault(id(tensor), at) for at, (_, tensor) in enumerate(leaves)]
        self.distinct = [*first.values()]
        self.flat: list[Any] | None = None
        """If the first value is a tuple with no container in it: each item's slot, or `None`."""
        self.only_tuples = False
        """Whether the only containers are plain tuples, which nobody can change."""

    def filled(self, by_slot: dict[int, Tensor], which: int = 0) -> Any:
        """Rebuild value number `which`, with these tensors at its leaves and `None` elsewhere.

        The index of a call's arguments has two values: 0 is `args`, and 1 is `kwargs`.
        """
        if which == 0 and self.flat is not None:
            return tuple(map(by_slot.get, self.flat))
        return fill(self.outlines[which], [*map(by_slot.get, self.slots)])


Indexed = tuple[LeafIndex, list[Tensor]]
"""An index, and the tensor at each of its leaves."""


def index_of(values: dict[str, object], *, with_outlines: bool = True) -> Indexed:
    """Index the values of a dict whose keys begin their paths, such as `{"output": output}`.

    Without outlines it is quicker, but `LeafIndex.filled` cannot be used.
    """
    found: Leaves = []
    if with_outlines:
        outlines = tuple([outline_of(value, path, found) for path, value in values.items()])
    else:
        outlines, found = (), [leaf for item in values.items() for leaf in leaves_under(*item)]
    return LeafIndex(outlines, found), [tensor for _, tensor in found]


# Most calls pass tensors, plain values and tuples of those, laid out as at the call before. So
# their indexes are cached by layout. Emptying the cache only costs the time to index them again.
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


def index_if_simple(args: Args, kwargs: Kwargs) -> LeafIndex | None:
    """The index, if the first argument is a plain tensor and all others are scalars."""
    if not args or type(args[0]) is not Tensor:
        return None
    if len(args) == 1 and not kwargs:
        return _ONE_ARGUMENT
    for value in (*args[1:], *kwargs.values()) if kwargs else args[1:]:
        if type(value) not in SCALARS:
            return None
    key = (len(args), *kwargs) if kwargs else len(args)
    return _known.get(key) or _index_anew(key, {"args": args, "kwargs": dict(kwargs)})[0]


def index_output(output: Any, *, with_outlines: bool) -> Indexed:
    tensors: list[Tensor] = []
    layout = _layout((output,), tensors, {}) or _record_layout(output, tensors := [])
    if layout is None:
        return index_of({"output": output}, with_outlines=with_outlines)
    index = _known.get(key := ("output", layout))
    return _index_anew(key, {"output": output}) if index is None else (index, tensors)


def _index_anew(key: object, values: dict[str, object]) -> Indexed:
    index, tensors = index_of(values)
    if key is not None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        first = index.outlines[0]
        if type(first) is Branch and first.build is tuple and Branch not in map(type, first.parts):
            index.flat = [index.slots[part] if type(part) is int else None for part in first.parts]
        index.only_tuples, _known[key] = True, index
    return index, tensors


def _layout(
    values: Iterable[Any], tensors: list[Tensor], slots: dict[int, int], depth: int = 0
) -> tuple[Any, ...] | None:
    """A cache key for the index of `values`, or `None` if they hold a container other than a tuple.

    `(a, 3, (b, a))` gives `(0, None, (1, 0))`. The tensors that it meets are appended to `tensors`.
    """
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


def _record_layout(value: Any, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """`_layout` for a dict with no other state than its items, such as a `ModelOutput`."""
    if not is_plain_dict(value):
        return None
    attributes = getattr(value, "__dict__", {})
    if not all(map(is_, attributes.values(), map(partial(dict.get, value), attributes))):
        return None
    items = dict(value.items())
    if any(type(key) is not str for key in items):  # 1 and True are equal, but give other paths
        return None
    layout = _layout(items.values(), tensors, {})
    return None if layout is None else (type(value), tuple(items), tuple(attributes), layout)


ONE_TENSOR = index_of({"output": Tensor()})[0]
"""The index of an output that is a bare tensor."""
_ONE_ARGUMENT = index_arguments((Tensor(),), {})[0]
