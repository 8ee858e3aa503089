"""Questions about the Python stack. Other parts hold a `Frame` only to pass it back here."""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import FrameType
from typing import TypeAlias

from hookkit._torch import frames

Frame: TypeAlias = FrameType

# These two are used in each call of a hooked module. A `partial` adds no frame, and costs no call.
own_frame: Callable[[], Frame] = partial(sys._getframe, 0)
"""The frame of the function that calls this."""
callers_frame: Callable[[], Frame] = partial(sys._getframe, 1)
"""The frame of whoever called that function."""


def outside_adapters(frame: Frame) -> Frame:
    """The first frame from `frame` outwards that does not run one of our adapters."""
    while frame.f_back and frame.f_globals.get("__name__") == "hookkit._entries.adapters":
        frame = frame.f_back
    return frame


def is_running(wanted: Frame | None, top: Frame | None) -> bool:
    """Whether `wanted` is `top`, or one of the frames that have led to it."""
    while top is not None and top is not wanted:
        top = top.f_back
    return top is not None


def is_called_by(frame: Frame, caller: Frame | None) -> bool:
    return frame.f_back is caller


def package_of_caller() -> str:
    """The top-level package whose code called the function that calls this."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]


def ended_by_exception(frame: Frame | None, thread: int) -> bool:
    """Whether the outermost function around `frame` that has ended on `thread` did so by raising.

    A harvest needs this if it runs `model.forward_features(x)` and goes on past a batch that ran
    out of memory in a block that is not selected. No hook hears of that error, and counting calls
    would not tell it from an early exit. Only the last instruction of the function's frame does.
    """
    running = {*frames(sys._current_frames().get(thread) if thread != get_ident() else None)}
    ended = [*itertools.takewhile(lambda each: each not in running, frames(frame))]
    running.clear()  # it holds this very frame, which would then wait for the collector
    last = ended and dis.opname[ended[-1].f_code.co_code[ended[-1].f_lasti]]
    return bool(last) and not str(last).startswith(("RETURN", "YIELD", "RESUME"))
