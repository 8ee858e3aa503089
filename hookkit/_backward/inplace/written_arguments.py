"""Following the gradient of an argument that `forward` wrote into.

    def forward(x):          h's node <- outer node <- inner node      (never run)
        return x.relu_()     h's node <- CopySlices <- the caller's uses

Autograd records the write on the argument's base, with an edge straight to the base's old node and
around both of our aliases, so the hooks would miss that gradient. The graph of the call is complete
when it returns, so we can find that edge. In backward, `_divert` takes the argument's part off it,
and adds that to the share which goes out through the outer node.

For that the outer node has to be in the pass. So the output is made to depend on it, by adding a
zero that was computed from the outer alias:

    h's node <- outer node <- zero <- later node <- the caller's uses
    h's node <- CopySlices <----------'

A write may also change the alias's shape, which the caller's tensor does not see by itself:

    def forward(x):              x is an alias of the caller's h. Without hooks, it is h
        return x.unsqueeze_(0)   so when the call ends, h is given that shape too
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall
from hookkit._backward.collect.gradients import (
    ArgumentNodes,
    before_inner_node,
    before_outer_node,
    gradients_of,
)
from hookkit._backward.collect.passes import current_pass
from hookkit._backward.collect.totals import LATER
from hookkit._backward.collect.workers import postpone_wrapped_nodes
from hookkit._backward.inplace.locators import REROUTED, Rerouting
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.inplace.state import Argument
from hookkit._backward.inplace.version_counters import REPEATED_RESHAPE, is_ours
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
    RENEWED_VIEW,
    WRITE_THROUGH_VIEW,
    is_latest,
    leaf_of,
    metadata_of,
    next_node_number,
    node_number,
    will_run,
    window_of,
)
from hookkit._torch.tensors import base_of, layers_of, owner_of, set_versions

IF_REPLACED = "hookkit.if_replaced"
"""Metadata key of an alias's node: refusals to call if the caller gets its original instead."""


def follow(
    call: HookedCall,
    written: Sequence[Argument],
    nodes: Sequence[ArgumentNodes],
    outputs: dict[int, Tensor],
    start: int,
) -> tuple[dict[int, Tensor], set[int]]:
    """Hook the arguments that `forward` wrote into. `start` is the number of its first node.

    Returns the output's tensors by slot, with the caller's own tensor in place of each written
    alias, and the slots where that was done.
    """
    allow_second_unpack()
    tops = [*{argument.slot: argument for argument in reversed(written)}.values()]
    _refuse_shared_memory(call, tops)
    regions = [None if each.base is None else each.old_region() for each in written]
    ends = _nodes_of_all([*outputs.values(), *(t for a in written for t in (a.base, a.view))])
    returned = {id(tensor) for tensor in outputs.values()}
    reshaped = [
        each for each in tops if _repeat_on_original(each, is_returned=id(each.inner) in returned)
    ]
    for argument in reshaped:
        _refuse_if_original_was_used(call, argument, ends, start)
    for argument, region in zip(written, regions, strict=True):
        argument.inner_node.register_prehook(partial(before_inner_node, call, argument.slot))
        writes: list[int] = []
        argument.outer_node.register_prehook(
            partial(_before_outer_node, call, argument.slot, writes)
        )
        if argument.base is None or _is_custom_view(argument):
            # The write went into another tensor with this memory, and its gradient is not the
            # argument's.
            continue
        if region is None:
            _refuse_inexact(call, argument, "is a view of a tensor that was reshaped in place")
        elif region.is_separable():
            writes += _reroute(call, argument, nodes, region, ends, start)
        else:
            _refuse_inexact(call, argument, "is an expanded or reinterpreted view")

    # The caller may go on with the tensor that it passed or with the one that it gets back. Without
    # hooks they are one object, so they must be here too.
    own = {id(a.inner): a.original for a in tops if a.has_new_history() or a in reshaped}
    for node in _nodes_of_all([argument.inner for argument in tops if id(argument.inner) in own]):
        for refusal in metadata_of(node).pop(IF_REPLACED, ()):
            refusal()
    if call.hooks.has_backward:
        for argument in tops:
            _depend_on_outer_node(argument, [*outputs.values()], start)
    renewed = {slot for slot, tensor in outputs.items() if id(tensor) in own}
    return {slot: own.get(id(tensor), tensor) for slot, tensor in outputs.items()}, renewed


