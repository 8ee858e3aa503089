"""Finding out whether other hooks and tools change the model's values.

One that does would be given a batch of many cells, where its author expects one. A patch of row 0
then reaches only the first cell. That may matter for a few cells, which no spot check would find.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from hookkit._calls.account import Tap
from hookkit._calls.tool import Call, Target, Tool
from hookkit._listing import list_hooks
from hookkit._torch.tables import has_global_forward_hooks
from hookkit._torch.tensors import write_detector
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs


class Neighbours:
    """A tool says whether it edits. Of a hook, we compare the values before it and after it."""

    def __init__(self, model: nn.Module) -> None:
        self._may_edit = has_global_forward_hooks()
        modules, hooked = dict(model.named_modules()), {}
        for name, kind, hook, _ in list_hooks(model):
            if isinstance(hook, Tap):
                self._may_edit |= hook.account.tool.edits
            elif kind in ("forward_pre", "forward"):
                hooked[name] = modules[name]
            else:
                self._may_edit |= kind == "around"
        self._before = _Before(hooked, {})
        self._after = _After(hooked, self._before.seen)
        self.tools: list[Tool[None]] = [self._before, self._after] if hooked else []

    @property
    def may_edit(self) -> bool:
        return self._may_edit or self._after.has_seen_an_edit


class _Side(Tool[None]):
    name = "sweep"

    def __init__(
        self, modules: dict[str, nn.Module], seen: dict[str, tuple[Any, Callable[[], bool]]]
    ) -> None:
        self._modules, self.seen = modules, seen

    def targets(self) -> Iterator[Target]:
        return (Target(name, module, inputs=True) for name, module in self._modules.items())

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
