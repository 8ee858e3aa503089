"""The numbers in a tensor of any kind, as a plain one."""

from __future__ import annotations

import torch
from torch import Tensor

from hookkit._torch.tensors import (
    has_own_kernels,
    inner_tensors,
    is_fake,
    unwrapped,
    without_torch_function,
)
from hookkit._torch.transforms import taken_out
from hookkit._tree.state import is_instance_of


def local(tensor: Tensor) -> Tensor:
    """Without wrappers. A `DTensor` gives this process's shard, so that no rank has to wait."""
    tensor = taken_out(tensor)
    if is_instance_of(tensor, "torch.distributed", "AsyncCollectiveTensor"):
        tensor = tensor.wait()  # type: ignore[attr-defined]
    if type(tensor) is not Tensor and is_instance_of(tensor, "torch.distributed", "DTensor"):
        return tensor.to_local().detach()  # type: ignore[attr-defined, no-any-return]
    return tensor.detach()


def numbers_in(tensor: Tensor, *, stored_only: bool = False) -> Tensor:
    """A dense tensor of an ordinary dtype. `stored_only` leaves out a sparse tensor's zeros."""
    tensor = local(tensor)
    if stored_only and tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.is_meta or is_fake(tensor):
        return torch.empty(0, device="cpu")
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def stored_numbers(tensor: Tensor) -> list[Tensor]:
    """The numbers that a tensor is made of, even if it is a subclass with few operators."""
    tensor = unwrapped(tensor)
    is_known = tensor.is_nested or is_fake(tensor) or is_instance_of(tensor, "torch.", "DTensor")
    if type(tensor) is not Tensor and has_own_kernels(tensor) and not is_known:
        parts = inner_tensors(tensor) or [v for v in vars(tensor).values() if isinstance(v, Tensor)]
        if parts:
            return [numbers for part in parts for numbers in stored_numbers(part)]
    with without_torch_function():
        return [numbers_in(tensor, stored_only=True)]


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
