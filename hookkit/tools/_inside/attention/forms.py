"""From a tensor as the model has it to `(batch, heads, position, ...)`, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookkit._torch.tensors import example_shape, example_strides
from hookkit.tools._inside.attention.splits import REORDERINGS, RESHAPES, Splits
from hookkit.tools._inside.notes import TensorNotes

CHANGE_LAYOUT = REORDERINGS | RESHAPES
PROJECTIONS = {"linear", "conv1d", "conv2d", "conv3d"}


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Form(NamedTuple):
    """`show` turns the model's tensor into `(batch, heads, ...)`, and `restore` turns it back."""

    show: Callable[[Tensor], Tensor] = _same
    restore: Callable[[Tensor], Tensor] = _same
    is_shared: bool = False
    """Whether `show` repeats what several heads share. A tool may then give each head its own,
    which no longer fits the model's layout, so `restore` leaves it in four dimensions."""


class Fold(NamedTuple):
    """How a model has merged batch and heads, as in `(2, 8, n, d) -> (16, n, d)`."""

    batch: int
    heads: int
    heads_first: bool = False
    """Whether that dimension has all samples of head 0, then all of head 1, and so on."""
    positions: int | None = None
    """If set, the same reshape could have cut a sequence into windows. It folded heads only if the
    attention is over this many positions."""

    def show(self, tensor: Tensor) -> Tensor:
        if self.heads_first:
            return torch.unflatten(tensor, 0, (self.heads, self.batch)).transpose(0, 1)
        return torch.unflatten(tensor, 0, (self.batch, self.heads))

    def restore(self, tensor: Tensor) -> Tensor:
        return (tensor.transpose(0, 1) if self.heads_first else tensor).flatten(0, 1)


class Windows(NamedTuple):
    """Windows in dimensions of their own, as in `(2, heads, 4, n, d) -> (8, heads, n, d)`."""

    sizes: Sequence[int]
    """Of all dimensions but the last two."""
    at: int
    """Which of them has the heads."""
    is_folded: bool = False
    """Whether the model has merged the first two of them, which are batch and heads."""

    @property
    def heads(self) -> int:
        return self.sizes[self.at]

    @property
    def batch(self) -> int:
        return math.prod(self._others())

    def _others(self) -> list[int]:
        return [size for dim, size in enumerate(self.sizes) if dim != self.at]

    def show(self, tensor: Tensor) -> Tensor:
        tensor = torch.unflatten(tensor, 0, self.sizes[:2]) if self.is_folded else tensor
        return tensor.movedim(self.at, -3).flatten(0, -4)

    def restore(self, tensor: Tensor) -> Tensor:
        tensor = torch.unflatten(tensor, 0, self._others()).movedim(-3, self.at)
        return tensor.flatten(0, 1) if self.is_folded else tensor


class _Order(Enum):
    """Which of batch and heads comes first in a tensor that has been transposed."""

    BATCH_FIRST = auto()
    HEADS_FIRST = auto()
    UNCLEAR = auto()


