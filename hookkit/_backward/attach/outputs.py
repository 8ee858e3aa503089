"""Finding or making a node for each tensor of a call's output.

Grad hooks want a tensor's total gradient, which its own node has. Backward hooks want only what
comes from outside the call, which takes a later node that the uses inside do not pass:

    def forward(x):                  Mul <- later node <- the caller's uses of h
        h = 3 * x                     ^
        return h, h.sin()             Sin

A tensor that the call did not make, such as an argument that it passes through, has uses that are
none of its business. The caller gets a view in its place.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.collect.chain import Listener, has_chain
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.collect.simple import before_output_node
from hookkit._backward.collect.totals import LATER, listen_to_total
from hookkit._backward.inplace import kept_aliases, written_outputs
from hookkit._backward.nodes import Layers, alias, can_rebase, needs_gradient, nodes_of, rebase
from hookkit._torch.engine import (
    RENEWED_VIEW,
    metadata_of,
    next_node_number,
    node_number,
    saves_no_result,
)
from hookkit._torch.tensors import base_of, is_held_by_others, tensor_hooks_of, version_of

if TYPE_CHECKING:
    from hookkit._backward.attach.open_call import OpenCall


def attach(open_call: OpenCall, slot: int, tensor: Tensor, is_new: bool = False) -> Tensor:
    """Attach a call's hooks to one tensor, and give the tensor for the caller.

    `is_new` is for an argument that `forward` wrote into, whatever its node says.
    """
    call = open_call.call
    hooks, layers, shapes = call.hooks, nodes_of(tensor), None
    if not (is_new or _was_made_by(open_call, layers)):
        if not needs_gradient(tensor):
            return tensor
        if hooks.on_output or hooks.has_backward:
            original, between = tensor, None
            for argument in open_call.arguments:
                if argument.inner is tensor and not open_call.written:
                    original, between = argument.original, tensor
            tensor = alias(tensor)
            shapes = kept_aliases.watch(original, tensor, call, call.outputs.paths[slot], between)
            layers = nodes_of(tensor)
    elif hooks.has_backward and not _has_only_outside_uses(open_call, layers):
        tensor = _with_later_node(open_call, slot, tensor, layers, is_new)
        layers = nodes_of(tensor)

    for layer, node in layers:
        run_hooks: Listener | None = None
        detour = None
        if hooks.on_output:
            path = call.outputs.paths[slot]
            run_hooks = partial(run_grad_hooks, call.owner, hooks.on_output, path)
        if base_of(layer) is not None:  # a later write would lead its gradient around `node`
            where = open_call, slot, layer, node
            detour, run_hooks = written_outputs.prepare(*where, shapes, run_hooks)
        if run_hooks is not None:
            listen_to_total(layer, node, run_hooks)
        if hooks.has_backward:
            # Unlike a tensor hook, this is skipped by a pass that stops at the output.
            place = open_call.nodes, layer.output_nr, None, detour
            node.register_prehook(partial(before_output_node, call, slot, *place))
    return tensor


def _was_made_by(open_call: OpenCall, layers: Layers) -> bool:
    for layer, own_node in layers:
        node: Node | None = own_node
        if base_of(layer) is not None and version_of(layer):
            node = written_outputs.node_of_value(layer, own_node)
        if node is None or node in open_call.older:
            return False
        if not open_call.start <= node_number(node) < open_call.end:
            return False
    return bool(layers)


def _has_only_outside_uses(open_call: OpenCall, layers: Layers) -> bool:
    """Whether nothing but the caller's uses can ever reach these nodes."""
    for layer, node in layers:
        # A view is renewed just after the node that uses it, so being last proves nothing there.
        after = node_number(node) + 1 - open_call.end
        if after < 0 or (after == 0 and node.name() == RENEWED_VIEW):
            return False
        if not keeps_inside_uses_out(layer, node):
            return False
    return True


def keeps_inside_uses_out(tensor: Tensor, node: Node, has_no_chain: bool = False) -> bool:
    """For a node that nothing in the call has used: whether its gradient is all from outside.

    Hooks from inside the call may edit it, and a second-order pass enters at a saved result.
    A view's node saves none, and nor does one of ours.
    """
    if not (
        saves_no_result(type(node)) or base_of(tensor) is not None or LATER in metadata_of(node)
    ):
        return False
    return not tensor_hooks_of(tensor) and (has_no_chain or not has_chain(node, tensor.output_nr))


def add_later_node(tensor: Tensor, *, is_unused: bool) -> Node:
    """`is_unused` says that no operation can have used the tensor's present node."""
    rebase(tensor)
    node: Any = tensor.grad_fn
    metadata_of(node)[LATER] = not is_unused
    return node  # type: ignore[no-any-return]


def _with_later_node(
    open_call: OpenCall, slot: int, tensor: Tensor, layers: Layers, is_new: bool
) -> Tensor:
    """The tensor itself if it can have one, so that whoever kept it in the call sees no other."""
    is_unused = bool(layers) and node_number(layers[0][1]) + 1 == next_node_number()
    if can_rebase(tensor) and (is_new or is_unused or not is_held_by_others(tensor)):
        add_later_node(tensor, is_unused=is_unused)
        return tensor
    written_outputs.note_second_name(open_call, layers)
    view = alias(tensor)
    kept_aliases.watch(tensor, view, open_call.call, open_call.call.outputs.paths[slot])
    for _, node in nodes_of(view):
        metadata_of(node)[LATER] = True
    return view
