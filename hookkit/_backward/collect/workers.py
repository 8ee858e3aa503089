"""Keeping the order of events when backward runs on the engine's device threads, as on a GPU.

We count on the engine running later nodes first. It goes by node numbers, and that fails twice.

First, each thread numbers its nodes from 0. `create_graph=True` makes nodes on the device's thread,
so in the next pass they seem older than the forward pass. An outer node would run ahead of them,
and the hooks would miss part of a share. So `postpone_aliases` renumbers the graph.

    y = module(x)                                        outer node: 900, from the main thread
    (g,) = autograd.grad(y.sum(), x, create_graph=True)  g's nodes: 0 to 20, from the worker
    (y.sum() + g.square().sum()).backward()

Second, each device has its own queue, so hooks may run before weights on another device have their
gradients. We cannot order those, so `check_weights_elsewhere` warns when it has happened.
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
    """Make the next pass run the nodes of in-place writes, in the graph of `grad`, after all
    others.

    `grad` has passed a write through one of our aliases, in a pass with `create_graph=True`. The
    second-order pass runs that write's node twice: inside the `CopySlices` that wraps it, and on
    its own. The run on its own frees the node's saved tensors, and so has to be the later one.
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


def postpone_aliases(running: Pass) -> None:
    """Once in a pass, renumber the nodes of aliases so that each runs only when no other is ready.

    They keep their order among themselves, so inner nodes still run before outer ones.
    """
    if running.notes.setdefault(postpone_aliases, running.graph) is running.graph:
        running.notes[postpone_aliases] = None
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
    module = call.module_ref()
    weights = () if module is None else weights_under(module)
    elsewhere = [(w, _state_of(w)) for w in weights if w.device != here and w.requires_grad]
    if elsewhere:
        running.after_all_hooks(partial(_warn_if_changed, call, elsewhere))


def _state_of(weight: Tensor) -> tuple[int, int] | None:
    grad = weight.grad if weight.is_leaf else None
    return None if grad is None else (id(grad), version_of(grad))


def _warn_if_changed(call: HookedCall, before: Sequence[tuple[Tensor, object]]) -> None:
    if any(_state_of(weight) != state for weight, state in before):
        call.module_ref.warn_once(
            "ran before its weights on another device had their gradients, since each device has "
            "a thread of its own. The gradients that they were given are right. To read a weight's "
            "gradient, use weight.register_post_accumulate_grad_hook."
        )
