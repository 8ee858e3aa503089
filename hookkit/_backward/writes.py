"""Following the gradient of an argument that `forward` wrote into.

Autograd records the write on the argument's base, with an edge straight to the base's old node
and around both of our views. The graph of the call is complete by now, so that edge can be found.
Its gradient is taken off it, and goes out through the argument's own release.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import marks
from hookkit._backward.bypass import REROUTED, Rerouting
from hookkit._backward.call import Call
from hookkit._backward.inputs import Argument, Grads, Origin
from hookkit._backward.passes import current_pass, first_inputs, metadata_of, tag_of, walk
from hookkit._backward.region import Layout, Region
from hookkit._backward.visit import Gate, visit_of
from hookkit._errors import warn


def reroute(
    call: Call, argument: Argument, gates: Sequence[Gate], outputs: Sequence[Tensor], start: int
) -> None:
    """Hook each stray edge. `gates` are the call's, and `start` the number of its first node."""
    if not _is_view_of_original(argument):
        _copy_back(argument)
    if argument.origins[0].base is None:
        return
    outer_layers = marks.tracked_layers(argument.outer)
    for gate, origin, outer in zip(argument.gates, argument.origins, outer_layers, strict=False):
        assert origin.base is not None
        region = Region(Layout.of(outer), Layout.of(origin.base))
        if not region.is_separable():
            _warn_inexact(call, argument, "is an expanded or reinterpreted view")
            continue
        for node, position in _stray_edges([origin.base, origin.view, *outputs], origin, start):
            node.register_hook(partial(_divert, call, gate, gates, region, position))
            metadata_of(node).setdefault(REROUTED, []).append(Rerouting(start, _views_below(gate)))
        if origin.node is not None and origin.has_new_history():
            origin.node.register_prehook(partial(_recover, call, gate.slot, region, origin.output))
    _copy_shape_back(argument)


def warn_of_shared_memory(call: Call, written: Sequence[Argument]) -> None:
    bases = [id(argument.origins[0].base) for argument in written]
    for argument in written:
        if argument.origins[0].base is not None and bases.count(id(argument.origins[0].base)) > 1:
            _warn_inexact(call, argument, "shares memory with another argument")
            return


def ties(
    argument: Argument, outputs: Sequence[Tensor], start: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """The arguments for `marks.tie` that put the release in each pass through such an output.

    Without it, hooks would have to run at the write, before the parameters have their gradients.
    """
    origin = argument.origins[0]
    if origin.base is not None and marks.can_rebase(origin.base) and origin.has_new_history():
        thread = marks.thread_to(argument.outer, origin.version)
        for output in outputs:
            tensor = origin.base if output is argument.inner else output
            if marks.can_rebase(tensor) and _stray_edges([tensor], origin, start):
                yield tensor, thread


def _warn_inexact(call: Call, argument: Argument, reason: str) -> None:
    warn(
        f"{call.subject(call.inputs.paths[argument.slot])} {reason}, and forward wrote into that "
        "memory, so hooks cannot tell its gradient apart. Pass a clone, or write out of place."
    )


def _stray_edges(ends: Sequence[Tensor], origin: Origin, start: int) -> list[tuple[Node, int]]:
    """The edges that lead from inside the call to the base's old node."""

    def is_old_base(node: Node | None, output: int) -> bool:
        if origin.node is None:
            return getattr(node, "variable", None) is origin.base
        return node is origin.node and output == origin.output

    last_nodes = [node for tensor in ends for _, node in marks.nodes_of(tensor)]
    return [
        (node, position)
        for node in walk(last_nodes, lambda node: _torch.node_number(node) >= start)
        for position, edge in enumerate(node.next_functions)
        if is_old_base(*edge)
    ]


def _views_below(gate: Gate) -> list[object]:
    """The tags of the release and of each node below it that stands for the same tensor."""
    found: list[object] = []
    for node in first_inputs(gate.release):
        found.append(tag_of(node))
        if node.name() != marks.ALIAS_NODE:
            break
    return found


def _divert(
    call: Call,
    gate: Gate,
    gates: Sequence[Gate],
    region: Region,
    position: int,
    grads: Grads,
    _: Grads,
) -> Grads | None:
    grad = grads[position]
    if grad is None:
        return None
    visit, part = visit_of(call), region.take(grad)
    if not (visit.grad_outputs or visit.shares or visit.released):
        visit.expect(gates)
    if not visit.collect(gate.slot, part):
        return None
    # With no release to come in this pass, this edge is the share's only way out.
    left = torch.zeros_like(part) if _torch.will_run(gate.release) else visit.release(gate.slot)
    assert left is not None
    return (*grads[:position], region.put(grad, left), *grads[position + 1 :])


def _recover(call: Call, slot: int, region: Region, output: int, grads: Grads) -> Grads | None:
    """Give the base a diverted share that could not go out through its release."""
    visit, grad = current_pass().notes.get(call), grads[output]
    if visit is None or grad is None or slot not in visit.stranded:
        return None
    warn(
        f"The gradient of {call.subject(call.inputs.paths[slot])} comes only through an in-place "
        "write, and the hooks of earlier and enclosing modules missed it. Write out of place."
    )
    grad = grad + region.put(torch.zeros_like(grad), visit.stranded.pop(slot))
    return (*grads[:output], grad, *grads[output + 1 :])


def _is_view_of_original(argument: Argument) -> bool:
    # Not `marks.can_view`, which would renew the node of the caller's view before it is tied.
    return _torch.base_of(_torch.layers_of(argument.outer)[-1]) is not None


def _copy_back(argument: Argument) -> None:
    """A `marks.detour` is no view, so the caller's tensor has to be told of the write."""
    recorded = argument.origins[0].has_new_history()
    with torch.set_grad_enabled(recorded), marks.UnseenWrite(argument.original):
        argument.original.copy_(argument.inner)


def _copy_shape_back(argument: Argument) -> None:
    """`unsqueeze_` and its like change only the view that they are called on."""
    layout = Layout.of(argument.inner)
    if layout != Layout.of(argument.outer):
        with marks.UnseenWrite(argument.original):
            argument.original.as_strided_(layout.size, layout.stride, layout.offset)
