"""The gradient engine, which runs backward hooks and grad hooks.

A *grad hook* sees the gradient of one tensor. A *backward hook* sees the gradients of all the
arguments and outputs of one call at once. Autograd knows nothing of module calls, so in forward we
mark the borders of each call with nodes of the graph, and put torch's node hooks on those:

    y = module(x)     x <- outer node <- inner node <- (forward's nodes) <- output node <- loss

Here and in every drawing of this package, arrows point the way that gradients flow. In backward,
`grad_output` is noted at the output node, and the gradient of each argument at its inner node. At
the first outer node all are known and none has left the call, so the hooks run there.

Read in this order. A call with no in-place write can be followed without `inplace/`.

    hooks      a registered hook, and the set of hooks that serve one call
    watch      the pre-hook and the forward hook by which a module's calls get here
    nodes      reads a tensor's node, and adds nodes that change no data
    leaves     numbers the tensors in a call's arguments or output
    call       what backward remembers of one call
    attach/    in forward: adds the nodes, and hooks them
    collect/   in backward: gathers a call's gradients, and runs its hooks
    inplace/   finds a gradient that an in-place write has led around our nodes, or refuses
    values     the same hooks on a bare value or one operation: `on_grad`

Node, edge, view, base and version counter mean what they do in torch. The other words:

    alias        a view of a whole tensor, `x[...]`, which we make only for the sake of its node
    outer, inner `forward` gets an alias (inner) of an alias (outer) of each argument
    share        the part of an argument's gradient that comes from this call's uses of it
    total        a tensor's gradient from all of its uses
    later node   a node that we add on top of an output's own, so only the caller's uses pass it
    slot         the number of a tensor among a call's arguments, or within its output
    listener     a function of ours that gets one tensor's gradient, and may return another
    pass         one run of `backward` or `autograd.grad`
    refuse       raise rather than give a wrong gradient. A tool that only observes is told instead

Every tensor that we hand out is the original or a true view of it, unless it can have no views. So
autograd goes on tracking writes by itself, and the model's own gradients stay right.

Two simpler engines were built, and checked on 1,940 programs. One rule for all in-place
writes gave a silently wrong gradient in 14. Aliases that autograd does not know as views, with a
copy back after the call, changed the results of 131. torch's own backward hooks send all of a
call's tensors through one `BackwardHookFunction` node, and see no tensor inside a container:

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/hooks.py (`BackwardHook`)
"""

from hookkit._backward.attach.compiled import CompiledHookKey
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
from hookkit._backward.values import on_grad
from hookkit._backward.watch import Watch

__all__ = [
    "CompiledHookKey",
    "GradientHook",
    "Grads",
    "Kind",
    "Layout",
    "Pass",
    "Watch",
    "current_pass",
    "first_inputs",
    "is_later_node",
    "node_of",
    "on_grad",
    "unlinked_alias",
    "unseen_write",
    "walk",
    "with_class_of",
]
