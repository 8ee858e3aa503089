"""Whose call this is: the blocks that it is made from, and `local()`.

A block is marked in a context variable, which threads and tasks keep apart by themselves. Two
kinds of caller need more:

- A generator has no context of its own. Its mark shows to whoever resumed it first, and to nobody
  who resumes it later. So a block in a generator goes by the generator's frame being on the stack.
- torch's `DataParallel` gives its threads no context. They go by the thread that waits for them.
"""

from __future__ import annotations

import dis
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from hookkit._context.exiting import SureExit
from hookkit._errors import HookError, UsageError, run_checks_after_removal, warn
from hookkit._torch import frames
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import backward_pass_id, context_of_backward_pass, thread_without_context
from hookkit._torch.replicas import this_thread

_entered: ContextVar[frozenset[_Scope]] = ContextVar("hookkit.blocks", default=frozenset())
_handed_over: ContextVar[tuple[_Scope, ...]] = ContextVar("hookkit.handed_over", default=())
"""The blocks in generators from inside which this context is known to have been copied."""

_all_open: set[_Scope] = set()
"""A generator's block may be in no context that the caller has."""
_open_locals: dict[Local, None] = {}
"""Those of `local()`, in order of entry."""

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class _Scope:
    """One `with` block, as a test of whether a call is made from inside it."""

    def __init__(self) -> None:
        self.is_open = False
        self.thread = threading.get_ident()
        self._frame = frame = _suspendable_frame_of_block()
        self._is_generator = frame is not None and bool(frame.f_code.co_flags & _YIELDS)

    def open(self) -> None:
        self.is_open = True
        _all_open.add(self)
        _entered.set(_open_scopes() | {self})

    def close(self) -> None:
        self.is_open, self._frame = False, None
        _all_open.discard(self)
        _entered.set(_open_scopes())  # not `reset`: a generator may end in another context

    def has_caller(self) -> bool:
        """Whether the code that is running now was reached from inside this block."""
        if not self._is_generator:
            if self in _entered.get():
                return True
        elif self._frame is not None and self._frame in frames():
            return True
        if self in _marked_scopes():
            return not self._is_generator or self._was_handed_over()
        if (replica := this_thread.replica) is None:
            return thread_without_context() == self.thread
        if self._frame is None:
            return replica.batch.caller == self.thread
        return self._frame in frames(sys._current_frames()[replica.batch.caller])

    def _was_handed_over(self) -> bool:
        """Whether this context was copied by the generator, as for `to_thread`, or by its consumer.

        Both copies have the block's mark, and Python does not say who made a copy. But a consumer
        runs only while the generator stands at a `yield`, and it waits for a pool where a generator
        would start a thread of its own.
        """
        if self in _handed_over.get():
            return True
        scopes, is_same_thread = _open_scopes(), threading.get_ident() == self.thread
        if self._is_running():
            answer = self._is_async() or not is_same_thread
        else:
            is_anothers = any(scope._is_generator and scope._is_running() for scope in scopes)
            answer = not (is_same_thread or is_anothers or _is_in_pool())
        if answer:
            _handed_over.set((*(each for each in _handed_over.get() if each.is_open), self))
        return answer

    def _is_async(self) -> bool:
        return bool(self._frame and self._frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR)

    def _is_running(self) -> bool:
        """Whether the generator is between two of its yields. An `await` is no such yield."""
        if (frame := self._frame) is None:
            return False
        is_awaiting = self._is_async() and frame.f_lasti not in _yields_of(frame.f_code)
        return frame.f_back is not None or is_awaiting


def _open_scopes() -> frozenset[_Scope]:
    return _entered.get() & _all_open


def _marked_scopes() -> frozenset[_Scope]:
    """The blocks that are marked in this context.

    A device runs backward on a thread of its own, so there they are those of the code that called
    `backward()`.
    """
    if (scopes := _entered.get()) or backward_pass_id() == -1:
        return scopes
    context = context_of_backward_pass()
    return scopes if context is None else context.get(_entered, scopes)


def _suspendable_frame_of_block() -> FrameType | None:
    """The nearest generator or coroutine that is running, whatever plain functions lie between.

    A `@contextmanager` or a fixture is a generator too, but its block is meant for its user's code.
    So generators that resume one another, as under `@torch.no_grad()`, go by who drives the first.
    """
    nearest = None
    for frame in frames():
        code = frame.f_code
        if code.co_flags & _YIELDS:
            nearest = nearest or (None if code.co_name == "<genexpr>" else frame)
        elif (package := _package_of(frame)) == "contextlib" or "pytest" in package.split(".")[0]:
            nearest = None
        elif nearest is not None:
            break
        elif code.co_flags & inspect.CO_COROUTINE and code.co_name != "__aenter__":
            return frame
        elif code.co_name == "<module>":  # a notebook's cell may leave a block open for the next
            break
    return nearest


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in_pool() -> bool:
    """Whether this code runs on a worker of a thread pool, as Starlette's generators do."""
    return any(_package_of(f).startswith(("concurrent.futures", "anyio")) for f in frames())


