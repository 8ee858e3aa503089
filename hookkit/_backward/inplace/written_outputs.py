"""Finding the gradient of an output that is a view, when its memory is written.

    y = linear(x)    # a view of the matmul's result    Addmm <- View          (our hook is on View)
    y.relu_()        # recorded on the base             Addmm <- CopySlices    (View is never run)

A hook on the view's node alone would never run. So we listen at the base too, and in each pass a
`ViewLocator` decides which of the two places has the gradient.

The same is needed when the call itself wrote into an argument that is a view, and returns it. The
caller may go on with another tensor for that memory, as a hooked parent does: it hands its caller
the tensor that it was given, and not the alias that its child got.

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
from hookkit._backward.inplace.alias_checks import REMEDY, BaseInfo
from hookkit._backward.inplace.locators import LOST, ChildUsesLocator, ViewLocator, child_nodes_of
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.inplace.state import ForwardState
from hookkit._backward.inplace.version_counters import (
    LaterWrites,
    chain_with_counter,
    version_counter_of,
)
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

_ALIASED_AT = "hookkit.aliased_at"
"""Metadata key of a tensor in whose place a caller got an alias. Its value: its version then."""


def node_of_value(view: Tensor, node: Node) -> Node | None:
    """The node that computed a view's value: `node`, or its base's if it was only renewed."""
    return base_of(view).grad_fn if node.name() == RENEWED_VIEW else node  # type: ignore[union-attr]


def prepare(
    state: ForwardState,
    slot: int,
    view: Tensor,
    node: Node,
    run_hooks: Listener | None,
    known: BaseInfo | None,
) -> tuple[ViewLocator | None, Listener | None]:
    """Listen at the base of an output that is a view, in case its memory is written later.

    `node` is the view's node, and `run_hooks` runs the call's grad hooks. Returns the locator for
    the backward hooks, and the listener that the caller is to put on `node` in place of
    `run_hooks`.
    """
    call = state.call
    base: Any = base_of(view)
    is_needed = run_hooks or state.nodes or call.hooks.has_backward
    if not is_needed or not (known or can_view(view)):
        return None, run_hooks
    if (base_node := base.grad_fn) is None:  # a hook on a leaf would outlive the graph
        base_node = [*first_inputs(node)][-1]
        found = Region.of(view, base), version_counter_of(view), LaterWrites(base, base_node)
        of_leaf = ViewLocator(state, slot, view, *found, node, base_node, run_hooks)
        return of_leaf, run_hooks and of_leaf.at_view
    if known is None:
        known = Region.of(view, base), chain_with_counter(base), LaterWrites(base, base_node)
    region, chain, writes = known
    common = state, slot, view, region, chain.counter, writes
    locator = ViewLocator(*common, node, base_node, run_hooks)
    if len(call.outputs.distinct) > 1:
        state.view_locators = state.view_locators or {}
        state.view_locators.setdefault(id(base), []).append(locator)

    # If the memory was written before, the caller or a child may use the same value through another
    # tensor, whose uses miss `node`. Grad hooks want those too, so a second locator, `total`, looks
    # for them at the base.
    listeners, total = chain.after_write, None
    if locator.first_version:
        own = next(dropwhile(_is_later_view, first_inputs(node)))
        if _was_written_through_alias(state, view, own):
            # At the write itself, a backward hook would take uses inside a call for outside ones.
            if own is node and (not call.hooks.has_backward or LATER in metadata_of(base_node)):
                total, listeners = locator, chain
            else:
                total = ViewLocator(*common, own, base_node, run_hooks)
            total.counts_all_aliases = True
        elif tags := child_nodes_of(own, state.start):
            total = ChildUsesLocator(tags, *common, own, base_node, run_hooks)

    if state.nodes or call.hooks.has_backward:
        is_new = node_number(base_node) >= state.start
        if call.hooks.has_backward:
            # An older base lies below the arguments' nodes, so its hook must not hold them.
            arrive = partial(on_output, call, slot, state.nodes if is_new else ())
            listeners.append((now(), partial(locator.at_base, arrive)))
        if not is_new:
            _follow_argument(state, view, node, locator, chain)
    if run_hooks is None:
        return locator, None

    at_view, at_base = locator.at_view, partial(locator.at_base, run_hooks)
    if total is None:
        listeners.append((now(), at_base))
        return locator, at_view
    listen_to_total(base, base_node, partial(total.at_base, run_hooks))
    if isinstance(total, ChildUsesLocator):
        listeners.append((now(), partial(total.unless_view_skipped, at_base)))
        return locator, partial(total.unless_view_skipped, at_view)
    return locator, total.at_view


def _is_later_view(node: Node) -> bool:
    return node.name() == ALIAS and LATER in metadata_of(node)


def _was_written_through_alias(state: ForwardState, view: Tensor, node: Node) -> bool:
    """Whether the call wrote into this view, and it stands for an argument or a child's output.

    In both cases a second tensor object has the same value, and its uses do not pass `node`.
    """
    base: Any = base_of(view)
    made = range(state.start, next_node_number())
    if node.name() != RENEWED_VIEW or node_number(base.grad_fn) not in made:
        return False
    is_ours, version = vars(view) is vars(base), version_of(view)
    for below in first_inputs(base.grad_fn):
        was_aliased = is_ours and metadata_of(below).get(_ALIASED_AT, version) != version
        if node_number(below) not in made or was_aliased:
            return True
        if below.name() != WRITE_THROUGH_VIEW and LATER not in metadata_of(below):
            return False
    return True


def note_aliased_output(state: ForwardState, layers: Layers) -> None:
    """Note that the caller gets an alias in place of this output, which the call made.

    A later write through that alias looks like one through any other view of the same base, so the
    locators of such views are told.
    """
    for layer, node in layers:
        metadata_of(node)[_ALIASED_AT] = version_of(layer)
        for locator in (state.view_locators or {}).get(id(layer), ()):
            locator.base_has_alias = True


def _follow_argument(
    state: ForwardState, view: Tensor, node: Node, locator: ViewLocator, at_base: HookChain
) -> None:
    """If this output is a view of an argument, look for that argument's share at the base too.

    After `y = module(h); y.mul_(2)` with `y` a view of `h`, the gradient goes around the argument's
    inner and outer nodes, as it does around the output's.
    """
    first_old: Any = node
    while first_old is not None and node_number(first_old) >= state.start:
        first_old = edges[0][0] if (edges := first_old.next_functions) else None
    for argument in state.arguments:
        # After a write under `no_grad`, its views lead straight to the base's unchanged node.
        is_renewed = first_old is argument.base_node and argument.was_written()
        if (is_renewed or first_old is argument.inner_node) and argument.base is base_of(view):
            call, slot = state.call, argument.slot
            locator.is_of_argument = True
            others = call.passed_through.get(slot, ())
            call.passed_through = {**call.passed_through, slot: [*others, locator]}
            region = locator.region
            if vars(view) is not vars(argument.inner) or argument.was_written():  # not its alias
                region = Region(Layout.of(argument.outer_view), region.base)
            listener = partial(locator.if_view_skipped, partial(_share_at_base, call, slot, region))
            at_base.after_write.append((call.moment, listener))
            at_base.if_none.append(partial(_no_share_at_base, call, slot))
            return


def _no_share_at_base(call: HookedCall, slot: int) -> None:
    """The base's node got no gradient: stop waiting for this argument, so the hooks can run."""
    gradients = gradients_of(call, running := current_pass())
    if slot not in gradients.handed_on and gradients.is_found_elsewhere(slot):
        gradients.stop_awaiting(slot)
        gradients.hand_on(slot, running)


def _share_at_base(call: HookedCall, slot: int, argument: Region, grad: Tensor) -> Tensor | None:
    """A listener at the base: cut out an argument's share, run the hooks, and put their edit back.

    The share is the base's gradient where the returned views lie, and zero in the rest of
    `argument`.
    """
    running = current_pass()
    gradients = gradients_of(call, running)
    if slot in gradients.handed_on:
        return None
    if not argument.is_separable():
        call.refuse_inputs(f"{call.label(call.inputs.paths[slot])} {LOST} {REMEDY}")
        return None
    zeros = torch.zeros_like(grad)
    ours, rest = zeros, grad
    for locator in call.passed_through[slot]:
        if isinstance(locator, ViewLocator) and locator.is_view_skipped():
            part = locator.region.take(grad)
            ours = locator.region.put(ours, part)
            rest = locator.region.put(rest, torch.zeros_like(part))
    share = argument.take(ours)
    gradients.stop_awaiting(slot)
    gradients.add_share(slot, share)
    edited = gradients.hand_on(slot, running)
    return None if edited is None or edited is share else rest + argument.put(zeros, edited)
