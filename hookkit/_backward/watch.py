"""A module's backward and grad hooks, and the pre-hook and forward hook that serve them all.

Gradient hooks are not in torch's table of backward hooks. A module that has any gets one `Watch`,
which holds them, and whose methods `enter` and `leave` are its last pre-hook and last forward hook.
They hand each call to an `Attacher`, or to `attach.compiled` while Dynamo is tracing.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from hookkit._backward.attach import compiled
from hookkit._backward.attach.attacher import Attacher
from hookkit._backward.call import ModuleNotes, ModuleRef, module_ref_for
from hookkit._backward.hooks import GradientHook, HookSet
from hookkit._backward.inplace import alias_checks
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


class _KwargsWithState(dict[str, Any]):
    """Keyword arguments that carry a call's `Attacher` from `Watch.enter` to `Watch.leave`.

    torch hands the forward hooks the very dict that the last pre-hook returned. So the state lives
    and dies with the call's own frame, and needs no stack that threads, recursion or an exception
    could put out of step. See `_call_impl` in

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py
    """

    __slots__ = ("attacher", "may_repeat", "watch")
    attacher: Attacher
    may_repeat: bool
    watch: Watch | None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@stored
class Watch(HookGroup[GradientHook]):
    """All the backward and grad hooks of one module, and the two torch hooks that attach them.

    Pickled modules name this file and class, its state, `enter` and `leave`: keep those names.
    """

    key = WATCH_ID

    def __init__(self, hooks: Iterable[tuple[int, GradientHook]] = ()) -> None:
        self.by_id = OrderedDict(hooks)
        self.hooks = [*self.by_id.values()]
        """The same as a list, which Dynamo can read without guarding on the ids."""
        self._notes = ModuleNotes()
        self._module_ref: weakref.ref[ModuleRef] | None = None
        # Made by the first call after a change. A call under way keeps those that it began with.
        self._hook_set: HookSet | None = None

    def add(self, key: int, hook: GradientHook, *, prepend: bool) -> None:
        self.by_id[key] = hook
        self.by_id.move_to_end(key, last=not prepend)
        self.hooks.insert(0 if prepend else len(self.hooks), hook)
        self._hook_set = None

    def changed(self) -> None:
        self.hooks, self._hook_set = [*self.by_id.values()], None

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
            hook.function = self._hook_set = None
            with suppress(ValueError):  # `add` was interrupted
                self.hooks.remove(hook)

    def uninstalled(self) -> None:
        """After the last hook has gone: check the aliases once more, and let go of the module."""
        checks_after_removal.extend(alias_checks.last_checks(self._notes))
        if self._module_ref is not None and (module_ref := self._module_ref()) is not None:
            module_ref.kept = self._module_ref = None

    def likeness(self) -> object:
        """A value that is equal for two watches whose hooks have the same code and order."""
        functions = [hook.function for hook in [*self.by_id.values()]]
        return [getattr(function, "__code__", type(function)) for function in functions]

    @eager_unless_inlined
    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """The module's last pre-hook: pick this call's hooks, and alias its arguments."""
        # A checkpoint must learn which hooks take part even under `no_grad`, because a reentrant
        # one runs its first forward that way, and has gradients only when it is recomputed.
        is_traced = is_dynamo_compiling()
        present = self._present() if is_traced or may_repeat() else None
        if not is_grad_enabled() or (present is not None and not present.all):
            return None
        if present is not None and is_traced:
            return compiled.enter(module, present, args, kwargs)
        last = module.__dict__[FORWARD_HOOKS].get(WATCH_ID)
        if last is None or last.hook.__self__ is not self:
            self._warn_if_half_installed(module)
            return None
        if is_being_exported():
            self._warn(module, "are not part of a traced or exported program.")
            return None

        hooks = present or self._hook_set or self._sort_hooks()
        if hooks.varies and (hooks := hooks.for_call(module)) is None:
            return None
        module_ref = self._module_ref and self._module_ref()
        if module_ref is None or module_ref.kept is not module:
            module_ref = module_ref_for(module, self._notes)
            self._module_ref = weakref.ref(module_ref)
        new_kwargs = _KwargsWithState(kwargs)
        new_kwargs.attacher = attacher = Attacher()
        new_kwargs.watch, new_kwargs.may_repeat = self, present is not None
        if present is None:
            return attacher.enter(module_ref, hooks, args, new_kwargs), new_kwargs
        with outside_dispatch_modes():  # a selective checkpoint must not count our views
            return attacher.enter(module_ref, hooks, args, new_kwargs), new_kwargs

    @eager_unless_inlined
    def leave(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """The module's last forward hook: hook the call's nodes. It runs after errors too."""
        if is_dynamo_compiling():
            present = self._present()
            return compiled.leave(module, present, args, kwargs, output) if present.all else None
        if type(kwargs) is not _KwargsWithState or kwargs.watch is not self:
            self._warn_if_missed(module, (args, kwargs), output)
            return None
        attacher, kwargs.watch = kwargs.attacher, None
        del kwargs.attacher  # a forward hook may have kept the dict
        if not kwargs.may_repeat:
            return attacher.leave(output, args, kwargs)
        with outside_dispatch_modes():
            return attacher.leave(output, args, kwargs)

    def _present(self) -> HookSet:
        """The hooks that run in a call that is being traced, or that a checkpoint may recompute."""
        hooks = [*self.hooks]
        if is_dynamo_compiling() and is_exporting():  # which leaves out the tools that watch
            hooks = [hook for hook in hooks if getattr(hook.function, "is_users", True)]
        return HookSet([hook for hook in hooks if runs_now(hook)])

    def _sort_hooks(self) -> HookSet:
        with lock:
            self._hook_set = hooks = HookSet(self.hooks)
        return hooks

    def _warn(self, module: nn.Module, problem: str) -> None:
        if self.by_id and HookSet([*self.hooks]).for_call(module) is not None:
            module_ref_for(module, self._notes).warn_once(problem)

    def _warn_if_half_installed(self, module: nn.Module) -> None:
        """Warn if only one of `enter` and `leave` is still in the module's hook tables."""
        with lock:  # so that a registration half done in another thread raises no alarm
            tables = tables_of(module)
            if any(group_in(table, WATCH_ID) is not self for table in (tables.pre, tables.forward)):
                self._warn(
                    module,
                    "do not run: its hook tables were cleared in part, or copied one hook at a "
                    "time as quantization does. Register them again.",
                )

    def _warn_if_missed(self, module: nn.Module, inputs: object, output: object) -> None:
        """For a call that `enter` passed over: warn if the hooks should have run for it."""
        if is_grad_enabled():
            self._warn_if_half_installed(module)
        elif not torch.is_inference_mode_enabled():
            computed = {id(tensor) for _, tensor in leaves(output) if node_of(tensor) is not None}
            if computed and computed - {id(tensor) for _, tensor in leaves(inputs)}:
                self._warn(
                    module,
                    "miss a call that began under no_grad and still built a graph. Call it with "
                    "gradients enabled.",
                )
