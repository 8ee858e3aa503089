"""Keeping the order of events when backward runs on the engine's device threads.

We count on the engine running later nodes first. It goes by node numbers, and that fails twice.

Each thread numbers its nodes from 0. `create_graph=True` makes nodes on the device's thread, so in
the next pass they seem older than the forward pass, and a release would run ahead of them:

    y = module(x)                                        release: 900, from the main thread
    (g,) = autograd.grad(y.sum(), x, create_graph=True)  g's nodes: 0 to 20, from the worker
    (y.sum() + g.square().sum()).backward()

And each device has its own queue, so nothing orders a release against weights on another device.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor, device, is_grad_enabled

from hookkit._backward.call import HookedCall
from hookkit._backward.collect.passes import Pass, current_pass
from hookkit._backward.nodes import walk
from hookkit._torch.engine import (
    ALIAS,
    metadata_of,
    node_number,
    set_node_number,
    wrapped_numbers,
)
from hookkit._torch.tables import weights_under
from hookkit._torch.tensors import version_of

_WRAPPED = "hookkit.wrapped"


def postpone_wrapped_nodes(grad: Tensor) -> None:
    """Given a gradient that has passed a write through one of our views, if it has a graph.

    A second-order pass runs that write's node twice: inside the `CopySlices` that wraps it, and on
    its own. The latter frees its saved tensors, and so has to be the later.
    """
    if not is_grad_enabled() or grad.grad_fn is None or not (running := current_pass()).has_workers:
        return
    if _WRAPPED not in running.notes:
        nodes = running.graph.nodes
        running.notes[_WRAPPED] = wrapped_numbers(nodes), set(nodes)
    numbers, seen = running.notes[_WRAPPED]
    for node in walk([grad.grad_fn] if numbers else (), lambda node: node not in seen):
        seen.add(node)
        if node_number(node) in numbers:
            metadata_of(node)[_WRAPPED] = True
            set_node_number(node, 0)


def postpone_releases(running: Pass) -> None:
    """Number our views below all other nodes, in the order that they had among themselves."""
    if running.notes.setdefault(postpone_releases, running.graph) is running.graph:
        running.notes[postpone_releases] = None
        nodes = running.graph.nodes
        views = sorted((node for node in nodes if node.name() == ALIAS), key=node_number)
        views[:0] = [node for node in nodes if _WRAPPED in metadata_of(node)]
        for node in nodes:
            if node_number(node) < len(views):
                set_node_number(node, node_number(node) + len(views))
        for number, view in enumerate(views):
            set_node_number(view, number)


def check_weights_elsewhere(running: Pass, call: HookedCall, here: device) -> None:
    """As a call's hooks are about to run: warn later if a weight got its gradient after them."""
    module = call.hooked()
    weights = () if module is None else weights_under(module)
    elsewhere = [(w, _state_of(w)) for w in weights if w.device != here and w.requires_grad]
    if elsewhere:
        running.after_all_hooks(partial(_complain_if_changed, call, elsewhere))


def _state_of(weight: Tensor) -> tuple[int, int] | None:
    grad = weight.grad if weight.is_leaf else None
    return None if grad is None else (id(grad), version_of(grad))


def _complain_if_changed(call: HookedCall, before: Sequence[tuple[Tensor, object]]) -> None:
    if any(_state_of(weight) != state for weight, state in before):
        call.hooked.complain(
            "ran before its weights on another device had their gradients, since each device has "
            "a thread of its own. The gradients that they were given are right. To read a weight's "
            "gradient, use weight.register_post_accumulate_grad_hook."
        )
