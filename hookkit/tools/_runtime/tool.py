"""What a tool is, and what it is told of each call."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from torch import nn

from hookkit._context.callers import Callers, Scope
from hookkit._context.recomputation import copy_of
from hookkit._signature import ForwardParameters
from hookkit._types import AnyHook, Args, Kwargs

if TYPE_CHECKING:
    from hookkit._backward import Kind
    from hookkit.tools._runtime.requests import Request

S = TypeVar("S")


@dataclass(slots=True)
class Target:
    """What a tool wants of one module's calls. It always gets their output."""

    name: str
    module: nn.Module
    options: Any = None
    """The tool's own. Traced code may read this, but not `name`: layers share their graphs."""
    inputs: bool = False
    gradients: Sequence[Kind] = ()
    inside: bool = False
    around: Literal["outermost", "innermost"] | None = None
    is_selected: bool = True
    """False for a module that the tool follows for its own ends, and the user did not ask for."""
    first_number: int = 0


@dataclass(slots=True)
class ModelPass:
    """One call of the model."""

    number: int
    """Whatever the tool's `begin_pass` gave."""
    opener: object = None
    """The tap whose call is the pass, if there is one such call."""
    arguments: tuple[nn.Module, Args, Kwargs] | None = None


Outcome = Literal["returned", "raised", "interrupted"]


class Call(Generic[S]):
    """One call of one module, or its recomputation. `S` is what the tool keeps for it."""

    __slots__ = (
        *("frame", "in_graph", "is_matched", "is_recomputation", "is_taken"),
        *("model_pass", "module", "name", "number", "options", "outer", "parameters", "state"),
        "tap",
    )
    state: S
    tap: Any
    parameters: ForwardParameters
    """What `forward` calls its arguments. It is set if the target wants `inputs`."""
    frame: FrameType | None
    """A frame that lasts as long as the call. Once it is off the stack, the call is over."""
    outer: Call[S] | None
    """The call around it that this tool follows, on this thread."""
    in_graph: bool
    """Whether a compiled graph reports it. Its values then have no autograd history."""

    def __init__(self, name: str, module: nn.Module, options: Any) -> None:
        self.name, self.module, self.options = name, module, options
        self.number = 0
        """Counted by module. A recomputation has the number of the call that it repeats."""
        self.model_pass: ModelPass | None = None
        self.is_recomputation = self.is_taken = False
        self.is_matched = True
        """False if unknown code recomputes it. `number` is then that of the latest call."""


class Tool(Generic[S]):
    """A tool's part of the work. Each method that it does not fill in does nothing."""

    name: ClassVar[str]
    edits: ClassVar[bool] = False
    """A tool that edits runs before other hooks, and Dynamo traces its `on_inputs` and `on_output`.
    For one that only watches, the compiled graph calls those as plain Python."""
    is_traceable = False
    """Whether, with its options, it works without a graph break."""
    model: nn.Module | None = None
    """Set it to learn of the model's passes."""
    wants_model_inputs = False
    function: Any = None
    """What the user gave to make the new values, if that is a function."""
    scope: Scope
    callers: Callers
    """The block and whom it serves, from when it is entered."""

    # --- The block ----------------------------------------------------------------------------

    def start(self) -> Any:
        """Get ready. The result is what `with ... as` gives."""

    def targets(self) -> Iterable[Target]:
        raise NotImplementedError

    def end(self, error: BaseException | None) -> None:
        """The hooks are gone. It also runs if `start` was interrupted."""

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        """Warn or raise of how the block went. `True` swallows `error`.

        `ran` names the targets that were called. It is `None` if there is nothing to say of those.
        """
        return False

    def on_dismissal(self, name: str) -> None:
        """`remove_hooks` has taken the tool off this module."""

    def begin_pass(self) -> int:
        return 0

    def end_pass(self, model_pass: ModelPass, outcome: Outcome) -> None:
        pass

    # --- One call -----------------------------------------------------------------------------

    def begin(self, call: Call[S]) -> bool:
        """Set `call.state`, or return `False` to hear no more of this call."""
        return True

    def on_inputs(self, call: Call[S], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """May return new arguments."""

    def around(self, call: Call[S], forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Runs in place of `forward`."""

    def requests(self, call: Call[S]) -> Sequence[Request]:
        """What it wants from inside `forward`."""
        return ()

    def on_output(self, call: Call[S], output: Any) -> Any:
        """May return a new output."""

    def on_failure(self, call: Call[S]) -> None:
        """The call raised, or was cut short."""

    def gradient_hook(self, call: Call[S], kind: Kind) -> AnyHook | None:
        """The hook of this kind for the call."""

    # --- Compiled code ------------------------------------------------------------------------

    def wants_traced(self, call: Call[S], side: str, value: Any) -> bool:
        """Whether the graph must hand over the `"input"` or `"output"`, for a tool that watches.

        Dynamo traces this, and it may break the graph.
        """
        return True

    def likeness(self) -> object:
        """Equal for tools that Dynamo would trace alike."""
        return self.name, self.is_traceable

    # --- Checkpoints --------------------------------------------------------------------------

    def for_recomputations(self) -> Tool[S]:
        """The tool that repeats this one's edits once its block has ended."""
        ended = copy.copy(self)  # the block may be entered again, and must then run the original
        ended.function = copy_of(self.function)
        return ended


@cache
def inside() -> Any:
    """`follow`, `Client` and `Request`. Their package is large, and only some paths need it."""
    return import_module("hookkit.tools._inside.following")
