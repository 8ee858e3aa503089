"""Repeating a value along its first dimension for several cells, and taking it apart again."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from hookkit._tree.containers import builder_for, contents_of
from hookkit._tree.walk import leaves, map_leaves
from hookkit.tools._sweep.checks import ShortcutError


def copy_of(value: Any) -> Any:
    return map_leaves(torch.clone, value)


def repeated(value: Any, times: int, batch: int) -> Any:
    """A copy of `value`, in which each tensor with `batch` rows is repeated `times` over."""

    def repeat(tensor: Tensor) -> Tensor:
        has_batch = times > 1 and tensor.dim() > 0 and len(tensor) == batch
        return torch.cat([tensor] * times) if has_batch else tensor.clone()

    return map_leaves(repeat, value)


def share_of(value: Any, plain: Any, position: int, times: int, withheld_uses: list[object]) -> Any:
    """Share number `position` of an output for `times` cells. `plain` is an output for one cell.

    Whatever cannot be split by rows is replaced by a `_Withheld`: a mean loss, a cache, a string, a
    list with an item for each row. Each use of one is noted in `withheld_uses`, since the metric
    may catch the error that it gets.
    """
    if isinstance(value, Tensor):
        if isinstance(plain, Tensor) and is_repeated(value, times, plain.shape):
            return value.narrow(0, position * len(plain), len(plain))
    elif value is None and plain is None:
        return None
    elif (own := contents_of(value)) and (like := contents_of(plain)) and [*own[0]] == [*like[0]]:
        pairs = zip(own[1], like[1], strict=True)
        return builder_for(value, own)(
            [share_of(*p, position, times, withheld_uses) for p in pairs]
        )
    return _Withheld(withheld_uses)


class _Withheld:
    """Stands for a part of the output that belongs to no single cell. Any use of it raises."""

    def __init__(self, withheld_uses: list[object]) -> None:
        self._withheld_uses = withheld_uses

    def _refuse(self, *_: object) -> NoReturn:
        self._withheld_uses.append(True)
        raise _WithheldError

    __getattr__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __bool__ = __int__ = __float__ = __index__ = __len__ = __getitem__ = __repr__ = _refuse


class _WithheldError(ShortcutError, AttributeError):
    """Also an `AttributeError`, so that code that merely looks for an attribute carries on."""


def is_repeated(tensor: Tensor, times: int, shape: torch.Size | None) -> bool:
    """Whether `tensor` is as large as `times` tensors of `shape`, joined along dimension 0."""
    return bool(shape) and shape is not None and tensor.shape == (times * shape[0], *shape[1:])


def shapes_of(value: Any) -> dict[str, torch.Size]:
    return {path: tensor.shape for path, tensor in leaves(value)}
