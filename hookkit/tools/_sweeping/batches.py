"""Repeating a value along its first dimension for several cells, and taking it apart again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hookkit._tree.containers import builder_for
from hookkit._tree.placeholder import NotCaptured
from hookkit._tree.walk import fold, leaves, map_leaves


class ShortcutError(Exception):
    """A shortcut would change the result."""


def repeated(value: Any, times: int, batch: int) -> Any:
    """A copy, with `times` copies in a row of each tensor that has the batch's size."""

    def repeat(tensor: Tensor) -> Tensor:
        has_batch = times > 1 and tensor.dim() > 0 and len(tensor) == batch
        return torch.cat([tensor] * times) if has_batch else tensor.clone()

    return map_leaves(repeat, value)


def share_of(value: Any, position: int, times: int, shapes: dict[str, torch.Size]) -> Any:
    """One cell's part of a value, whose tensors have these `shapes` in a plain call.

    What belongs to all the cells, such as a mean loss or a cache, becomes a placeholder. A metric
    that reads it then fails, and the cells are run one by one.
    """

    def part(item: Any, path: str) -> Any:
        if isinstance(item, Tensor) and is_repeated(item, times, shapes.get(path)):
            return item.narrow(0, position * shapes[path][0], shapes[path][0])
        return item if item is None or isinstance(item, str) else NotCaptured(type(item).__name__)

    return fold(value, "", part, lambda box, contents, parts: builder_for(box, contents)(parts))


def is_repeated(tensor: Tensor, times: int, shape: torch.Size | None) -> bool:
    return bool(shape) and shape is not None and tensor.shape == (times * shape[0], *shape[1:])


def shapes_of(value: Any) -> dict[str, torch.Size]:
    return {path: tensor.shape for path, tensor in leaves(value)}


def agree(value: Any, expected: Any) -> bool:
    """Whether each tensor of `value` is as in `expected`, up to another order of summation."""
    right = dict(leaves(expected))
    return all(path in right and is_close(tensor, right[path]) for path, tensor in leaves(value))


def is_close(tensor: Tensor, expected: Tensor, scale: float = 0.0) -> bool:
    if tensor.shape != expected.shape or not (
        expected.is_floating_point() or expected.is_complex()
    ):
        return torch.equal(tensor, expected)
    room = tolerance_of(expected.dtype) * max(scale, scale_of(expected))
    return bool(torch.isclose(tensor.to(expected), expected, 0, room, equal_nan=True).all())


def tolerance_of(dtype: torch.dtype) -> float:
    eps = torch.finfo(dtype).eps
    return 4 * eps if eps > 1e-5 else 128 * eps


def scale_of(tensor: Tensor) -> float:
    """The greatest magnitude, but for those that only stand for a mask."""
    sizes = tensor.detach().abs()
    is_masked = ~(sizes < min(1e9, torch.finfo(sizes.dtype).max / 2))
    return float(sizes.masked_fill(is_masked, 0).max()) if sizes.numel() else 0.0
