"""A module's backward and grad hooks, and the two table entries that open and close each call."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from hookkit import _torch
from hookkit._adapters import ForwardAdapter, PreAdapter
from hookkit._backward import compiled, shortcut
from hookkit._backward.call import Call
from hookkit._backward.crossing import Crossing, nodes_of_arguments
from hookkit._backward.hooks import GradientHook, Plan
from hookkit._errors import name_of, warn
from hookkit._tables import WATCH_ID, Tables, lock, tables_of, watch_in
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs


class _Carrier(dict[str, Any]):
    """Keyword arguments that carry a call's state from `enter` to `leave`.

    torch hands the forward hooks the very dict that the last pre-hook returned. So the state lives
    and dies with the call's own frame, through threads, recursion and exceptions.
    """

    __slots__ = ("leave", "watch")
    leave: shortcut.Leave
    watch: Watch | None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Watch:
    """Pickled modules name this class, its state, `enter` and `leave`, so they stay as they are."""

    def __init__(self, hooks: Iterable[tuple[int, GradientHook]] = ()) -> None:
        self.by_id = dict(hooks)
        self.hooks = [*self.by_id.values()]
        # Made by the first call after a change. A call under way keeps the one it began with.
        self._plan: Plan | None = None
        self._complaints: set[str] = set()

    def _items(self) -> list[tuple[int, GradientHook]]:
        ids = {hook: key for key, hook in self.by_id.items()}
        return [(ids[hook], hook) for hook in self.hooks]

    def copy(self) -> Watch:
        """The same hooks, in a list of their own."""
        return Watch(self._items())

    def __getstate__(self) -> dict[str, Any]:
        return {"hooks": self._items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Watch.__init__(self, state["hooks"])

    def install(self, tables: Tables) -> None:
        last = ForwardAdapter(self.leave)
        tables.add_forward_hook(WATCH_ID, last, kwargs=True, always=True, prepend=False)
        first = PreAdapter(self.enter, merges=False)
        tables.add_pre_hook(WATCH_ID, first, kwargs=True, prepend=False)

    def add(self, key: int, hook: GradientHook, *, prepend: bool) -> None:
        self.by_id[key] = hook
        self.hooks.insert(0 if prepend else len(self.hooks), hook)
        self._plan = None

    def remove(self, key: int) -> None:
        if (hook := self.by_id.pop(key, None)) is not None:
            hook.removed = True
            self.hooks.remove(hook)
            self._plan = None

    @_torch.eager_unless_inlined
    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """The last pre-hook."""
        if not torch.is_grad_enabled():
            return None
        if is_dynamo_compiling():
            return compiled.enter(module, self._new_plan(), args, kwargs)
        if watch_in(module.__dict__[_torch.FORWARD_HOOKS]) is not self:
            self._complain_if_separated(module)
            return None
        if _torch.is_being_exported():
            self._complain(module, "are not part of a traced or exported program.")
            return None

        plan = self._plan or self._renew_plan()
        leave: shortcut.Leave
        if plan.only_totals:
            older, start = nodes_of_arguments(args, kwargs), _torch.next_node_number()
            leave = partial(shortcut.leave_with_totals, module, plan, self._complain, older, start)
        elif plan.only_backward and shortcut.takes_one_tensor(args, kwargs):
            args, leave = shortcut.enter_whole(Call(module, plan), self._complain, args[0])
        else:
            call = Call(module, plan.for_one_call() if plan.records else plan)
            crossing = Crossing(call, self._complain)
            (args, kwargs), leave = crossing.enter(args, kwargs), crossing.leave
        carrier = _Carrier(kwargs)
        carrier.leave, carrier.watch = leave, self
        return args, carrier

    @_torch.eager_unless_inlined
    def leave(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """The last forward hook. It also runs when `forward` has raised."""
        if is_dynamo_compiling():
            return compiled.leave(module, self._new_plan(), args, kwargs, output)
        if type(kwargs) is not _Carrier or kwargs.watch is not self:
            self._complain_if_missed(module, (args, kwargs), output)
            return None
        leave, kwargs.watch = kwargs.leave, None
        del kwargs.leave  # a forward hook may have kept the dict
        return leave(output)

    def _new_plan(self) -> Plan:
        return Plan([(hook, hook.function) for hook in self.hooks])

    def _renew_plan(self) -> Plan:
        with lock:
            self._plan = plan = self._new_plan()
        return plan

    def _complain(self, module: nn.Module, problem: str) -> None:
        """Warn of each problem once."""
        if self.hooks and problem not in self._complaints:
            self._complaints.add(problem)
            warn(f"The backward and grad hooks on {name_of(module)} {problem}")

    def _complain_if_separated(self, module: nn.Module) -> None:
        with lock:  # so that a registration half done in another thread raises no alarm
            tables = tables_of(module)
            if watch_in(tables.pre) is not self or watch_in(tables.forward) is not self:
                self._complain(
                    module,
                    "do not run: its hook tables were cleared in part, or copied one hook at a "
                    "time as quantization does. Register them again.",
                )

    def _complain_if_missed(self, module: nn.Module, inputs: object, output: object) -> None:
        if torch.is_grad_enabled():
            self._complain_if_separated(module)
        elif not torch.is_inference_mode_enabled():
            computed = {id(tensor) for _, tensor in leaves(output) if tensor.grad_fn is not None}
            if computed and computed - {id(tensor) for _, tensor in leaves(inputs)}:
                self._complain(
                    module,
                    "miss a call that began under no_grad and still built a graph. Call it with "
                    "gradients enabled.",
                )
