"""Splitting a structured value across devices, and joining it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hookkit._tree.containers import Contents, builder_for, contents_of
from hookkit._tree.state import is_instance_of
from hookkit._tree.walk import Ancestors, descend, join

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
Device = torch.device | str | int


def scatter(tree: T, devices: Sequence[torch.device | str | int], dim: int = 0) -> list[T]:
    """Split each tensor of `tree` along `dim`, and give one tree per device.

    The pieces are those of `torch.chunk`, so a small batch gives fewer trees than devices. A 0-d
    tensor goes whole to every device, and any other value as the same object.

    Raises:
        ValueError: The tensors differ in size along `dim`, or one is in a `PackedSequence`.
    """
    if isinstance(devices, Device) or not devices:
        raise ValueError(f"scatter needs a list of at least one device, but got {devices!r}.")
    splitter = _Splitter([_device(device) for device in devices], dim)
    return splitter.split(tree, "", ())


def gather(trees: Sequence[T], device: torch.device | str | int, dim: int = 0) -> T:
    """Join trees of one structure on `device`: tensors along `dim`, and 0-d tensors stacked.

    Raises:
        ValueError: The trees differ in their keys, lengths or non-tensor values.
    """
    if isinstance(trees, Tensor | Mapping) or not (trees := list(trees)):
        raise ValueError("gather needs a list of at least one tree.")
    result: T = _gather(trees, _device(device), dim, "", ())
    return result


class DataParallel(nn.DataParallel[M]):
    """torch's `DataParallel`, splitting and joining with `scatter` and `gather`."""

    def __init__(
        self,
        module: M,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__(module, device_ids, output_device, dim)
        self.dim: int = dim  # torch leaves it unset where there is no GPU

    def scatter(
        self,
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        device_ids: Sequence[int | torch.device],
    ) -> Any:
        # With no arguments torch runs one replica.
        pairs = scatter(
            (inputs, kwargs or {}), device_ids[: None if inputs or kwargs else 1], self.dim
        )
        return tuple(args for args, _ in pairs), tuple(dict(named) for _, named in pairs)

    def parallel_apply(
        self, replicas: Sequence[M], inputs: Sequence[Any], kwargs: Any
    ) -> list[Any]:
        # A new thread starts with no context variables, and `local()` follows those.
        calls: Any = [partial(copy_context().run, replica) for replica in replicas]
        return super().parallel_apply(calls, inputs, kwargs)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        return gather(outputs, output_device, self.dim)


def _device(device: Device) -> torch.device:
    return torch.device("cpu" if device == -1 else device)  # -1 is torch's name for the CPU here


def _is_batch(value: object) -> bool:
    """A `TensorDict` has a batch size and a device of its own, so it is split as a whole."""
    return isinstance(value, Tensor) or is_instance_of(value, "tensordict", "TensorDictBase")


def _at(path: str) -> str:
    return repr(path) if path else "the top level"


class _Splitter:
    def __init__(self, devices: list[torch.device], dim: int) -> None:
        self.devices = devices  # cut short by the first batch that is too small for them all
        self.dim = dim
        self.first: tuple[str, int] | None = None
        self.done: dict[int, tuple[object, list[Any]]] = {}

    def split(self, value: Any, path: str, ancestors: Ancestors) -> list[Any]:
        if id(value) not in self.done:  # one object at several places stays one on each device
            self.done[id(value)] = value, self._split(value, path, ancestors)
        return self.done[id(value)][1][: len(self.devices)]

    def _split(self, value: Any, path: str, ancestors: Ancestors) -> list[Any]:
        if isinstance(value, PackedSequence):
            raise ValueError(
                f"Cannot scatter the PackedSequence at {_at(path)}: it has no batch dimension. "
                "Scatter the padded tensor and the lengths, and pack inside forward."
            )
        if _is_batch(value):
            return self._split_batch(value, path)
        contents = contents_of(value)
        if contents is None:
            return [value] * len(self.devices)
        ancestors = descend(value, path, ancestors)
        pairs = zip(*contents, strict=True)
        columns = [self.split(child, join(path, key), ancestors) for key, child in pairs]
        build = builder_for(value, contents)
        return [build([column[i] for column in columns]) for i in range(len(self.devices))]

    def _split_batch(self, batch: Any, path: str) -> list[Any]:
        if batch.ndim == 0:
            return [batch.to(device) for device in self.devices]
        if not -batch.ndim <= self.dim < batch.ndim:
            raise ValueError(f"The tensor at {_at(path)} has no dimension {self.dim} to split.")
        size = batch.shape[self.dim]
        self.first = first_path, first_size = self.first or (path, size)
        if size != first_size:
            raise ValueError(
                f"Cannot scatter along dimension {self.dim}: {_at(path)} has size {size}, but "
                f"{_at(first_path)} has size {first_size}. Give every tensor the batch dimension."
            )
        pieces = batch.chunk(len(self.devices), self.dim) if size else [batch]
        self.devices = self.devices[: len(pieces)]
        moved = [piece.to(device) for piece, device in zip(pieces, self.devices, strict=True)]
        # A piece that stays is a view, which autograd would not let `forward` write into.
        return [new.clone() if new is old else new for new, old in zip(moved, pieces, strict=True)]


def _gather(
    values: list[Any], device: torch.device, dim: int, path: str, ancestors: Ancestors
) -> Any:
    first = values[0]
    if any(isinstance(value, PackedSequence) for value in values):
        raise ValueError(f"Cannot gather the PackedSequence at {_at(path)}. Unpack it in forward.")
    if all(map(_is_batch, values)):
        return _join_batches([value.to(device) for value in values], dim, path)
    contents = [None if _is_batch(value) else contents_of(value) for value in values]
    if all(each is None for each in contents) and all(_equal(first, value) for value in values):
        return first
    opened = [each for each in contents if each is not None]
    if len(opened) < len(values) or any(type(value) is not type(first) for value in values):
        kinds = [repr(v) if isinstance(v, int | float | str) else type(v).__name__ for v in values]
        raise ValueError(
            f"Cannot gather {_at(path)}: it differs between the trees ({', '.join(kinds)}). "
            "Only tensors may differ."
        )
    ancestors = descend(first, path, ancestors)
    children = [
        _gather(column, device, dim, join(path, key), ancestors)
        for key, column in _columns(opened, path).items()
    ]
    return builder_for(first, opened[0])(children)


def _columns(contents: list[Contents], path: str) -> dict[Any, list[Any]]:
    """The children of several containers, matched by key."""
    rows = [dict(zip(*each, strict=True)) for each in contents]
    for row in rows:
        if row.keys() != rows[0].keys():
            odd = next(key for key in (*rows[0], *row) if key not in row or key not in rows[0])
            raise ValueError(
                f"Cannot gather {_at(path)}: its keys or length differ between the trees. "
                f"Only some have {join(path, odd)!r}."
            )
    return {key: [row[key] for row in rows] for key in rows[0]}


def _join_batches(batches: list[Any], dim: int, path: str) -> Any:
    try:
        if all(batch.ndim == 0 for batch in batches):
            return torch.stack(batches)
        return torch.cat(batches, dim)
    except (RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        shapes = [tuple(batch.shape) for batch in batches]
        raise ValueError(
            f"Cannot gather {_at(path)}: shapes {shapes} do not join along dimension {dim}."
        ) from error


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if _is_batch(a) or _is_batch(b):
        return False
    try:
        same = (a == b) | ((a != a) & (b != b))  # NaN agrees with NaN
        return bool(same.all() if hasattr(same, "all") else same)
    except (TypeError, ValueError, RuntimeError):
        return False
