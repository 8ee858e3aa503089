"""The entries that stand in torch's tables for a user's pre-hook or forward hook.

An adapter calls the hook in its form, names it in a note if it raises, and asks checkpoints whether
it is to run. The mixin's `__call__` reaches through adapters when none of that is needed. Pickled
modules hold adapters' attributes, so those keep their names.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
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
from hookkit._context.repeat_check import needs_check, repeat_check, tensors_among
from hookkit._errors import HookError, NotScriptableError, describe, name_of, note_hook, warn
from hookkit._stored import stored
from hookkit._torch.dynamo import inline_only
from hookkit._torch.tables import (
    FORWARD_HOOKS,
    PRE_HOOKS,
    is_being_scripted,
    kwargs_of_current_call,
)
from hookkit._types import AnyHook, Args, Kwargs, PerCallHook


class Adapter(RecomputedHook):
    """A callable of ours in one of torch's tables, which runs the user's `hook`."""

    hook: AnyHook

    @property
    def users_function(self) -> object:
        return self.hook

    def use_copy(self) -> None:
        self.hook = copy_of(self.hook)

    @inline_only
    def _run(self, module: nn.Module, *arguments: Any) -> Any:
        """Call the hook. An error from it gets a note that names the hook and the module."""
        try:
            return self.hook(module, *arguments)
        except Exception as error:
            note_hook(error, self.hook, module)
            raise

    @inline_only
    def _run_checked(self, module: nn.Module, table: str, *arguments: Any) -> Any:
        """`_run` for a call that is traced, or that a checkpoint may repeat."""
        if not runs_now(self):
            return None
        if not needs_check(self):
            result = self._run(module, *arguments)
        elif table == PRE_HOOKS:
            with repeat_check(self, module, arguments) as check:
                new = result = self._run(module, *arguments)
                if result is not None and len(arguments) == 1:  # the short form gives `args` alone
                    new = (result if isinstance(result, tuple) else (result,),)
                check.gave(arguments if new is None else new)
        else:  # a forward hook cannot replace the call's arguments, but it can write into them
            output, inputs = arguments[-1], tensors_among(arguments[:-1])
            with repeat_check(self, module, (output, inputs)) as check:
                result = self._run(module, *arguments)
                check.gave((output if result is None else result, inputs))
        if result is not None:
            refuse_if_entry_is_removed(self, getattr(module, table))
        return result


class ShortAdapter(Adapter):
    """Runs a pre-hook or forward hook of the short form, which torch could call by itself.

    The adapter passes for the hook: it has the hook's class and attributes, and equals it. Code
    that was written for torch needs that. `remove_weight_norm`, for one, looks for its hook in the
    table with `isinstance`, and TorchScript reads a hook's source.
    """

    def __init__(self, hook: AnyHook) -> None:
        self.hook = hook

    @inline_only
    def __call__(self, module: nn.Module, args: Args, output: Any = ...) -> Any:
        if is_dynamo_compiling() or may_repeat():
            if output is ...:
                return self._run_checked(module, PRE_HOOKS, args)
            return self._run_checked(module, FORWARD_HOOKS, args, output)
        try:  # this is `_run`, without the cost of a call
            hook = self.hook
            return hook(module, args) if output is ... else hook(module, args, output)
        except Exception as error:
            note_hook(error, self.hook, module)
            raise

    def __getattr__(self, name: str) -> Any:
        if name == "hook" or name.startswith(("_torchdynamo", "_dynamo")):
            raise AttributeError(name)
        if name == "__wrapped__":
            return self.hook
        if name.startswith("__") and name not in _FUNCTION_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.hook, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_safe = not isinstance(self.hook, _TRACED_BY_KIND) or is_being_scripted()
        return type(self.hook) if is_safe else ShortAdapter

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.hook

    __hash__ = object.__hash__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return short_adapter, (), {"hook": self.hook}


@stored
def short_adapter() -> ShortAdapter:
    """An empty `ShortAdapter` for a pickle to fill.

    The class itself would claim to be the hook's.
    """
    return object.__new__(ShortAdapter)


_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__code__",
    "__closure__",
    "__globals__",
    "__annotations__",
    "__defaults__",
    "__kwdefaults__",
)
_TRACED_BY_KIND = FunctionType, MethodType, BuiltinFunctionType, partial, nn.Module, PerCallHook
"""Dynamo would take an adapter that claims to be one of these at its word."""


class _LongAdapter(Adapter):
    @property
    def __name__(self) -> NoReturn:
        raise NotScriptableError  # the first thing that `torch.jit.script` asks of a hook


@stored
class ForwardAdapter(_LongAdapter):
    """A forward hook of the long form."""

    is_ours = False
    """Whether the hook is the gradient engine's, which decides for itself when it runs."""

    def __init__(self, hook: AnyHook) -> None:
        self.hook = hook

    @inline_only
    def __call__(self, module: nn.Module, args: Args, kwargs: Any, output: Any = ...) -> Any:
        if output is ...:  # called in the short form, so `kwargs` is the output
            kwargs, output = kwargs_of_current_call(), kwargs
        if not self.is_ours and (is_dynamo_compiling() or may_repeat()):
            return self._run_checked(module, FORWARD_HOOKS, args, kwargs, output)
        try:  # this is `_run`, without the cost of a call
            return self.hook(module, args, kwargs, output)
        except Exception as error:
            note_hook(error, self.hook, module)
            raise


