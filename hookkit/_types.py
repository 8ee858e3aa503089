"""The static types of hooks, and the protocol that reads a module's types from `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeAlias

from torch import Tensor, nn
from typing_extensions import ParamSpec, TypeVar, Unpack

from hookkit._errors import AS_PLAIN_PYTHON

P = ParamSpec("P")
Q = ParamSpec("Q", default=...)
M = TypeVar("M", bound=nn.Module, default=Any)
R = TypeVar("R", default=Any)
UntypedModule: TypeAlias = (
    nn.RNNBase
    | nn.MaxPool1d
    | nn.MaxPool2d
    | nn.MaxPool3d
    | nn.AdaptiveMaxPool1d
    | nn.AdaptiveMaxPool2d
    | nn.AdaptiveMaxPool3d
)
"""torch's modules whose output type depends on an argument or an option, and so is not checked."""
Untyped = TypeVar("Untyped", bound=UntypedModule)
M_co = TypeVar("M_co", bound=nn.Module, covariant=True)
F = TypeVar("F")
Function = TypeVar("Function", bound=Callable[..., Any])
A = TypeVar("A", default=Any)
A_contra = TypeVar("A_contra", contravariant=True)
F_co = TypeVar("F_co", covariant=True)
R_co = TypeVar("R_co", covariant=True)
M_contra = TypeVar("M_contra", bound=nn.Module, contravariant=True, default=Any)

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
AnyHook: TypeAlias = Callable[..., Any]


class TypedModule(Protocol[M_co, P, R_co]):
    """Any module. Matching it tells a checker the module's class, parameters and result."""

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    # `eval` returns Self, which is how the class is found with no generics in the user's code.
    def eval(self) -> M_co: ...


class TakesFirst(Protocol[M_co, A_contra, R_co]):
    """A module whose `forward` has a positional parameter. Matching it gives the first's type."""

    def forward(self, first: A_contra, /, *args: Any, **kwargs: Any) -> R_co: ...

    def eval(self) -> M_co: ...


class HasForward(Protocol[F_co]):
    @property
    def forward(self) -> F_co: ...


class TypedAsForward(Protocol):
    """The type of `__call__`: that of `forward`, with its overloads and type variables."""

    # Without the bound, mypy would solve this by the type that the caller expects of the result.
    def __get__(self, module: HasForward[Function], owner: object = None, /) -> Function: ...

    # pyright asks for this, and not for `__get__`, where a module is passed as a function.
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class Anything(Protocol):
    """A type that no class has. Only a parameter annotated `object` or `Any` accepts it."""

    def __no_class_has_this__(self) -> None: ...


class Impossible(Protocol):
    """The `self` of an overload that is never chosen.

    pyright rejects `class X(HookMixin, nn.Linear)` unless some overload is as wide as torch's.
    """

    def __no_module_has_this__(self) -> None: ...


ATTENTION_PARTS = "query", "key", "value", "scores", "probs", "heads"


class PerCallHook:
    """A hook that decides anew for each call of its module what is to run, if anything.

    The tools' hooks are such, and so are those from inside `local()`, since they serve only some
    callers.
    """

    __slots__ = ()
    is_users = False
    """Whether it holds a user's hook, and is not a part of a tool."""

    def for_call(self, module: nn.Module) -> AnyHook | None:
        """The function for this call, or `None` to let the call run as if there were no hook."""
        raise NotImplementedError

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        """The same while Dynamo traces the call. By default, it breaks the graph."""
        _as_plain_python()
        return self.for_call(module)

    def has_caller(self) -> bool:
        """For a user's hook: whether it serves the code that is running now."""
        return True


def _as_plain_python() -> None:
    """Dynamo breaks its graph at a call of this. `torch.compiler.disable` would import Dynamo."""


vars(_as_plain_python).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=AS_PLAIN_PYTHON)


ArgsFrom: TypeAlias = tuple[A, Unpack[tuple[Any, ...]]]
"""Fits a parameter of `tuple[A]`, `tuple[A, int]`, `tuple[A, ...]` or `tuple[Any, ...]`."""

TorchArgs: TypeAlias = tuple[()] | ArgsFrom[Tensor]
"""Fits `tuple[Tensor, ...]` and `tuple[Any, ...]`, which torch's users write for any module."""

_TorchGrads: TypeAlias = tuple[Tensor, ...] | Tensor  # as torch annotates its own backward hooks

LongPreHook: TypeAlias = Callable[[M, A, Kwargs], object]
ShortPreHook: TypeAlias = Callable[[M, A], object]
LongForwardHook: TypeAlias = Callable[[M, Args, Kwargs, R], R | None]
ShortForwardHook: TypeAlias = Callable[[M, Args, R], R | None]
LongBackwardHook: TypeAlias = Callable[[M, ArgsFrom[A], Kwargs, R], tuple[Args, Kwargs] | None]
ShortBackwardHook: TypeAlias = Callable[[M, ArgsFrom[A], ArgsFrom[R]], Args | None]

UnusualBackwardHook: TypeAlias = (
    ShortBackwardHook[M, A, R]
    | ShortBackwardHook[M, A, Tensor]
    | ShortBackwardHook[M, Tensor, R]
    | ShortBackwardHook[M, None, Tensor]
    | LongBackwardHook[M, A, R]
    | LongBackwardHook[M, None, R]
    | Callable[[M, _TorchGrads, _TorchGrads], _TorchGrads | None]
)
"""The gradient of a list is a list, and that of a string is `None`. `A` is the first argument."""

PreHook: TypeAlias = ShortPreHook[M, Args] | LongPreHook[M, Args]
"""A pre-hook of either form, for modules of class `M`."""

ForwardHook: TypeAlias = LongForwardHook[M, R] | ShortForwardHook[M, R]
"""A forward hook of either form, for modules of class `M` whose output is an `R`."""

BackwardHook: TypeAlias = LongBackwardHook[M, Tensor, R] | ShortBackwardHook[M, Tensor, Tensor]
"""A backward hook of either form, for modules of class `M` whose output is an `R`."""

GradHook: TypeAlias = Callable[[M, str, Tensor], Tensor | None]
"""A grad hook for modules of class `M`."""


class BindingPreHook(Protocol[M_contra]):
    """`lambda m, a, name=name: ...`, which mypy refuses as any `Callable` with fixed parameters."""

    def __call__(self, module: M_contra, args: TorchArgs, bound: Any = ..., /) -> object: ...


class BindingForwardHook(Protocol[M_contra, R]):
    """`lambda m, a, o, name=name: ...`, which mypy refuses as a `Callable` of three."""

    def __call__(
        self, module: M_contra, args: Args, output: R, bound: Any = ..., /
    ) -> R | None: ...


class LongHookForOutput(Protocol[M_contra, R]):
    """`LongForwardHook` for a union with the short form. mypy's messages show this name.

    It is a protocol, since mypy infers a lambda's parameters only if the union has one `Callable`.
    """

    def __call__(self, module: M_contra, args: Args, kwargs: Kwargs, output: R, /) -> R | None: ...


class AroundHook(Protocol[M_contra, Q, R]):
    """An around hook: `AroundHook[M, P, R]` is for modules of class `M` with `forward(P) -> R`."""

    def __call__(
        self, module: M_contra, forward: Callable[..., R], /, *args: Q.args, **kwargs: Q.kwargs
    ) -> R: ...


class GenericAroundHook(Protocol[M_contra]):
    """An around hook with a `ParamSpec` of its own, which fits any `forward`."""

    def __call__(
        self, module: M_contra, forward: Callable[P, F], /, *args: P.args, **kwargs: P.kwargs
    ) -> F: ...
