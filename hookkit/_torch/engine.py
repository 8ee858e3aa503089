"""Autograd nodes, and the running backward pass."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hookkit._torch import frames, function, require, versions

_GRADIENTS = "backward and grad hooks"

# The names of the nodes that autograd makes for views and writes, and that hookkit adds.
ALIAS: Final = "AliasBackward0"
"""Of `tensor[...]`."""
RESHAPE: Final = "ViewBackward0"
"""Of `tensor.view(shape)`, and of a `reshape` that copies nothing."""
RENEWED_VIEW: Final = "AsStridedBackward0"
"""Of a view that is used after a write into its memory. It leads straight to the base."""
WRITE_THROUGH_VIEW: Final = "torch::autograd::CopySlices"
"""Of a base, after a write into one of its views."""
RESHAPES_IN_PLACE: Final = frozenset(
    {"TBackward1", "TransposeBackward1", "UnsqueezeBackward1", "AsStridedBackward1"}
    | {"SqueezeBackward3", "SqueezeBackward4", "SqueezeBackward5"}
)
"""Of a tensor that is no view, after `t_`, `squeeze_` and the like."""
COMPILED_GRAPH: Final = "CompiledFunctionBackward"

metadata_of: Callable[[Node], dict[Any, Any]] = attrgetter("metadata")
"""A dict that lasts as long as its node."""

next_node_number: Callable[[], int] = function("torch._C._autograd._get_sequence_nr", _GRADIENTS)
"""The number that this thread's next node will get. The engine runs higher numbers first."""

node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


def set_node_number(node: Node, number: int) -> None:
    """Change when the engine runs a node, among those that are ready."""
    node._set_sequence_nr(number)  # type: ignore[attr-defined]


def window_of(node: Any) -> tuple[Any, Any, Any]:
    """The size, strides and offset of the view that a `RENEWED_VIEW` node stands for."""
    return node._saved_size, node._saved_stride, node._saved_storage_offset


def is_latest(node: Node) -> bool:
    """Whether this thread has made no node since this one."""
    return node_number(node) + 1 == next_node_number()


def wrapped_numbers(nodes: Iterable[Node]) -> set[int]:
    """The sequence numbers that nodes hidden inside these ones may have.

    A write through a view wraps its node in a `CopySlices`. That node is made just before its
    wrapper, with at most a few renewed views of its operands in between.
    """
    wrappers = [node_number(node) for node in nodes if node.name() == WRITE_THROUGH_VIEW]
    return {number - gap for number in wrappers for gap in range(1, 5)}


_OPERANDS = {"self", "other", "input", "weight", "bias", "mat1", "mat2", "indices"}
_STATISTICS = {"result1", "result2", "running_mean", "running_var"}
"""What normalizations save beside their operands. No gradient enters there."""


@cache
def saves_no_result(cls: type) -> bool:
    """Whether this is one of torch's generated node classes, and saves only its operands."""
    is_generated = getattr(require("torch._C._functions", _GRADIENTS), cls.__name__, None) is cls
    saved = {name.removeprefix("_raw_saved_") for name in vars(cls) if "_raw_saved_" in name}
    is_plain = is_generated and cls.__name__[:-1].endswith("Backward")
    return is_plain and saved <= _OPERANDS | _STATISTICS


def leaf_of(node: Node | None) -> Tensor | None:
    """The leaf tensor, if this is the node that accumulates one's gradient."""
    return getattr(node, "variable", None)


backward_pass_id: Callable[[], int] = function("torch._C._current_graph_task_id", "the tools")
"""A number unique to the running backward pass, or -1 outside one."""

keeps_graph: Callable[[], bool] = function(
    "torch._C._autograd._get_current_graph_task_keep_graph", "activation checkpointing"
)
"""Whether the running backward pass retains its graph."""

will_run: Callable[[Node], bool] = function("torch._C._will_engine_execute_node", _GRADIENTS)
"""Whether the running backward pass includes a node."""

after_backward_pass: Callable[[Callable[[], None]], None] = function(
    "torch.autograd.Variable._execution_engine.queue_callback", _GRADIENTS
)
"""Runs a callback when the pass ends. If the pass fails, the callback is dropped."""


running_node: Callable[[], Node | None] = function("torch._C._current_autograd_node", _GRADIENTS)
"""The node that this thread of the engine is running."""

_accelerator = getattr(
    torch._C, "_accelerator_getAccelerator", torch.accelerator.current_accelerator
)


def has_worker_threads() -> bool:
    """Whether this process has devices whose nodes the engine runs on threads of their own."""
    return _accelerator() is not None


def context_of_backward_pass() -> Context | None:
    """The context variables of the code that started the running pass, on whichever thread."""
    if not require("torch._C._is_key_in_tls", "local()")("context"):
        return None
    context: Context = require("torch._C._get_obj_in_tls", "local()")("context")
    return context


class BackwardRequest(NamedTuple):
    """What `backward` or `autograd.grad` was called with."""

    roots: list[Node]
    starts_at_edges: bool
    """Whether the roots were given as `GradientEdge`s, and not as tensors."""
    input_ids: set[int]
    """The ids of the tensors whose gradients were asked for."""
    thread: int | None
    """The thread that asked, and that waits while devices do the work."""


def backward_request() -> BackwardRequest:
    """What the running backward pass was called with.

    The engine does not tell, so it is read from the frame that started the pass. On a GPU that
    frame is in another thread, where it is recognised by the nodes below its roots.
    """
    run_backward = require("torch.autograd.graph._engine_run_backward", "in-place writes")
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]  # this very frame, which must not end up in its own locals
    for thread, top in (threading.get_ident(), sys._getframe(1)), *stacks.items():
        for frame in frames(top):
            if frame.f_code is run_backward.__code__:
                starts, options = frame.f_locals["t_outputs"], frame.f_locals["args"]
                nodes = [s.grad_fn if isinstance(s, Tensor) else s.node for s in starts]
                roots = [node for node in nodes if node is not None]
                if any(_is_in_this_pass(root) for root in roots):
                    at_edges = not any(isinstance(start, Tensor) for start in starts)
                    inputs = options[3] if len(options) > 3 else ()
                    return BackwardRequest(roots, at_edges, {*map(id, inputs)}, thread)
    return BackwardRequest([], False, set(), None)


def thread_without_context() -> int | None:
    """The thread that called `backward()`, if this is a device's thread before torch 2.13.

    Those versions do not hand the caller's context variables to the device's thread.
    """
    if versions.CONTEXT_ON_DEVICES.is_available or backward_pass_id() == -1:
        return None
    thread = backward_request().thread
    return None if thread == threading.get_ident() else thread


def _is_in_this_pass(root: Node) -> bool:
    # `will_run` knows nothing of a lone root, and refuses to answer for a leaf's node.
    near = [root, *(node for node, _ in root.next_functions if node is not None)]
    inner = [node for node in near if node.next_functions]
    return root is running_node() or any(will_run(node) for node in inner)
