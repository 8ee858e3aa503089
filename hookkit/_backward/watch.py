"""A module's backward and grad hooks, and the two table entries that open and close each call.

Pickled modules name these classes and their attributes, so both stay as they are.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from hookkit import _torch
from hookkit._adapters import Entry
from hookkit._backward import compiled
from hookkit._backward.crossing import Crossing
from hookkit._backward.hooks import GradientHook, Plan
from hookkit._errors import name_of, warn
from hookkit._tables import WATCH_ID, Tables, lock, tables_of
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs


class Watch:
    """The backward and grad hooks of one module."""

    def __init__(self, hooks: dict[int, GradientHook]) -> None:
        self._complaints: set[str] = set()
        self._set(hooks)

    def _set(self, hooks: dict[int, GradientHook]) -> None:
        # Replaced and never changed, so that a call under way keeps the ones it began with.
        self.hooks = hooks
        self.plan = Plan((hook, hook.function) for hook in hooks.values())

    def __getstate__(self) -> dict[str, Any]:
        return {"hooks": [*self.hooks.items()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Watch.__init__(self, dict(state["hooks"]))

    @staticmethod
    def of(tables: Tables) -> Watch | None:
        entry = tables.pre.get(WATCH_ID) or tables.forward.get(WATCH_ID)
        return None if entry is None else entry.watch

    def install(self, tables: Tables) -> None:
        tables.add_forward_hook(WATCH_ID, Exit(self), kwargs=True, always=True, prepend=False)
        tables.add_pre_hook(WATCH_ID, Entrance(self), kwargs=True, prepend=False)

    def add(self, key: int, hook: GradientHook, *, prepend: bool) -> None:
        self._set({key: hook} | self.hooks if prepend else self.hooks | {key: hook})

    def remove(self, key: int, tables: Tables) -> None:
        if key in self.hooks:
            self.hooks[key].removed = True
            self._set({other: hook for other, hook in self.hooks.items() if other != key})
            if not self.hooks:
                tables.discard(WATCH_ID)

    def complain(self, module: nn.Module, problem: str) -> None:
        """Warn of each problem once."""
        if self.hooks and problem not in self._complaints:
            self._complaints.add(problem)
            warn(f"The backward and grad hooks on {name_of(module)} {problem}")

    def complain_if_separated(self, module: nn.Module) -> None:
        with lock:  # so that a registration half done in another thread raises no alarm
            tables = tables_of(module)
            entries = tables.pre.get(WATCH_ID), tables.forward.get(WATCH_ID)
            if not all(entry is not None and entry.watch is self for entry in entries):
                self.complain(
                    module,
                    "do not run: its hook tables were cleared in part, or copied one hook at a "
                    "time as quantization does. Register them again.",
                )


class _Carrier(dict[str, Any]):
    """Keyword arguments that carry a call's state from its entrance to its exit.

    torch hands the forward hooks the very dict that the last pre-hook returned. So the state lives
    and dies with the call's own frame, through threads, recursion and exceptions.
    """

    __slots__ = ("crossing", "watch")
    crossing: Crossing
    watch: Watch | None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Entrance(Entry):
    """The last pre-hook."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    @_torch.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        watch = self.watch
        plan = watch.plan
        if not torch.is_grad_enabled():
            return None
        if is_dynamo_compiling():
            return compiled.enter(module, plan, args, kwargs or {})
        partner = module.__dict__[_torch.FORWARD_HOOKS].get(WATCH_ID)
        if kwargs is None or partner is None or partner.watch is not watch:
            watch.complain_if_separated(module)
            return None
        if _torch.is_being_exported():
            watch.complain(module, "are not part of a traced or exported program.")
            return None
        crossing = Crossing(
            module, plan.for_one_call() if plan.records else plan, partial(watch.complain, module)
        )
        with _torch.without_torch_function():
            args, kwargs = crossing.enter(args, kwargs)
        carrier = _Carrier(kwargs)
        carrier.crossing, carrier.watch = crossing, watch
        return args, carrier


class Exit(Entry):
    """The last forward hook. It also runs when `forward` has raised."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    @_torch.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, kwargs: Any, output: Any = ...) -> Any:
        if is_dynamo_compiling():
            return compiled.leave(module, self.watch.plan, args, kwargs, output)
        if output is ...:  # called in the short form, so `kwargs` is the output
            kwargs, output = _torch.kwargs_of_current_call(), kwargs
        if type(kwargs) is not _Carrier or kwargs.watch is not self.watch:
            self._complain_if_missed(module, (args, kwargs), output)
            return None
        crossing = kwargs.crossing
        del kwargs.crossing  # a forward hook may have kept the dict
        kwargs.watch = None
        with _torch.without_torch_function():
            return crossing.leave(output)

    def _complain_if_missed(self, module: nn.Module, inputs: object, output: object) -> None:
        if torch.is_grad_enabled():
            self.watch.complain_if_separated(module)
        elif not torch.is_inference_mode_enabled():
            computed = {id(tensor) for _, tensor in leaves(output) if tensor.grad_fn is not None}
            if computed and computed - {id(tensor) for _, tensor in leaves(inputs)}:
                self.watch.complain(
                    module,
                    "miss a call that began under no_grad and still built a graph. Call it with "
                    "gradients enabled.",
                )
