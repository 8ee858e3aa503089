"""Backward hooks and grad hooks.

    y = module(x)        x <- release <- collect <- (the nodes of forward) <- output node <- loss

`forward` gets a view of a view of each argument, and the output gets a node that only the caller's
uses pass. In backward, a gradient arrives at the output node, the call's share of each argument's
gradient is noted at `collect`, and at the first `release` the hooks run.

    hooks      a registered hook, and the hooks that serve one call
    watch      the two table entries that open and close each call
    values     the same hooks on a bare value or operation: `on_grad`
    attach/    in forward: adds those nodes to one call
    inplace/   what in-place writes need. An ordinary call can be followed without it
    collect/   in backward: gathers a call's gradients, and runs its hooks
    call       what backward remembers of one call
    nodes      reads a tensor's node, and adds nodes that leave its data alone
    leaves     the structure of a call's arguments or output

The model's own gradients stay right because every tensor that we hand out is the original or a
true view of it, so autograd goes on tracking writes by itself. What a write can do is lead the
gradient *around* one of our nodes, and `inplace/` finds it again or refuses.
"""

from hookkit._backward.attach.tickets import Ticket
from hookkit._backward.collect.passes import Pass, current_pass
from hookkit._backward.collect.totals import is_later_node
from hookkit._backward.hooks import GradientHook, Kind
from hookkit._backward.inplace.region import Layout
from hookkit._backward.nodes import (
    Grads,
    first_inputs,
    node_of,
    unlinked_alias,
    unseen_write,
    walk,
    with_class_of,
)
from hookkit._backward.values import on_grad, watch_arguments, watch_value
from hookkit._backward.watch import Watch

__all__ = [
    "GradientHook",
    "Grads",
    "Kind",
    "Layout",
    "Pass",
    "Ticket",
    "Watch",
    "current_pass",
    "first_inputs",
    "is_later_node",
    "node_of",
    "on_grad",
    "unlinked_alias",
    "unseen_write",
    "walk",
    "watch_arguments",
    "watch_value",
    "with_class_of",
]
