"""Where an observer's values go: the interface, and the store in memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from hookkit._errors import UsageError
from hookkit._stored import stored
from hookkit._text import module_label
from hookkit._torch.transforms import is_wrapper, usable_here
from hookkit._tree.copies import snapshot
from hookkit._tree.state import is_numpy
from hookkit._tree.walk import Outline, all_paths, fill, map_leaves
from hookkit.tools._numbers.plain import wait_for
from hookkit.tools._records.captures import Record, Records, Selection
from hookkit.tools._runtime.passes import Outcome

Reduce = Callable[[Tensor, str], Any]
"""Gives what to keep of the tensor at a path. The result may share the model's memory."""


def detached(tensor: Tensor, path: str) -> Tensor:
    """The `Reduce` that keeps all."""
    return tensor.detach() if tensor.requires_grad else tensor


def reduced(reduce: Reduce, tensor: Tensor, path: str) -> Any:
    """What to keep of a tensor, ready to be copied."""
    kept = reduce(tensor, path)
    # `tensor.to("cpu", non_blocking=True)` returns before its numbers have arrived.
    if not tensor.is_cpu and _is_partly_on_cpu(kept):
        wait_for(tensor.device)
    return kept


def _is_partly_on_cpu(value: Any) -> bool:
    parts = (part for _, part in all_paths(value, ""))
    return any(part.is_cpu if isinstance(part, Tensor) else is_numpy(part) for part in parts)


def refuse_kept(verb: str, module: str, item: object, path: str) -> NoReturn:
    """Raise for a result of `keep` that cannot be kept, as a placeholder would lose it."""
    raise UsageError(
        f"capture: keep returned a {type(item).__name__} for {path!r} of {module_label(module)!r}, "
        f"which cannot be {verb}. Return tensors, NumPy arrays, numbers or text, or containers of "
        "those."
    )


class Store(Protocol):
    """What an `Observer` hands its values to. It may keep copies, files or only statistics."""

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        """Take a value now, since the model may write into it later."""

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        """Note the structure that a value's gradients go into, and the paths of its leaves."""

    def finish(self, record: Record) -> None:
        """The call has given all of its values."""

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        """Take the gradient of one leaf. `run` is the number of the backward pass."""

    def withhold(self, record: Record, phase: str, path: str, reason: str) -> None:
        """What was or will be put for this phase and path is wrong, for this reason."""


class Recording(Records):
    """Records that are being made. They keep count of the model's passes.

    What a failed pass has left stays readable, for whoever caught the error to look at. It is
    dropped as the next pass begins, so that all modules go on to hold the same passes.
    """

    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        self.lock = threading.RLock()
        self.next_pass = 0
        self._pending: dict[int, Outcome] = {}
        """The passes that have ended since the latest began, and whose end is not yet final."""

    def settle_pass(self, number: int, *, is_whole: bool) -> None:
        """Make the end of a pass final: keep its calls if it `is_whole`, or else drop them."""
        if is_whole:
            self.unfinished.pop(number, None)
        else:
            self.drop([number])

    def begin_pass(self) -> int:
        with self.lock:
            while self._pending:
                number, outcome = self._pending.popitem()
                self.passes += outcome == "interrupted"
                self.settle_pass(number, is_whole=outcome == "returned")
            self.next_pass += 1
            return self.next_pass - 1

    def end_pass(self, number: int, outcome: Outcome) -> None:
        """Count a pass. One that Ctrl-C ended counts only if the program goes on to another."""
        with self.lock:
            self.passes += outcome != "interrupted"
            if outcome == "returned" and not self.selection.has_grads:
                self.settle_pass(number, is_whole=True)
            else:  # with gradients, it is not whole before its backward pass has run
                self._pending[number] = outcome

    def close(self, error: BaseException | None) -> None:
        with self.lock:
            self.is_recording = False
            while self._pending:
                number, outcome = self._pending.popitem()
                if error is not None:
                    self.passes -= outcome != "interrupted"
                elif outcome == "returned":
                    self.settle_pass(number, is_whole=True)
                elif outcome == "raised":
                    self.count_failed_pass(number)

    def count_failed_pass(self, number: int) -> None:
        """Note a pass whose error the program caught. It counts, so a resumed run goes past it."""

    def withhold(self, record: Record, phase: str, path: str, reason: str) -> None:
        record.withhold(phase, path, reason)


class Memory(Recording):
    """The store that keeps copies in memory, on each tensor's own device or on `device`."""

    def __init__(self, selection: Selection, device: torch.device | None = None) -> None:
        super().__init__(selection)
        self._device = device
        self._has_wrappers = False
        """Whether a copy was made under `torch.func`, whose tensors die with their transform."""

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        if reduce is detached and type(value) is Tensor:  # most values
            record.values[path] = self._copy(value.detach() if value.requires_grad else value, path)
        elif isinstance(value, Tensor):
            record.values[path] = self._kept(record, reduce, value, path)
        else:
            record.values[path] = snapshot(value, path, partial(self._kept, record, reduce))

    def _kept(self, record: Record, reduce: Reduce, tensor: Tensor, path: str) -> Any:
        kept = reduced(reduce, tensor, path)
        if isinstance(kept, Tensor):
            return self._copy(kept, path)
        return snapshot(kept, path, self._copy, partial(refuse_kept, "copied", record.module))

    def _copy(self, tensor: Tensor, path: str) -> Tensor:
        copy = tensor.clone() if self._device is None else tensor.to(self._device, copy=True)
        if is_wrapper(copy):
            self._has_wrappers = True
        return copy

    def _usable(self, value: Any) -> Any:
        """`value` without the wrappers of `torch.func` transforms that have ended.

        This waits until a read, since the transformed function may itself read the capture.
        """
        return map_leaves(usable_here, value) if self._has_wrappers else value

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        record.grad_shapes = {**record.grad_shapes, path: (outline, leaves)}

    def finish(self, record: Record) -> None:
        with self.lock:
            self.add(record)

    def can_reuse_reads(self) -> bool:
        return not self._has_wrappers

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        record.add_grad(leaf, self._kept(record, reduce, grad, leaf), run)

    def value(self, record: Record, path: str) -> Any:
        return self._usable(record.values[path])

    def gradient(self, record: Record, path: str) -> Any:
        outline, leaves = record.grad_shapes[path]
        return self._usable(fill(outline, [*map(record.grads.get, leaves)]))

    def __reduce__(self) -> tuple[Any, ...]:
        calls = []
        for record in self.in_order:
            grads = {path: self.gradient(record, path) for path in record.values if record.grads}
            values = self._usable(record.values)
            extras = [*record.reduced], dict(record.withheld)
            calls.append((record.module, record.number, values, grads, *extras))
        return from_pickle, (3, tuple(self.selection), calls, self.passes)


@stored
def from_pickle(
    version: int, selection: tuple[Any, ...], calls: list[tuple[Any, ...]], passes: int = 0
) -> Memory:
    """Unpickle a `Memory` from the plain data that its `__reduce__` gave, in any release."""
    memory = Memory(Selection(*selection))
    for module, number, values, grads, not_tensors, *withheld in calls:
        record = Record(module, number)
        record.values, record.grads, record.reduced = values, grads, not_tensors
        record.grad_shapes = {path: (0, [path]) for path in grads}
        record.withheld = dict(*withheld)  # since version 2
        memory.add(record)
    memory.passes = passes if version > 1 else memory.fewest_calls()
    return memory
