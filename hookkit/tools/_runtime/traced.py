"""Reporting calls to a tool from inside a compiled graph, with no graph break.

While Dynamo traces a tool's hook, the hook adds one operator to the graph:

    hookkit.report(key, message, tensors, numbers)

Compilers keep it and its order, and when the graph runs it calls plain Python. `message` says what
happened and how `tensors` and `numbers` fit together, and is fixed at trace time. `key` says whose
hook it is. It is a tensor, so an input of the graph and no constant: another block, or the same
code in another layer, then runs the same graph.

A gradient has to find its call. The graph keeps `key` for its backward pass, so each run that asks
for gradients uses up its key, and the message tells apart the calls within one run.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hookkit._context.recomputation import may_repeat
from hookkit._errors import HookError
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._torch import dynamo
from hookkit._torch.checkpoints import saved_tensor_hooks
from hookkit._torch.operations import outside_modes
from hookkit._tree.constants import put_together, take_apart
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._runtime.tool import Call, Tap

_MOST_OFFLOADED = 1024
"""How many runs we keep for graphs that hold only a copy of their key. We cannot see those die."""
_RUNS_PER_TAP = 1 << 32


class _Thread(threading.local):
    key: Tensor | None = None
    latest: Call[Any] | None = None
    """The call that a graph reported last, which is the one that asks for gradients."""


class TracedTap:
    """A tap as traced code sees it.

    Dynamo guards on all that traced code reads. So this holds only what is alike for all taps that
    may share a graph, such as those of one tool on a model's layers.
    """

    def __init__(self, tap: Tap) -> None:
        _define_operator()
        tool = tap.tool
        self.tap, self.tool, self.thread = tap, tool, _Thread()
        self.is_traceable = tool.is_traceable or not (tap.is_wanted or tap.gives_positions)
        self.edits, self.watches = (tap.is_wanted and tool.edits is each for each in (True, False))
        self.has_inputs = tap.inputs
        self.has_model_inputs = tap.gives_inputs
        self.call: Call[Any] = Call("", tap.module, tap.options)
        """What a traced edit is handed. It has no name or number, which would tie the graph."""
        self.call.tap = tap
        self.call.parameters = forward_parameters(tap.module)
        self.offloaded: deque[_GraphRun] = deque(maxlen=_MOST_OFFLOADED)
        self.number, self.run_numbers = next(_tap_numbers), itertools.count()
        _traced_taps[self.number] = self

    @staticmethod
    def of(tap: Tap) -> TracedTap:
        tap.traced = traced = tap.traced or TracedTap(tap)
        return traced

    @property
    @dynamo.eager_unless_inlined
    def key(self) -> Tensor:
        """The tensor by which this thread's next run of a graph says which tap it reports to."""
        if (key := self.thread.key) is None:
            run = _GraphRun(self)
            with torch.inference_mode(False), outside_modes():
                self.thread.key = key = torch.tensor(run.number, device="cpu")
            vars(key.untyped_storage())["hookkit_run"] = run  # so it lives while a graph needs it
        return key

    # --- Traced by Dynamo ---------------------------------------------------------------------

    def trace_inputs(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if not self.is_traceable:
            dynamo.break_graph("hookkit runs this tool, with these options, as plain Python")
        is_wanted = self.watches and self.has_inputs
        is_wanted = is_wanted and self.tool.wants_traced(self.call, "input", (args, kwargs))
        self._report("inputs", (args, kwargs) if is_wanted or self.has_model_inputs else None)
        return (
            self.tool.on_inputs(self.call, args, kwargs) if self.edits and self.has_inputs else None
        )

    def trace_output(self, output: Any) -> Any:
        is_wanted = self.watches and self.tool.wants_traced(self.call, "output", output)
        self._report("output", output if is_wanted else None)
        return self.tool.on_output(self.call, output) if self.edits else None

    def _report(self, event: str, value: Any) -> None:
        if torch.compiler.is_exporting():  # the program must load without hookkit's operator
            return
        tensors: list[Tensor] = []
        numbers: list[int] = []
        message = _new_message(event, take_apart(value, tensors, numbers))
        key = dynamo.read_at_each_run(self, "key")
        torch.ops.hookkit.report(key, message, [t.detach() for t in tensors], numbers)

    def trace_gradient_hook(self, kind: str) -> AnyHook:
        key, call = dynamo.read_at_each_run(self, "key"), _new_message("bind", kind)
        torch.ops.hookkit.report(key, call, [], [])
        return partial(_report_gradient, key, call)


def _report_gradient(key: Tensor, call: int, module: object, path: str, grad: Tensor) -> None:
    torch.ops.hookkit.report(key, _new_message("gradient", (call, path)), [grad], [])


_messages: list[tuple[str, Any]] = []


@dynamo.constant_under_dynamo
def _new_message(event: str, details: Any) -> int:
    _messages.append((event, details))
    return len(_messages) - 1


# --- Run by the graph -------------------------------------------------------------------------

_tap_numbers = itertools.count()
_traced_taps: weakref.WeakValueDictionary[int, TracedTap] = weakref.WeakValueDictionary()
_runs: weakref.WeakValueDictionary[int, _GraphRun] = weakref.WeakValueDictionary()


class _GraphRun:
    """The runs of a graph that were given one key. It keeps their grad hooks for backward."""

    def __init__(self, traced: TracedTap) -> None:
        self.hooks: dict[int, AnyHook | None] = {}
        """The grad hooks of the run's calls, by the message that asked for each."""
        self.number = traced.number * _RUNS_PER_TAP + next(traced.run_numbers)
        _runs[self.number] = self


@cache
def _define_operator() -> None:
    parameters = "Tensor key, int message, Tensor[] tensors, SymInt[] numbers"
    dynamo.define_effect("report", parameters, _receive)


def _receive(key: Tensor, message: int, tensors: list[Tensor], numbers: list[int]) -> None:
    """The body of the operator: hand what a graph reports to the tap that `key` stands for."""
    number: Any = key.tolist()
    if (traced := _traced_taps.get(number // _RUNS_PER_TAP)) is None:  # the block has ended
        return
    (event, details), tap = _messages[message], traced.tap
    if (run := _runs.get(number)) is None:
        if event == "gradient" and not tap.is_removed:
            raise HookError(
                f"{tap.__name__}: this gradient of {module_label(tap.name)!r} is for a "
                f"compiled call that {_MOST_OFFLOADED} others have followed, under saved-tensor "
                "hooks such as save_on_cpu. Run backward sooner, or run the model uncompiled."
            )
        return
    if event == "inputs":
        arguments = put_together(details, tensors, numbers)
        tap.open(tap.module, arguments, dynamo.frame_of_compiled_call(), may_repeat(), True)
        traced.thread.latest = tap.current()
    elif event == "output":
        traced.thread.latest = tap.current()
        tap.close(put_together(details, tensors, numbers), None)
    elif event == "bind":
        _bind(run, traced, message, details)
    elif (hook := run.hooks.get(details[0])) is not None:
        hook(None, details[1], tensors[0])


def _bind(run: _GraphRun, traced: TracedTap, message: int, kind: Any) -> None:
    """Make the grad hook for the call that was just reported, and use up the key."""
    if message not in run.hooks:  # or else a checkpoint inside the graph is being recomputed
        call = traced.thread.latest
        run.hooks[message] = None if call is None else traced.tool.gradient_hook(call, kind)
        traced.thread.key = None
        if saved_tensor_hooks():  # `save_on_cpu` keeps a copy of the key, and lets go of ours
            traced.offloaded.append(run)
