"""What a tool is, and how one call of a module reaches it.

    with capture(model, "h.3"):       a `Tool` names its `Tap`s, one for each module
        model(x)                      `Tap.open` makes a `Call`, for the tool's `begin`
                                      `Tap.close` hands that call's output to `on_output`

torch runs no forward hook on Ctrl-C, and a compiled graph none on any exception. So a call is not
trusted to report its end. It is over once its frame has left the stack, which is checked whenever
the tool's calls are next looked at.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from threading import get_ident
from typing import Any, ClassVar, Generic, Literal, TypeVar
from weakref import WeakSet

from torch import nn

from hookkit._backward import Kind
from hookkit._context.callers import Callers
from hookkit._context.frames import Frame, is_called_by, is_running, own_frame
from hookkit._context.recomputation import (
    RecomputedHook,
    may_repeat,
    next_note,
    note_call,
    refuse_if_removed,
    takes_part,
)
from hookkit._entries.handles import Handle
from hookkit._errors import shorten_traceback
from hookkit._signature import ForwardParameters, forward_parameters
from hookkit._text import module_label
from hookkit._torch.checkpoints import in_torch_recomputation
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.parallel import in_shape_inference
from hookkit._torch.replicas import this_thread
from hookkit._torch.tables import is_exporting_here, lock
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._runtime.passes import ModelPass, Outcome, Passes
from hookkit.tools._runtime.requests import Request
from hookkit.tools._runtime.tokens import Positions

S = TypeVar("S")


class Call(Generic[S]):
    """One call of one module, or its recomputation. `S` is what the tool keeps for it."""

    __slots__ = (
        *("frame", "in_graph", "is_matched", "is_recomputation", "is_taken", "model_pass", "name"),
        *("module", "number", "options", "outer", "parameters", "positions", "state", "tap"),
    )
    state: S
    tap: Tap
    parameters: ForwardParameters
    """What `forward` calls its arguments. It is set if the tap wants `inputs`."""
    frame: Frame | None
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
        self.positions: Positions | None = None
        """Of the tokens of the nearest call around it that was given some, if the tool asks."""
        self.is_recomputation = self.is_taken = False
        """A call is taken if the tool's `begin` has asked to hear more of it."""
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
    """A tool that sets this is told of the model's passes."""
    wants_model_inputs = False
    """Whether each pass must keep the model's arguments, for `Place.inputs`."""
    goes_by_tokens = False
    """Whether each call must know its `positions`. The tool then needs `model` too."""
    function: Any = None
    """What the user gave to make the new values, if that is a function."""

    # The block sets these as it is entered.
    is_open = may_be_compiled = False
    may_miss_calls = False
    """Set by a pause, an export or a `stop=`, after which a module that never ran is no mistake."""
    callers: Callers
    rank: int
    """Where tools meet at a value, the lowest comes first: edits, in the order of entry."""
    backward_pass: int
    """The id of the backward pass inside which the block was entered, or -1."""
    handle_of: Callable[[list[Tap]], Handle]
    """Gives a handle that removes or pauses some of its taps."""
    passes: Passes | None
    innermost: dict[int, Call[S]]
    """By thread, the innermost call that is under way."""
    notes: dict[object, Any]
    """What is remembered from call to call, such as the warnings that have been given."""

    # --- The block ----------------------------------------------------------------------------

    def start(self) -> Any:
        """Get ready. The result is what `with ... as` gives."""

    def taps(self) -> Iterable[Tap]:
        """A new tap for each module that the tool wants to hear of."""
        raise NotImplementedError

    def end(self, error: BaseException | None) -> None:
        """Let go of all, now that the hooks are gone. It also runs if `start` was interrupted."""

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        """Warn or raise about how the block went. `True` swallows `error`.

        `ran` names the modules that were called. It is `None` if there is nothing to say of those.
        """
        return False

    def on_dismissal(self, name: str) -> None:
        """`remove_hooks` has taken the tool off the module of this name."""

    def begin_pass(self) -> int:
        """A call of the model begins. The result becomes the pass's number."""
        return 0

    def end_pass(self, model_pass: ModelPass, outcome: Outcome) -> None:
        """A call of the model has ended."""

    # --- One call -----------------------------------------------------------------------------

    def begin(self, call: Call[S]) -> bool:
        """Set `call.state`, or return `False` to hear no more of this call."""
        return True

    def on_inputs(self, call: Call[S], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """Look at the arguments, for a tap with `inputs`. It may return new ones."""

    def around(self, call: Call[S], forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Run in place of `forward`, for a tap with `around`."""

    def requests(self, call: Call[S]) -> Sequence[Request]:
        """What the tool wants from inside `forward`, for a tap with `inside`."""
        return ()

    def on_output(self, call: Call[S], output: Any) -> Any:
        """Look at the output. It may return a new one."""

    def on_failure(self, call: Call[S]) -> None:
        """The call raised, or was cut short, so it has no output."""

    def gradient_hook(self, call: Call[S], kind: Kind) -> AnyHook | None:
        """The hook that gets this call's gradients, for each kind in a tap's `gradients`."""

    # --- Compiled code ------------------------------------------------------------------------

    def wants_traced(self, call: Call[S], side: str, value: Any) -> bool:
        """Whether the graph must hand over the `"input"` or `"output"`, for a tool that watches.

        Dynamo traces this, and it may break the graph.
        """
        return True

    def likeness(self) -> object:
        """A value that is equal for two tools which Dynamo would trace into the same graph."""
        return self.name, self.is_traceable

    # --- Not to be filled in ------------------------------------------------------------------

    def current_call(self, frame: Frame | None) -> Call[S] | None:
        """This thread's innermost call, after ending those that do not run `frame`."""
        while (call := self.innermost.get(get_ident())) is not None:
            if is_running(call.frame, frame):
                return call
            call.tap.fail(call)
        return None


open_tools: WeakSet[Tool[Any]] = WeakSet()


class Tap(RecomputedHook):
    """One tool on one module: what the tool wants of its calls. It always gets their output."""

    __slots__ = (
        *("__weakref__", "around", "earlier", "gives_inputs", "gives_positions", "gradients"),
        *("inputs", "inside"),
        *("is_removed", "is_selected", "is_wanted", "latest", "module", "name", "numbers"),
        *("options", "pauses", "spans_pass", "tool", "traced", "undo"),
    )
    tool: Tool[Any]
    earlier: set[int]
    """While it is paused, the ids of the hooks that stood before it."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        options: Any = None,
        inputs: bool = False,
        gradients: Sequence[Kind] = (),
        inside: Callable[[Tap], None] | None = None,
        around: Literal["outermost", "innermost"] | None = None,
        is_selected: bool = True,
    ) -> None:
        self.name, self.module = name, module
        self.options = options
        """The tool's own. Traced code may read this, but not `name`: layers share their graphs."""
        self.inputs, self.gradients, self.around = inputs, gradients, around
        self.inside = inside
        """For paths inside the `forward`, the function that attaches the tap there."""
        self.is_selected = is_selected
        """False for a module that the tool follows for its own ends. Users are not shown those."""
        self.is_wanted = True
        """False if the block added the tap only to learn of passes. The tool hears none of it."""
        self.spans_pass = False
        """Whether the module is the model, or a part of it that holds all selected modules."""
        self.gives_inputs = False
        """Whether its arguments are `Place.inputs`, in a pass that no call around it has begun."""
        self.gives_positions = False
        """Whether its arguments may hold the tokens, for the calls inside its own."""
        self.numbers: Iterator[int] = itertools.count()
        self.latest: int | None = None
        """The number of the module's latest call."""
        self.pauses, self.is_removed = 0, False
        self.traced: Any = None
        """Its `TracedTap`, once a compiled graph has needed one."""
        self.undo: list[Callable[[], object]] = []
        """The steps that take it off the module again. It is empty while the tap is off."""

    @property
    def __name__(self) -> str:
        return self.tool.name

    def describe(self, module: object) -> str:
        return f"{self.tool.name}: the edit of {module_label(self.name)!r}"

    def has_caller(self) -> bool:
        tool = self.tool
        if self.pauses or self.is_removed:
            return False
        # An export runs on fake tensors, and a pipeline first runs each stage on empty ones.
        if not tool.edits and (is_exporting_here() or in_shape_inference()):
            tool.may_miss_calls = True
            return False
        if (replica := this_thread.replica) and replica.batch.caller in tool.innermost:
            return True
        return tool.callers.has_caller()

    def serves(self) -> bool:
        """Whether the tool takes part in the call that begins now."""
        return takes_part(self) if may_repeat() else self.has_caller()

    # --- A call begins ------------------------------------------------------------------------

    def open(
        self,
        module: nn.Module,
        arguments: tuple[Args, Kwargs] | None,
        frame: Frame,
        in_region: object,
        in_graph: bool = False,
    ) -> tuple[Args, Kwargs] | None:
        """Begin a call that the tap serves, and give new arguments if the tool has any.

        `arguments` is `None` if no tap wants them. `in_region` is the answer of `may_repeat`.
        """
        tool = self.tool
        call: Call[Any] = Call(self.name, module, self.options)
        call.tap, call.frame, call.in_graph = self, frame, in_graph
        call.outer = tool.current_call(own_frame() if in_graph else frame)
        if tool.goes_by_tokens:
            self._find_positions(call, arguments)
        if not in_region:
            self._count(call)
        elif not self._place_among_checkpoints(call):
            return None
        tool.innermost[get_ident()] = call
        call.is_taken = self.is_wanted and tool.begin(call)
        if arguments is None:
            return None
        if self.gives_inputs and call.model_pass:
            call.model_pass.arguments = call.model_pass.arguments or (module, *arguments)
        if call.is_taken and self.inputs and not (in_graph and tool.edits):
            call.parameters = forward_parameters(module)
            try:
                return tool.on_inputs(call, *arguments)
            except Exception as error:
                shorten_traceback(error)
                raise
        return None

    def _find_positions(self, call: Call[Any], arguments: tuple[Args, Kwargs] | None) -> None:
        call.positions = None if call.outer is None else call.outer.positions
        if self.gives_positions and arguments is not None:
            notes, key = self.tool.notes, (self.name, get_ident())
            notes[key] = own = Positions(call.module, *arguments, notes.get(key))
            if own.has_tokens or call.positions is None:
                call.positions = own

    def _count(self, call: Call[Any]) -> None:
        """Give a new call its number and its pass."""
        replica, outer = this_thread.replica, call.outer
        if replica is None:
            call.number = next(self.numbers)
        else:  # replicas are numbered in the order of the batch, whichever runs first
            with lock:
                notes = replica.batch.notes
                made: list[int] = notes.setdefault((self, replica.position), [])
                if (key := (self, "numbers", len(made))) not in notes:
                    notes[key] = [*itertools.islice(self.numbers, replica.batch.size)]
                made.append(notes[key][replica.position])
            call.number = made[-1]
            if outer is None or outer.model_pass is None:
                outer = self.tool.innermost.get(replica.batch.caller)
        self.latest = call.number
        if outer is not None and outer.model_pass is not None:
            call.model_pass = outer.model_pass
        elif (passes := self.tool.passes) is not None:
            call.model_pass = passes.join(self, call.frame, spans_pass=self.spans_pass)

    def _place_among_checkpoints(self, call: Call[Any]) -> bool:
        """Find out whether the call repeats another, and note it for those that will repeat it.

        The result is false for a recomputation of a call that the tool did not see.
        """
        if (note := next_note(self)) is not None:
            call.is_recomputation = True
            call.number, call.model_pass, call.positions = note
        elif backward_pass_id() in (-1, self.tool.backward_pass):
            self._count(call)
        elif self.latest is None or in_torch_recomputation():
            return False
        else:  # an autograd `Function` recomputes in a way of its own, and left no note
            call.is_recomputation, call.is_matched, call.number = True, False, self.latest
            return True
        note_call(self, (call.number, call.model_pass, call.positions))
        if self.tool.edits and self.is_wanted:
            refuse_if_removed(f"the {self.tool.name}", lambda: not self.is_removed)
        return True

    def current(self) -> Call[Any] | None:
        """The call of this module that this thread is in, if the tool has taken it."""
        if get_ident() not in self.tool.innermost:
            return None
        call = self.tool.current_call(own_frame())
        return call if call is not None and call.tap is self and call.is_taken else None

    # --- A call ends --------------------------------------------------------------------------

    def close(self, output: Any, frame: Frame | None) -> Any:
        """End a call, and give a new output if the tool has one.

        `frame` runs the call's hooks. It is `None` if a compiled graph reports the call.
        """
        tool = self.tool
        if (call := tool.innermost.get(get_ident())) is None:
            return None
        if call.tap is not self or (frame is not None and call.frame is not frame):
            call = tool.current_call(frame or own_frame())
            if call is None or call.tap is not self:
                return None
            if frame is not None and call.frame is not frame:
                # A call that raised has its hooks run by another function. torch's has outlived
                # the call's frame, which `current_call` has seen to. The mixin's is called by it.
                if is_called_by(frame, call.frame):
                    self.fail(call)
                return None
        self._pop(call)
        try:
            is_traced = call.in_graph and tool.edits  # the graph itself then holds the edit
            result = tool.on_output(call, output) if call.is_taken and not is_traced else None
        except BaseException as error:
            if is_error := isinstance(error, Exception):
                shorten_traceback(error)
            with suppress(Exception):
                self._leave_pass(call, "raised" if is_error else "interrupted")
            raise
        if call.outer is None:
            self._leave_pass(call, "returned")
        return result

    def fail(self, call: Call[Any]) -> None:
        """End a call that gave no output."""
        self._pop(call)
        try:
            if call.is_taken:
                self.tool.on_failure(call)
        finally:
            is_error = isinstance(sys.exc_info()[1], Exception)
            self._leave_pass(call, "raised" if is_error else "interrupted")

    def _pop(self, call: Call[Any]) -> None:
        call.frame = None  # which holds the call's tensors
        if call.outer is None:
            del self.tool.innermost[get_ident()]
        else:
            self.tool.innermost[get_ident()] = call.outer

    def _leave_pass(self, call: Call[Any], outcome: Outcome) -> None:
        passes, is_outermost = self.tool.passes, call.outer is None and not call.is_recomputation
        if passes is not None and call.model_pass is not None and is_outermost:
            passes.leave(call.model_pass, self, outcome)
