"""Following the gradient of an argument that `forward` wrote into.

    def forward(x):          h's node <- release <- collect      (never run)
        return x.relu_()     h's node <- CopySlices <- the caller's uses

Autograd records the write on the argument's base, with an edge straight to the base's old node and
around both of our views. The graph of the call is complete by now, so we can find that *stray
edge*. Its gradient is taken off it, and goes out through the argument's own release.

For that the release has to be in the pass. So the output is made to depend on it, by adding a zero
that was computed from the view's old node:

    h's node <- release <- zero <- later node <- the caller's uses
    h's node <- CopySlices <-------'
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall
from hookkit._backward.collect.gradients import (
    ArgumentNodes,
    before_collect,
    before_release,
    gradients_of,
)
from hookkit._backward.collect.passes import current_pass
from hookkit._backward.collect.totals import LATER
from hookkit._backward.collect.workers import postpone_wrapped_nodes
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.carrying_back import (
    carry_back,
    refuse_if_used_by_old_name,
)
from hookkit._backward.inplace.counter import is_ours
from hookkit._backward.inplace.detours import REROUTED, Rerouting
from hookkit._backward.inplace.region import Region
from hookkit._backward.nodes import (
    Grads,
    can_rebase,
    first_inputs,
    nodes_of,
    tag_of,
    unseen_write,
    walk,
)
from hookkit._errors import HookError
from hookkit._torch.checkpoints import allow_second_unpack
from hookkit._torch.dynamo import always_eager, in_compiled_autograd
from hookkit._torch.engine import (
    ALIAS,
    is_latest,
    leaf_of,
    metadata_of,
    node_number,
    will_run,
)
from hookkit._torch.tensors import set_versions

IF_REPLACED = "hookkit.if_replaced"
"""On a view's node: what to call if the view is an argument's, and the caller has the original."""


def follow(
    call: HookedCall,
    written: Sequence[Argument],
    nodes: Sequence[ArgumentNodes],
    outputs: dict[int, Tensor],
    start: int,
) -> tuple[dict[int, Tensor], set[int]]:
    """Hook the written arguments. `start` is the number of the call's first node.

    Gives the output's tensors by slot, and the slots at which a written argument is returned.
    """
    allow_second_unpack()
    tops = [*{argument.slot: argument for argument in reversed(written)}.values()]
    _refuse_shared_memory(call, tops)
    regions = [None if each.base is None else each.old_region() for each in written]
    ends = _nodes_of_all([*outputs.values(), *(t for a in written for t in (a.base, a.view))])
    returned = {id(tensor) for tensor in outputs.values()}
    reshaped = [each for each in tops if carry_back(each, is_returned=id(each.inner) in returned)]
    for argument in reshaped:
        refuse_if_used_by_old_name(call, argument, ends, start)
    for argument, region in zip(written, regions, strict=True):
        argument.collect.register_prehook(partial(before_collect, call, argument.slot))
        writes: list[int] = []
        argument.release.register_prehook(partial(_before_release, call, argument.slot, writes))
        if argument.base is None or _is_custom_view(argument):
            continue  # it was another name that was written, and no gradient of that passes here
        if region is None:
            _refuse_inexact(call, argument, "is a view of a tensor that was reshaped in place")
        elif region.is_separable():
            writes += _reroute(call, argument, nodes, region, ends, start)
        else:
            _refuse_inexact(call, argument, "is an expanded or reinterpreted view")

    # The caller may go on with either name, so they must be one object, as without hooks.
    own = {id(a.inner): a.original for a in tops if a.has_new_history() or a in reshaped}
    for node in _nodes_of_all([argument.inner for argument in tops if id(argument.inner) in own]):
        for refusal in metadata_of(node).pop(IF_REPLACED, ()):
            refusal()
    if call.hooks.has_backward:
        for argument in tops:
            _tie_to_release(argument, [*outputs.values()], start)
    renewed = {slot for slot, tensor in outputs.items() if id(tensor) in own}
    return {slot: own.get(id(tensor), tensor) for slot, tensor in outputs.items()}, renewed


def _is_custom_view(argument: Argument) -> bool:
    """Whether a custom `Function`, whose backward may do anything, lies between it and its base."""
    own = []  # a view may lead to a node that the base had before we gave it later ones
    for node in first_inputs(argument.base_node):
        own.append(node)
        if not is_ours(node):
            break
    views = takewhile(lambda node: node not in own, first_inputs(argument.release))
    return argument.base is not None and any(isinstance(n, BackwardCFunction) for n in views)


def _reroute(
    call: HookedCall,
    argument: Argument,
    nodes: Sequence[ArgumentNodes],
    region: Region,
    ends: Sequence[Node],
    start: int,
) -> list[int]:
    """Gives the tags of the nodes that have a stray edge."""
    own = argument.slot, argument.collect, argument.release
    edges = _stray_edges(ends, argument, start)
    for node, position in edges:
        node.register_hook(partial(_divert, call, own, nodes, region, position))
        rerouting = Rerouting(start, _views_below(argument.release), id(argument.base))
        metadata_of(node).setdefault(REROUTED, []).append(rerouting)
    return [tag_of(node) for node, _ in edges]


def _nodes_of_all(tensors: Sequence[Tensor | None]) -> list[Node]:
    return [node for tensor in tensors if tensor is not None for _, node in nodes_of(tensor)]


def _stray_edges(ends: Sequence[Node], argument: Argument, start: int) -> list[tuple[Node, int]]:
    """The edges that lead from inside the call to the base's old node."""

    def is_old_base(node: Node | None, output: int) -> bool:
        if argument.base_node is None:
            return leaf_of(node) is argument.base
        return node is argument.base_node and output == argument.base_output

    def is_inside(node: Node) -> bool:
        return node_number(node) >= start and node is not argument.base_node

    return [
        (node, position)
        for node in walk(ends, is_inside)
        for position, edge in enumerate(node.next_functions)
        if is_old_base(*edge)
    ]


