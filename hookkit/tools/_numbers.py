"""The numbers in a tensor of any kind, as a plain one."""

from __future__ import annotations

import torch
from torch import Tensor

from hookkit import _torch
from hookkit._tree.containers import is_instance_of


def local(tensor: Tensor) -> Tensor:
    """Without wrappers. A `DTensor` gives this process's shard, so that no rank has to wait."""
    tensor = _torch.layers_of(tensor)[-1]
    if type(tensor) is not Tensor and is_instance_of(tensor, "torch.distributed", "DTensor"):
        return tensor.to_local().detach()  # type: ignore[attr-defined, no-any-return]
    return tensor.detach()


def numbers_in(tensor: Tensor, *, stored_only: bool = False) -> Tensor:
    """A dense tensor of an ordinary dtype. `stored_only` leaves out a sparse tensor's zeros."""
    tensor = local(tensor)
    if stored_only and tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.is_meta:
        return torch.empty(0)
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def widened(tensor: Tensor) -> Tensor:
    """On the CPU in double precision, where statistics neither overflow nor round."""
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def shape_of(tensor: Tensor) -> tuple[int | None, ...]:
    """The shape, with `None` for each ragged size of a nested tensor."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    shapes = [part.shape for part in tensor.unbind()]
    sizes = [set(sizes) for sizes in zip(*shapes, strict=True)]
    return (len(shapes), *(size.pop() if len(size) == 1 else None for size in sizes))
