"""Ending a forward pass once a capture has all that it wants."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from hookkit._torch.dynamo import always_eager
from hookkit._torch.replicas import this_thread
from hookkit._torch.tables import finish_interrupted_calls
from hookkit._types import Args, Kwargs
from hookkit.tools._records.observer import NO_PATHS, Observer
from hookkit.tools._runtime.tool import Call, Tap, open_tools


class Stop(BaseException):
    """Ends the forward pass. It is no `Exception`, which the model might catch."""


class _StopReplica(Exception):
    """Carries a `Stop` from a thread of `DataParallel` to the thread that called the model.

    torch catches only an `Exception` in a replica, and raises it again in the caller as
    `type(error)(message)`. Here that call returns the `Stop`, which `signal` gives.
    """

    signal: Callable[[], Stop]

    def __new__(cls, *message: object) -> Any:
        return cls.signal() if message else super().__new__(cls)


class _Progress(threading.local):
    def __init__(self) -> None:
        self.done: set[str] = set()


class Stopper:
    """Raises `Stop` once each selected module has run, in calls from the capture's own block.

    The block catches it. With `each_call`, `call_model` does, so only one call of the model ends.
    """

    def __init__(
        self, capture: Observer, finish: Callable[[Call[Any]], None], *, each_call: bool
    ) -> None:
        self._model, self._names = capture.choice.model, {*capture.paths_of}
        self._callers = capture.callers
        self._finish, self._each_call = finish, each_call
        self._progress = _Progress()
        self._signals = {} if each_call else {threading.get_ident(): Stop()}
        """By thread, the signal that something there is waiting to catch."""
        self.has_ended_block = False

    def add_taps(self, taps: dict[nn.Module, Tap]) -> None:
        if self._each_call:
            unselected = Tap("", self._model, NO_PATHS, is_selected=False)
            taps.setdefault(self._model, unselected).around = "outermost"

    def after(self, call: Call[Any]) -> None:
        """Note that a selected module has returned, and stop if it was the last one."""
        self._progress.done.add(call.name)
        signal, replica = self._signals.get(threading.get_ident()), this_thread.replica
        for_caller = None if replica is None else self._signals.get(replica.batch.caller)
        is_awaited = (signal or for_caller) and self._has_all(call.outer)
        if not (is_awaited and self._callers.is_in_own_block()):
            return
        for other in self._under_way(call.outer):
            if not (self._each_call and other.module is self._model):
                self._finish(other)  # it will never return
        for tool in [*open_tools]:  # which must not be told that the later modules never ran
            tool.may_miss_calls |= tool.callers.includes_this_one()
        self.has_ended_block = not self._each_call
        if signal is None:
            raise type("StopReplica", (_StopReplica,), {"signal": lambda: for_caller})()
        raise signal

    def _under_way(self, call: Call[Any] | None) -> Iterator[Call[Any]]:
        """Of `call` and the calls around it, those of selected modules that have yet to return."""
        while call is not None:
            if call.is_taken and call.name in self._names - self._progress.done:
                yield call
            call = call.outer

    def _has_all(self, innermost: Call[Any] | None) -> bool:
        """Whether all is recorded. A running call counts if only its arguments are wanted."""
        running = [
            c for c in self._under_way(innermost) if not (c.options.outputs or c.options.inside)
        ]
        return self._names <= {*self._progress.done, *(call.name for call in running)}

    def catches(self, error: BaseException | None) -> bool:
        """Whether `error` is this stopper's signal. If so, finish the calls that it cut short."""
        if error is None or error not in [*self._signals.values()]:
            return False
        finish_interrupted_calls(error.__traceback__)
        error.__traceback__ = None  # it holds the frames of the forward pass
        return True

    @always_eager
    def call_model(
        self, call: Call[Any], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        if (
            thread := threading.get_ident()
        ) in self._signals or not self._callers.is_in_own_block():
            return forward(*args, **kwargs)
        try:
            self._signals[thread], self._progress.done = Stop(), set()
            output = forward(*args, **kwargs)
            return None if self._has_all(call) else output
        except Stop as error:
            if not self.catches(error):
                raise
            return None
        finally:
            self._signals.pop(thread, None)
