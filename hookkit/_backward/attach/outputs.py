"""Finding or making a node for each tensor of a call's output.

Grad hooks want a tensor's total gradient, which its own node has. Backward hooks want only what
comes from outside the call, which takes a later node that the uses inside do not pass:

    def forward(x):                  Mul <- later node <- the caller's uses of h
        h = 3 * x                     ^
        return h, h.sin()             Sin

A tensor that the call did not make, such as an argument that it passes through, has uses that are
none of its business. The caller gets a view in its place, but for an argument that is returned
beside other tensors: see `passed_on`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hookkit._backward.attach import passed_on, separated
from hookkit._backward.collect.chain import Listener, has_chain
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.collect.simple import before_output_node
from hookkit._backward.collect.totals import LATER, listen_to_total
from hookkit._backward.inplace import second_names, written_outputs
from hookkit._backward.inplace.forward_state import ForwardState
from hookkit._backward.nodes import Layers, alias, can_rebase, needs_gradient, nodes_of, rebase
from hookkit._torch.engine import (
    RENEWED_VIEW,
    metadata_of,
    next_node_number,
    node_number,
    saves_no_result,
)
from hookkit._torch.tensors import base_of, is_held_by_others, tensor_hooks_of, version_of


def attach(state: ForwardState, slot: int, tensor: Tensor, is_new: bool = False) -> Tensor:
    """Attach a call's hooks to one tensor, and give the tensor for the caller.

    `is_new` is for an argument that `forward` wrote into, whatever its node says.
    """
    call, hooks, layers = state.call, state.hooks, nodes_of(tensor)
    is_alone = len(call.outputs.distinct) == 1
    if not (is_new or _was_made_by(state, layers)):
        return _attach_to_older(state, slot, tensor, is_alone) if needs_gradient(tensor) else tensor
    has_inside_uses = hooks.has_backward and not _has_only_outside_uses(state, layers)
    if has_inside_uses and hooks.separates:
        tensor = _with_later_node(state, slot, tensor, layers, is_new)
        separated.guard_if_needed(call, call.outputs.paths[slot], tensor, is_alone)
        _listen(state, slot, nodes_of(tensor))
    else:
        _listen(state, slot, layers, is_shared=has_inside_uses and not is_alone)
    return tensor


def _attach_to_older(state: ForwardState, slot: int, tensor: Tensor, is_alone: bool) -> Tensor:
    """For a tensor that the call did not make."""
    call, hooks, path = state.call, state.hooks, state.call.outputs.paths[slot]
    is_beside_others = not is_alone and passed_on.is_argument(state, tensor)
    if is_beside_others and not hooks.separates:
        tensor = passed_on.as_itself(state, tensor, path)
        if hooks.on_output:
            _listen(state, slot, nodes_of(tensor), for_backward_hooks=False)
        return tensor
    original = passed_on.original_of(state, tensor) if state.arguments else tensor
    if hooks.on_output or hooks.has_backward:
        tensor = alias(tensor)
    known = None if tensor is original else second_names.watch_output(original, tensor, call, path)
    if is_beside_others:
        separated.guard(call, path, tensor, is_argument=True)
    _listen(state, slot, nodes_of(tensor), known)
    return tensor


def _listen(
    state: ForwardState,
    slot: int,
    layers: Layers,
    known: second_names.BaseWatch | None = None,
    *,
    for_backward_hooks: bool = True,
    is_shared: bool = False,
) -> None:
    """Listen at a tensor's nodes. `is_shared` says that uses inside the call may pass them too."""
    call, hooks = state.call, state.hooks
    for layer, node in layers:
        run_hooks: Listener | None = None
        detour = None
        if hooks.on_output:
            path = call.outputs.paths[slot]
            run_hooks = partial(run_grad_hooks, call.hooked, hooks.on_output, path)
        if base_of(layer) is not None:  # a later write would lead its gradient around `node`
            detour, run_hooks = written_outputs.prepare(state, slot, layer, node, run_hooks, known)
        if run_hooks is not None:
            listen_to_total(layer, node, run_hooks)
        if hooks.has_backward and for_backward_hooks:
            if isinstance(node, BackwardCFunction):
                call.may_overwrite_gradients = True
            output = layer.output_nr
            arrive = partial(before_output_node, call, slot, state.nodes, output, None, detour)
            if is_shared:
                made = range(state.start, state.end)
                arrive = partial(separated.unless_used_inside, made, output, arrive)
            # Unlike a tensor hook, this is skipped by a pass that stops at the output.
            node.register_prehook(arrive)


def _was_made_by(state: ForwardState, layers: Layers) -> bool:
    for layer, own_node in layers:
        node: Node | None = own_node
        if base_of(layer) is not None and version_of(layer):
            node = written_outputs.node_of_value(layer, own_node)
        if node is None or node in state.older:
            return False
        if not state.start <= node_number(node) < state.end:
            return False
    return bool(layers)


def _has_only_outside_uses(state: ForwardState, layers: Layers) -> bool:
    """Whether nothing but the caller's uses can ever reach these nodes."""
    for layer, node in layers:
        # A view is renewed just after the node that uses it, so being last proves nothing there.
        after = node_number(node) + 1 - state.end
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
    state: ForwardState, slot: int, tensor: Tensor, layers: Layers, is_new: bool
) -> Tensor:
    """The tensor itself if it can have one, so that whoever kept it in the call sees no other."""
    if layers and isinstance(layers[0][1], BackwardCFunction):
        state.call.may_overwrite_gradients = True
    is_unused = bool(layers) and node_number(layers[0][1]) + 1 == next_node_number()
    if can_rebase(tensor) and (is_new or is_unused or not is_held_by_others(tensor)):
        add_later_node(tensor, is_unused=is_unused)
        return tensor
    written_outputs.note_second_name(state, layers)
    view = alias(tensor)
    second_names.watch_output(tensor, view, state.call, state.call.outputs.paths[slot])
    for _, node in nodes_of(view):
        metadata_of(node)[LATER] = True
    return view
