"""The calls that one tool sees: which are under way, their numbers, and the model's passes.

torch runs no forward hook on Ctrl-C, and a compiled graph none on any exception. So a call is not
trusted to report its end: it is over once its frame has left the stack, which is checked whenever
the account is next looked at.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import get_ident
from types import FrameType
from typing import Any

from torch import nn

from hookkit._context.callers import Callers
from hookkit._context.recomputation import (
    Guest,
    insist_on,
    may_repeat,
    next_note,
    note_call,
    takes_part,
)
from hookkit._entries.tables import lock
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._torch import dynamo, frames
from hookkit._torch.checkpoints import in_torch_recomputation
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.parallel import in_shape_inference
from hookkit._torch.replicas import this_thread
from hookkit._types import Args, Kwargs
from hookkit.tools._runtime.tool import Call, ModelPass, Outcome, Target, Tool

_ranks = itertools.count()


class Account:
    """One tool, for one time that its block is entered."""

    def __init__(self, tool: Tool[Any], callers: Callers) -> None:
        self.tool, self.callers = tool, callers
        self.is_open, self.was_paused = True, False
        self.rank = next(_ranks) + (not tool.edits) * (1 << 62)
        """Where tools meet at a value, edits come first, in the order of entry."""
        self.backward_pass = backward_pass_id()
        self.may_be_compiled = dynamo.is_in_use()
        self.selected: list[str] = []
        self.notes: dict[object, Any] = {}
        """For `_inside` to keep from call to call."""
        self.innermost: dict[int, Call[Any]] = {}
        """By thread, the innermost call that is under way."""
        self._rounds: dict[int, _Round] = {}

    def current(self, frame: FrameType | None) -> Call[Any] | None:
        """This thread's innermost call, after ending those that are no longer above `frame`."""
        while (call := self.innermost.get(get_ident())) is not None:
            above, wanted = frame, call.frame
            while above is not None and above is not wanted:
                above = above.f_back
            if above is not None:
                return call
            self.fail(call)
        return None

    def pop(self, call: Call[Any]) -> None:
        call.frame = None
        if call.outer is None:
            del self.innermost[get_ident()]
        else:
            self.innermost[get_ident()] = call.outer

    def fail(self, call: Call[Any]) -> None:
        self.pop(call)
        try:
            if call.is_taken:
                self.tool.on_failure(call)
        finally:
            is_error = isinstance(sys.exc_info()[1], Exception)
            self.leave_pass(call, "raised" if is_error else "interrupted")

    def close(self, error: BaseException | None) -> None:
        """End this thread's calls. Another's may outlast the block, and are heard of no more."""
        self.current(None)
        self.is_open = False
        while self._rounds:
            self._end_round(self._rounds.popitem()[1], error)

    # --- Passes -------------------------------------------------------------------------------

    def join_pass(self, call: Call[Any], is_anchor: bool) -> ModelPass:
        """The pass of a call that this thread makes outside any other."""
        replica = this_thread.replica
        around = None if replica is None else self.innermost.get(replica.batch.caller)
        if around is not None and around.model_pass is not None:
            return around.model_pass
        latest = self._rounds.get(get_ident())
        if latest is not None and not is_anchor and call.tap is not latest.first:
            latest.calls, latest.frame = latest.calls + 1, call.frame
            return latest.model_pass
        if latest is not None:
            self._end_round(self._rounds.pop(get_ident()), None)
        model_pass = ModelPass(self.tool.begin_pass())
        if is_anchor:
            model_pass.opener = call.tap
        else:
            expected = len(self.selected) if latest is None else latest.calls
            self._rounds[get_ident()] = _Round(model_pass, call, expected)
        return model_pass

    def leave_pass(self, call: Call[Any], outcome: Outcome) -> None:
        model_pass = call.model_pass
        if model_pass is None or call.outer is not None or call.is_recomputation:
            return
        if model_pass.opener is call.tap and self.is_open:
            self.tool.end_pass(model_pass, outcome)
        elif outcome != "returned" and (latest := self._rounds.get(get_ident())) is not None:
            latest.has_failed = True

    def _end_round(self, ended: _Round, error: BaseException | None) -> None:
        if error is not None and ended.calls < ended.expected:
            self.tool.end_pass(ended.model_pass, "interrupted")
        else:
            has_failed = ended.has_failed or ended.was_cut_short()
            self.tool.end_pass(ended.model_pass, "interrupted" if has_failed else "returned")


class _Round:
    """A pass that no one module's call spans, as when `model.encode(x)` calls several children.

    It lasts until its first module is called again.
    """

    def __init__(self, model_pass: ModelPass, call: Call[Any], expected: int) -> None:
        self.model_pass, self.first, self.expected = model_pass, call.tap, expected
        self.calls, self.frame, self.has_failed, self.thread = 1, call.frame, False, get_ident()

    def was_cut_short(self) -> bool:
        """Whether the outermost function around its last call that has ended, as `encode`, raised.

        A harvest needs this if it runs `model.forward_features(x)` and goes on past a batch that
        ran out of memory in a block that is not selected. No hook hears of that error, and counting
        calls would not tell it from an early exit. Only the frame's last instruction does.
        """
        top = sys._current_frames().get(self.thread) if self.thread != get_ident() else None
        running = {*frames(top)}
        ended = [*itertools.takewhile(lambda each: each not in running, frames(self.frame))]
        running.clear()  # it holds this very frame, which would then wait for the collector
        last = ended and dis.opname[ended[-1].f_code.co_code[ended[-1].f_lasti]]
        return bool(last) and not str(last).startswith(("RETURN", "YIELD", "RESUME"))


