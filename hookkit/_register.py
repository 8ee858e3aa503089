"""The `register_*` functions, which put a hook on any module.

Each reads the hook's form from its signature, wraps it in an entry from `_entries/`, and adds that
to the module's tables. Most of this file is overloads, which let a type checker compare a hook with
`forward`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from torch import LongTensor, Tensor, nn
from torch.jit import ScriptModule

from hookkit import _signature
from hookkit._context.callers import Callers, current_local
from hookkit._context.recomputation import note_arrival
from hookkit._entries.adapters import ForwardAdapter, PreAdapter, ShortAdapter
from hookkit._entries.around import AroundEntry, around_hooks_in, notice_late_hook
from hookkit._entries.handles import Handle, entry_of, remove_hook
from hookkit._entries.pauses import is_paused, note_prepended
from hookkit._entries.tables import (
    FIRST_ID,
    WATCH_ID,
    HookGroup,
    Tables,
    new_id,
    shares_tables,
    tables_of,
    unshare_tables,
)
from hookkit._entries.temporary import LocalHook, LocalTableHook, remove_from_copies
from hookkit._errors import HookError, describe, name_of
from hookkit._signature import check_around_hook, is_long_form
from hookkit._torch.tables import FORWARD_HOOKS, lock
from hookkit._types import (
    A,
    AnyHook,
    Anything,
    ArgsFrom,
    AroundHook,
    BindingForwardHook,
    BindingPreHook,
    ForwardHook,
    GenericAroundHook,
    GradHook,
    LongBackwardHook,
    LongForwardHook,
    LongHookForOutput,
    LongPreHook,
    M,
    P,
    R,
    ShortBackwardHook,
    ShortForwardHook,
    ShortPreHook,
    TakesFirst,
    TorchArgs,
    TypedModule,
    Untyped,
    UnusualBackwardHook,
)

if TYPE_CHECKING:
    from hookkit._backward import GradientHook, Kind


# Each form has an overload of its own, since mypy cannot infer a lambda's parameters from a union.
# If none fits, mypy explains the first and pyright the last. So the usual form stands in both,
# and for a forward hook both forms do, so that a wrong output is named in either.
@overload
def register_forward_pre_hook(
    module: TakesFirst[M, A, Any],
    hook: ShortPreHook[M, ArgsFrom[A]],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: TakesFirst[M, A, Any],
    hook: LongPreHook[M, ArgsFrom[A]],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload  # a first parameter that takes some tensor, but may be optional or a union
def register_forward_pre_hook(
    module: TakesFirst[M, LongTensor, Any],
    hook: ShortPreHook[M, ArgsFrom[Tensor]],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: TakesFirst[M, LongTensor, Any],
    hook: LongPreHook[M, ArgsFrom[Tensor]],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: M,
    hook: ShortPreHook[M, TorchArgs],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: M,
    hook: LongPreHook[M, TorchArgs],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: M, hook: BindingPreHook[M], *, prepend: bool = False, with_kwargs: bool | None = None
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: TypedModule[M, [], Any],
    hook: ShortPreHook[M, tuple[()]],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
@overload
def register_forward_pre_hook(
    module: TakesFirst[M, A, Any],
    hook: ShortPreHook[M, ArgsFrom[A]],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
) -> Handle: ...
def register_forward_pre_hook(
    module: Any, hook: AnyHook, *, prepend: bool = False, with_kwargs: bool | None = None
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

    def add(tables: Tables, key: int, function: AnyHook) -> None:
        entry = PreAdapter(function, merges=with_kwargs is None) if long else ShortAdapter(function)
        tables.add(key, pre=entry, pre_kwargs=long, prepend=prepend)
        if prepend:
            note_prepended((id(tables.pre), None), key)

    return _register(module, hook, add, LocalTableHook)


@overload
def register_forward_hook(
    module: TypedModule[M, ..., R],
    hook: ShortForwardHook[M, R] | LongHookForOutput[M, R],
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
@overload
def register_forward_hook(
    module: TypedModule[M, ..., R],
    hook: BindingForwardHook[M, R],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
@overload  # in generic code, a hook that takes any output
def register_forward_hook(
    module: M,
    hook: ShortForwardHook[M, Anything],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
@overload
def register_forward_hook(
    module: M,
    hook: LongForwardHook[M, Anything],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
@overload
def register_forward_hook(
    module: Untyped,
    hook: ForwardHook[Untyped, Any],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
@overload
def register_forward_hook(
    module: TypedModule[M, ..., R],
    hook: ShortForwardHook[M, R] | LongHookForOutput[M, R],
    *,
    prepend: bool = False,
    with_kwargs: bool | None = None,
    always_call: bool = False,
) -> Handle: ...
def register_forward_hook(
    module: Any,
    hook: AnyHook,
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

    def add(tables: Tables, key: int, function: AnyHook) -> None:
        entry = ForwardAdapter(function) if long else ShortAdapter(function)
        flags = {"forward_kwargs": long, "forward_always": always_call}
        tables.add(key, None, entry, **flags, prepend=prepend)
        if prepend:
            note_prepended((id(tables.forward), None), key)

    return _register(module, hook, add, LocalTableHook, Tables._fields.index("forward"))


@overload
def register_around_hook(
    module: TypedModule[M, P, R], hook: AroundHook[M, P, R], *, prepend: bool = False
) -> Handle: ...
@overload
def register_around_hook(
    module: Untyped, hook: AroundHook[Untyped, ..., Any], *, prepend: bool = False
) -> Handle: ...
@overload
def register_around_hook(
    module: M, hook: GenericAroundHook[M], *, prepend: bool = False
) -> Handle: ...
def register_around_hook(module: Any, hook: AnyHook, *, prepend: bool = False) -> Handle:
    """Run `hook` in place of `module`'s `forward`: after all pre-hooks, before all forward hooks.

    Args:
        module: Any module. Its class stays as it is.
        hook: `(module, forward, ...)`, where the rest are `forward`'s own parameters. It may call
            `forward` once, several times or never. What it returns is the output.
        prepend: Run outside the around hooks that are already there, and not inside them.
    """
    check_module(module)
    target: Any = module
    check_around_hook(hook, target)

    def add(tables: Tables, key: int, function: AnyHook) -> None:
        add_around_hook(target, tables, key, AroundEntry(function), prepend=prepend)

    return _register(module, hook, add, LocalHook)


@overload
def register_backward_hook(
    module: M, hook: ShortBackwardHook[M, Tensor, Tensor], *, prepend: bool = False
) -> Handle: ...
@overload
def register_backward_hook(
    module: TypedModule[M, ..., R], hook: LongBackwardHook[M, Tensor, R], *, prepend: bool = False
) -> Handle: ...
@overload
def register_backward_hook(
    module: TakesFirst[M, A, R], hook: UnusualBackwardHook[M, A, R], *, prepend: bool = False
) -> Handle: ...
@overload  # in generic code, a hook that takes any output
def register_backward_hook(
    module: M, hook: LongBackwardHook[M, Tensor, Anything], *, prepend: bool = False
) -> Handle: ...
@overload
def register_backward_hook(
    module: Untyped, hook: LongBackwardHook[Untyped, Tensor, Any], *, prepend: bool = False
) -> Handle: ...
@overload
def register_backward_hook(
    module: M, hook: ShortBackwardHook[M, Tensor, Tensor], *, prepend: bool = False
) -> Handle: ...
def register_backward_hook(module: Any, hook: AnyHook, *, prepend: bool = False) -> Handle:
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
    return _register_gradient_hook(module, hook, "long" if long else "short", prepend)


def register_grad_hook(
    module: M,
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
    return _register_gradient_hook(module, hook, "input" if inputs else "output", prepend)


def _register_gradient_hook(module: Any, hook: AnyHook, kind: Kind, prepend: bool) -> Handle:
    from hookkit._backward import CompiledHookKey, GradientHook  # large, so imported late

    def add(tables: Tables, key: int, function: AnyHook) -> None:
        entry = GradientHook(function, kind)
        entry.ticket = CompiledHookKey(entry, module) if kind in ("input", "output") else None
        add_gradient_hook(tables, key, entry, prepend=prepend)

    return _register(module, hook, add, LocalHook)


def _register(
    module: Any,
    hook: AnyHook,
    add: Callable[[Tables, int, AnyHook], None],
    as_local: type[LocalHook],
    home: int = 0,
) -> Handle:
    """Do what all kinds of hook share, around the `add` that puts this kind into the tables.

    That is to choose an id, to confine the hook to an enclosing `local()`, and to tell checkpoints
    and compiled models of it. If a step fails, the hook is removed again. `home` is the position in
    `Tables` of the table that the handle shows to torch.
    """
    local = current_local()
    with lock:
        tables = open_tables(module)
        key = free_id(tables)
        handle = Handle(key, tables, home, module)
        try:
            if local is not None:
                hook = as_local(hook, Callers(local), tables, key)
                who = f"The hook {name_of(hook)} on {describe(module)}"
                remove = partial(_remove_local, handle, hook.copies)
                local.members[key], handle._local = (
                    (remove, partial(hook.callers.report, who)),
                    local,
                )
            add(tables, key, hook)
            note_arrival([entry_of(tables, key)], lambda _: handle.paused())
            notice_late_hook(module, tables, key)
            return handle
        except BaseException:
            remove_hook(tables, key)
            raise


def _remove_local(handle: Handle, copies: list[Any]) -> None:
    handle.remove()
    remove_from_copies(copies)


def add_gradient_hook(
    tables: Tables, key: int, hook: GradientHook, *, prepend: bool = False
) -> None:
    from hookkit._backward import Watch  # large, and many programs never need it

    _add_to_group(tables, tables.group(WATCH_ID) or Watch(), key, hook, prepend)


def add_around_hook(
    module: nn.Module, tables: Tables, key: int, hook: AroundEntry, *, prepend: bool = False
) -> None:
    group = around_hooks_in(tables)
    _add_to_group(tables, group, key, hook, prepend)
    group.forward_of(module)


def _add_to_group(
    tables: Tables, group: HookGroup[Any], key: int, hook: Any, prepend: bool
) -> None:
    group.add(key, hook, prepend=prepend)
    group.install(tables)
    if prepend:
        note_prepended((id(tables.pre), group.key), key)


def check_module(module: object) -> None:
    """Raise unless `module` is an `nn.Module` whose constructor has run."""
    if not isinstance(module, nn.Module):
        found = (
            f"the class {module.__name__}" if isinstance(module, type) else name_of(type(module))
        )
        raise HookError(f"Expected an instance of torch.nn.Module, but got {found}.")
    if FORWARD_HOOKS not in module.__dict__:
        raise HookError(
            f"{name_of(type(module))} is not initialised yet. Call super().__init__() first."
        )


def open_tables(module: nn.Module) -> Tables:
    """The module's tables, ready to register in. A replica first gets a copy of the shared ones."""
    if isinstance(module, ScriptModule):
        raise HookError(
            f"{module.original_name} is a TorchScript module, which runs no Python hooks. "
            "Hook the module that it was made from, or use torch.compile."
        )
    if shares_tables(module):
        unshare_tables(module)
    return tables_of(module)


def free_id(tables: Tables) -> int:
    """An id that none of this module's hooks has. One that was loaded from a file may have any."""
    return new_id(tables.pre, tables.forward, *(group.by_id for group in tables.groups()))


def temporary_id(tables: Tables) -> int:
    """The lowest id that is free for a tool's hooks.

    A new id each time would make Dynamo recompile.
    """
    key = FIRST_ID + 1
    while key in tables.pre or key in tables.forward or is_paused(tables.pre, key):
        key += 1
    return key
