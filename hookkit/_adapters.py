"""The table entries that stand in for a hook.

Pickled modules name these classes and their attributes, so both stay as they are.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from hookkit import _torch
from hookkit._errors import HookError, name_of, warn
from hookkit._handle import Handle
from hookkit._types import AnyHook, Args, Kwargs

SCRIPT_REFUSAL = (
    "TorchScript cannot compile this module's hooks, and would otherwise have to drop them. "
    "Remove them first (hookkit.list_hooks shows them), or use torch.compile."
)


class _NotScriptableError(HookError, AttributeError):
    """Also an `AttributeError`, so that code that merely looks for a name carries on."""


class _Adapter:
    """A callable of ours in one of torch's tables."""

    @property
    def __name__(self) -> str:
        # The first thing that `torch.jit.script` asks of a hook.
        raise _NotScriptableError(SCRIPT_REFUSAL)


class ForwardAdapter(_Adapter):
    """A forward hook of the long form."""

    def __init__(self, hook: AnyHook) -> None:
        self.hook = hook

    @_torch.inline_only
    def __call__(self, module: nn.Module, args: Args, kwargs: Any, output: Any = ...) -> Any:
        hook = self.hook
        if output is ...:  # called in the short form, so `kwargs` is the output
            return hook(module, args, _torch.kwargs_of_current_call(), kwargs)
        return hook(module, args, kwargs, output)


class PreAdapter(_Adapter):
    """A pre-hook of the long form. It `merges` a returned dict, or else follows torch's rules."""

    def __init__(self, hook: AnyHook, *, merges: bool) -> None:
        self.hook = hook
        self.merges = merges
        self.has_warned = False

    @_torch.inline_only
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        if kwargs is None:
            return self._call_in_short_form(module, args)
        result = self.hook(module, args, kwargs)
        return None if result is None else self.interpret(module, args, kwargs, result)

    def _call_in_short_form(self, module: nn.Module, args: Args) -> Args:
        kwargs = _torch.kwargs_of_current_call()
        args, new_kwargs = self(module, args, kwargs) or (args, kwargs)
        if new_kwargs is not kwargs:
            kwargs.clear()
            kwargs.update(new_kwargs)
        return args

    @_torch.inline_only
    def interpret(
        self, module: nn.Module, args: Args, kwargs: Kwargs, result: Any
    ) -> tuple[Args, Kwargs]:
        """The arguments that the hook's `result` stands for."""
        if not self.merges:
            if type(result) is tuple and len(result) == 2 and isinstance(result[1], dict):
                return result  # as at every watched call, so it is worth a shortcut
            return checked_pair(self.hook, module, result)
        if not isinstance(result, tuple):
            return (result,), kwargs
        # Dynamo cannot trace `is` on tuples, so that comes last.
        if not _is_pair(result) or (_is_pair(args) and result is args):
            return result, kwargs
        new_args, changes = result
        if len(changes) < len(kwargs) and not self.has_warned:
            self._warn_if_meant_to_drop(module, kwargs, changes)
        return new_args, {**kwargs, **changes}

    def _warn_if_meant_to_drop(self, module: nn.Module, kwargs: Kwargs, changes: Kwargs) -> None:
        if all(key in kwargs and kwargs[key] is value for key, value in changes.items()):
            self.has_warned = True
            omitted = [key for key in kwargs if key not in changes]
            warn(
                f"The pre-hook {name_of(self.hook)} on {name_of(module)} returned a dict without "
                f"{omitted}, but a returned dict is merged, so they are still passed. To drop one, "
                f"delete it from the kwargs that the hook was given: del kwargs[{omitted[0]!r}]."
            )


def _is_pair(value: Args) -> bool:
    return len(value) == 2 and isinstance(value[0], tuple) and isinstance(value[1], dict)


class Spent:
    """What a tool's hook becomes in a copy of the model. It removes itself at the first chance."""

    handle: Handle

    def __call__(self, *_: object) -> None:
        self.handle.remove()


def checked_pair(hook: AnyHook, module: nn.Module, result: Any) -> tuple[Args, Kwargs]:
    """The result of a pre-hook that was registered with `with_kwargs=True`."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], (dict, Mapping)):
        return result
    raise HookError(
        f"The pre-hook {name_of(hook)} on {name_of(module)} returned a {type(result).__name__}. "
        "With with_kwargs=True a forward pre-hook must return None or a tuple of "
        "(new_args, new_kwargs)."
    )
