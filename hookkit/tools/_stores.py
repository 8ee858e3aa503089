"""Where a capture's values go: the interface, and the store in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hookkit._tree.walk import Outline, fill
from hookkit.tools._records import GradShape, Record, Records, Stored
from hookkit.tools._snapshot import snapshot

Reduce = Callable[[Tensor], Any]


class Store(Protocol):
    """`put` copies one value. `add_call` and `add_grad` then say where in the record it is."""

    def open(self, records: Records) -> None: ...
    def put(self, value: Any, reduce: Reduce, path: str) -> Stored: ...
    def grad_shape(self, outline: Outline, paths: list[str]) -> GradShape: ...
    def add_call(self, record: Record) -> None: ...
    def add_grad(self, record: Record, path: str) -> None: ...
    def close(self, *, complete: bool) -> None: ...


def in_memory(value: Any) -> Stored:
    return lambda: value


@dataclass
class Memory:
    device: torch.device | None

    def put(self, value: Any, reduce: Reduce, path: str) -> Stored:
        if isinstance(value, Tensor):
            kept = reduce(value)
            copy = self._copy(kept) if type(kept) is Tensor else snapshot(kept, self._copy, path)
        else:
            copy = snapshot(value, lambda leaf: self.put(leaf, reduce, path)(), path)
        return in_memory(copy)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self.device is None else tensor.to(self.device, copy=True)

    def grad_shape(self, outline: Outline, paths: list[str]) -> GradShape:
        def shape(grads: Mapping[str, Stored]) -> Any:
            return fill(outline, [grads[path]() if path in grads else None for path in paths])

        return shape

    def open(self, records: Records) -> None:
        pass

    def add_call(self, record: Record) -> None:
        pass

    def add_grad(self, record: Record, path: str) -> None:
        pass

    def close(self, *, complete: bool) -> None:
        pass
