"""Registering hooks on any module."""

from __future__ import annotations

from typing import Any, overload

from torch import nn
from torch.jit import ScriptModule

from hookkit import _signature, _torch
from hookkit._adapters import ForwardAdapter, PreAdapter
from hookkit._backward.hooks import GradientHook
from hookkit._errors import HookError, name_of
from hookkit._handle import Handle
from hookkit._signature import is_long_form
from hookkit._tables import WATCH_ID, Tables, lock, new_id, shares_tables, tables_of, unshare_tables
from hookkit._types import (
    BackwardHook,
    ForwardHook,
    GradHook,
    LongForwardHook,
    M,
    PreHook,
    R,
    ShortForwardHook,
    TypedModule,
)


def register_forward_pre_hook(
    module: TypedModule[M, ..., Any],
    hook: PreHook[M],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle:
    """Run `hook` before each call of `module`.

    Args:
        module: Any module. Its class stays as it is.
        hook: `(module, args, kwargs)` or `(module, args)`. It may return a tuple of new arguments,
            or any other value as the single argument. The long form may also return a
            `(tuple, dict)` pair, whose dict is merged into the keyword arguments.
        prepend: Run before the pre-hooks that are already there.
        with_kwargs: Choose the form, and behave as torch does. By default the signature decides.
    """
    check_module(module)
    long = is_long_form(hook, _signature.PRE, with_kwargs)
    entry = PreAdapter(hook, merges=with_kwargs is None) if long else hook
    with lock:
        tables, key = open_tables(module)
        tables.add_pre_hook(key, entry, kwargs=long, prepend=prepend)
    return Handle(key, tables)


# Overloads, since mypy cannot infer a lambda's parameters from a union.
@overload
def register_forward_hook(
    module: TypedModule[M, ..., R],
    hook: ShortForwardHook[M, R],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
@overload
def register_forward_hook(
    module: TypedModule[M, ..., R],
    hook: LongForwardHook[M, R],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
def register_forward_hook(
    module: TypedModule[M, ..., R],
    hook: ForwardHook[M, R],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle:
    """Run `hook` after each call of `module`.

    Args:
        module: Any module. Its class stays as it is.
        hook: `(module, args, kwargs, output)` or `(module, args, output)`. It may return a new
            output.
        prepend: Run before the forward hooks that are already there.
        with_kwargs: Choose the form. By default the signature decides.
        always_call: Run even when the call raises. The output is then `None`, unless `forward`
            had returned.
    """
    check_module(module)
    long = is_long_form(hook, _signature.FORWARD, with_kwargs)
    entry = ForwardAdapter(hook) if long else hook
    with lock:
        tables, key = open_tables(module)
        tables.add_forward_hook(key, entry, kwargs=long, always=always_call, prepend=prepend)
    return Handle(key, tables, Tables._fields.index("forward"))


def register_backward_hook(
    module: TypedModule[M, ..., R], hook: BackwardHook[M, R], *, prepend: bool = False
) -> Handle:
    """Run `hook` once for each call of `module` that a backward pass goes through.

    Args:
        module: Any module. Its class stays as it is.
        hook: `(module, grad_args, grad_kwargs, grad_output)`, which may return a new
            `(grad_args, grad_kwargs)`; or `(module, grad_input, grad_output)`, which may return a
            new `grad_input`. Each has the structure of the forward value, with `None` where there
            is no gradient.
        prepend: Run before the backward hooks that are already there.
    """
    check_module(module)
    long = is_long_form(hook, _signature.BACKWARD)
    return _add_gradient_hook(module, GradientHook(hook, "long" if long else "short"), prepend)


def register_grad_hook(
    module: TypedModule[M, ..., Any],
    hook: GradHook[M],
    *,
    prepend: bool = False,
    inputs: bool = False,
) -> Handle:
    """Run `hook` on the gradient of each tensor in `module`'s output.

    Args:
        module: Any module. Its class stays as it is.
        hook: `(module, path, grad)`. It may return a new gradient.
        prepend: Run before the grad hooks that are already there.
        inputs: Watch the arguments instead, and see this call's share of their gradients.
    """
    check_module(module)
    is_long_form(hook, _signature.GRAD)
    return _add_gradient_hook(module, GradientHook(hook, "input" if inputs else "output"), prepend)


def _add_gradient_hook(module: Any, hook: GradientHook, prepend: bool) -> Handle:
    with lock:
        tables, key = open_tables(module)
        add_to_watch(tables, key, hook, prepend=prepend)
    return Handle(key, tables)


def add_to_watch(tables: Tables, key: int, hook: GradientHook, *, prepend: bool = False) -> None:
    from hookkit._backward.watch import Watch  # large, and many programs never need it

    watch = tables.watch() or Watch()
    watch.add(key, hook, prepend=prepend)
    watch.install(tables)


def check_module(module: object) -> None:
    """Raise unless `module` is an `nn.Module` whose constructor has run."""
    if not isinstance(module, nn.Module):
        found = (
            f"the class {module.__name__}" if isinstance(module, type) else name_of(type(module))
        )
        raise HookError(f"Expected an instance of torch.nn.Module, but got {found}.")
    if _torch.FORWARD_HOOKS not in module.__dict__:
        raise HookError(
            f"{name_of(type(module))} is not initialised yet. Call super().__init__() first."
        )


def separate_replica(replica: nn.Module) -> None:
    """Give a `DataParallel` replica the original's hooks, in tables of its own."""
    unshare_tables(replica)
    tables = tables_of(replica)
    if (watch := tables.watch()) is not None:
        watch.copy().install(tables)


def open_tables(module: Any) -> tuple[Tables, int]:
    """The tables to register in, and an id that is free in them."""
    if isinstance(module, ScriptModule):
        raise HookError(
            f"{module.original_name} is a TorchScript module, which runs no Python hooks. "
            "Hook the module that it was made from, or use torch.compile."
        )
    if shares_tables(module):
        separate_replica(module)
    tables = tables_of(module)
    watched = tables.watch().by_id if WATCH_ID in tables.forward else ()
    return tables, new_id(tables.pre, tables.forward, watched)
