"""Every use of torch's private API, by subject, each with its reason.

    tables       a module's hook tables, and how torch calls a module
    tensors      views, version counters and `torch.func` wrappers
    transforms   taking a tensor out of a `torch.func` transform
    engine       autograd nodes and the running backward pass
    checkpoints  the regions that activation checkpointing runs again
    dynamo       what `torch.compile` traces, skips and guards
    operations   function modes and operator schemas
    replicas     the threads of `DataParallel`
    parallel     the hooks of tensor parallelism, and a pipeline's trial call
    versions     what an older torch cannot do
    pytree       torch's registry of containers

`tests/torch/test_private_api.py` pins the behaviour of each, and checks that no other file has any.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from hookkit._errors import HookError


def require(name: str, feature: str) -> Any:
    """Look up a private name such as `torch._C._is_tracing`, when `feature` is about to use it."""
    found: Any = torch
    for part in name.split(".")[1:]:
        if (found := getattr(found, part, None)) is None:
            _report_missing(name, feature)
    return found


def function(name: str, feature: str) -> Any:
    """A private function that is called too often to look up each time.

    If this torch lacks it, the import still works, and calling the result says what is missing.
    """
    try:
        return require(name, feature)
    except HookError:
        return partial(_report_missing, name, feature)


def _report_missing(name: str, feature: str, *_: object) -> NoReturn:
    raise HookError(
        f"hookkit needs {name} for {feature}, and torch {torch.__version__} does not have it. "
        "Upgrade hookkit, or use a version of torch that its manual lists."
    )


def frames(top: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of a stack from `top` outwards. By default, of the caller's own."""
    frame: FrameType | None = top or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
