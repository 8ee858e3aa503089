"""Around hooks, and the `forward` in a module's own dict through which they run.

torch's tables cannot wrap a call, so a module with around hooks gets two things:

    module.__dict__["forward"]    runs the hooks, and inside them what `forward` was before
    a pre-hook entry              holds the hooks, and checks at each call that this `forward` is
                                  still there and is this very module's

The check mends what others do to a module: a replica or a shallow copy shares the original's dict
entries, and accelerate puts its own `forward` over ours or takes ours away with its own. The entry
also keeps `TransformerEncoderLayer` off its fused path, which would skip the module.

Dynamo guards on `forward` being absent from the dict, though not on empty hook tables. So the same
pair, with no hook in it, makes a compiled model notice any other hook on a plain module.
"""

from __future__ import annotations

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn
from torch.compiler import is_dynamo_compiling

from hookkit._context.recomputation import (
    RecomputedHook,
    copy_of,
    may_repeat,
    refuse_if_entry_is_removed,
    runs_now,
)
from hookkit._context.repeat_check import needs_check, repeat_check
from hookkit._entries.tables import AROUND_ID, HookGroup, Tables
from hookkit._errors import (
    HookError,
    NotScriptableError,
    describe,
    name_of,
    note_hook,
    shorten_traceback,
    warn,
)
from hookkit._signature import forward_parameters, forward_signature
from hookkit._stored import stored
from hookkit._torch import dynamo, versions
from hookkit._torch.tables import PRE_HOOKS, lock, module_that_called, reread_forward
from hookkit._types import AnyHook, Args, Kwargs, PerCallHook


@stored
class AroundEntry(RecomputedHook):
    """One around hook in its module's group. Pickled modules hold its attributes."""

    is_innermost = False
    """Whether it stays inside all others, as the one that follows a `forward`'s operations must."""

    def __init__(self, function: AnyHook) -> None:
        self.function = function
        self.warns_of_none = not getattr(function, "may_return_none", False)

    @property
    def users_function(self) -> object:
        return self.function

    def use_copy(self) -> None:
        self.function = copy_of(self.function)


class _CheckedEntry(AroundEntry):
    """A user's around hook, for one call that a checkpoint may repeat.

    It can change two values: the arguments on their way to `forward`, and the output after it.
    """

    def __init__(self, entry: AroundEntry) -> None:
        self.entry, self.function = entry, entry.function

    @dynamo.inline_only
    def call_hook(self, module: nn.Module, forward: AnyHook, args: Args, kwargs: Kwargs) -> Any:
        def checked_forward(*args: Any, **kwargs: Any) -> Any:
            check.gave(_all_by_name(module, args, kwargs))
            check.given(output := forward(*args, **kwargs))
            return output

        with repeat_check(self.entry, module, _all_by_name(module, args, kwargs)) as check:
            check.gave(result := self.function(module, checked_forward, *args, **kwargs))
        return result


dynamo.inline_only_within(_CheckedEntry.call_hook)