class Folds:
    """Tracks which tensors of a call have their heads merged into another dimension.

    The shape `(16, n, d)` could be 2 samples of 8 heads, or 16 of one. Only the reshape that made
    it tells. So each such reshape is noted, and the note is passed on to what is computed from its
    result.
    """

    def __init__(self, unsplit: tuple[int, ...] | None) -> None:
        self.unsplit = unsplit
        """The batch sizes of the call's projections, or `None` once a reshape may have made heads.
        Until then, an attention in three dimensions has one head."""
        self.splits = Splits()
        self.known_heads: int | None = None
        """The number of heads, if the attention is torch's own, which is told it."""
        self._in_batch: TensorNotes[Fold] = TensorNotes()
        self._orders: TensorNotes[_Order] = TensorNotes()
        """For tensors that may be `(heads, batch, position, depth)`, and about to be folded."""
        self.in_positions: TensorNotes[bool] = TensorNotes()
        """Queries for one token, with each group's heads where the positions would be. That is how
        they meet grouped keys in a kernel that cannot group them itself."""

    def __bool__(self) -> bool:
        """Whether there is anything to pass on from one tensor to the next."""
        return bool(self._in_batch or self._orders or self.splits)

    def any_alive(self) -> bool:
        return self._in_batch.any_alive() or self.in_positions.any_alive()

    def of(self, scores: Sequence[int], *tensors: Tensor) -> Fold | None:
        """The fold, if known, of three-dimensional scores of this shape made from `tensors`."""
        size = scores[0]
        if self.known_heads:
            return Fold(size // self.known_heads, self.known_heads)
        for fold in filter(None, map(self._in_batch.get, tensors)):
            if fold.batch * fold.heads == size and fold.positions in (None, *scores[1:]):
                return fold
        return Fold(size, 1) if size in (self.unsplit or ()) else None

    def windows(
        self, scores: Sequence[int], *factors: tuple[Tensor, Sequence[int], int]
    ) -> Windows | None:
        """The windows, if known, of scores of this shape, which has four dimensions or more.

        Each factor comes with its dimensions that lead the scores, and the one that is its depth.
        """
        *sizes, _, keys = scores
        for tensor, leading, depth in factors:
            if len(sizes) == 2:
                fold = self._in_batch.get(tensor)
                if fold and (fold.batch * fold.heads, fold.positions) == (
                    sizes[0],
                    sizes[1] * keys,
                ):
                    return Windows((fold.batch, fold.heads, sizes[1]), 1, is_folded=True)
            elif self.splits.get(tensor):
                # Keys that several heads share do not show all the heads.
                shape, strides = example_shape(tensor), example_strides(tensor)
                own = [tensor.shape[dim] for dim in leading if strides[dim] or shape[dim] == 1]
                at = self.splits.heads_among(tensor, leading, depth)
                return Windows(sizes, at) if at is not None and own == sizes else None
        return None

    def notice_projection(self, result: Any, is_linear: bool) -> None:
        """Note the batch size of a linear layer's or a convolution's result."""
        if self.unsplit is None or not is_dense(result):
            return
        if result.dim() == 3 or (result.dim() > 3 and not is_linear):
            self.unsplit += (result.shape[0],)  # `len` would fix the size in an exported program

    def copy(self, old: Tensor, new: Tensor) -> None:
        for notes in self._in_batch, self._orders, self.in_positions, self.splits:
            notes.copy(old, new)

    def keep(self, result: Tensor, fold: Fold) -> None:
        """Note that `result` has this fold."""
        self._in_batch[result] = fold

    def notice(self, name: str, arguments: Sequence[Any], result: Tensor) -> None:
        """Note any fold that an operation makes or passes on. `arguments` is a flat list."""
        if name in PROJECTIONS:
            return
        if self._in_batch or self._orders:
            self._pass_on(arguments, result)
        if is_dense(result) and is_dense(first := arguments[0]):
            self.splits.notice(name, arguments, result)
            if name in RESHAPES:
                self._notice_reshape(first, result)
            elif (
                name in REORDERINGS
                and result.dim() >= 4
                and result.stride()[-4:-2] != first.stride()[-4:-2]
            ):
                order = _order_of(result)
                if order is not _Order.BATCH_FIRST or self._orders.get(result):
                    self._orders[result] = order

    def _pass_on(self, arguments: Sequence[Any], result: Tensor) -> None:
        for argument in arguments:
            fold = self._in_batch.get(argument)
            if fold and fold.batch * fold.heads in result.shape:
                self._in_batch[result] = fold
            if result.dim() >= 4:
                self._orders.copy(argument, result)

    def _notice_reshape(self, first: Tensor, result: Tensor) -> None:
        old, new = example_shape(first), example_shape(result)
        # Whether a convolution's map keeps its positions apart from its samples and channels.
        is_map = 3 <= len(new) <= min(len(old), 4) and math.prod(old[2:]) == math.prod(new[2:])
        if not (is_map and old[0] == new[0] and len(new) == 3):
            self.unsplit = None
        if len(old) == len(new) + 1 >= 4 and old[:-4] == new[:-3] and old[-2:] == new[-2:]:
            # (batch, heads, position, depth) -> (batch * heads, position, depth)
            order = self._orders.get(first) or _Order.BATCH_FIRST
            if order is _Order.BATCH_FIRST:
                self._in_batch[result] = Fold(old[-4], old[-3])
            elif order is _Order.HEADS_FIRST:
                self._in_batch[result] = Fold(old[-3], old[-4], heads_first=True)
        elif len(new) == 3 < len(old) - 1 and old[-1] == new[-1]:
            # (batch, heads, height, width, depth) -> (batch * heads, position, depth)
            count = max(n for n in range(len(old)) if n == 0 or math.prod(old[:n]) == new[0])
            at = self.splits.heads_among(first, range(count), len(old) - 1)
            if at is not None and (at == 0 or math.prod(old[at + 1 : count]) == 1):
                self._in_batch[result] = Fold(new[0] // old[at], old[at], heads_first=at == 0)
        elif len(new) == 3 <= len(old) <= 4 and old[0] == new[0] and _is_multiple(new[1], old[1]):
            # (position, batch, heads * depth) -> (position, batch * heads, depth)
            self._in_batch[result] = Fold(old[1], new[1] // old[1])
        elif is_map and _is_multiple(new[0], old[0]):
            # (batch, heads * depth, position...) -> (batch * heads, depth, position...)
            self._in_batch[result] = Fold(old[0], new[0] // old[0], positions=math.prod(new[2:]))
        elif len(old) == len(new) == 4 and old[2] == 1 < new[2] and old[::3] == new[::3]:
            # (batch, heads, 1, depth) -> (batch, groups, heads of a group, depth)
            self.in_positions[result] = True


def _is_multiple(large: int, small: int) -> bool:
    return large > small > 0 and large % small == 0


def _order_of(reordered: Tensor) -> _Order:
    """Tell from its strides whether a transposed tensor has the batch or the heads first.

    Heads are split from the features, so their stride is less than that of samples or positions.
    """
    first, second, positions = reordered.stride()[-4:-1]
    if first >= second:
        return _Order.BATCH_FIRST
    return _Order.HEADS_FIRST if first < positions else _Order.UNCLEAR


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def with_values(computed: Tensor, exact: Tensor, is_changed: Tensor | None) -> Tensor:
    """A tensor with the graph of `computed`, and the numbers of `exact` except where `is_changed`.

    `exact` is what the model would have got. `computed` is the same quantity, worked out from the
    tools' tensors so that their edits and gradients count. It may round differently, and using it
    throughout would change the model's output where nothing was edited. The result has the strides
    of `exact`, on which later kernels depend.
    """
    values = exact.detach()
    if is_changed is not None:
        values = torch.where(is_changed, computed.detach(), values)
    result = torch.empty_like(exact, requires_grad=False).copy_(computed)
    result.detach().copy_(values)
    return result
