"""The commonest calls, at a third of the cost: a new plain tensor out, and at most one tensor in.

These make the same nodes as the general route, and hand over to it as soon as they meet anything
else: a view, a write, a structure, or a pass that does not run straight through.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import junction, marks
from hookkit._backward.call import Call
from hookkit._backward.crossing import Complaint, Crossing
from hookkit._backward.hooks import Plan
from hookkit._backward.inputs import Argument, Grads, Origin
from hookkit._backward.outputs import can_serve
from hookkit._backward.passes import has_unfinished_calls
from hookkit._backward.side import Side
from hookkit._backward.splits import splits_below
from hookkit._backward.visit import Gate, visit_of
from hookkit._tree.walk import outline_of
from hookkit._types import Args, Kwargs

Leave = Callable[[Any], Any]
"""Ends a call: takes the output, and may give another for the caller."""


def _side(**values: object) -> Side:
    found: list[tuple[str, Tensor]] = []
    return Side(tuple(outline_of(value, path, found) for path, value in values.items()), found)


_ONE_OUTPUT = _side(output=torch.empty(0))
_ONE_ARGUMENT = _side(args=(torch.empty(0),), kwargs={})


def leave_with_totals(
    module: nn.Module,
    plan: Plan,
    complain: Complaint,
    older: list[Node | None],
    start: int,
    output: Any,
) -> Any:
    """End a call that has only grad hooks on its output."""
    node = _node_if_simple(output, start)
    if node is None or node in older or splits_below(node):
        return _hand_over(Crossing(Call(module, plan), complain), older, start, output)
    junction.listen(output, node, junction.now(), partial(_run_grad_hooks, module, plan))
    return None


def takes_one_tensor(args: Args, kwargs: Kwargs) -> bool:
    return (
        len(args) == 1
        and not kwargs
        and type(tensor := args[0]) is Tensor
        and tensor.requires_grad
        and marks.can_view(tensor)
        and not _torch.in_func_transform()
    )


def enter_whole(call: Call, complain: Complaint, original: Tensor) -> tuple[Args, Leave]:
    """Begin a call of one tensor that has only backward hooks."""
    call.inputs = _ONE_ARGUMENT
    outer = original[...]
    inner = outer[...]
    inner.__dict__ = original.__dict__
    collect: Any = inner.grad_fn
    release: Any = outer.grad_fn
    origin, start = Origin(inner), _torch.next_node_number()

    def leave(output: Any) -> Any:
        node = _node_if_simple(output, start)
        if (
            node is None
            or _torch.version_of(inner) != origin.version
            or not (node := _exclusive_node(output, node))
        ):
            crossing, gates = Crossing(call, complain), [Gate(0, collect, release)]
            crossing.arguments = [Argument(0, original, outer, inner, gates, [origin])]
            return _hand_over(crossing, [], start, output)
        call.outputs = _ONE_OUTPUT
        arrived: dict[int, Tensor] = {}  # by pass, and only until the release
        node.register_prehook(partial(_arrive, call, arrived, release))
        _torch.add_tensor_hook(outer, release, partial(_release, call, arrived))
        return None

    return (inner,), leave


def _exclusive_node(output: Tensor, node: Node) -> Node | None:
    """A node for `output` that no use inside the call passes, if one is easy to get."""
    if not _torch.is_latest(node):
        return None
    if can_serve(output, node):
        return node
    if output.retains_grad or _torch.is_held_by_others(output) or splits_below(node):
        return None
    marks.rebase(output)
    return output.grad_fn


def _hand_over(crossing: Crossing, older: list[Node | None], start: int, output: Any) -> Any:
    crossing.older, crossing.start = older, start
    return crossing.leave(output)


def _node_if_simple(output: Any, start: int) -> Node | None:
    """The node of a dense tensor that is no view, and that the call made."""
    if type(output) is Tensor and _torch.base_of(output) is None:
        node = output.grad_fn
        if (
            node is not None
            and start <= _torch.node_number(node) < _torch.next_node_number()
            and output.layout is torch.strided
            and not output.is_nested
            and not _torch.in_func_transform()
        ):
            return node
    return None


def _run_grad_hooks(module: nn.Module, plan: Plan, grad: Tensor) -> Tensor:
    for hook, function in plan.on_output:
        if not hook.removed and (result := function(module, "output", grad)) is not None:
            grad = Call(module, plan).checked_edit(function, "output", grad, result)
    return grad


def _arrive(call: Call, arrived: dict[int, Tensor], release: Node, grads: Grads) -> None:
    if grads[0] is not None:
        if _torch.will_run(release) and not torch.is_grad_enabled():
            arrived[_torch.backward_pass_id()] = grads[0]
        else:
            visit_of(call).output_arrived(0, grads[0], ())


def _release(call: Call, arrived: dict[int, Tensor], grad: Tensor | None) -> Tensor | None:
    pass_id = _torch.backward_pass_id()
    grad_output = arrived.pop(pass_id, None)
    if grad is None or grad_output is None or has_unfinished_calls(pass_id):
        visit = visit_of(call)
        if grad_output is not None:
            visit.output_arrived(0, grad_output, ())
        visit.collect(0, grad)
        return visit.release(0)
    for hook, function in call.plan.on_inputs:
        if hook.removed:
            continue
        if long := hook.kind == "long":
            result = function(call.module, (grad,), {}, grad_output)
        else:
            result = function(call.module, (grad,), (grad_output,))
        if result is not None:
            grad = call.checked_changes(function, result, [grad], long=long).get(0, grad)
    return grad