@lru_cache(maxsize=256)
def _yields_of(code: CodeType) -> frozenset[int]:
    """Where an async generator can stand at a `yield`. An `await` yields too, after a `SEND`.

    A streaming endpoint that runs its model by `await asyncio.to_thread(...)` needs this. That call
    is the generator's, and the same call by its consumer is not. They differ only in where the
    generator stands, and a frame tells that in no other way.
    """
    steps = pairwise(dis.get_instructions(code))
    found = [b.offset for a, b in steps if b.opname == "YIELD_VALUE" and a.opname != "SEND"]
    return frozenset(offset + past for offset in found for past in (0, 2))  # 2 from Python 3.13


_REMEDIES = (
    "To hand work to another thread, run it with contextvars.copy_context().run(function). To "
    "serve every caller, pass shared=True to a tool, outside local()."
)
_OR_LOCAL = (
    "If the others are meant to be left alone, put `with hookkit.local():` around the block."
)


class Callers:
    """Whose calls one hook or tool serves, and a note of whether it served and passed over any."""

    def __init__(self, local: Local | None) -> None:
        """Those inside `local`, or with `None` everyone."""
        self.local, self._was_chosen = local, local is not None
        self._scope: _Scope | None = local
        self._own_block: _Scope | None = None
        self.has_served = self.has_passed_over = self._has_passed_over_blockless = False

    @staticmethod
    def of_tool(*, has_block: bool, shared: bool) -> Callers:
        """For a tool that is being entered. Unless it is `shared`, it serves its own block."""
        callers = Callers(current_local())
        callers._own_block = _Scope() if has_block else None
        callers._scope = callers.local if shared else callers._own_block
        return callers

    def open(self) -> None:
        if self._own_block is not None:
            self._own_block.open()

    def close(self) -> None:
        if self._own_block is not None:
            self._own_block.close()

    def is_in_own_block(self) -> bool:
        """Whether the running code is inside the tool's `with`, whoever else the tool serves."""
        return self._own_block is not None and self._own_block.has_caller()

    def includes_this_one(self) -> bool:
        """Whether the running code is served. Unlike `has_caller`, it notes nothing."""
        return self._scope is None or self._scope.has_caller()

    def has_caller(self) -> bool:
        """Whether the call that begins now is served. The answer is noted for `report`."""
        if self._scope is None or self._scope.has_caller():
            self.has_served = True
            return True
        self.has_passed_over = True
        # Requests that each have a block of their own are no news to one another.
        if not (self._was_chosen or self._has_passed_over_blockless or _caller_has_a_block()):
            self._has_passed_over_blockless = True
        return False

    def report(self, who: str, calls: str = "calls", *, edits: bool = False) -> None:
        """Warn or raise, as a block ends, about callers that its user may have meant to be served.

        A plain thread does not inherit a block. An edit that missed one has given unedited results,
        so for a tool that `edits` that is an error.
        """
        outside = f"came from outside its block, as from another thread or task. {_REMEDIES}"
        if self.has_passed_over and not self.has_served:
            message = f"{who} served no call: the {calls} {outside}"
            if not self._was_chosen:
                raise HookError(f"{message} {_OR_LOCAL}")
            warn(message)
        elif self._has_passed_over_blockless:
            message = f"{who} passed over {calls} that {outside} {_OR_LOCAL}"
            if edits:
                raise HookError(message)
            warn(message)


def _caller_has_a_block() -> bool:
    """Whether the running code is inside any tool's block or any `local()`."""
    return any(scope.has_caller() for scope in (*_open_scopes(), *_all_open))


class Local(_Scope):
    """The scope of one `local()`."""

    def __init__(self) -> None:
        super().__init__()
        self.members: dict[object, tuple[Callable[[], None], Callable[[], object]]] = {}
        """For each hook and monitor that is still there: what removes it, and reports on it."""


def current_local() -> Local | None:
    """The innermost `local()` that the caller is inside."""
    for scope in reversed([*_open_locals]) if _open_locals else ():
        if scope.has_caller():
            return scope
    return None


@always_eager
def local() -> AbstractContextManager[None]:
    """Within a `with` block, new hooks and monitors serve only the calls made from inside it.

    That follows `contextvars`: the thread or asyncio task, and `asyncio.to_thread`. It covers those
    calls' backward passes, recomputations and `DataParallel` replicas. The hooks are removed at the
    end of the block. The other tools do this by themselves, and inside `local()` they say nothing
    of the callers that they pass over.
    """
    return _LocalBlock()


class _LocalBlock(SureExit):
    """What `local()` gives. At its end it removes the hooks and monitors that were added in it."""

    _scope: Local

    def __repr__(self) -> str:
        return f"<local, {'entered' if self.is_entered else 'to be entered by `with`'}>"

    @always_eager
    def __enter__(self) -> None:
        if self.is_entered:
            raise UsageError("This local() is in use. Call local() again to nest it.")
        self._scope = Local()
        self._reports: list[Callable[[], object]] = []
        self.is_entered = True
        _open_locals[self._scope] = None
        self._scope.open()

    def end(self, error: BaseException | None) -> None:
        if self.is_entered:
            self._scope.close()
            _open_locals.pop(self._scope, None)
            for key, (remove, report) in reversed([*self._scope.members.items()]):
                remove()
                self._scope.members.pop(key, None)
                self._reports.append(report)
            self.is_entered = False

    def after_end(self, error: BaseException | None) -> bool:
        reports, self._reports = self._reports, []
        run_checks_after_removal(error)
        for report in reversed(reports) if error is None else ():
            report()
        return False
