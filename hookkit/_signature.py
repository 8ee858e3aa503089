"""Reading signatures: which form a hook has, and what `forward` calls its arguments."""

from __future__ import annotations

import inspect
from inspect import Parameter, Signature
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from hookkit._errors import HookSignatureError, name_of
from hookkit._types import AnyHook, Args, Kwargs


class HookKind(NamedTuple):
    """A kind of hook, with the parameters of its two forms."""

    name: str
    long: tuple[str, ...]
    short: tuple[str, ...]


PRE = HookKind("pre-hook", ("module", "args", "kwargs"), ("module", "args"))
FORWARD = HookKind(
    "forward hook", ("module", "args", "kwargs", "output"), ("module", "args", "output")
)
BACKWARD = HookKind(
    "backward hook",
    ("module", "grad_args", "grad_kwargs", "grad_output"),
    ("module", "grad_input", "grad_output"),
)
GRAD = HookKind("grad hook", ("module", "path", "grad"), ("module", "path", "grad"))

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def is_long_form(hook: AnyHook, kind: HookKind, with_kwargs: bool | None = None) -> bool:
    """Whether `hook` has the long form. Raises `HookSignatureError` if it has neither."""
    if not callable(hook):
        raise _unfit(repr(hook), kind, "it is not callable")
    if with_kwargs is not None:
        return with_kwargs
    signature = _signature_of(hook)
    if signature is None:
        return False

    long, short = _accepts(signature, len(kind.long)), _accepts(signature, len(kind.short))
    positional = _positional_names(signature)
    asks_for_kwargs = positional[2:3] in (("kwargs",), ("grad_kwargs",))
    if _is_deferred(hook):
        reason = "calling it would not run its body (it is async, or a generator)"
    elif not long and not short:
        reason = "it accepts the wrong number of arguments"
    elif asks_for_kwargs and not long:
        reason = f"{positional[2]!r} would receive the {kind.short[-1]}"
    else:
        return long and (asks_for_kwargs or not short)
    raise _unfit(name_of(hook) + _without_annotations(signature), kind, reason)


def _signature_of(hook: AnyHook) -> Signature | None:
    target = hook.forward if isinstance(hook, nn.Module) else hook
    try:
        # A decorator's wrapper speaks for itself, unless it only passes `*args` on.
        outer = inspect.signature(target, follow_wrapped=False)
        if any(p.kind is Parameter.VAR_POSITIONAL for p in outer.parameters.values()):
            return inspect.signature(target)
    except (TypeError, ValueError):
        return inspect.signature(target) if hasattr(target, "__wrapped__") else None
    return outer


def _accepts(signature: Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _is_deferred(hook: AnyHook) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(test(hook) for test in tests)


def _positional_names(signature: Signature) -> tuple[str, ...]:
    return tuple(p.name for p in signature.parameters.values() if p.kind in _POSITIONAL)


def _without_annotations(signature: Signature) -> str:
    return str(Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()]))


def _unfit(found: str, kind: HookKind, reason: str) -> HookSignatureError:
    forms = " or ".join(f"({', '.join(form)})" for form in dict.fromkeys((kind.long, kind.short)))
    return HookSignatureError(f"{found} cannot be a {kind.name}: {reason}.\nWrite {forms}.")


class ForwardParameters(NamedTuple):
    """What a module's `forward` calls its arguments."""

    positional: tuple[str, ...]
    defaults: dict[str, Any]
    """The defaults of the parameters that can be passed by keyword."""

    def by_name(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """One call's arguments by name, or by index where they have none."""
        named = dict(zip(self.positional, args, strict=False))
        named.update((str(index), args[index]) for index in range(len(named), len(args)))
        return named | kwargs


_known_forwards: WeakKeyDictionary[AnyHook, ForwardParameters] = WeakKeyDictionary()


def forward_parameters(module: nn.Module) -> ForwardParameters:
    """Read `module.forward`, once per function: a signature costs as much as ten calls."""
    forward = module.forward
    function = getattr(forward, "__func__", None)
    if not inspect.isfunction(function):
        return _read_parameters(forward)
    if function not in _known_forwards:
        _known_forwards[function] = _read_parameters(forward)
    return _known_forwards[function]


def _read_parameters(forward: AnyHook) -> ForwardParameters:
    signature = _signature_of(forward) or Signature()
    defaults = {
        p.name: p.default
        for p in signature.parameters.values()
        if p.default is not p.empty and p.kind is not Parameter.POSITIONAL_ONLY
    }
    return ForwardParameters(_positional_names(signature), defaults)