@dynamo.eager_unless_inlined
def _all_by_name(module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    """A hook that only watches may still pass an argument on by keyword, or spell out a default."""
    if is_dynamo_compiling():  # where tensors are known by identity alone
        return args, kwargs
    parameters = forward_parameters(module)
    return {**parameters.defaults, **parameters.by_name(args, kwargs)}


_is_innermost = attrgetter("is_innermost")


@stored
class AroundHooks(HookGroup[AroundEntry]):
    """A module's around hooks, and also the pre-hook that stands for them in its tables."""

    key = AROUND_ID

    def __init__(self, hooks: Iterable[tuple[int, AroundEntry]] = ()) -> None:
        self.by_id = OrderedDict(hooks)
        self.late: set[int] = set()
        """The ids of other hooks that a compiled model must notice."""
        self.modules: list[weakref.ref[nn.Module]] = []
        """Those that were given a `forward` for these hooks."""
        self.changed()

    def changed(self) -> None:
        self.hooks = tuple(sorted(self.by_id.values(), key=_is_innermost))
        self.for_every_call: Sequence[AroundEntry] | None = self.hooks
        for hook in self.hooks:
            if isinstance(hook.function, PerCallHook):
                self.for_every_call = None

    @dynamo.eager_unless_inlined
    def for_call(self, module: nn.Module) -> Sequence[AroundEntry]:
        """The hooks that serve the call that is beginning."""
        chosen = []
        for hook in self.hooks:
            function: AnyHook | None = hook.function if runs_now(hook) else None
            if isinstance(function, PerCallHook):
                ask = function.for_traced_call if is_dynamo_compiling() else function.for_call
                function = ask(module)
            elif function is not None:
                refuse_if_entry_is_removed(hook, self.by_id)
            if function is hook.function:
                chosen.append(_CheckedEntry(hook) if needs_check(hook) else hook)
            elif function is not None:
                chosen.append(AroundEntry(function))
        return chosen

    def discard(self, key: int) -> None:
        self.late.discard(key)
        super().discard(key)

    def is_empty(self) -> bool:
        return not self.by_id and not self.late

    def install(self, tables: Tables) -> None:
        if tables.pre.get(AROUND_ID) is not self:
            tables.add(AROUND_ID, self)
        for module in self._live_modules():  # after a pause
            self.forward_of(module)

    def uninstalled(self) -> None:
        for module in self._live_modules():
            _remove_forwards(module)

    def _live_modules(self) -> list[nn.Module]:
        return [module for each in self.modules if (module := each()) is not None]

    def copy(self) -> AroundHooks:
        twin = AroundHooks(self.by_id.items())
        twin.late = set(self.late)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return AroundHooks, (), {"hooks": [*self.by_id.items()], "late": self.late}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.by_id, self.late = OrderedDict(state["hooks"]), set(state["late"])
        self.changed()

    @property
    def __name__(self) -> NoReturn:
        raise NotScriptableError  # the first thing that `torch.jit.script` asks of a hook

    def likeness(self) -> object:
        """A value that stays equal if the same hooks are removed and registered again."""
        return [getattr(hook.function, "__code__", type(hook.function)) for hook in self.hooks]

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args) -> None:
        """As a pre-hook, see that the module's `forward` is still ours, and mend it if not."""
        if getattr(module, PRE_HOOKS).get(AROUND_ID) is not self:
            self._warn_of_copy(module)
        elif is_dynamo_compiling():
            dynamo.refuse_if_too_old()
            dynamo.guard_on_hooks(module)
            if not self._is_served(module):
                dynamo.break_graph("hookkit must put its around hooks back on a replaced forward")
        elif not self._is_served(module):
            self.forward_of(module)
            reread_forward(module)

    def _is_served(self, module: nn.Module) -> bool:
        """Whether the `forward` that torch is about to call will run these hooks."""
        own = getattr(module.forward, "__self__", None)
        if type(own) is not InstanceForward:
            # With no hooks, it is enough that Dynamo has noticed the other `forward`.
            return len(self.hooks) == 0 or is_swapped_for_one_call(module.forward)
        return own.module() is module and own.group is self

    def forward_of(self, module: nn.Module) -> InstanceForward:
        """The `forward` in the module's dict, which is put there if it is missing."""
        current = module.__dict__.get("forward")
        own = getattr(current, "__self__", None)
        if type(own) is InstanceForward and own.module() is module and own.group is self:
            return own
        with lock:
            new = InstanceForward()
            new.bind(module, self, own.inner if type(own) is InstanceForward else current)
            module.__dict__["forward"] = new.forward
            if self.is_empty():  # another thread has just removed the last hook
                _remove_forwards(module)
        return new

    def _warn_of_copy(self, module: nn.Module) -> None:
        if self.hooks and self in [*getattr(module, PRE_HOOKS).values()]:
            warn(
                f"The around hooks on {describe(module)} do not run: they were copied one hook at "
                "a time, as quantization does. Register them again."
            )


