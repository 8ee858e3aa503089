"""The numbers in a tensor of any kind, as a plain one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from hookkit._torch.operations import outside_modes
from hookkit._torch.parallel import is_dtensor
from hookkit._torch.tensors import (
    has_own_kernels,
    inner_tensors,
    is_fake,
    unwrapped,
    without_torch_function,
)
from hookkit._torch.transforms import outside_transforms, taken_out
from hookkit._tree.state import is_instance_of, is_numpy


@contextmanager
def outside_modes_and_transforms() -> Iterator[None]:
    """Hide hookkit's own arithmetic from the model's modes, checkpoints and `torch.func`."""
    with outside_modes(), outside_transforms():
        yield


def local(tensor: Tensor) -> Tensor:
    """The tensor, detached and without wrappers. A `DTensor` gives this process's shard."""
    tensor = taken_out(tensor)
    if type(tensor) is Tensor:
        return tensor.detach()
    if _is_in_flight(tensor):
        tensor = tensor.wait()  # type: ignore[attr-defined]
    elif is_dtensor(tensor):
        spread: Any = without_partial_sums(tensor.detach())
        return local(spread.to_local())
    return tensor.detach()


def without_partial_sums(tensor: Tensor, by: int | None = None) -> Tensor:
    """Redistribute a `DTensor` so that its local part holds real elements, not terms of a sum.

    Shards that are interleaved along `by` are gathered too. Both need all ranks to make this call.
    Any other tensor is returned as it is.
    """
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate, Shard

    spread: Any = tensor
    wanted = [
        Replicate()
        if each.is_partial() or (type(each) is not Shard and splits(each, by, tensor.dim()))
        else each
        for each in spread.placements
    ]
    return tensor if wanted == [*spread.placements] else spread.redistribute(placements=wanted)


def splits(placement: Any, by: int | None, rank: int) -> bool:
    """Whether a `DTensor`'s placement shards dimension `by` of a tensor with `rank` dimensions."""
    return by is not None and hasattr(placement, "dim") and (placement.dim - by) % rank == 0


def _is_in_flight(tensor: Tensor) -> bool:
    """Whether it is the result of a collective that may not have ended."""
    return is_instance_of(tensor, "torch.distributed", "AsyncCollectiveTensor")


def numbers_in(tensor: Tensor, *, stored_only: bool = False) -> Tensor:
    """A dense tensor of an ordinary dtype. `stored_only` leaves out a sparse tensor's zeros."""
    tensor = local(tensor)
    if stored_only and tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.is_meta or is_fake(tensor) or is_packed(tensor):
        return torch.empty(0, device="cpu")
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def real_numbers_in(tensor: Tensor) -> Tensor:
    """`numbers_in(tensor)` as a plain `Tensor`, with the magnitudes of complex numbers."""
    numbers = numbers_in(tensor)
    numbers = numbers if type(numbers) is Tensor else numbers.as_subclass(Tensor)
    return numbers.abs() if numbers.is_complex() else numbers


def as_tensor(value: Any) -> Tensor | None:
    """A number or a NumPy array of numbers as a CPU tensor, or `None` for anything else."""
    if is_numpy(value):
        if value.dtype.kind not in "biufc":
            return None
        return torch.from_numpy(value[...].astype(value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, Number):
        return None
    return torch.tensor(
        value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
    )


def is_packed(tensor: Tensor) -> bool:
    """Whether it has two numbers in each byte, on which torch has no arithmetic."""
    return tensor.dtype is _FLOAT4


_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)


def stored_numbers(tensor: Tensor) -> list[Tensor]:
    """The numbers that a tensor is made of, even if it is a subclass with few operators."""
    tensor = unwrapped(tensor)
    if is_dtensor(tensor):  # a NaN in a term of a pending sum is one in the sum, so no rank waits
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    is_known = tensor.is_nested or is_fake(tensor) or _is_in_flight(tensor)
    if type(tensor) is not Tensor and has_own_kernels(tensor) and not is_known:
        parts = inner_tensors(tensor) or [v for v in vars(tensor).values() if isinstance(v, Tensor)]
        if parts:
            return [numbers for part in parts for numbers in stored_numbers(part)]
    with without_torch_function():
        return [numbers_in(tensor, stored_only=True)]


def widened(tensor: Tensor) -> Tensor:
    """The tensor on the CPU in double precision, where statistics neither overflow nor round."""
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as Apple's GPUs do."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def wait_for(device: torch.device) -> None:
    """Wait until a device has done its work. Apple's GPUs cannot wait for only one stream."""
    if stream_of(device) is not None:
        torch.accelerator.synchronize(device)


def stream_of(device: torch.device) -> torch.Stream | None:
    """The stream that this thread's work on a device goes to, if that device has streams."""
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    is_there = accelerator is not None and accelerator.type == device.type
    return torch.accelerator.current_stream(device) if is_there else None


def shape_of(tensor: Tensor) -> tuple[int | None, ...]:
    """The shape, with `None` for each ragged size of a nested tensor."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    shapes = [part.shape for part in tensor.unbind()]
    sizes = [set(sizes) for sizes in zip(*shapes, strict=True)]
    return (len(shapes), *(size.pop() if len(size) == 1 else None for size in sizes))
