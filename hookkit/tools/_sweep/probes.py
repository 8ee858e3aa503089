"""Finding the metrics, hooks and models for which a sweep's shortcuts are unsafe.

Each of these faults may spoil only a few cells, which checking a sample of cells would not find.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._listing import list_hooks
from hookkit._torch.tables import has_global_forward_hooks
from hookkit._torch.tensors import write_detector
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._runtime.tool import Call, Tap, Tool
from hookkit.tools._sweep.calls import Mode


class MetricReads(Mode):
    """Notes the tensors that a metric uses which do not come from `output`.

    Labels are the same tensors after each call of the model. What a hook or a module kept is not.
    """

    def __init__(self, output: Any) -> None:
        super().__init__()
        # Each tensor is held, so that no other can get its id.
        self._known = {id(tensor): tensor for _, tensor in leaves(output)}
        self._others: dict[int, tuple[Tensor, Callable[[], bool]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in leaves((args, kwargs)):
            if id(tensor) not in self._known:
                self._known[id(tensor)] = tensor
                self._others[id(tensor)] = tensor, write_detector([tensor])
        result = func(*args, **(kwargs or {}))
        self._known.update((id(tensor), tensor) for _, tensor in leaves(result))
        return result

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        self._known.clear()

    def are_as_in(self, earlier: MetricReads) -> bool:
        """Whether the metric read the same other tensors as in `earlier`, none changed since."""
        was_written = any(detect() for _, detect in earlier._others.values())
        return self._others.keys() == earlier._others.keys() and not was_written


_CONVERSION_NAMES = (
    "item tolist numpy __array__ __bool__ __int__ __index__ __float__ __format__ __repr__"
)
_TO_PYTHON = {getattr(Tensor, name) for name in _CONVERSION_NAMES.split()}


class OtherHooks:
    """Finds out whether the model's other hooks and tools can be given a batch of many cells.

    Their authors expect the user's own batch. A patch of row 0 would reach only the first cell. A
    number that a hook takes from row 0 would be the first cell's, and could reach the metric
    unnoticed. So any edit, and any conversion to a Python value, rules out batches.

    A tool says whether it edits. For a hook, `tools` compare the values before it and after it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._may_edit = has_global_forward_hooks()
        modules, hooked = dict(model.named_modules()), {}
        for name, kind, hook, _ in list_hooks(model):
            if isinstance(hook, Tap):
                self._may_edit |= hook.tool.edits
            elif kind in ("forward_pre", "forward"):
                hooked[name] = modules[name]
            else:
                self._may_edit |= kind == "around"
        self._before = _Before(hooked, {})
        self._after = _After(hooked, self._before.seen)
        self.tools: list[Tool[None]] = [self._before, self._after] if hooked else []
        self.conversions = _Conversions(self._before.seen)

    @property
    def allow_batches(self) -> bool:
        return not (self._may_edit or self._after.has_seen_an_edit or self.conversions.has_seen_one)


class _Conversions(Mode):
    """Notices a hook that turns a tensor into a Python value. `seen` is empty outside hooks."""

    def __init__(self, seen: Sized) -> None:
        super().__init__()
        self._seen, self.has_seen_one = seen, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_one |= len(self._seen) > 0 and func in _TO_PYTHON
        return func(*args, **(kwargs or {}))


class _Side(Tool[None]):
    """One of two tools that stand before and after a module's hooks, and share `seen`."""

    name = "sweep"

    def __init__(
        self, modules: dict[str, nn.Module], seen: dict[str, tuple[Any, Callable[[], bool]]]
    ) -> None:
        self._modules, self.seen = modules, seen

    def taps(self) -> Iterator[Tap]:
        return (Tap(name, module, inputs=True) for name, module in self._modules.items())

    def on_inputs(self, call: Call[None], args: Args, kwargs: Kwargs) -> None:
        self.on_output(call, (args, kwargs))


class _Before(_Side):
    edits = True  # which puts it before all hooks

    def on_output(self, call: Call[None], output: Any) -> None:
        tensors = [tensor for _, tensor in leaves(output)]
        self.seen[call.name] = tensors, write_detector(tensors)


class _After(_Side):
    has_seen_an_edit = False

    def on_output(self, call: Call[None], output: Any) -> None:
        tensors, was_written = self.seen.pop(call.name, ([], bool))
        is_same = [*map(id, tensors)] == [id(tensor) for _, tensor in leaves(output)]
        self.has_seen_an_edit |= not is_same or was_written()


_CHOICE_NAMES = "topk", "argmax", "max", "sort", "argsort"
_CHOICES = {getattr(owner, name) for owner in (torch, Tensor) for name in _CHOICE_NAMES}


class RoutingProbe(Mode):
    """Notices a choice among scores, as in `topk`. If it `forces`, all rows make the same choice.

    In a mixture of experts with one capacity for the whole batch, rows affect each other only when
    an expert is full. Sending every token to the same expert makes that happen at once.
    """

    def __init__(self, *, forces: bool) -> None:
        super().__init__()
        self._forces, self.has_seen_one = forces, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func in _CHOICES and args and args[0].is_floating_point() and args[0].dim() > 1):
            return result
        if isinstance(result, Tensor) and result.is_floating_point():  # a maximum, and no choice
            return result
        self.has_seen_one, scores = True, args[0]
        if not self._forces:
            return result
        falling = torch.linspace(1, 0.5, scores.shape[-1], dtype=scores.dtype, device=scores.device)
        return func(falling.expand_as(scores), *args[1:], **(kwargs or {}))
