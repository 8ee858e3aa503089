"""Finding the gradient of an output that is a view, when its memory is written.

    y = linear(x)    # a view of the matmul's result    Addmm <- View          (our hook is on View)
    y.relu_()        # recorded on the base             Addmm <- CopySlices    (View is never run)

So we listen at the base too, and each pass decides which of the two places has the gradient.

The same is needed when the call itself wrote into an argument that is a view, and returns it. The
caller may go on with another name for that memory, as a hooked parent does: it hands its caller the
tensor that it was given, and not the view that its child got.

    parent(h)        # Sequential(ReLU(inplace=True))   CopySlices <- AsStrided (the child's output)
                                                        CopySlices <- the caller's uses of h
"""

from __future__ import annotations

from functools import partial
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall, now
from hookkit._backward.collect.chain import HookChain, Listener
from hookkit._backward.collect.gradients import gradients_of, on_output
from hookkit._backward.collect.passes import current_pass
from hookkit._backward.collect.totals import LATER, listen_to_total
from hookkit._backward.inplace.child_uses import ChildUses, child_nodes_of
from hookkit._backward.inplace.counter import LaterWrites, chain_with_witness, witness_of
from hookkit._backward.inplace.detours import LOST, ViewDetour
from hookkit._backward.inplace.forward_state import ForwardState
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.inplace.second_names import REMEDY, BaseWatch
from hookkit._backward.nodes import Layers, can_view, first_inputs
from hookkit._torch.engine import (
    ALIAS,
    RENEWED_VIEW,
    WRITE_THROUGH_VIEW,
    metadata_of,
    next_node_number,
    node_number,
)
from hookkit._torch.tensors import base_of, version_of

_SECOND_NAME = "hookkit.second_name"
"""On the node of a tensor in whose place a caller got our view: its version at that time."""


def node_of_value(view: Tensor, node: Node) -> Node | None:
    """The node that gave a view its value. Its renewal after a write gives none."""
    return base_of(view).grad_fn if node.name() == RENEWED_VIEW else node  # type: ignore[union-attr]


def prepare(
    state: ForwardState,
    slot: int,
    view: Tensor,
    node: Node,
    run_hooks: Listener | None,
    known: BaseWatch | None,
) -> tuple[ViewDetour | None, Listener | None]:
    """Listen at the base of `view`. `run_hooks` runs the call's grad hooks.

    Gives the detour for backward hooks, and what runs the grad hooks at the view's own node.
    """
    call = state.call
    base: Any = base_of(view)
    is_needed = run_hooks or state.nodes or call.hooks.has_backward
    if not is_needed or not (known or can_view(view)):
        return None, run_hooks
    if (base_node := base.grad_fn) is None:  # a hook on a leaf would outlive the graph
        base_node = [*first_inputs(node)][-1]
        watch = Region.of(view, base), witness_of(view), LaterWrites(base, base_node)
        of_leaf = ViewDetour(state, slot, view, *watch, node, base_node, run_hooks)
        return of_leaf, run_hooks and of_leaf.at_view
    if known is None:
        known = Region.of(view, base), chain_with_witness(base), LaterWrites(base, base_node)
    region, chain, writes = known
    common = state, slot, view, region, chain.witness, writes
    detour = ViewDetour(*common, node, base_node, run_hooks)
    if len(call.outputs.distinct) > 1:
        state.view_detours = state.view_detours or {}
        state.view_detours.setdefault(id(base), []).append(detour)

    # If the memory was written before, the caller or a child may use the value under another name,
    # whose uses miss `node`. Grad hooks want those too, so `total` looks for them at the base.
    listeners, total = chain.after_write, None
    if detour.first_version:
        own = next(dropwhile(_is_later_view, first_inputs(node)))
        if _was_written_under_two_names(state, view, own):
            # At the write itself, a backward hook would take uses inside a call for outside ones.
            if own is node and (not call.hooks.has_backward or LATER in metadata_of(base_node)):
                total, listeners = detour, chain
            else:
                total = ViewDetour(*common, own, base_node, run_hooks)
            total.has_any_name = True
        elif tags := child_nodes_of(own, state.start):
            total = ChildUses(tags, *common, own, base_node, run_hooks)

    if state.nodes or call.hooks.has_backward:
        is_new = node_number(base_node) >= state.start
        if call.hooks.has_backward:
            # An older base lies below the arguments' nodes, so its hook must not hold them.
            arrive = partial(on_output, call, slot, state.nodes if is_new else ())
            listeners.append((now(), partial(detour.at_base, arrive)))
        if not is_new:
            _follow_argument(state, view, node, detour, chain)
    if run_hooks is None:
        return detour, None

    at_view, at_base = detour.at_view, partial(detour.at_base, run_hooks)
    if total is None:
        listeners.append((now(), at_base))
        return detour, at_view
    listen_to_total(base, base_node, partial(total.at_base, run_hooks))
    if isinstance(total, ChildUses):
        listeners.append((now(), partial(total.unless_taken, at_base)))
        return detour, partial(total.unless_taken, at_view)
    return detour, total.at_view


