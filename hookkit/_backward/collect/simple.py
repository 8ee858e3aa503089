"""Where a call's gradients arrive, and a shorter way for one with one tensor in and one out.

    x <- release <- collect <- (the nodes of forward) <- output node

When that release is sure to run, nothing has to be counted or finished at the end of the pass. So
the output's gradient only waits for it. Any other call or pass goes on to `gradients`.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Size, Tensor, is_grad_enabled

from hookkit._backward.call import Detour, HookedCall
from hookkit._backward.collect.gradients import (
    ArgumentNodes,
    before_hooks,
    before_release,
    on_output,
)
from hookkit._backward.collect.held import hold, take
from hookkit._backward.collect.passes import current_pass, is_repeated
from hookkit._backward.collect.running import run_backward_hooks
from hookkit._backward.nodes import Grads
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import will_run


@always_eager
def before_output_node(
    call: HookedCall,
    slot: int,
    nodes: Sequence[ArgumentNodes],
    output: int,
    shape: Size | None,
    detour: Detour | None,
    grads: Grads,
) -> None:
    """With a `shape`, the node is that of a tensor of which the output is a reshape."""
    grad = grads[output]
    if grad is None or (detour is not None and detour.is_taken()) or is_repeated():
        return
    if shape is not None:
        grad = grad.reshape(*shape or ((),))  # torch reads a `Size` at twice the cost
    if call.is_one_to_one and not is_grad_enabled() and will_run(nodes[0][2]):
        current_pass().waiting[call] = hold(call, grad)
    else:
        on_output(call, slot, nodes, grad)


@always_eager
def at_only_release(call: HookedCall, slot: int, grad: Tensor | None) -> Tensor | None:
    """For a call's only argument, whose share need not be collected first."""
    running = current_pass()
    if (grad_output := running.waiting.pop(call, None)) is None:
        edited = before_release(call, slot, True, (grad,))
        return None if edited is None else edited[0]
    for name in call.stored_views:
        if name.view() is not None:
            name.check(call.hooked)
    if running.unfinished or running.has_workers:
        before_hooks(call, running, grad)
    shares = {} if grad is None else {slot: grad}
    run_backward_hooks(call, shares, {0: take(call, grad_output)})
    return None if (share := shares.get(slot)) is grad else share