def _is_custom_view(argument: Argument) -> bool:
    """Whether a custom `Function`, whose backward may do anything, lies between it and its base."""
    own = []  # a view may lead to a node that the base had before we gave it later ones
    for node in first_inputs(argument.base_node):
        own.append(node)
        if not is_ours(node):
            break
    views = takewhile(lambda node: node not in own, first_inputs(argument.outer_node))
    return any(isinstance(n, BackwardCFunction) for n in views)


def _reroute(
    call: HookedCall,
    argument: Argument,
    nodes: Sequence[ArgumentNodes],
    region: Region,
    ends: Sequence[Node],
    start: int,
) -> list[int]:
    """Put `_divert` on each node with an edge to the base's old node, and return their tags."""
    own = argument.slot, argument.inner_node, argument.outer_node
    edges = _edges_to_old_base(ends, argument, start)
    for node, position in edges:
        node.register_hook(partial(_divert, call, own, nodes, region, position))
        rerouting = Rerouting(start, _views_below(argument.outer_node), id(argument.base))
        metadata_of(node).setdefault(REROUTED, []).append(rerouting)
    return [tag_of(node) for node, _ in edges]


def _nodes_of_all(tensors: Sequence[Tensor | None]) -> list[Node]:
    return [node for tensor in tensors if tensor is not None for _, node in nodes_of(tensor)]


def _is_inside(argument: Argument, start: int, node: Node) -> bool:
    """Whether the call made this node, given the number `start` of its first one."""
    return node_number(node) >= start and node is not argument.base_node


def _edges_to_old_base(
    ends: Sequence[Node], argument: Argument, start: int
) -> list[tuple[Node, int]]:
    """The edges that go from inside the call straight to the base's old node, past our aliases.

    Each is a node and a position in its `next_functions`. The search begins at `ends`.
    """

    def is_old_base(node: Node | None, output: int) -> bool:
        if argument.base_node is None:
            return leaf_of(node) is argument.base
        return node is argument.base_node and output == argument.base_output

    return [
        (node, position)
        for node in walk(ends, partial(_is_inside, argument, start))
        for position, edge in enumerate(node.next_functions)
        if is_old_base(*edge)
    ]


def _views_below(outer_node: Node) -> list[int]:
    """The tags of an outer node and of each node below it that stands for the same tensor."""
    found = []
    for node in first_inputs(outer_node):
        found.append(tag_of(node))
        if node.name() != ALIAS:
            break
    return found


def _depend_on_outer_node(argument: Argument, outputs: Sequence[Tensor], start: int) -> None:
    """Make each output that depends on the write depend on the argument's outer node too.

    Without that node in the pass, hooks would have to run at the write, before the parameters have
    their gradients. The zero is added to an empty slice, so no data is touched.
    """
    base = argument.base
    if base is None or not can_rebase(base) or not argument.has_new_history():
        return
    tied = [base if output is argument.inner else output for output in outputs]
    tied = [
        t for t in tied if can_rebase(t) and _edges_to_old_base(_nodes_of_all([t]), argument, start)
    ]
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
    """The hook after a node whose edge `position` skips our aliases: take the share off it."""
    grad, (slot, _inner_node, outer_node) = grads[position], own
    if grad is None:
        return None
    postpone_wrapped_nodes(grad)
    running = current_pass()
    gradients, part = gradients_of(call, running), region.take(grad)
    if call.passed_through and gradients.is_found_elsewhere(slot):
        return None
    if not (gradients.outputs or gradients.shares or gradients.handed_on):
        gradients.expect(nodes)
    if not gradients.add_share(slot, part):
        return None
    # If the outer node will not run in this pass, this edge is the share's only way out.
    has_outer_node = will_run(outer_node) and not in_compiled_autograd()
    left = torch.zeros_like(part) if has_outer_node else gradients.hand_on(slot, running)
    assert left is not None
    return (*grads[:position], region.put(grad, left), *grads[position + 1 :])


