"""`HookMixin`, which gives a module class typed calls and hookkit's methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast, overload

from torch import LongTensor, Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.lazy import LazyModuleMixin
from typing_extensions import Self

from hookkit import _register
from hookkit._context.frames import package_of_caller
from hookkit._entries.handles import Handle, as_handle
from hookkit._entries.tables import AROUND_ID, tables_of, unshare_tables
from hookkit._errors import SCRIPT_REFUSAL, HookError, describe
from hookkit._listing import hooks_on
from hookkit._pipeline import make_call
from hookkit._torch.dynamo import guard_on_hooks, inline_only
from hookkit._torch.tables import has_own_dispatch
from hookkit._types import (
    A,
    AnyHook,
    ArgsFrom,
    AroundHook,
    BindingForwardHook,
    BindingPreHook,
    GenericAroundHook,
    GradHook,
    Impossible,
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
    TypedAsForward,
    TypedModule,
    UntypedModule,
    UnusualBackwardHook,
)


class HookMixin(nn.Module):
    """Gives a module class typed calls and hookkit's hooks. List it before the other base.

    Examples:
        >>> class Linear(HookMixin, torch.nn.Linear): ...
    """

    _guards_on_own_hooks = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _has_plain_call(cls):
            cls.__call__ = make_call(cls)  # type: ignore[method-assign]
        # A lazy module would turn into torch's class at its first call, and lose these methods.
        if not issubclass(getattr(cls, "cls_to_become", None) or cls, HookMixin):
            type.__setattr__(cls, "cls_to_become", None)

    if TYPE_CHECKING:
        __call__: TypedAsForward
    else:

        @inline_only
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            """Run the pre-hooks, `forward` and the forward hooks."""
            # Most calls stay in `make_call`, and come here only when torch must see them.
            if is_dynamo_compiling():
                guard_on_hooks(self)
            return super().__call__(*args, **kwargs)

    # `_register` says why the overloads are these, in this order.
    @overload  # type: ignore[override]
    def register_forward_pre_hook(
        self: TakesFirst[M, A, Any],
        hook: ShortPreHook[M, ArgsFrom[A]],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TakesFirst[M, A, Any],
        hook: LongPreHook[M, ArgsFrom[A]],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TakesFirst[M, LongTensor, Any],
        hook: ShortPreHook[M, ArgsFrom[Tensor]],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TakesFirst[M, LongTensor, Any],
        hook: LongPreHook[M, ArgsFrom[Tensor]],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TypedModule[M, ..., Any],
        hook: ShortPreHook[M, TorchArgs],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TypedModule[M, ..., Any],
        hook: LongPreHook[M, TorchArgs],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TypedModule[M, ..., Any],
        hook: BindingPreHook[M],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TypedModule[M, [], Any],
        hook: ShortPreHook[M, tuple[()]],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    @overload
    def register_forward_pre_hook(
        self: TakesFirst[M, A, Any],
        hook: ShortPreHook[M, ArgsFrom[A]],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
    ) -> Handle: ...
    def register_forward_pre_hook(
        self: Any, hook: AnyHook, *, prepend: bool = False, with_kwargs: bool | None = None
    ) -> Handle:
        """See [`register_forward_pre_hook`][hookkit.register_forward_pre_hook]."""
        if package_of_caller() in _LIBRARIES:
            options = {"prepend": prepend, "with_kwargs": bool(with_kwargs)}
            return _by_torch(nn.Module.register_forward_pre_hook, self, hook, options)
        return _register.register_forward_pre_hook(
            self, hook, prepend=prepend, with_kwargs=with_kwargs
        )

    @overload  # type: ignore[override]
    def register_forward_hook(
        self: TypedModule[M, ..., R],
        hook: ShortForwardHook[M, R] | LongHookForOutput[M, R],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
        always_call: bool = False,
    ) -> Handle: ...
    @overload
    def register_forward_hook(
        self: TypedModule[M, ..., R],
        hook: LongForwardHook[M, R],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
        always_call: bool = False,
    ) -> Handle: ...
    @overload
    def register_forward_hook(
        self: TypedModule[M, ..., R],
        hook: BindingForwardHook[M, R],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
        always_call: bool = False,
    ) -> Handle: ...
    @overload
    def register_forward_hook(
        self: TypedModule[M, ..., R],
        hook: ShortForwardHook[M, R] | LongHookForOutput[M, R],
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
        always_call: bool = False,
    ) -> Handle: ...
    @overload
    def register_forward_hook(
        self: Impossible,
        hook: AnyHook,
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
        always_call: bool = False,
    ) -> Handle: ...
    def register_forward_hook(
        self: Any,
        hook: AnyHook,
        *,
        prepend: bool = False,
        with_kwargs: bool | None = None,
        always_call: bool = False,
    ) -> Handle:
        """See [`register_forward_hook`][hookkit.register_forward_hook]."""
        if package_of_caller() in _LIBRARIES:
            options = {"prepend": prepend, "with_kwargs": bool(with_kwargs)}
            options["always_call"] = always_call
            return _by_torch(nn.Module.register_forward_hook, self, hook, options)
        return _register.register_forward_hook(
            self, hook, prepend=prepend, with_kwargs=with_kwargs, always_call=always_call
        )

    @overload
    def register_around_hook(
        self: TypedModule[M, P, R], hook: AroundHook[M, P, R], *, prepend: bool = False
    ) -> Handle: ...
    @overload
    def register_around_hook(
        self: TypedModule[UntypedModule, P, Any],
        hook: AroundHook[Any, P, Any],
        *,
        prepend: bool = False,
    ) -> Handle: ...
    @overload
    def register_around_hook(
        self: TypedModule[M, ..., Any], hook: GenericAroundHook[M], *, prepend: bool = False
    ) -> Handle: ...
    def register_around_hook(self: Any, hook: AnyHook, *, prepend: bool = False) -> Handle:
        """See [`register_around_hook`][hookkit.register_around_hook]."""
        return _register.register_around_hook(self, hook, prepend=prepend)

    @overload
    def register_backward_hook(
        self: TypedModule[M, ..., Any],
        hook: ShortBackwardHook[M, Tensor, Tensor],
        *,
        prepend: bool = False,
    ) -> Handle: ...
    @overload
    def register_backward_hook(
        self: TypedModule[M, ..., R], hook: LongBackwardHook[M, Tensor, R], *, prepend: bool = False
    ) -> Handle: ...
    @overload
    def register_backward_hook(
        self: TakesFirst[M, A, R], hook: UnusualBackwardHook[M, A, R], *, prepend: bool = False
    ) -> Handle: ...
    @overload
    def register_backward_hook(
        self: TypedModule[M, ..., Any],
        hook: ShortBackwardHook[M, Tensor, Tensor],
        *,
        prepend: bool = False,
    ) -> Handle: ...
    @overload
    def register_backward_hook(self: Impossible, hook: AnyHook) -> Handle: ...
    def register_backward_hook(self: Any, hook: AnyHook, *, prepend: bool = False) -> Handle:
        """See [`register_backward_hook`][hookkit.register_backward_hook]."""
        return _register.register_backward_hook(self, hook, prepend=prepend)

    def register_grad_hook(
        self: TypedModule[M, ..., Any],
        hook: GradHook[M],
        *,
        prepend: bool = False,
        inputs: bool = False,
    ) -> Handle:
        """See [`register_grad_hook`][hookkit.register_grad_hook]."""
        return _register.register_grad_hook(cast(M, self), hook, prepend=prepend, inputs=inputs)

    def _replicate_for_data_parallel(self) -> Self:
        """Give a `DataParallel` replica its own tables, where torch shares the original's."""
        replica: Self = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        unshare_tables(replica)
        if (around := tables_of(replica).pre.get(AROUND_ID)) is not None:
            around.forward_of(replica)
        return replica

    def __prepare_scriptable__(self) -> nn.Module:
        """Refuse `torch.jit.script` of a module whose hooks TorchScript would drop."""
        # torch has better advice for a lazy module, whose pre-hook goes away at its first call.
        is_lazy = isinstance(self, LazyModuleMixin) and self.has_uninitialized_params()
        hooks = [] if is_lazy else hooks_on(self)
        if not all(_is_written_for_torchscript(kind, hook) for kind, hook, _ in hooks):
            raise HookError(f"{describe(self)}: {SCRIPT_REFUSAL}")
        prepare: Callable[[], nn.Module] = getattr(super(), "__prepare_scriptable__", lambda: self)
        return prepare()