class Tap(Guest):
    """One tool's presence on one module."""

    __slots__ = (
        *("__weakref__", "_numbers", "account", "channel", "detach", "gives_inputs", "is_anchor"),
        *("earlier", "is_removed", "is_target", "latest", "pauses", "target"),
    )

    def __init__(self, account: Account, target: Target, *, is_target: bool = True) -> None:
        self.account, self.target = account, target
        self.is_target = is_target
        """False if the tool wants nothing of the module, which is followed only as an anchor."""
        self.is_anchor = False
        """An anchor is the model, or a part of it that holds all targets. Its call is a pass."""
        self.gives_inputs = False
        """Whether its arguments are `Place.inputs`, in a pass that no call around it has begun."""
        self.latest: int | None = None
        """The number of the module's latest call."""
        self.pauses, self.is_removed = 0, False
        self.earlier: set[int] = set()
        """While it is paused, the ids of the hooks that stood before it."""
        self.channel: Any = None
        self.detach: list[Callable[[], object]] = []
        """What takes it off the module again."""
        self._numbers: Iterator[int] = itertools.count(target.first_number)

    @property
    def __name__(self) -> str:
        return self.account.tool.name

    @property
    def users_function(self) -> object:
        return self.account.tool.function

    def describe(self, module: object) -> str:
        return f"{self.__name__}: the edit of {module_label(self.target.name)!r}"

    @property
    def wants_arguments(self) -> bool:
        return self.target.inputs or self.gives_inputs

    def has_caller(self) -> bool:
        account = self.account
        if self.pauses or self.is_removed:
            return False
        if not account.tool.edits and in_shape_inference():  # whose numbers mean nothing
            return False
        if (replica := this_thread.replica) and replica.batch.caller in account.innermost:
            return True
        return account.callers.has_caller()

    def serves(self) -> bool:
        """Whether the tool takes part in the call that begins now."""
        return takes_part(self) if may_repeat() else self.has_caller()

    def open(
        self,
        module: nn.Module,
        arguments: tuple[Args, Kwargs] | None,
        frame: FrameType,
        in_region: object,
        in_graph: bool = False,
    ) -> tuple[Args, Kwargs] | None:
        """A call that it serves begins. `arguments` are left out if nobody wants them."""
        account, target, thread = self.account, self.target, get_ident()
        tool = account.tool
        call: Call[Any] = Call(target.name, module, target.options)
        call.tap, call.frame, call.in_graph = self, frame, in_graph
        call.outer = account.current(sys._getframe() if in_graph else frame)
        if not in_region:
            self._count(call)
        elif not self._place_among_checkpoints(call):
            return None
        account.innermost[thread] = call
        call.is_taken = self.is_target and tool.begin(call)
        if arguments is None:
            return None
        if self.gives_inputs and call.model_pass:
            call.model_pass.arguments = call.model_pass.arguments or (module, *arguments)
        if call.is_taken and target.inputs and not (in_graph and tool.edits):
            call.parameters = forward_parameters(module)
            return tool.on_inputs(call, *arguments)
        return None

    def _count(self, call: Call[Any]) -> None:
        replica = this_thread.replica
        if replica is None:
            call.number = next(self._numbers)
        else:  # replicas are numbered in the order of the batch, whichever runs first
            with lock:
                made: list[int] = replica.batch.notes.setdefault((self, replica.position), [])
                if (key := (self, "numbers", len(made))) not in replica.batch.notes:
                    replica.batch.notes[key] = [
                        *itertools.islice(self._numbers, replica.batch.size)
                    ]
                made.append(replica.batch.notes[key][replica.position])
            call.number = made[-1]
        self.latest = call.number
        if (outer := call.outer) is not None and outer.model_pass is not None:
            call.model_pass = outer.model_pass
        elif self.account.tool.model is not None:
            call.model_pass = self.account.join_pass(call, self.is_anchor)

    def _place_among_checkpoints(self, call: Call[Any]) -> bool:
        """Find out whether the call repeats another, and note it for those that will repeat it."""
        if (note := next_note(self)) is not None:
            call.is_recomputation = True
            call.number, call.model_pass = note
        elif backward_pass_id() in (-1, self.account.backward_pass):
            self._count(call)
        elif self.latest is None or in_torch_recomputation():
            return False
        else:
            call.is_recomputation, call.is_matched, call.number = True, False, self.latest
            return True
        note_call(self, (call.number, call.model_pass))
        if self.account.tool.edits and self.is_target:
            insist_on(f"the {self.__name__}", lambda: not self.is_removed)
        return True

    def current(self) -> Call[Any] | None:
        """Its module's call that this thread is in, if the tool has taken that."""
        if get_ident() not in self.account.innermost:
            return None
        call = self.account.current(sys._getframe(1))
        return call if call is not None and call.tap is self and call.is_taken else None

    def close(self, output: Any, frame: FrameType | None) -> Any:
        """A call of its module ends. `frame` runs that call's hooks, or is `None` in a graph."""
        account = self.account
        call = account.innermost.get(get_ident())
        if call is None:
            return None
        if call.tap is not self or (frame is not None and call.frame is not frame):
            call = account.current(frame or sys._getframe())
            if call is None or call.tap is not self:
                return None
            if frame is not None and call.frame is not frame:
                # A call that raised has its hooks run by another function. torch's has outlived
                # the call's own frame, which `current` has seen to. The mixin's is called by it.
                if call.frame is frame.f_back:
                    account.fail(call)
                return None
        tool = account.tool
        account.pop(call)
        try:
            is_traced = call.in_graph and tool.edits
            result = tool.on_output(call, output) if call.is_taken and not is_traced else None
        except BaseException as error:
            with suppress(Exception):
                account.leave_pass(
                    call, "raised" if isinstance(error, Exception) else "interrupted"
                )
            raise
        if call.outer is None:
            account.leave_pass(call, "returned")
        return result
