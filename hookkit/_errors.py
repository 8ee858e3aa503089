"""The errors and the warning that hookkit raises."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any, Literal

import torch

from hookkit._stored import stored


class HookError(RuntimeError):
    """A hook could not be registered, could not be run, or returned something unusable."""


class HookSignatureError(HookError, TypeError):
    """A hook's signature fits none of the accepted forms."""


class SelectionError(HookError, LookupError):
    """A selection matched no module."""


class PathError(HookError):
    """A call has nothing at a path that a tool was given."""


class UsageError(HookError, ValueError):
    """A function or tool was given options that make no sense."""


@stored
class NotScriptableError(HookError, AttributeError):
    """Also an `AttributeError`, so that code that merely looks for a hook's name carries on."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message or SCRIPT_REFUSAL)


SCRIPT_REFUSAL = (
    "TorchScript cannot compile this module's hooks, and would otherwise have to drop them. "
    "Remove them first (hookkit.list_hooks shows them), or use torch.compile."
)

IN_GENERATE = (
    "transformers' generate compiles by itself if it has a static cache on a GPU. To keep it from "
    "that, pass it disable_compile=True. For torch.export, pass strict=False"
)
AS_PLAIN_PYTHON = f"hookkit runs this as plain Python. {IN_GENERATE}"
"""What torch's error for a graph break quotes, under `fullgraph=True`."""

Phase = Literal["forward", "backward"]


class NonFiniteError(HookError):
    """`find_nans` found a NaN or an infinity.

    Attributes:
        module: The name of the module in which it first appeared.
        path: The tensor that holds it, such as `output.logits`, `input.x`, `weight` or `ops.log.0`.
        phase: `"forward"` for a value, `"backward"` for a gradient.
    """

    def __init__(
        self, message: str, module: str | None = None, path: str = "", phase: Phase = "forward"
    ) -> None:
        super().__init__(message)
        if module is not None:
            _recent_places.append((message, module, path, phase))
        else:  # torch raises an error from a replica again as `type(error)(traceback_text)`
            quoted = (place[1:] for place in reversed([*_recent_places]) if place[0] in message)
            module, path, phase = next(quoted, ("", path, phase))
        self.module: str = module
        self.path: str = path
        self.phase: Literal["forward", "backward"] = phase

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.module, self.path, self.phase)


_recent_places: deque[tuple[str, str, str, Phase]] = deque(maxlen=64)


class HookWarning(UserWarning):
    """A hook did not run, or may not have seen what its author expects."""


_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(__file__) + os.sep
_LIBRARIES = OWN_FOLDER, _TORCH_FOLDER, contextlib.__file__, threading.__file__


def warn(message: str) -> None:
    """Issue a `HookWarning` that points at the user's line, past our frames and torch's."""
    frame = _users_frame(sys._getframe()) or _caller_of_backward()
    if frame is None:
        warnings.warn(message, HookWarning, stacklevel=2)
        return
    scope = frame.f_globals
    place = frame.f_code.co_filename, frame.f_lineno, scope.get("__name__", "<unknown>")
    warnings.warn_explicit(
        message, HookWarning, *place, scope.setdefault("__warningregistry__", {})
    )


checks_after_removal: list[Callable[[], None]] = []
"""Each may warn. A warning can be an error, so they wait until no hook is half removed."""


def run_checks_after_removal(error: BaseException | None = None) -> None:
    """Run the checks that the removal of hooks has put off. After an `error` they are dropped."""
    if error is not None:  # a pass that failed has no results to doubt
        checks_after_removal.clear()
    while checks_after_removal:
        with contextlib.suppress(IndexError):  # another thread took the last
            checks_after_removal.pop()()


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def _caller_of_backward() -> FrameType | None:
    """The user's frame that waits in `backward()`, while a device's thread runs the hooks."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    waiting = (top for top in stacks.values() if top.f_globals is vars(torch.autograd.graph))
    return next(filter(None, map(_users_frame, waiting)), None)


def name_of(thing: object) -> str:
    """What a message calls a hook or a class."""
    if isinstance(thing, partial):
        return f"partial({name_of(thing.func)})"
    return str(getattr(thing, "__name__", type(thing).__name__))


def describe(module: object) -> str:
    """A module as a message shows it, such as `Linear(in_features=3, ...)`.

    It has no name itself.
    """
    if not isinstance(module, torch.nn.Module):
        return str(getattr(module, "description", "a module that no longer exists"))
    details = ""
    with contextlib.suppress(Exception):  # it may not be initialised yet
        details = " ".join(module.extra_repr().split())
    return f"{type(module).__name__}({details})" if details else type(module).__name__


def add_note(error: BaseException, note: str) -> None:
    """Add a line under an exception's message. Python 3.10 keeps it, but does not print it."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def note_hook(error: BaseException, hook: object, module: object) -> None:
    """Say whose hook raised. The exception keeps its type, message and traceback."""
    if torch.compiler.is_dynamo_compiling() or isinstance(error, HookError):
        return
    if isinstance(error, Exception):
        add_note(error, f"Raised in the hook {name_of(hook)} on {describe(module)}.")


@stored
class MissingExtraError(HookError, ImportError):
    """An optional package is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or raise an error that names the extra which has it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}, from the extra hookkit[{extra}]. Run pip install {package}, "
            f'or pip install ".[{extra}]" in a clone of hookkit.'
        ) from error


def shorten_traceback(error: BaseException) -> None:
    """Drop hookkit's frames below the one that has caught `error`, so that the user's stand out.

    They all stay if hookkit's own code failed by accident, since they then show where.
    """
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    others = [
        e for e in entries if not e.tb_frame.f_globals.get("__name__", "").startswith("hookkit.")
    ]
    if others[-1:] == entries[-1:] or type(error).__module__.startswith("hookkit"):
        for entry, later in zip([*entries[:1], *others], [*others, None], strict=False):
            entry.tb_next = later
