"""From a tensor as the model has it to `(batch, heads, position, ...)`, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookkit._inside.notes import Notes

# After one of these, the dimensions may no longer mean what they did, though their sizes do.
REORDERINGS = {
    *("transpose", "permute", "mT", "mH", "T", "t"),
    *("swapaxes", "swapdims", "movedim", "moveaxis"),
}
_RESHAPES = {"reshape", "view", "flatten"}
CHANGE_LAYOUT = REORDERINGS | _RESHAPES
_PROJECTIONS = {"linear", "conv1d"}


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Form(NamedTuple):
    show: Callable[[Tensor], Tensor] = _same
    restore: Callable[[Tensor], Tensor] = _same
    is_shared: bool = False
    """Whether `show` repeats what several heads share. A tool may then give each head its own,
    which no longer fits the model's layout, so `restore` leaves it in four dimensions."""


class Fold(NamedTuple):
    """The batch and the heads, where a model has merged them into one dimension."""

    batch: int
    heads: int
    heads_first: bool = False
    """Whether that dimension has all samples of head 0, then all of head 1, and so on."""

    def show(self, tensor: Tensor) -> Tensor:
        if self.heads_first:
            return torch.unflatten(tensor, 0, (self.heads, self.batch)).transpose(0, 1)
        return torch.unflatten(tensor, 0, (self.batch, self.heads))

    def restore(self, tensor: Tensor) -> Tensor:
        return (tensor.transpose(0, 1) if self.heads_first else tensor).flatten(0, 1)


class Folds:
    """Which tensors have their heads in another dimension. Only the reshape that did it tells."""

    def __init__(self) -> None:
        self.known_heads: int | None = None
        """The number of heads, if the attention is torch's own, which is told it."""
        self._in_batch: Notes[Fold] = Notes()
        self._heads_first: Notes[bool] = Notes()
        """Tensors that are `(heads, batch, position, depth)`, and may be about to be folded."""
        self.in_positions: Notes[bool] = Notes()
        """Queries for one token, with each group's heads where the positions would be. That is how
        they meet grouped keys in a kernel that cannot group them itself."""

    def __bool__(self) -> bool:
        """Whether there is anything to pass on from one tensor to the next."""
        return bool(self._in_batch or self._heads_first)

    def any_alive(self) -> bool:
        return any(n.any_alive() for n in (self._in_batch, self._heads_first, self.in_positions))

    def of(self, size: int, *tensors: Tensor) -> Fold | None:
        """What a leading dimension of this size stands for, in any of these."""
        if self.known_heads:
            return Fold(size // self.known_heads, self.known_heads)
        folds = filter(None, map(self._in_batch.get, tensors))
        return next((fold for fold in folds if fold.batch * fold.heads == size), None)

    def copy(self, old: Tensor, new: Tensor) -> None:
        for notes in self._in_batch, self._heads_first, self.in_positions:
            notes.copy(old, new)

    def keep(self, result: Tensor, fold: Fold) -> None:
        self._in_batch[result] = fold

    def notice(self, name: str, arguments: Sequence[Any], result: Tensor) -> None:
        """`result` was computed from `arguments`, which have no containers among them."""
        if self and name not in _PROJECTIONS:
            self._pass_on(arguments, result)
        if name in CHANGE_LAYOUT and is_dense(first := arguments[0]):
            if name in _RESHAPES:
                self._notice_reshape(first, result)
            elif result.dim() >= 4 and result.stride(-4) != first.stride(-4):
                # The heads begin beside the depth, from which they were split.
                was, now = (
                    (first.shape[-2], first.stride(-2)),
                    (result.shape[-4], result.stride(-4)),
                )
                if was == now or self._heads_first.get(result):
                    self._heads_first[result] = was == now

    def _pass_on(self, arguments: Sequence[Any], result: Tensor) -> None:
        for argument in arguments:
            fold = self._in_batch.get(argument)
            if fold and fold.batch * fold.heads in result.shape:
                self._in_batch[result] = fold
            if self._heads_first.get(argument) and result.dim() >= 4:
                self._heads_first[result] = True

    def _notice_reshape(self, first: Tensor, result: Tensor) -> None:
        old, new = tuple(first.shape), tuple(result.shape)
        if len(old) == len(new) + 1 >= 4 and old[:-4] == new[:-3] and old[-2:] == new[-2:]:
            # (batch, heads, position, depth) -> (batch * heads, position, depth)
            if self._heads_first.get(first):
                self._in_batch[result] = Fold(old[-3], old[-4], heads_first=True)
            else:
                self._in_batch[result] = Fold(old[-4], old[-3])
        elif len(new) == 3 <= len(old) and old[0] == new[0] and new[1] > old[1] > 0:
            # (position, batch, heads * depth) -> (position, batch * heads, depth)
            if new[1] % old[1] == 0:
                self._in_batch[result] = Fold(old[1], new[1] // old[1])
        elif len(old) == len(new) == 4 and old[2] == 1 < new[2] and old[::3] == new[::3]:
            # (batch, heads, 1, depth) -> (batch, groups, heads of a group, depth)
            self.in_positions[result] = True


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def with_values(computed: Tensor, exact: Tensor, is_changed: Tensor | None) -> Tensor:
    """The gradient of `computed`, with the values and strides of `exact` where nothing changed.

    `exact` is what the model would have got. `computed` is the same by way of the tools' tensors,
    so that their edits and gradients count, but it may round otherwise.
    """
    values = exact.detach()
    if is_changed is not None:
        values = torch.where(is_changed, computed.detach(), values)
    result = torch.empty_like(exact, requires_grad=False).copy_(computed)
    result.detach().copy_(values)
    return result