def _is_later_view(node: Node) -> bool:
    return node.name() == ALIAS and LATER in metadata_of(node)


def _was_written_under_two_names(state: ForwardState, view: Tensor, node: Node) -> bool:
    """Whether the call wrote into this view, which stands for an argument or a child's output."""
    base: Any = base_of(view)
    made = range(state.start, next_node_number())
    if node.name() != RENEWED_VIEW or node_number(base.grad_fn) not in made:
        return False
    is_ours, version = vars(view) is vars(base), version_of(view)
    for below in first_inputs(base.grad_fn):
        had_second_name = is_ours and metadata_of(below).get(_SECOND_NAME, version) != version
        if node_number(below) not in made or had_second_name:
            return True
        if below.name() != WRITE_THROUGH_VIEW and LATER not in metadata_of(below):
            return False
    return True


def note_second_name(state: ForwardState, layers: Layers) -> None:
    """The caller gets our view in place of a tensor that the call made, and that has others."""
    for layer, node in layers:
        metadata_of(node)[_SECOND_NAME] = version_of(layer)
        for detour in (state.view_detours or {}).get(id(layer), ()):
            detour.base_has_alias = True


def _follow_argument(
    state: ForwardState, view: Tensor, node: Node, detour: ViewDetour, at_base: HookChain
) -> None:
    """A write into a returned view of an argument leads around the argument's nodes as well."""
    first_old: Any = node
    while first_old is not None and node_number(first_old) >= state.start:
        first_old = edges[0][0] if (edges := first_old.next_functions) else None
    for argument in state.arguments:
        # After a write under `no_grad`, its views lead straight to the base's unchanged node.
        is_renewed = first_old is argument.base_node and argument.was_written()
        if (is_renewed or first_old is argument.collect) and argument.base is base_of(view):
            call, slot = state.call, argument.slot
            detour.is_of_argument = True
            others = call.passed_through.get(slot, ())
            call.passed_through = {**call.passed_through, slot: [*others, detour]}
            region = detour.region
            if vars(view) is not vars(argument.inner) or argument.was_written():  # not its alias
                region = Region(Layout.of(argument.outer_view), region.base)
            listener = partial(detour.if_taken, partial(_share_at_base, call, slot, region))
            at_base.after_write.append((call.moment, listener))
            at_base.if_none.append(partial(_no_share_at_base, call, slot))
            return


def _no_share_at_base(call: HookedCall, slot: int) -> None:
    gradients = gradients_of(call, running := current_pass())
    if slot not in gradients.released and gradients.is_found_elsewhere(slot):
        gradients.stop_awaiting(slot)
        gradients.release(slot, running)


def _share_at_base(call: HookedCall, slot: int, argument: Region, grad: Tensor) -> Tensor | None:
    """The argument's share is what the base got where the returned views lie."""
    running = current_pass()
    gradients = gradients_of(call, running)
    if slot in gradients.released:
        return None
    if not argument.is_separable():
        call.refuse_inputs(f"{call.label(call.inputs.paths[slot])} {LOST} {REMEDY}")
        return None
    zeros = torch.zeros_like(grad)
    ours, rest = zeros, grad
    for detour in call.passed_through[slot]:
        if isinstance(detour, ViewDetour) and detour.is_taken():
            part = detour.region.take(grad)
            ours = detour.region.put(ours, part)
            rest = detour.region.put(rest, torch.zeros_like(part))
    share = argument.take(ours)
    gradients.stop_awaiting(slot)
    gradients.collect(slot, share)
    edited = gradients.release(slot, running)
    return None if edited is None or edited is share else rest + argument.put(zeros, edited)