@stored
class PreAdapter(_LongAdapter):
    """Runs a pre-hook of the long form, `(module, args, kwargs)`.

    With `merges`, a dict that the hook returns is merged into the keyword arguments. Without, as
    under `with_kwargs=True`, it replaces them as in torch.
    """

    has_warned_of_shape = False
    is_ours = False
    """Whether the hook is hookkit's own, whose result needs no check."""

    def __init__(self, hook: AnyHook, *, merges: bool) -> None:
        self.hook = hook
        self.merges = merges
        self.has_warned = False

    @inline_only
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        if kwargs is None:
            return self._call_in_short_form(module, args)
        if not self.is_ours and (is_dynamo_compiling() or may_repeat()):
            result = self._run_checked(module, PRE_HOOKS, args, kwargs)
        else:
            result = self._run(module, args, kwargs)
        if result is None or self.is_ours:
            return result
        return self.interpret(module, args, kwargs, result)

    def _call_in_short_form(self, module: nn.Module, args: Args) -> Args:
        """Run the hook when torch has lost its `with_kwargs` flag, and passes no `kwargs`."""
        kwargs = kwargs_of_current_call()
        args, new_kwargs = self(module, args, kwargs) or (args, kwargs)
        if new_kwargs is not kwargs:
            kwargs.clear()
            kwargs.update(new_kwargs)
        return args

    @inline_only
    def interpret(
        self, module: nn.Module, args: Args, kwargs: Kwargs, result: Any
    ) -> tuple[Args, Kwargs]:
        """The arguments that the hook's `result` stands for."""
        if not self.merges:
            return checked_pair(self.hook, module, result)
        if not isinstance(result, tuple):
            if type(result) is dict and not (len(args) == 1 and isinstance(args[0], Mapping)):
                self._warn_if_meant_as_kwargs(module, result)
            return (result,), kwargs
        # Dynamo cannot trace `is` on tuples, so that comes last.
        if not _ends_in_dict(result) or (_ends_in_dict(args) and _is_given(result, args)):
            return result, kwargs
        new_args, changes = result
        if not isinstance(new_args, tuple):
            return self._interpret_odd_pair(module, args, kwargs, result)
        if len(changes) < len(kwargs) and not self.has_warned:
            self._warn_if_meant_to_drop(module, kwargs, changes)
        return new_args, {**kwargs, **changes}

    def _interpret_odd_pair(
        self, module: nn.Module, args: Args, kwargs: Kwargs, result: Args
    ) -> tuple[Args, Kwargs]:
        """Interpret a result of two items, of which the second is a dict and the first no tuple."""
        if result[1] is not kwargs:
            if not _ends_in_dict(args):
                self._warn_if_meant_as_kwargs(module, result[1])
            return result, kwargs
        if isinstance(result[0], list):
            return tuple(result[0]), kwargs
        raise HookError(
            f"The pre-hook {name_of(self.hook)} on {describe(module)} returned a "
            f"{type(result[0]).__name__} and its kwargs. The arguments must be a tuple, also if "
            "there is only one: return ((x * 2,), kwargs), and not (x * 2, kwargs)."
        )

    def _warn_if_meant_as_kwargs(self, module: nn.Module, returned: dict[Any, Any]) -> None:
        if returned and all(type(key) is str for key in returned) and not self.has_warned_of_shape:
            self.has_warned_of_shape = True
            warn(
                f"The pre-hook {name_of(self.hook)} on {describe(module)} returned a dict with "
                f"{[*returned]}, which is passed on as a positional argument. To set keyword "
                "arguments, return a tuple of arguments and the dict: return args, {...}."
            )

    def _warn_if_meant_to_drop(self, module: nn.Module, kwargs: Kwargs, changes: Kwargs) -> None:
        if all(key in kwargs and kwargs[key] is value for key, value in changes.items()):
            self.has_warned = True
            omitted = [key for key in kwargs if key not in changes]
            warn(
                f"The pre-hook {name_of(self.hook)} on {describe(module)} returned a dict without "
                f"{omitted}, but a returned dict is merged, so they are still passed. To drop one, "
                f"delete it from the kwargs that the hook was given: del kwargs[{omitted[0]!r}]."
            )


def _ends_in_dict(value: Args) -> bool:
    return len(value) == 2 and isinstance(value[1], dict)


def _is_given(result: Args, args: Args) -> bool:
    """Whether the hook returned the very `args` that it got, which only look like a pair."""
    return isinstance(result[0], tuple) and isinstance(args[0], tuple) and result is args


def checked_pair(hook: AnyHook, module: nn.Module, result: Any) -> tuple[Args, Kwargs]:
    """The result of a pre-hook that was registered with `with_kwargs=True`."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], (dict, Mapping)):
        return result
    raise HookError(
        f"The pre-hook {name_of(hook)} on {describe(module)} returned a {type(result).__name__}. "
        "With with_kwargs=True a forward pre-hook must return None or a tuple of "
        "(new_args, new_kwargs)."
    )
