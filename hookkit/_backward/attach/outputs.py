"""Finding or making a node for each tensor of a call's output.

Grad hooks want a tensor's total gradient, which its own node has. Backward hooks want only what
comes from outside the call, which takes a *later node* that the uses inside do not pass:

    def forward(x):                  Mul <- later node <- the caller's uses of h
        h = 3 * x                     ^
        return h, h.sin()             Sin

A tensor that the call did not make, such as an argument that it passes through, has other uses
whose gradient is not this call's. So the caller gets an alias in its place, and we hook that. The
exception is an argument that is returned beside other tensors: see `returned_arguments`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hookkit._backward.attach import inside_uses, returned_arguments
from hookkit._backward.collect.chain import Listener, has_chain
from hookkit._backward.collect.gradients import before_output_node
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.collect.totals import LATER, listen_to_total
from hookkit._backward.inplace import alias_checks, written_outputs
from hookkit._backward.inplace.state import ForwardState
from hookkit._backward.nodes import Layers, alias, can_rebase, needs_gradient, nodes_of, rebase
from hookkit._torch.engine import (
    RENEWED_VIEW,
    is_latest,
    metadata_of,
    node_number,
    saves_no_result,
)
from hookkit._torch.tensors import base_of, is_held_by_others, tensor_hooks_of, version_of


def attach(state: ForwardState, slot: int, tensor: Tensor, is_new: bool = False) -> Tensor:
    """Attach a call's hooks to one tensor of its output, and return the tensor for the caller.

    `is_new` makes it count as made by the call. That is for an argument which `forward` wrote into.
    """
    call, hooks, layers = state.call, state.hooks, nodes_of(tensor)
    is_alone = len(call.outputs.distinct) == 1
    if not (is_new or _was_made_by(state, layers)):
        return _attach_to_older(state, slot, tensor, is_alone) if needs_gradient(tensor) else tensor
    has_inside_uses = hooks.has_backward and not _has_only_outside_uses(state, layers)
    if has_inside_uses and hooks.separates:
        tensor = _with_later_node(state, slot, tensor, layers, is_new)
        inside_uses.guard_if_needed(call, call.outputs.paths[slot], tensor, is_alone)
        _listen(state, slot, nodes_of(tensor))
    else:
        _listen(state, slot, layers, is_shared=has_inside_uses and not is_alone)
    return tensor


def _attach_to_older(state: ForwardState, slot: int, tensor: Tensor, is_alone: bool) -> Tensor:
    """`attach` for a tensor that existed before the call, such as an argument or a weight."""
    call, hooks, path = state.call, state.hooks, state.call.outputs.paths[slot]
    is_beside_others = not is_alone and returned_arguments.is_argument(state, tensor)
    if is_beside_others and not hooks.separates:
        tensor = returned_arguments.as_itself(state, tensor, path)
        if hooks.on_output:
            _listen(state, slot, nodes_of(tensor), for_backward_hooks=False)
        return tensor
    original = returned_arguments.original_of(state, tensor) if state.arguments else tensor
    if hooks.on_output or hooks.has_backward:
        tensor = alias(tensor)
    known = (
        None if tensor is original else alias_checks.add_for_output(original, tensor, call, path)
    )
    if is_beside_others:
        inside_uses.guard(call, path, tensor, is_argument=True)
    _listen(state, slot, nodes_of(tensor), known)
    return tensor


def _listen(
    state: ForwardState,
    slot: int,
    layers: Layers,
    known: alias_checks.BaseInfo | None = None,
    *,
    for_backward_hooks: bool = True,
    is_shared: bool = False,
) -> None:
    """Put the call's grad hooks on an output's nodes, and note `grad_output` there.

    `is_shared` says that uses inside the call may pass these nodes too. `known` is what
    `alias_checks` has already found out about the output's base.
    """
    call, hooks = state.call, state.hooks
    for layer, node in layers:
        run_hooks: Listener | None = None
        locator = None
        if hooks.on_output:
            path = call.outputs.paths[slot]
            run_hooks = partial(run_grad_hooks, call.module_ref, hooks.on_output, path)
        if base_of(layer) is not None:  # a later write would lead its gradient around `node`
            locator, run_hooks = written_outputs.prepare(state, slot, layer, node, run_hooks, known)
        if run_hooks is not None:
            listen_to_total(layer, node, run_hooks)
        if hooks.has_backward and for_backward_hooks:
            if isinstance(node, BackwardCFunction):
                call.may_overwrite_gradients = True
            output = layer.output_nr
            arrive = partial(before_output_node, call, slot, state.nodes, output, None, locator)
            if is_shared:
                made = range(state.start, state.end)
                arrive = partial(inside_uses.unless_used_inside, made, output, arrive)
            # Unlike a tensor hook, this is skipped by a pass that stops at the output.
            node.register_prehook(arrive)


def _was_made_by(state: ForwardState, layers: Layers) -> bool:
    """Whether the call computed this value, going by the numbers of its nodes."""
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
    """Whether a backward hook can read `grad_output` at this node, which the call has not used.

    Two things would spoil it, and so call for a later node. A tensor hook that was added inside the
    call runs first, and may edit the gradient. And a node that saves its result, as `exp` does,
    gets a gradient from its own backward in a second-order pass. A view's node saves none, nor do
    ours.

    `has_no_chain` saves a look-up when the caller knows that the node has no listener of ours.
    """
    if not (
        saves_no_result(type(node)) or base_of(tensor) is not None or LATER in metadata_of(node)
    ):
        return False
    return not tensor_hooks_of(tensor) and (has_no_chain or not has_chain(node, tensor.output_nr))


def add_later_node(tensor: Tensor, *, is_unused: bool) -> Node:
    """Give `tensor` a later node in place, and return that node.

    `is_unused` says that no operation can have used the tensor's present node.
    """
    rebase(tensor)
    node: Any = tensor.grad_fn
    metadata_of(node)[LATER] = not is_unused
    return node  # type: ignore[no-any-return]


def _with_later_node(
    state: ForwardState, slot: int, tensor: Tensor, layers: Layers, is_new: bool
) -> Tensor:
    """An output whose uses from now on pass a later node: `tensor` itself, or else an alias.

    The same object is better, since code that kept it during the call then has the caller's tensor.
    """
    if layers and isinstance(layers[0][1], BackwardCFunction):
        state.call.may_overwrite_gradients = True
    is_unused = bool(layers) and is_latest(layers[0][1])
    if can_rebase(tensor) and (is_new or is_unused or not is_held_by_others(tensor)):
        add_later_node(tensor, is_unused=is_unused)
        return tensor
    written_outputs.note_aliased_output(state, layers)
    view = alias(tensor)
    alias_checks.add_for_output(tensor, view, state.call, state.call.outputs.paths[slot])
    for _, node in nodes_of(view):
        metadata_of(node)[LATER] = True
    return view
