"""Where an observer's values go: the interface, and the store in memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from hookkit._tree.containers import SCALARS, builder_for, contents_of, is_cache
from hookkit._tree.placeholder import NotCaptured as NotCaptured  # where pickles find it
from hookkit._tree.state import hidden_tensors
from hookkit._tree.walk import Ancestors, Outline, descend, fill, join
from hookkit.tools._records import Record, Records, Selection

Reduce = Callable[[Tensor, str], Any]
"""Gives what to keep of the tensor at a path. The result may share the model's memory."""


def detached(tensor: Tensor, path: str) -> Tensor:
    """The `Reduce` that keeps all."""
    return tensor.detach() if tensor.requires_grad else tensor


class Store(Protocol):
    """It owns the records, and may keep copies, files or only statistics."""

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        """Take a value now, since the model may write into it later."""

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        """Note the structure that a value's gradients go into, and the paths of its leaves."""

    def finish(self, record: Record) -> None:
        """The call has given all of its values."""

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        """Take the gradient of one leaf. `run` is the number of the backward pass."""


class Memory(Records):
    """Copies, on their own devices or on `device`."""

    def __init__(self, selection: Selection, device: torch.device | None = None) -> None:
        super().__init__(selection)
        self._device = device

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        if reduce is detached and type(value) is Tensor and self._device is None:  # most values
            record.values[path] = (value.detach() if value.requires_grad else value).clone()
        else:
            record.values[path] = self._kept(reduce, value, path)

    def _kept(self, reduce: Reduce, value: Any, path: str) -> Any:
        if not isinstance(value, Tensor):
            return snapshot(value, partial(self._kept, reduce), path)
        kept = reduce(value, path)
        if type(kept) is Tensor and self._device is None:
            return kept.clone()
        return snapshot(kept, lambda leaf, _: leaf.to(self._device or leaf.device, copy=True), path)

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        record.grad_shapes = {**record.grad_shapes, path: (outline, leaves)}

    finish = Records.add

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        record.add_grad(leaf, self._kept(reduce, grad, leaf), run)

    def value(self, record: Record, path: str) -> Any:
        return record.values[path]

    def gradient(self, record: Record, path: str) -> Any:
        outline, leaves = record.grad_shapes[path]
        return fill(outline, [*map(record.grads.get, leaves)])

    def __reduce__(self) -> tuple[Any, ...]:
        calls = []
        for record in self.in_order:
            grads = {path: self.gradient(record, path) for path in record.values if record.grads}
            calls.append((record.module, record.number, record.values, grads, [*record.reduced]))
        return from_pickle, (1, tuple(self.selection), calls)


def from_pickle(version: int, selection: tuple[Any, ...], calls: list[tuple[Any, ...]]) -> Memory:
    """Pickles name this function, so it stays as it is. They hold plain data, and no outline."""
    memory = Memory(Selection(*selection))
    for module, number, values, grads, reduced in calls:
        record = Record(module, number)
        record.values, record.grads, record.reduced = values, grads, reduced
        record.grad_shapes = {path: (0, [path]) for path in grads}
        memory.add(record)
    return memory


def snapshot(
    value: Any, copy_leaf: Callable[[Tensor, str], Any], path: str, ancestors: Ancestors = ()
) -> Any:
    """`value` in new containers, with `copy_leaf(tensor, path)` at each leaf."""
    if isinstance(value, Tensor):
        return copy_leaf(value, path)
    if type(value) in SCALARS:
        return value
    contents = contents_of(value)
    if contents is None:
        return NotCaptured(type(value).__name__) if holds_tensors(value) else value
    ancestors = descend(value, path, ancestors)
    children = [
        snapshot(child, copy_leaf, join(path, key), ancestors)
        for key, child in zip(*contents, strict=True)
    ]
    return builder_for(value, contents)(children)


def holds_tensors(value: object) -> bool:
    return is_cache(value) or any(True for _ in hidden_tensors(value))
