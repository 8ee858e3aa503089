"""Which calls of modules belong to one call of the model.

A capture needs this to hold whole passes only, and `Place.inputs` to find the model's arguments.
Mostly one call spans the pass: that of the model, or of a part that holds all selected modules.
But `model.encode(x)` may call several children with no hooked call around them. Such a pass lasts
until its first module is called again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Literal

from torch import nn

from hookkit._context.frames import Frame, ended_by_exception
from hookkit._types import Args, Kwargs

Outcome = Literal["returned", "raised", "interrupted"]


@dataclass(slots=True)
class ModelPass:
    """One call of the model."""

    number: int
    """Whatever the tool's `begin_pass` gave."""
    first_tap: object = None
    """The tap of the call with which the pass began."""
    arguments: tuple[nn.Module, Args, Kwargs] | None = None
    """The outermost call's module and arguments, if the tool wants them."""
    is_one_call: bool = True
    """Whether that first call spans the pass. The fields below are for passes where it does not."""
    calls: int = 1
    expected_calls: int = 0
    last_frame: Frame | None = None
    has_failed: bool = False


class Passes:
    """Tells one tool, through `begin` and `end`, where the model's passes begin and end."""

    def __init__(
        self, begin: Callable[[], int], end: Callable[[ModelPass, Outcome], None], modules: int
    ) -> None:
        self._begin, self._end, self._modules = begin, end, modules
        self._waiting: dict[int, ModelPass] = {}
        """By thread, the pass that no call spans and that may have more calls to come."""

    def join(self, tap: object, frame: Frame | None, *, spans_pass: bool) -> ModelPass:
        """The pass of a call that this thread makes outside any other that the tool sees."""
        thread = get_ident()
        if (latest := self._waiting.get(thread)) is not None:
            if not spans_pass and tap is not latest.first_tap:
                latest.calls, latest.last_frame = latest.calls + 1, frame
                return latest
            self._end_waiting(thread, None)
        model_pass = ModelPass(self._begin(), tap, is_one_call=spans_pass)
        if not spans_pass:
            model_pass.expected_calls = self._modules if latest is None else latest.calls
            model_pass.last_frame, self._waiting[thread] = frame, model_pass
        return model_pass

    def leave(self, model_pass: ModelPass, tap: object, outcome: Outcome) -> None:
        """Such a call has ended."""
        if model_pass.is_one_call and model_pass.first_tap is tap:
            self._end(model_pass, outcome)
        elif outcome != "returned" and (latest := self._waiting.get(get_ident())) is not None:
            latest.has_failed = True

    def close(self, error: BaseException | None) -> None:
        """The tool's block is ending, by `error` if that is given."""
        for thread in reversed([*self._waiting]):
            self._end_waiting(thread, error)

    def _end_waiting(self, thread: int, error: BaseException | None) -> None:
        ended = self._waiting.pop(thread)
        frame, ended.last_frame = ended.last_frame, None  # the frame holds the call's tensors
        is_short = error is not None and ended.calls < ended.expected_calls
        has_failed = is_short or ended.has_failed or ended_by_exception(frame, thread)
        self._end(ended, "interrupted" if has_failed else "returned")