@stored
class InstanceForward:
    """Runs a module's around hooks. One of its methods is the `forward` in the module's dict.

    It has to be a method. Dynamo guards on a method's code, but on the identity of any other
    callable, and would then compile again for each new hook. It holds the module weakly, as the
    module holds it. Pickled modules hold its state and the name `forward`.
    """

    def bind(self, module: nn.Module, group: AroundHooks, inner: AnyHook | None) -> None:
        """Tie this object to `module`. It is no `__init__`, so that a pickle can do it too."""
        self.module = weakref.ref(module)
        self.group = group
        self.inner = inner
        """The `forward` that someone else had put in the module's dict."""
        self.cls = type(module)
        declared = _declared_forward(self.cls)
        self.takes_module = inspect.isfunction(declared)
        self.is_plain_method = self.takes_module and inner is None
        self.is_static = isinstance(declared, staticmethod)
        group.modules = [each for each in group.modules if each() not in (None, module)]
        group.modules.append(self.module)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self._live_module(), "group": self.group, "inner": self.inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.bind(**state)

    @property
    def forward(self) -> AnyHook:
        reference = weakref.ref(self)

        def forward(own: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(own) is InstanceForward:
                return own.call(args, kwargs)
            # accelerate binds a method's function to the module itself.
            if (first := reference()) is not None and first.module() is own:
                return first.call(args, kwargs)
            return type(own).forward(own, *args, **kwargs)

        # Dynamo allows 8 compilations per code object, so each class needs its own.
        if self.cls not in _codes:
            _codes[self.cls] = forward.__code__.replace()
        forward.__code__ = _codes[self.cls]
        forward.__doc__ = self.cls.forward.__doc__
        vars(forward)["__wrapped__"] = self._with_same_signature()
        return MethodType(forward, self)

    def _with_same_signature(self) -> AnyHook:
        """A function with the signature of the real `forward`, to serve as `__wrapped__`.

        `generate` and `Trainer` read that signature to learn which arguments a model takes.
        """
        if self.is_plain_method:
            return self.cls.forward

        def stand_in(_: object, /, *args: Any, **kwargs: Any) -> Any:
            return wrapped(*args, **kwargs)

        wrapped = self.inner or self.cls.forward
        signature = forward_signature(self._live_module(), self.inner or self.class_forward())
        first = inspect.Parameter("_hookkit_self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        vars(stand_in)["__signature__"] = signature.replace(parameters=parameters)
        vars(stand_in)["__wrapped__"] = wrapped  # accelerate unwraps its autocast along this chain
        return stand_in

    def class_forward(self) -> AnyHook:
        """The `forward` that the module's class declares, bound to the module."""
        module = self._live_module()
        found = _declared_forward(type(module))
        forward: AnyHook = (
            found.__get__(module, type(module)) if hasattr(found, "__get__") else found
        )
        return forward

    def _live_module(self) -> nn.Module:
        if (module := self.module()) is None:
            raise HookError(
                f"This is the forward of a {self.cls.__name__} with hooks, which no longer exists. "
                "Keep the module, and not only its forward."
            )
        return module

    @dynamo.inline_only
    def call(self, args: Args, kwargs: Kwargs) -> Any:
        """Run the around hooks that serve this call, and inside them the real `forward`."""
        if is_dynamo_compiling():
            dynamo.refuse_if_too_old()
        module = self.module()
        if module is None or getattr(module, PRE_HOOKS).get(AROUND_ID) is not self.group:
            return self.run_forward(self._caller(), args, kwargs)
        outer = getattr(module.forward, "__self__", None)
        if outer is not self and type(outer) is InstanceForward:
            return self.run_forward(module, args, kwargs)  # that one has run the hooks
        hooks: Sequence[AroundEntry] | None = self.group.for_every_call
        if hooks is None or is_dynamo_compiling() or may_repeat():
            hooks = self.group.for_call(module)
        return self.run(module, hooks, args, kwargs)

    def _caller(self) -> nn.Module:
        """The module that is being called, once the hooks have been removed.

        A shallow copy made earlier still has this `forward`, and no pre-hook is left to give it its
        own.
        """
        caller = None if is_dynamo_compiling() else module_that_called(3)
        if caller is not None and getattr(caller.forward, "__self__", None) is self:
            return caller
        return self._live_module()

    @dynamo.inline_only
    def run_forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Call what `module.forward` was before we replaced it, with no hook."""
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        if self.takes_module:
            return type(module).forward(module, *args, **kwargs)
        return (type(module).forward if self.is_static else self.class_forward())(*args, **kwargs)

    @dynamo.inline_only
    def run(
        self, module: nn.Module, hooks: Sequence[AroundEntry], args: Args, kwargs: Kwargs
    ) -> Any:
        """Call the first of `hooks`, with a `forward` that runs the others."""
        if not hooks:
            return self.run_forward(module, args, kwargs)
        hook = hooks[0]
        gave_result: bool | None = False  # `None` while `forward` runs, and once it has raised

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal gave_result
            if is_dynamo_compiling():  # which allows no such side effect inside a checkpoint
                return self.run(module, hooks[1:], args, kwargs)
            gave_result = None
            if len(hooks) > 1 or not self.is_plain_method:
                result = self.run(module, hooks[1:], args, kwargs)
            elif kwargs:
                result = type(module).forward(module, *args, **kwargs)
            else:  # an empty `**kwargs` costs as much as a call
                result = type(module).forward(module, *args)
            gave_result = result is not None
            return result

        try:
            function = hook.function
            if type(hook) is _CheckedEntry:
                checked, hook = hook, hook.entry
                output = checked.call_hook(module, forward, args, kwargs)
            elif kwargs:
                output = function(module, forward, *args, **kwargs)
            elif len(args) == 1:  # which Python can call without building a new tuple
                output = function(module, forward, args[0])
            else:
                output = function(module, forward, *args)
        except Exception as error:
            if is_dynamo_compiling():
                raise
            if hasattr(hook.function, "may_return_none"):  # as only a tool's does
                shorten_traceback(error)
            elif gave_result is not None:
                note_hook(error, hook.function, module)
            raise
        if output is None and gave_result and hook.warns_of_none:
            hook.warns_of_none = False
            warn(
                f"The around hook {name_of(hook.function)} on {describe(module)} returned None, "
                "which is now the output, though forward gave a result. Return that result."
            )
        return output


_codes: weakref.WeakKeyDictionary[type, CodeType] = weakref.WeakKeyDictionary()

# One code object serves every hook, so Dynamo must not compile the `forward` inside `run` alone.
dynamo.inline_only_within(InstanceForward.run)


def _declared_forward(cls: type) -> Any:
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


@dynamo.always_eager
def is_swapped_for_one_call(forward: object) -> bool:
    """Whether this `forward` is there for one call, and will put ours back.

    Lightning runs `training_step` through DDP in that way. The hooks belong around the `forward`
    that the step then calls, and not around the step too. Nothing but the function itself shows
    that before it runs: it holds our `forward`, and names the attribute that it will set.
    """
    if type(forward) is not FunctionType or "forward" not in forward.__code__.co_names:
        return False
    held = inspect.getclosurevars(forward)
    values = *held.nonlocals.values(), *held.globals.values()
    return any(
        type(each) is MethodType and type(each.__self__) is InstanceForward for each in values
    )


def _remove_forwards(module: nn.Module) -> None:
    """Take our `forward` out of the module's dict, also if a library has renamed it there."""
    state = module.__dict__
    for name, value in [*state.items()]:
        own = value.__self__ if type(value) is MethodType else None
        if type(own) is InstanceForward and own.module() is module:
            if name == "forward" and own.inner is None:
                del state[name]
            else:
                state[name] = own.inner or own.class_forward()


def around_hooks_in(tables: Tables) -> AroundHooks:
    """The module's group, or a new one that is not yet installed."""
    group: AroundHooks = tables.pre.get(AROUND_ID) or AroundHooks()
    return group


def notice_late_hook(module: nn.Module, tables: Tables, key: int) -> None:
    """Make a model that is already compiled notice the new hook `key` on this module.

    By default Dynamo has no guard on an empty hook table, so the old graph would run on without the
    hook. It does guard on `forward` being absent from the module's dict, so we put ours there. See
    `skip_nnmodule_hook_guards` in
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_dynamo/config.py
    """
    is_guarded = hasattr(type(module), "_guards_on_own_hooks") and versions.COMPILE.is_available
    if not is_guarded and dynamo.is_in_use():
        group = around_hooks_in(tables)
        group.late.add(key)
        group.install(tables)
        if not versions.COMPILE.is_available:  # whose only guard on a compiled root is on flags
            tables.forward_always[AROUND_ID] = True
        tables.pre.move_to_end(AROUND_ID, last=False)  # Dynamo must meet it before any graph break
        group.forward_of(module)
