"""Following the dimensions into which a reshape has split the features.

Queries of shape `(2, 4, 4, n, d)` may have their windows before their heads, or after. What tells
them apart is that heads and depth were once one dimension, and windows and positions another.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hookkit._torch.tensors import example_shape, example_strides
from hookkit.tools._inside.notes import TensorNotes

# After one of these, the dimensions may no longer mean what they did, though their sizes do.
REORDERINGS = {
    *("transpose", "permute", "mT", "mH", "T", "t"),
    *("swapaxes", "swapdims", "movedim", "moveaxis"),
}
RESHAPES = {"reshape", "view", "flatten", "unflatten", "reshape_as", "view_as"}
SELECTIONS = {"getitem", "unbind", "select", "narrow", "chunk", "split", "squeeze", "unsqueeze"}


class _Split(NamedTuple):
    dims: Collection[int]
    """The dimensions that come from the features, less any of size 1."""
    is_one_head: bool


class Splits(TensorNotes[_Split]):
    """For the tensors of a call, which dimensions were split from the features."""

    def notice(self, name: str, arguments: Sequence[Any], result: Tensor) -> None:
        """Note any split that an operation makes or passes on. `arguments` is a flat list."""
        if name in RESHAPES:
            split = _reshaped(self.get(arguments[0]), *map(example_shape, (arguments[0], result)))
        elif (given := next(filter(self.get, arguments), None)) is None:
            return
        else:
            split, old, new = self.get(given), example_shape(given), example_shape(result)
            assert split is not None
            is_gathered = any(isinstance(each, Tensor | list) for each in arguments[1:])
            if (name in REORDERINGS or name in SELECTIONS) and not is_gathered:
                spans = _spans(old, example_strides(given)), _spans(new, example_strides(result))
                dims = _moved(split.dims, *spans)
                split = split._replace(dims=dims) if dims else None
            elif len(old) != len(new) or any(old[d] != new[d] for d in sorted(split.dims)[:-1]):
                split = None
        if split is not None:
            self[result] = split

    def heads_among(self, tensor: Tensor, leading: Sequence[int], depth: int) -> int | None:
        """Which of the `leading` dimensions has the heads, if exactly one of them does."""
        split, shape = self.get(tensor), example_shape(tensor)
        if split is None or depth not in split.dims:
            return None
        heads = [dim for dim in split.dims if dim != depth]
        if not heads and split.is_one_head:
            heads = [dim for dim in leading if shape[dim] == 1][-1:]
        return leading.index(heads[0]) if len(heads) == 1 and heads[0] in leading else None


def _reshaped(split: _Split | None, old: Sequence[int], new: Sequence[int]) -> _Split | None:
    """The split after a reshape. Features come last, or second as a convolution has them."""
    spans, last = (_spans(old), _spans(new)), len(old) - 1
    for features in (last, 1) if split is None else {last} - {*split.dims}:
        if dims := _moved([features], *spans):
            is_one_head = len(new) > len(old) and dims[-1] > 1 and new[dims[-1] - 1] == 1
            if len(dims) > 1 or is_one_head:
                return _Split(dims, is_one_head)
    return split._replace(dims=dims) if split and (dims := _moved(split.dims, *spans)) else None


def _spans(shape: Sequence[int], strides: Sequence[int] = ()) -> list[tuple[int, int]]:
    """The offsets that each dimension steps through: `(2, 3, 4)` has 12-24, 4-12 and 1-4."""
    strides = strides or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return [(stride, stride * size) for size, stride in zip(shape, strides, strict=True)]


def _moved(
    dims: Collection[int], old: list[tuple[int, int]], new: list[tuple[int, int]]
) -> list[int]:
    """The new dimensions that the old `dims` became, or none if they were merged with others."""
    found = []
    for dim, (start, end) in enumerate(new):
        sources = [at in dims for at, (a, b) in enumerate(old) if max(a, start) < min(b, end)]
        if any(sources):
            if not all(sources):
                return []
            found.append(dim)
    return found
