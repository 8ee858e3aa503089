"""The errors and the warning that hookkit raises."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType
from typing import Any, Literal

import torch


class HookError(RuntimeError):
    """A hook could not be registered, could not be run, or returned something unusable."""


class HookSignatureError(HookError, TypeError):
    """A hook's signature fits none of the accepted forms."""


class SelectionError(HookError, LookupError):
    """A selection matched no module."""


class UsageError(HookError, ValueError):
    """A tool was given options that make no sense."""


class NonFiniteError(HookError):
    """`find_nans` found a NaN or an infinity.

    Attributes:
        module: The name of the module in which it first appeared.
        path: The tensor that holds it, such as `output.logits`, `input.x` or `weight`.
        phase: `"forward"` for a value, `"backward"` for a gradient.
    """

    def __init__(
        self, message: str, module: str, path: str, phase: Literal["forward", "backward"]
    ) -> None:
        super().__init__(message)
        self.module: str = module
        self.path: str = path
        self.phase: Literal["forward", "backward"] = phase

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.module, self.path, self.phase)


class HookWarning(UserWarning):
    """A hook did not run, or may not have seen what its author expects."""


_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


def warn(message: str) -> None:
    """Issue a `HookWarning` that points at the user's line, past our frames and torch's."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
        level += 1
    warnings.warn(message, HookWarning, stacklevel=level)


def name_of(thing: object) -> str:
    """What a message calls a hook or a module."""
    return str(getattr(thing, "__name__", type(thing).__name__))
