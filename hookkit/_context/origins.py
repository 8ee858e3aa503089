"""Whether an operation is a `forward`'s own, and on which line of it.

Paths such as `ops.add.0` are found by a torch function mode, which also sees what hooks, children
and hookkit compute meanwhile. Counting any of that would shift the numbers whenever someone adds a
hook. So the frames between the operation and the start of `forward` are looked at:

    forward -> helper -> torch.add               the forward's own
    forward -> child's call -> ... torch.add     the child's
    forward -> child's call -> hook -> torch.add     a hook's
"""

from __future__ import annotations

import inspect
import itertools
import linecache
import os
from enum import Enum, auto
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from hookkit._errors import OWN_FOLDER
from hookkit._torch import operations
from hookkit._torch.checkpoints import Recomputation, is_checkpoint_frame, is_function_forward
from hookkit._torch.operations import CONVERTS_WEIGHTS, TORCH_FOLDER, is_compile_code, is_graph_code
from hookkit._torch.tables import children_of, is_call_frame, weights_under
from hookkit._torch.tensors import forward_ad_enabled


class Source(NamedTuple):
    """A place in the model's code. It prints as `file:line: expression`."""

    code: CodeType
    line: int
    instruction: int | None = None

    @staticmethod
    def of_function(function: Any) -> Source | None:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return None if code is None else Source(code, code.co_firstlineno)

    def __str__(self) -> str:
        place = f"{self.code.co_filename}:{self.line}"
        return f"{place}: {text}" if (text := self._expression()) else place

    def _expression(self) -> str:
        if self.instruction is None:
            return f"{self.code.co_name}(...)"
        file = self.code.co_filename
        spans: Any = getattr(self.code, "co_positions", tuple)()
        span: Any = next(itertools.islice(spans, self.instruction // 2, None), [None])
        if None in span:  # Python 3.10 knows only the line
            return linecache.getline(file, self.line).strip()
        first, last, start, end = span
        lines = [linecache.getline(file, number).encode() for number in range(first, last + 1)]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        return " ".join(b" ".join(lines).decode(errors="replace").split())


class Runner(Enum):
    """Whose code runs an operation."""

    FORWARD = auto()
    """The module's `forward`, or a function that it calls."""
    PLAIN_CHILD = auto()
    """A child with no weights or children, such as a `Softmax`. It may be part of an attention."""
    CHILD = auto()
    """Any other child. It may take the softmax of an attention that its parent has begun."""
    KERNEL = auto()
    """A custom autograd `Function` or a compiled graph that `forward` calls. An edit in there would
    not reach its backward pass."""
    OTHER = auto()


class Origin(NamedTuple):
    """Whose code ran one operation, and where in the model's source that is."""

    runner: Runner
    source: Source
    in_checkpoint: bool
    """Whether it is in a checkpointed region that the `forward` itself began."""


_AROUND, _PIPELINE, _ATTENTION = (
    os.path.join(OWN_FOLDER, *path.split("/"))
    for path in ("_entries/around.py", "_pipeline.py", "tools/_inside/attention")
)
_PASSING_ON = {
    _AROUND,
    operations.__file__,
    os.path.join(OWN_FOLDER, "_module.py"),
    os.path.join(OWN_FOLDER, "tools", "_inside", "following.py"),
    os.path.join(OWN_FOLDER, "tools", "_inside", "operations.py"),
}
"""Our files that only pass a call or an operation on. Any other computes something of its own."""

RUN_THE_MODELS_OPERATION: set[int] = set()
"""The ids of the code by which attention runs an operation for the model. `recogniser` fills it."""


class _AroundCode:
    """The code of three functions in `_entries/around.py`, which `tools/_inside` fills in."""

    run_hook: CodeType
    run_forward: CodeType
    given_forward: CodeType
    """Of the `forward` that an around hook is given."""


around_code = _AroundCode()
_DISPATCH = "__torch_function__", "handle_torch_function"


def is_plain(module: nn.Module) -> bool:
    """Whether a module has neither children nor weights, as a `Softmax` or a `Dropout` has."""
    return not children_of(module) and next(weights_under(module), None) is None


def origin_of(
    module: nn.Module, top: FrameType, start: FrameType | None, *, through_graphs: bool
) -> Origin:
    """Find the origin of the operation that the frame `top` runs, during a call of `module`.

    `start` is the frame that called `forward`. `through_graphs` is for `flex_attention`, whose
    operator torch always calls from a small compiled graph, which must not count as a kernel.
    """
    if _is_direct(top, start):
        return Origin(Runner.FORWARD, Source(top.f_code, top.f_lineno, top.f_lasti), False)
    frame: FrameType | None = top
    site = below = None
    last_called: Any = None
    may_be_in_function = not forward_ad_enabled()  # `Function.apply` turns it off
    runner, in_checkpoint, in_forward, wrapper_follows = Runner.FORWARD, False, False, False
    in_graph = in_kernel = is_handed_on = False
    # A library's wrapper around `forward`, such as accelerate's, is a hook in all but name.
    awaited = _wrapped_code(module) if start is not None else None
    while frame is not None and frame is not start:
        code = frame.f_code
        is_ours = code.co_filename.startswith(OWN_FOLDER)
        if code is Recomputation.__call__.__code__:
            break
        in_graph = in_graph or is_graph_code(code)
        # A child may be followed too. Its mode, which lies above ours, has then run the operation.
        is_handed_on = id(code) in RUN_THE_MODELS_OPERATION or (
            is_handed_on and code.co_filename.startswith(_ATTENTION)
        )
        if is_call_frame(frame) or code.co_filename == _PIPELINE:
            if (called := frame.f_locals.get("self")) is not last_called and below is not None:
                runner = _runner_through(module, called, below.f_code, runner)
            last_called, in_forward = called, False  # one call has several such frames
        elif code is around_code.run_forward or code is around_code.given_forward:
            in_forward = True
        elif (
            (code is around_code.run_hook and not in_forward)
            or (is_ours and code.co_filename not in _PASSING_ON and not is_handed_on)
            or code is CONVERTS_WEIGHTS
        ):
            runner = Runner.OTHER
        elif in_graph and is_compile_code(code):
            in_kernel, in_graph, site = in_kernel or not through_graphs, False, None
        elif is_checkpoint_frame(frame):
            in_checkpoint = True
        elif may_be_in_function and not (in_kernel or in_graph) and is_function_forward(frame):
            in_kernel = True
        elif (
            site is None
            and not is_ours
            and not (through_graphs and code.co_filename.startswith(TORCH_FOLDER))
        ):
            # torch's functions in Python, such as `F.softmax`, reach the mode through a helper.
            site = None if wrapper_follows or code.co_name in _DISPATCH else frame
            wrapper_follows = code.co_name == "handle_torch_function"
        if runner is Runner.OTHER:
            return _OTHER
        awaited = None if code is awaited else awaited
        below, frame = frame, frame.f_back
    if awaited is not None:
        return _OTHER
    if in_kernel:
        return Origin(Runner.KERNEL, _NOWHERE, False) if runner is Runner.FORWARD else _OTHER
    # There is no line to show if `forward` is itself one of torch's functions.
    source = _NOWHERE if site is None else Source(site.f_code, site.f_lineno, site.f_lasti)
    return Origin(runner, source, in_checkpoint)


def _is_direct(frame: FrameType, start: FrameType | None) -> bool:
    """Whether only the model's own functions lie between `frame` and `start`, as is usual."""
    if frame.f_code.co_name in _DISPATCH or frame.f_code.co_filename.startswith(_LIBRARIES):
        return False
    above = frame.f_back
    while above is not None and not above.f_code.co_filename.startswith(_LIBRARIES):
        above = above.f_back
    is_start = (
        above is not None and above.f_code is around_code.given_forward and above.f_back is start
    )
    return is_start and forward_ad_enabled()


_LIBRARIES = OWN_FOLDER, TORCH_FOLDER
_NOWHERE = Source(compile("", "<built-in>", "exec"), 0, 0)
_OTHER = Origin(Runner.OTHER, _NOWHERE, False)


def _runner_through(module: nn.Module, called: Any, running: CodeType, so_far: Runner) -> Runner:
    """Whose operation it is, given that it comes from the code `running` in a call of `called`."""
    if running is not _code_of(called.forward) and running.co_filename != _AROUND:
        return Runner.OTHER  # one of its hooks
    if called not in children_of(module).values() and called not in module.modules():
        return so_far  # a module that is no part of this one is just a helper function
    if called is module:
        return Runner.OTHER
    return Runner.PLAIN_CHILD if is_plain(called) else Runner.CHILD


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", None)


def _wrapped_code(module: nn.Module) -> CodeType | None:
    """The code of the class's `forward`, if a library has wrapped that in the module's dict."""
    inner = getattr(getattr(module.forward, "__self__", None), "inner", None)
    return _code_of(type(module).forward) if hasattr(inner, "__wrapped__") else None
