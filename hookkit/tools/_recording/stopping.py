"""Ending a forward pass once a capture has all that it wants."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from hookkit._around import AroundEntry
from hookkit._calls.block import ToolHook, dropping_unfinished_calls
from hookkit._register import add_around_hook, free_id, open_tables
from hookkit._tables import lock
from hookkit._torch.dynamo import always_eager

if TYPE_CHECKING:
    from hookkit.tools._capture import _Capturing


class Stop(BaseException):
    """Ends the forward pass. It is no `Exception`, which the model might catch."""


class _StopReplica(Exception):
    """torch passes on only an `Exception` from a replica, as `type(error)(message)`.

    Each `Stopper` has a subclass of its own, and that call gives its `Stop`.
    """

    signal: Callable[[], Stop]

    def __new__(cls, *message: object) -> Any:
        return cls.signal() if message else super().__new__(cls)


class _Progress(threading.local):
    in_model = False

    def __init__(self) -> None:
        self.done: set[str] = set()


class Stopper:
    """Raises `Stop` in the block's own calls. `each_call` ends only one call of the model."""

    def __init__(self, block: _Capturing, model: nn.Module, each_call: bool) -> None:
        self._block, self._model, self._each_call = block, model, each_call
        self._progress = _Progress()
        self._signal = Stop()
        self._calls_under_way = 0

    def install(self) -> None:
        if self._each_call:
            with lock:
                tables = open_tables(self._model)
                hook = _AroundModel(self._block, "", tables, free_id(tables))
                hook.stopper = self
                self._block.places.append((tables, hook.key, self._model))
                add_around_hook(self._model, tables, hook.key, AroundEntry(hook), prepend=True)

    def after(self, name: str) -> None:
        """A selected module has returned."""
        block, progress = self._block, self._progress
        progress.done.add(name)
        is_replica = block.thread.replica is not None
        can_be_caught = (
            not self._each_call or progress.in_model or (is_replica and self._calls_under_way)
        )
        if not (can_be_caught and self._has_all() and block.is_own_call()):
            return
        for other in block.modules.keys() - progress.done:
            is_model = self._each_call and block.modules[other] is self._model
            if (call := block.current(other)) is not None and not is_model:
                block.finish(call)  # it will never return
        if is_replica and not progress.in_model:
            raise type("StopReplica", (_StopReplica,), {"signal": lambda: self._signal})()
        raise self._signal

    def _has_all(self) -> bool:
        """A call that is still running counts, if only its arguments are wanted."""
        block = self._block
        return all(
            block.current(name) is not None
            and not (block.plans[name].outputs or block.plans[name].inside)
            for name in block.modules.keys() - self._progress.done
        )

    def catches(self, error: BaseException | None) -> bool:
        if error is self._signal:
            self._signal.__traceback__ = None  # it holds the frames of the forward pass
        return error is self._signal

    def call_model(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        progress = self._progress
        if progress.in_model or not self._block.is_own_call():
            return forward(*args, **kwargs)
        progress.in_model, progress.done = True, set()
        self._calls_under_way += 1
        try:
            with dropping_unfinished_calls():
                output = forward(*args, **kwargs)
            return None if self._has_all() else output
        except Stop as error:
            if not self.catches(error):
                raise
            return None
        finally:
            self._calls_under_way -= 1
            progress.in_model = False


class _AroundModel(ToolHook):
    __slots__ = ("stopper",)
    stopper: Stopper
    may_return_none = True

    def for_call(self, module: nn.Module) -> Callable[..., Any]:
        return self

    @always_eager
    def __call__(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.stopper.call_model(forward, args, kwargs)
