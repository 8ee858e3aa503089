"""Running a tool from inside a compiled graph, with no graph break.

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
import weakref
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hookkit._errors import warn
from hookkit._text import module_label
from hookkit._torch import dynamo
from hookkit._torch.engine import backward_pass_id
from hookkit._tree.constants import put_together, take_apart
from hookkit._types import AnyHook, Args, Kwargs

if TYPE_CHECKING:
    from hookkit._calls.block import Block


class Channel:
    """The way from a graph to one block's hooks on one module."""

    def __init__(self, block: Block[Any], name: str, options: Any) -> None:
        _define_operator()
        self.block, self.name, self.options = block, name, options
        self.renew_key()

    def renew_key(self) -> None:
        run = _Run(self)
        with torch.inference_mode(False):
            key = torch.tensor(run.number, device="cpu")
        vars(key.untyped_storage())["hookkit_run"] = run  # which so lives while a graph keeps it
        self.key = key

    # --- Traced by Dynamo ---------------------------------------------------------------------

    def report_inputs(self, args: Args, kwargs: Kwargs | None) -> None:
        self._report("inputs", (None, None) if kwargs is None else (args, kwargs))

    def report_output(self, output: Any) -> None:
        self._report("output", output)

    def _report(self, event: str, value: Any) -> None:
        tensors: list[Tensor] = []
        numbers: list[int] = []
        message = _new_message(event, take_apart(value, tensors, numbers))
        torch.ops.hookkit.report(self.key, message, [t.detach() for t in tensors], numbers)

    def gradient_hook(self, kind: str) -> AnyHook:
        key, call = self.key, _new_message("bind", kind)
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

_run_numbers = itertools.count()
_runs: weakref.WeakValueDictionary[int, _Run] = weakref.WeakValueDictionary()


class _Run:
    """What one value of a key stands for."""

    def __init__(self, channel: Channel) -> None:
        self.channel = weakref.ref(channel)
        self.hooks: dict[int, AnyHook | None] = {}
        """The grad hooks of the run's calls, by the message that asked for each."""
        self.number = next(_run_numbers)
        _runs[self.number] = self


@cache
def _define_operator() -> None:
    parameters = "Tensor key, int message, Tensor[] tensors, SymInt[] numbers"
    dynamo.define_effect("report", parameters, _receive)


def _receive(key: Tensor, message: int, tensors: list[Tensor], numbers: list[int]) -> None:
    run = _runs.get(key.tolist())  # type: ignore[call-overload]
    channel = run and run.channel()
    if run is None or channel is None:  # the block has ended
        return
    (event, details), block, name = _messages[message], channel.block, channel.name
    thread = block.thread
    thread.in_graph = True
    try:
        if event == "inputs":
            block.open_call(name, block.modules.get(name), *put_together(details, tensors, numbers))
            thread.latest[name] = block.current(name)
        elif event == "output":
            thread.latest[name] = block.current(name)
            block.close_call(name, put_together(details, tensors, numbers))
        elif event == "bind":
            _bind(run, channel, message, details)
        elif (hook := run.hooks.get(details[0])) is not None:
            hook(None, details[1], tensors[0])
    finally:
        thread.in_graph = False


def _bind(run: _Run, channel: Channel, message: int, kind: Any) -> None:
    block, name = channel.block, channel.name
    if message in run.hooks and backward_pass_id() != -1:
        return  # a checkpoint inside the graph is being recomputed
    call = block.thread.latest.get(name)
    hook = None if call is None else block.gradient_hook(name, call, kind)
    if message in run.hooks:
        hook = None
        warn(
            f"{block.tool}: two threads began the same compiled graph at once, so the gradients of "
            f"{module_label(name)!r} cannot be told apart and are left out. Use hookkit.local()."
        )
    run.hooks[message] = hook
    channel.renew_key()
