"""A module's backward and grad hooks, and the two table entries that open and close each call."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from hookkit._backward.attach import compiled
from hookkit._backward.attach.open_call import OpenCall
from hookkit._backward.call import Hooked, ModuleNotes, hooked_for
from hookkit._backward.hooks import CallHooks, GradientHook
from hookkit._backward.inplace import second_names
from hookkit._backward.nodes import node_of
from hookkit._context.recomputation import may_repeat, runs_now
from hookkit._entries.adapters import ForwardAdapter, PreAdapter
from hookkit._entries.tables import WATCH_ID, HookGroup, Tables, group_in, tables_of
from hookkit._errors import checks_after_removal
from hookkit._stored import stored
from hookkit._torch.dynamo import eager_unless_inlined
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._torch.tables import FORWARD_HOOKS, is_being_exported, lock
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs


class _KwargsWithCall(dict[str, Any]):
    """Keyword arguments that carry a call's state from `enter` to `leave`.

    torch hands the forward hooks the very dict that the last pre-hook returned. So the state lives
    and dies with the call's own frame, through threads, recursion and exceptions.
    """

    __slots__ = ("call", "may_repeat", "watch")
    call: OpenCall
    may_repeat: bool
    watch: Watch | None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@stored
class Watch(HookGroup[GradientHook]):
    """Pickled modules name this class, its state, `enter` and `leave`, so they stay as they are."""

    key = WATCH_ID

    def __init__(self, hooks: Iterable[tuple[int, GradientHook]] = ()) -> None:
        self.by_id = OrderedDict(hooks)
        self.hooks = [*self.by_id.values()]
        """The same as a list, which Dynamo can read without guarding on the ids."""
        self._notes = ModuleNotes()
        self._hooked: weakref.ref[Hooked] | None = None
        # Made by the first call after a change. A call under way keeps those that it began with.
        self._call_hooks: CallHooks | None = None

    def add(self, key: int, hook: GradientHook, *, prepend: bool) -> None:
        self.by_id[key] = hook
        self.by_id.move_to_end(key, last=not prepend)
        self.hooks.insert(0 if prepend else len(self.hooks), hook)
        self._call_hooks = None

    def changed(self) -> None:
        self.hooks, self._call_hooks = [*self.by_id.values()], None

    def copy(self) -> Watch:
        return Watch(self.by_id.items())

    def __getstate__(self) -> dict[str, Any]:
        return {"hooks": [*self.by_id.items()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Watch.__init__(self, state["hooks"])

    def install(self, tables: Tables) -> None:
        if (
            group_in(tables.pre, WATCH_ID) is not self
            or group_in(tables.forward, WATCH_ID) is not self
        ):
            entries = PreAdapter(self.enter, merges=False), ForwardAdapter(self.leave)
            entries[0].is_ours = entries[1].is_ours = True
            tables.add(
                WATCH_ID, *entries, pre_kwargs=True, forward_kwargs=True, forward_always=True
            )

    def discard(self, key: int) -> None:
        if (hook := self.by_id.pop(key, None)) is not None:
            hook.function = self._call_hooks = None
            with suppress(ValueError):  # `add` was interrupted
                self.hooks.remove(hook)

    def uninstalled(self) -> None:
        checks_after_removal.extend(second_names.last_checks(self._notes))
        if self._hooked is not None and (hooked := self._hooked()) is not None:
            hooked.kept = self._hooked = None

    def likeness(self) -> object:
        """Equal for the same hooks, registered anew."""
        functions = [hook.function for hook in [*self.by_id.values()]]
        return [getattr(function, "__code__", type(function)) for function in functions]

    @eager_unless_inlined
    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """The last pre-hook."""
        # Under `no_grad` too: a reentrant checkpoint has gradients only when it is recomputed.
        is_traced = is_dynamo_compiling()
        present = self._present() if is_traced or may_repeat() else None
        if not is_grad_enabled() or (present is not None and not present.all):
            return None
        if present is not None and is_traced:
            return compiled.enter(module, present, args, kwargs)
        last = module.__dict__[FORWARD_HOOKS].get(WATCH_ID)
        if last is None or last.hook.__self__ is not self:
            self._complain_if_separated(module)
            return None
        if is_being_exported():
            self._complain(module, "are not part of a traced or exported program.")
            return None

        hooks = present or self._call_hooks or self._sort_hooks()
        if hooks.varies and (hooks := hooks.for_call(module)) is None:
            return None
        hooked = self._hooked and self._hooked()
        if hooked is None or hooked.kept is not module:
            hooked = hooked_for(module, self._notes)
            self._hooked = weakref.ref(hooked)
        new_kwargs = _KwargsWithCall(kwargs)
        new_kwargs.call = call = OpenCall()
        new_kwargs.watch, new_kwargs.may_repeat = self, present is not None
        if present is None:
            return call.enter(hooked, hooks, args, new_kwargs), new_kwargs
        with outside_dispatch_modes():  # a selective checkpoint must not count our views
            return call.enter(hooked, hooks, args, new_kwargs), new_kwargs

    @eager_unless_inlined
    def leave(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """The last forward hook. It also runs when `forward` has raised."""
        if is_dynamo_compiling():
            present = self._present()
            return compiled.leave(module, present, args, kwargs, output) if present.all else None
        if type(kwargs) is not _KwargsWithCall or kwargs.watch is not self:
            self._complain_if_missed(module, (args, kwargs), output)
            return None
        call, kwargs.watch = kwargs.call, None
        del kwargs.call  # a forward hook may have kept the dict
        if not kwargs.may_repeat:
            return call.leave(output, args, kwargs)
        with outside_dispatch_modes():
            return call.leave(output, args, kwargs)

    def _present(self) -> CallHooks:
        return CallHooks([hook for hook in [*self.hooks] if runs_now(hook)])

    def _sort_hooks(self) -> CallHooks:
        with lock:
            self._call_hooks = hooks = CallHooks(self.hooks)
        return hooks

    def _complain(self, module: nn.Module, problem: str) -> None:
        if self.by_id and CallHooks([*self.hooks]).for_call(module) is not None:
            hooked_for(module, self._notes).complain(problem)

    def _complain_if_separated(self, module: nn.Module) -> None:
        with lock:  # so that a registration half done in another thread raises no alarm
            tables = tables_of(module)
            if any(group_in(table, WATCH_ID) is not self for table in (tables.pre, tables.forward)):
                self._complain(
                    module,
                    "do not run: its hook tables were cleared in part, or copied one hook at a "
                    "time as quantization does. Register them again.",
                )

    def _complain_if_missed(self, module: nn.Module, inputs: object, output: object) -> None:
        if is_grad_enabled():
            self._complain_if_separated(module)
        elif not torch.is_inference_mode_enabled():
            computed = {id(tensor) for _, tensor in leaves(output) if node_of(tensor) is not None}
            if computed and computed - {id(tensor) for _, tensor in leaves(inputs)}:
                self._complain(
                    module,
                    "miss a call that began under no_grad and still built a graph. Call it with "
                    "gradients enabled.",
                )