@always_eager
def _before_outer_node(
    call: HookedCall, slot: int, writes: list[int], grads: Grads
) -> Grads | None:
    """Hand on a written argument's share, in place of the zero from `_depend_on_outer_node`.

    `writes` are the tags of the nodes that `_divert` is on.
    """
    if in_compiled_autograd() and any(map(current_pass().graph.find, writes)):
        # Compiled autograd does not go by node numbers, so the write may be yet to come. `_divert`
        # hands the share on there.
        return None if grads[0] is None else (torch.zeros_like(grads[0]),)
    result = before_outer_node(call, slot, False, grads)
    if result is None or grads[0] is not None:
        return result
    # All earlier uses gave `None`, which autograd lets no hook replace.
    raise HookError(
        f"The gradient of {call.label(call.inputs.paths[slot])} comes only through an in-place "
        "write, so the hooks of earlier and enclosing modules would miss it. Write out of place."
    )


def _refuse_shared_memory(call: HookedCall, written: Sequence[Argument]) -> None:
    """Refuse if two written arguments have one base, since their shares cannot be told apart."""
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


# --- In forward: repeating a reshape on the caller's tensor -----------------------------------


def _repeat_on_original(argument: Argument, *, is_returned: bool) -> bool:
    """Do to the caller's tensor what `forward` did to its alias alone. True if that was a reshape.

    A write to the data needs repeating only for a tensor that has no views, such as a sparse one.
    """
    if base_of(layers_of(argument.outer)[-1]) is None:  # an `unlinked_alias`
        with torch.set_grad_enabled(argument.has_new_history()), unseen_write(argument.original):
            argument.original.copy_(argument.inner)
        return False
    layout = Layout.of(argument.inner)
    if layout == Layout.of(argument.outer):
        return False
    original = argument.original
    with _marked_as_repeat(original):
        original.as_strided_(layout.size, layout.stride, layout.offset)
    # This copies no data, but leads its later uses through the reshape in the call.
    if is_returned and not layout.repeats_elements():
        with _marked_as_repeat(original):
            original.copy_(argument.inner)
    return True


@contextmanager
def _marked_as_repeat(tensor: Tensor) -> Iterator[None]:
    """Hide the block's write into `tensor`, and mark its node as ours and not the model's."""
    start = next_node_number()
    with unseen_write(tensor):
        yield
    for _, node in nodes_of(owner_of(tensor)):
        if node_number(node) >= start:
            metadata_of(node)[REPEATED_RESHAPE] = True


def _refuse_if_original_was_used(
    call: HookedCall, argument: Argument, ends: Sequence[Node], start: int
) -> None:
    """Raise if `forward` reshaped an alias, and may also have used the caller's tensor directly.

    It could reach that as an attribute, say, and would have seen the old shape. The call's nodes
    are those that `ends` lead to, numbered from `start` up.
    """
    if _was_original_used(argument, ends, start):
        raise HookError(
            f"{call.label(call.inputs.paths[argument.slot])} was reshaped in place, and forward "
            "may also have used it under another name, which still had the old shape. Make that "
            "change out of place."
        )


def _was_original_used(argument: Argument, ends: Sequence[Node], start: int) -> bool:
    is_inside = partial(_is_inside, argument, start)
    writes = takewhile(is_inside, first_inputs(owner_of(argument.view).grad_fn))
    versions = {(argument.base_node, argument.base_output), *((node, 0) for node in writes)}
    users = [node for node in walk(ends, is_inside) if versions.intersection(node.next_functions)]
    if argument.base is argument.original:
        return not all(map(_is_of_a_view, users))
    # It is a view itself, which the reshape has made autograd renew with the shape that it had.
    old = Layout.of(argument.outer_view)[:3]
    return any(node.name() == RENEWED_VIEW and window_of(node) == old for node in users)


def _is_of_a_view(user: Node) -> bool:
    """Whether this user of a base is of a kind that our aliases make, and so no direct use."""
    return user.name() in (RENEWED_VIEW, WRITE_THROUGH_VIEW) or LATER in metadata_of(user)