def _views_below(release: Node) -> list[int]:
    """The tags of the release and of each node below it that stands for the same tensor."""
    found = []
    for node in first_inputs(release):
        found.append(tag_of(node))
        if node.name() != ALIAS:
            break
    return found


def _tie_to_release(argument: Argument, outputs: Sequence[Tensor], start: int) -> None:
    """Put the release into each pass through an output that depends on the write.

    Without it, hooks would have to run at the write, before the parameters have their gradients.
    """
    base = argument.base
    if base is None or not can_rebase(base) or not argument.has_new_history():
        return
    tied = [base if output is argument.inner else output for output in outputs]
    tied = [t for t in tied if can_rebase(t) and _stray_edges(_nodes_of_all([t]), argument, start)]
    unused = [is_latest(tensor.grad_fn) for tensor in tied]  # type: ignore[arg-type]
    with unseen_write(argument.outer):
        set_versions((argument.outer,), (argument.version,))  # so that it keeps its old node
        zero = argument.outer[None][:0].sum()
    for tensor, is_unused in zip(tied, unused, strict=True):
        with unseen_write(tensor):
            tensor[None][:0].add_(zero.real.to(tensor))
        metadata_of(tensor.grad_fn)[LATER] = not is_unused  # type: ignore[arg-type]


# --- In backward ------------------------------------------------------------------------------


@always_eager
def _divert(
    call: HookedCall,
    own: ArgumentNodes,
    nodes: Sequence[ArgumentNodes],
    region: Region,
    position: int,
    grads: Grads,
    _: Grads,
) -> Grads | None:
    """After the node of a stray edge: take the argument's part off that edge."""
    grad, (slot, _collect, release) = grads[position], own
    if grad is None:
        return None
    postpone_wrapped_nodes(grad)
    running = current_pass()
    gradients, part = gradients_of(call, running), region.take(grad)
    if call.passed_through and gradients.is_found_elsewhere(slot):
        return None
    if not (gradients.outputs or gradients.shares or gradients.released):
        gradients.expect(nodes)
    if not gradients.collect(slot, part):
        return None
    # With no release to come in this pass, this edge is the share's only way out.
    has_release = will_run(release) and not in_compiled_autograd()
    left = torch.zeros_like(part) if has_release else gradients.release(slot, running)
    assert left is not None
    return (*grads[:position], region.put(grad, left), *grads[position + 1 :])


@always_eager
def _before_release(call: HookedCall, slot: int, writes: list[int], grads: Grads) -> Grads | None:
    """Send the share on, in place of the zero that `_tie_to_release` brings here."""
    if in_compiled_autograd() and any(map(current_pass().graph.find, writes)):
        # It does not go by node numbers, so the write may be yet to come. The share leaves there.
        return None if grads[0] is None else (torch.zeros_like(grads[0]),)
    result = before_release(call, slot, False, grads)
    if result is None or grads[0] is not None:
        return result
    # All earlier uses gave `None`, which autograd lets no hook replace.
    raise HookError(
        f"The gradient of {call.label(call.inputs.paths[slot])} comes only through an in-place "
        "write, so the hooks of earlier and enclosing modules would miss it. Write out of place."
    )


def _refuse_shared_memory(call: HookedCall, written: Sequence[Argument]) -> None:
    bases = [id(argument.base) for argument in written]
    for argument in reversed(written):
        if argument.base is not None and bases.count(id(argument.base)) > 1:
            _refuse_inexact(call, argument, "shares memory with another argument")
            return


def _refuse_inexact(call: HookedCall, argument: Argument, reason: str) -> None:
    call.refuse_inputs(
        f"{call.label(call.inputs.paths[argument.slot])} {reason}, and forward wrote into that "
        "memory, so hooks cannot tell its gradient apart. Pass a clone, or write out of place."
    )