_LIBRARIES = {
    *("torch", "torchao", "torchvision", "transformers", "accelerate", "peft", "diffusers"),
    *("deepspeed", "lightning", "pytorch_lightning", "captum", "opacus", "timm", "wandb"),
}
"""A hook that one of these registers is its own, as it would be on any module. It goes through
torch's method, so that `local()` does not confine it and `remove_hooks` does not take it away."""


def _by_torch(register: Any, module: Any, hook: object, options: dict[str, bool]) -> Handle:
    """Register a hook with torch's own method `register`, and give one of our handles for it."""
    _register.check_module(module)
    _register.open_tables(module)
    return as_handle(register(module, hook, **options))


def _has_plain_call(cls: type[HookMixin]) -> bool:
    """Whether our `__call__` may serve `cls`: no base has one of its own, which ours would skip."""
    calls = [
        vars(base).get("__call__") for base in cls.__mro__ if base not in (HookMixin, nn.Module)
    ]
    own = [call for call in calls if call is not None and not hasattr(call, "is_pipeline")]
    return not own and not has_own_dispatch(cls)


def _is_written_for_torchscript(kind: str, hook: object) -> bool:
    """TorchScript takes only forward hooks and pre-hooks that are annotated plain functions."""
    count = {"forward_pre": 2, "forward": 3}.get(kind)
    if not inspect.isfunction(hook) or hook.__code__.co_argcount != count:
        return False
    return hook.__code__.co_varnames[1] in hook.__annotations__


class HookableModule(HookMixin):
    """An `nn.Module` with the mixin: subclass it and write `forward` as usual."""
