"""Recording the values and gradients that pass through modules."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from hookkit import _torch
from hookkit._errors import UsageError, warn
from hookkit._text import module_label
from hookkit._tree.containers import contents_of
from hookkit._tree.walk import Leaves, is_under, outline_of
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools import _paths as paths
from hookkit.tools._block import Block
from hookkit.tools._records import Capture, Record, Records
from hookkit.tools._replay import Replays
from hookkit.tools._select import Where, select
from hookkit.tools._snapshot import holds_tensors, snapshot
from hookkit.tools._storage.writer import Writer
from hookkit.tools._stores import Memory, Reduce, Store, in_memory


def capture(
    model: nn.Module,
    *where: Where,
    at: str | Sequence[str] = "output",
    grads: bool = False,
    keep: Callable[[Tensor], Any] | None = None,
    device: torch.device | str | int | None = None,
    detach: bool = True,
    stop: bool = False,
    to: str | os.PathLike[str] | None = None,
) -> AbstractContextManager[Capture, Any]:
    """Within a `with` block, record a copy of what passes through each selected module.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
        at: A path, such as `output.0` or `input.x`. A list of paths gives `{path: value}`.
        grads: Also record what a grad hook sees, even on a frozen model. Run backward inside the
            block.
        keep: Reduces each tensor and gradient before it is copied.
        device: Where the copies go. By default, each stays on its device.
        detach: With `False`, the copies stay in the graph, for feature losses.
        stop: End the forward pass and the block as soon as each selected module has run.
        to: A folder to stream to, which [`load`][hookkit.load] opens. Needs the `disk` extra.
    """
    if stop and grads:
        raise UsageError(
            "stop=True ends the pass before there is a loss, so it excludes grads=True."
        )
    if to is not None and not detach:
        raise UsageError("Values on disk cannot stay in the graph, so to= excludes detach=False.")
    if keep is not None and not callable(keep):
        raise UsageError(f"keep must be a function of a tensor, but got {keep!r}.")
    at = list(at) if isinstance(at, list | tuple) else at
    modules = select(model, *where)
    target = None if device is None else torch.device(device)
    store = Memory(target) if to is None else Writer(to)
    return _Capturing(modules, at, store, keep, grads=grads, detach=detach, stop=stop)


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _Stop(BaseException):
    """Ends the forward pass. It is no `Exception`, which the model might catch."""


class _Capturing(Block[Record]):
    tool = "capture"

    def __init__(
        self,
        modules: dict[str, nn.Module],
        at: str | Sequence[str],
        store: Store,
        keep: Reduce | None,
        *,
        grads: bool,
        detach: bool,
        stop: bool,
    ) -> None:
        super().__init__(modules)
        every_path: list[Any] = at if isinstance(at, list) and at else [at]
        self._inputs = tuple(path for path in every_path if paths.is_input(path))
        self._outputs = tuple(path for path in every_path if path not in self._inputs)
        self.reads_inputs = bool(self._inputs)
        self._at, self._store, self._keep = at, store, keep
        self._grads, self._detach, self._stops = grads, detach, stop
        options = at, store, keep, grads, detach
        self._is_plain = options == ("output", Memory(None), None, False, True)
        self._replays: Replays[int] = Replays()
        self._awaiting_grads: dict[tuple[str, int], Record] = {}
        self._embeddings: set[nn.Module] = set()

    def __enter__(self) -> Capture:
        self.enter()
        self._signal = _Stop()
        self._records = Records(self._at, has_grads=self._grads)
        try:
            self._store.open(self._records)
        except BaseException:
            self.stop()
            raise
        return Capture(self._records)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.stop()
        del self._records  # graphs may hold this block, and with `detach=False` records hold graphs
        self._store.close(complete=kind is None or kind is _Stop)
        super().__exit__(kind, error, traceback)
        if error is not self._signal:
            return False
        self._signal.__traceback__ = None  # it holds the frames of the forward pass
        return True

    def stop(self) -> None:
        super().stop()
        self._embeddings.clear()
        self._awaiting_grads.clear()

    def install(self, name: str, module: nn.Module) -> None:
        self.follow_calls(name, module)
        if self._grads and self._inputs:
            self.add_gradient_hook(name, module, self._grad_hook, "input", *self._inputs)
        if self._grads and self._outputs:
            self.add_gradient_hook(name, module, self._grad_hook, "output", *self._outputs)
            self._thaw_embeddings(module)

    def _thaw_embeddings(self, module: nn.Module) -> None:
        """With integer inputs and frozen weights, the graph inside a call has to start here."""
        for child in module.modules():
            is_frozen = isinstance(child, nn.Embedding) and not child.weight.requires_grad
            if is_frozen and child is not module and child not in self._embeddings:
                self._embeddings.add(child)
                self.add_gradient_hook("", child, lambda name: None, "output", "output")

    def begin(self, name: str) -> Record | None:
        if not self._grads:
            is_call = _torch.backward_pass_id() == -1
            return Record(name, next(self.counters[name])) if is_call else None
        # Under reentrant checkpointing, only the recomputation has a graph.
        number = self._replays.call(self, name, self.count)
        if number is None:
            return None
        return self._awaiting_grads.setdefault((name, number), Record(name, number))

    def on_inputs(
        self, name: str, call: Record, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        if self._replays.current is None:
            for path in self._inputs:
                self._take(call, path, paths.named_arguments(module, args, kwargs, path))

    def on_output(self, name: str, call: Record, output: Any) -> None:
        if self._is_plain and type(output) is Tensor:  # most calls, at half the cost
            value = output.detach() if output.requires_grad else output
            call.values["output"] = in_memory(value.clone())
        elif self._is_plain and isinstance(output, (tuple, dict)):
            call.values["output"] = in_memory(snapshot(output, _detached_copy, "output"))
        elif self._replays.current is not None:
            return
        else:
            for path in self._outputs:
                self._take(call, path, output)
            self._store.add_call(call)
        self._records.add(call)
        if self._stops and len(self._records.by_module) == len(self.modules):
            raise self._signal

    def _take(self, record: Record, path: str, root: Any) -> None:
        value = paths.value_at(root, path, record.module)
        record.values[path] = self._store.put(value, self._reduce, path)
        if self._grads:
            found: Leaves = []
            outline = outline_of(value, path, found)
            record.grad_shapes[path] = self._store.grad_shape(outline, [p for p, _ in found])
        if record.number == 0 and not (self._detach and isinstance(value, Tensor)):
            self._warn_of_surprises(record.module, path, value)

    def _reduce(self, tensor: Tensor) -> Any:
        tensor = tensor.detach() if self._detach else tensor
        if self._keep is None:
            return tensor
        kept = self._keep(tensor)
        if kept is None:
            raise UsageError("capture: keep returned None. Return the part of the tensor to keep.")
        return kept

    def _grad_hook(self, name: str) -> AnyHook | None:
        record = self.current(name)
        return None if record is None else partial(self._on_grad, (name, record.number))

    def _on_grad(self, call: tuple[str, int], module: nn.Module, path: str, grad: Tensor) -> None:
        record = self._awaiting_grads.get(call)
        if record is not None and is_under(path, (*self._inputs, *self._outputs)):
            stored = self._store.put(grad, self._reduce, path)
            record.add_grad(path, stored, _torch.backward_pass_id())
            self._store.add_grad(record, path)

    def _warn_of_surprises(self, name: str, path: str, value: Any) -> None:
        subject = f"capture: {path!r} of {module_label(name)!r}"
        if not (self._detach or _torch.forward_ad_enabled() or torch.is_inference_mode_enabled()):
            warn(
                f"{subject} has no graph for detach=False to keep, because it runs inside an "
                "autograd Function. For checkpointing, pass use_reentrant=False."
            )
        is_known = isinstance(value, Tensor | tuple | dict | None) or contents_of(value)
        if not is_known and holds_tensors(value):
            warn(
                f"{subject} is a {type(value).__name__}, which hookkit does not look into, so it "
                "was not copied. Capture its tensors elsewhere, or call hookkit.register_container."
            )
