"""Reading signatures: which form a hook has, and what `forward` calls its arguments."""

from __future__ import annotations

import inspect
from functools import partial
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
ON_GRAD = HookKind("hook for on_grad", ("path", "grad"), ("path", "grad"))
_AROUND_FORM = "module", "forward", "*args", "**kwargs"
AROUND = HookKind("around hook", _AROUND_FORM, _AROUND_FORM)

_DEFERRED = "calling it would not run its body (it is async, or a generator)"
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
        reason = _DEFERRED
    elif not long and not short:
        reason = "it accepts the wrong number of arguments"
    elif asks_for_kwargs and not long:
        reason = f"{positional[2]!r} would receive the {kind.short[-1]}"
    else:
        return long and (asks_for_kwargs or not short)
    raise _unfit(name_of(hook) + _without_annotations(signature), kind, reason)


def check_around_hook(hook: AnyHook, module: nn.Module) -> None:
    """Raise `HookSignatureError` unless `hook` can take the arguments that `forward` requires."""
    if not callable(hook):
        raise _unfit(repr(hook), AROUND, "it is not callable")
    if (signature := _signature_of(hook)) is None:
        return
    forward = forward_signature(module, module.forward)
    names = _positional_names(signature)[2:]
    if _is_deferred(hook):
        reason = _DEFERRED
    elif names == ("args", "kwargs") and names != _positional_names(forward)[:2]:
        reason = "it is given the arguments themselves, so args and kwargs need their stars"
    elif not _takes_required(signature, forward):
        reason = (
            f"after two of its own it must take those of forward{_without_annotations(forward)}"
        )
    else:
        return
    raise _unfit(name_of(hook) + _without_annotations(signature), AROUND, reason)


def _takes_required(hook: Signature, forward: Signature) -> bool:
    """Whether an around hook accepts what `forward` requires, and insists on nothing else."""
    parameters = forward.parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind in _NAMED]
    positional = [None for p in required if p.kind in _POSITIONAL]
    keywords = {p.name: None for p in required if p.kind is Parameter.KEYWORD_ONLY}
    # The hook may insist on more, if `forward` can take more.
    is_open = any(p.kind not in _NAMED for p in parameters)
    own = [p for p in hook.parameters.values() if p.default is p.empty and p.kind in _NAMED][2:]
    extra = [
        p for p in own if p.kind is Parameter.KEYWORD_ONLY and p.name not in forward.parameters
    ]
    too_many = sum(p.kind in _POSITIONAL for p in own) > len(parameters)
    try:
        hook.bind_partial(None, None, *positional, **keywords)
    except TypeError:
        return False
    return is_open or not (extra or too_many)


_NAMED = (*_POSITIONAL, Parameter.KEYWORD_ONLY)


def _signature_of(hook: AnyHook) -> Signature | None:
    """The parameters that a call of `hook` fills, or `None` if Python cannot tell."""
    target = hook.forward if isinstance(hook, nn.Module) else hook
    try:
        # A decorator's wrapper speaks for itself, unless it only passes `*args` on.
        outer = inspect.signature(target, follow_wrapped=False)
        if _has_star(outer):
            return inspect.signature(target)
    except (TypeError, ValueError):
        return inspect.signature(target) if hasattr(target, "__wrapped__") else None
    return outer


def _has_star(signature: Signature) -> bool:
    return any(p.kind is Parameter.VAR_POSITIONAL for p in signature.parameters.values())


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
    article = "an" if kind is AROUND else "a"
    return HookSignatureError(f"{found} cannot be {article} {kind.name}: {reason}.\nWrite {forms}.")


def requires_two_arguments(function: AnyHook) -> bool:
    """Whether a function has a second positional parameter with no default."""
    signature = _signature_of(function)
    return signature is not None and not _accepts(signature, 1) and _accepts(signature, 2)


class ForwardParameters(NamedTuple):
    """What a module's `forward` calls its arguments."""

    positional: tuple[str, ...]
    defaults: dict[str, Any]
    """The defaults of the parameters that can be passed by keyword."""
    in_order: tuple[str, ...] = ()
    """The names that `input.0`, `input.1` and so on stand for."""

    def by_name(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """One call's arguments by name, or by index where they have none."""
        named = dict(zip(self.positional, args, strict=False))
        named.update((str(index), args[index]) for index in range(len(named), len(args)))
        return named | kwargs

    def locate(self, named: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
        """Rewrite a path such as `input.0` to go by name, as in `input.x`.

        If the caller left that argument out, its default is added to `named`. Both are returned.
        """
        name, dot, rest = path.partition(".")[2].partition(".")
        if name not in named and name.isdecimal() and int(name) < len(self.in_order):
            name = self.in_order[int(name)]
            path = f"input.{name}{dot}{rest}"
        if name not in named and name in self.defaults:
            named[name] = self.defaults[name]
        return named, path


_known_forwards: WeakKeyDictionary[AnyHook, ForwardParameters] = WeakKeyDictionary()


def forward_parameters(module: nn.Module) -> ForwardParameters:
    """Read `module.forward`, once per function: a signature costs as much as ten calls."""
    function = getattr(module.forward, "__func__", None)
    found: ForwardParameters | None
    if not inspect.isfunction(function):
        found = _read_parameters(forward_signature(module, module.forward))
    elif (found := _known_forwards.get(function)) is None:
        found = _read_parameters(forward_signature(module, module.forward))
        _known_forwards[function] = found
    declared = None if found.in_order else inspect.getattr_static(type(module), "forward")
    if inspect.isfunction(declared) and declared is not function:
        # Tensor parallelism puts `lambda *args, **kwargs: ...` over it, which names nothing.
        return _read_parameters(_without_first(inspect.signature(declared)))
    return found


def _read_parameters(signature: Signature) -> ForwardParameters:
    defaults = {
        p.name: p.default
        for p in signature.parameters.values()
        if p.default is not p.empty and p.kind is not Parameter.POSITIONAL_ONLY
    }
    positional = _positional_names(signature)
    named = tuple(p.name for p in signature.parameters.values() if p.kind in _NAMED)
    return ForwardParameters(positional, defaults, positional if _has_star(signature) else named)


_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def forward_signature(module: nn.Module, forward: Any) -> Signature:
    """The parameters that a caller of `module` fills, if this is its `forward`.

    `m.forward = wraps(M.forward)(wrapper)` claims the parameters of an unbound function, the first
    of which is the module. So does `update_wrapper(partial(function, m), function)`.
    """
    signature = _signature_of(forward) or _ANYTHING
    if inspect.ismethod(forward) or not hasattr(forward, "__wrapped__"):
        return signature
    wrapped = inspect.unwrap(forward, stop=inspect.ismethod)
    own = [vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls)]
    methods = [inspect.unwrap(each) for each in own if inspect.isfunction(each)]
    is_unbound = wrapped in methods or (isinstance(forward, partial) and bool(forward.args))
    if inspect.isfunction(wrapped) and is_unbound and signature == inspect.signature(wrapped):
        signature = _without_first(signature)
    if _has_star(signature) and not _positional_names(signature) and inspect.isfunction(own[0]):
        return _without_first(inspect.signature(own[0]))
    return signature


def _without_first(signature: Signature) -> Signature:
    parameters = [*signature.parameters.values()]
    return signature.replace(parameters=parameters[bool(_positional_names(signature)) :])
