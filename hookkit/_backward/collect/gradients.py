"""Gathering the gradients of one call in one pass, until its hooks can run.

    x <- outer node <- inner node <- (forward's nodes) <- output node

    before_output_node   notes `grad_output`
    before_inner_node    notes the call's share of an argument's gradient
    before_outer_node    runs the hooks if it is the first, and hands the share on as they left it

A pass may reach no outer node, as when no argument needs a gradient. The hooks then run before
those of an earlier call, or at the end of the pass.

There is a short path for one tensor in and one out, when the outer node is sure to run. Nothing has
to be counted then, so `grad_output` waits in `Pass.waiting` for `at_only_outer_node`, and no
`PendingGradients` is made. `attach.simple` says what that saves.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import partial
from operator import methodcaller
from threading import get_ident

from torch import Size, Tensor, is_grad_enabled
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall, Locator
from hookkit._backward.collect import workers
from hookkit._backward.collect.passes import Held, Pass, current_pass, is_repeated
from hookkit._backward.collect.running import apply_changes, run_backward_hooks, run_on_share
from hookkit._backward.nodes import Grads
from hookkit._torch.checkpoints import any_reentrant
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import will_run
from hookkit._torch.tensors import version_of

ArgumentNodes = tuple[int, Node, Node]
"""An argument's slot, its inner node and its outer node."""

_is_view_skipped = methodcaller("is_view_skipped")


class PendingGradients:
    """The gradients that one pass has brought to one call so far. Calling it runs the hooks.

    The engine runs later nodes first. So when the first outer node runs, every inner node has run
    and the parameters have their gradients, and the backward hooks run then.
    """

    awaited: Set[int] = frozenset()
    """The slots whose inner node is still to run in this pass. The hooks wait for them."""
    handed_on: Set[int] = frozenset()
    """The slots whose share has left the call, and so can no longer be edited."""
    nodes: Sequence[ArgumentNodes] = ()
    done = False
    """Whether the backward hooks have run."""

    def __init__(self, call: HookedCall) -> None:
        self.call = call
        self.outputs: dict[int, Held] = {}
        self.shares: dict[int, Tensor] = {}
        """The call's share of each argument's gradient."""
        self.is_second_order = call.has_second_order_graph

    def output_arrived(self, slot: int, grad: Tensor, nodes: Sequence[ArgumentNodes]) -> None:
        """Keep the gradient of one tensor of the output for the backward hooks."""
        if self.done:
            _refuse_late(self.call, self.call.outputs.paths[slot])
            return
        if not self.outputs:
            self.nodes = nodes
            if len(nodes) > 1 or self.call.has_second_order_graph:
                self.expect(nodes)
        # If no outer node will run, the gradient waits until the end of the pass. Reentrant
        # checkpoints before this call run meanwhile, and may write into it: see `hold`.
        must_copy = any_reentrant() and not any(will_run(outer_node) for _, _, outer_node in nodes)
        self.outputs[slot] = hold(self.call, grad, must_copy)

    def expect(self, nodes: Sequence[ArgumentNodes]) -> None:
        """Note which arguments will get a share in this pass, so that the hooks wait for them all.

        The order of nodes is not enough: it holds only within one device and thread, and a write
        can bring a share by another way.
        """
        if len(nodes) > 1:
            self.awaited = {*self.awaited} | {
                slot
                for slot, inner_node, outer_node in nodes
                if slot not in self.shares and will_run(outer_node) and will_run(inner_node)
            }
        elif nodes and self.call.has_nodes_from_worker and not self.is_second_order:
            # A lone argument is hooked only at its outer node, which is too late for `workers` to
            # renumber that node. So have `gradients_of` called at the inner one.
            nodes[0][1].register_prehook(partial(_begin, self.call))

    def add_share(self, slot: int, grad: Tensor | None) -> bool:
        """Add `grad` to an argument's share. False if the share has been handed on already."""
        if grad is None:
            return True
        if self.done or slot in self.handed_on:
            _refuse_late(self.call, self.call.inputs.paths[slot])
            if slot in self.handed_on:
                return False
        earlier = self.shares.get(slot)
        self.shares[slot] = grad if earlier is None else earlier + grad
        return True

    def stop_awaiting(self, slot: int) -> None:
        if isinstance(self.awaited, set):
            self.awaited.discard(slot)

    def hand_on(self, slot: int, running: Pass) -> Tensor | None:
        """Return an argument's share as it leaves. The hooks run first, if all shares are known."""
        call = self.call
        if not call.hooks.has_backward:
            if slot in self.shares:
                hooks = call.hooks.on_inputs
                changes = run_on_share(call, hooks, slot, self.shares[slot])
                apply_changes(call, hooks[0].function, changes, self.shares, self.handed_on)
        elif (
            not self.done
            and not self.awaited
            and (not call.passed_through or self.is_complete(slot))
        ):
            running.unfinished.pop(call.moment, None)
            before_hooks(call, running, self.shares.get(slot))
            self()
        if isinstance(self.handed_on, set):
            self.handed_on.add(slot)
        else:
            self.handed_on = {slot}
        return self.shares.pop(slot, None) if self.done else self.shares.get(slot)

    def is_found_elsewhere(self, slot: int) -> bool:
        """Whether this pass brings the argument's share to its base, around our two nodes.

        That happens when the call returned a view of the argument, and the caller wrote into it.
        """
        return any(map(_is_view_skipped, self.call.passed_through.get(slot, ())))

    def is_complete(self, leaving: int | None = None) -> bool:
        """Whether no share is still to come. `leaving` is a slot that is being handed on."""
        missing = self.call.passed_through.keys() - {*self.shares, *self.handed_on, leaving}
        return not self.awaited and not any(map(self.is_found_elsewhere, missing))

    def waits_for_nothing(self, thread: int) -> bool:
        """Whether the call is of `thread`, has all its gradients, and has no outer node to run."""
        has_outer_node = any(will_run(outer_node) for _, _, outer_node in self.nodes)
        return self.call.thread == thread and self.is_complete() and not has_outer_node

    def __call__(self) -> None:
        """Run the backward hooks."""
        self.done = True
        if self.outputs or self.shares:
            outputs = {slot: take(self.call, held) for slot, held in self.outputs.items()}
            run_backward_hooks(
                self.call, self.shares, outputs, self.handed_on, self.is_second_order
            )
        self.outputs.clear()


def before_hooks(call: HookedCall, running: Pass, share: Tensor | None) -> None:
    """Just before a call's backward hooks run: run those of later calls that are still waiting.

    It also has `workers` check on weights that are on another device than `share`.
    """
    unfinished = running.unfinished
    if max([0, *unfinished]) > call.moment:
        # A later call whose arguments get no gradient has no outer node to set off its hooks. They
        # must still run first, since backward meets calls in reverse.
        for moment in sorted([m for m in [*unfinished] if m > call.moment], reverse=True):
            other = unfinished.get(moment)
            if isinstance(other, PendingGradients) and other.waits_for_nothing(call.thread):
                unfinished.pop(moment, _nothing)()
    if running.has_workers and share is not None and not call.hooks.only_observe:
        workers.check_weights_elsewhere(running, call, share.device)


def gradients_of(call: HookedCall, running: Pass) -> PendingGradients:
    """The gradients of `call` in the running pass, which begin empty at the first use."""
    gradients: PendingGradients | None = running.notes.get(call)
    if gradients is None:
        new = PendingGradients(call)
        gradients = running.notes.setdefault(call, new)  # two devices may arrive at once
        if gradients is new and call.hooks.has_backward:
            running.unfinished[call.moment] = gradients
        if call.has_nodes_from_worker:
            workers.postpone_aliases(running)
        if is_grad_enabled():
            call.has_second_order_graph, call.is_one_to_one = True, False
            call.has_nodes_from_worker |= running.has_workers and get_ident() != call.thread
    return gradients


# --- The hooks that `attach` puts on a call's nodes, which compiled autograd must not trace ---


def on_output(
    call: HookedCall, slot: int, nodes: Sequence[ArgumentNodes], grad: Tensor | None
) -> None:
    """Note the gradient of one tensor of the call's output, by the general path."""
    if grad is not None:
        gradients_of(call, current_pass()).output_arrived(slot, grad, nodes)


@always_eager
def before_inner_node(call: HookedCall, slot: int, grads: Grads) -> None:
    """The pre-hook of an argument's inner node: note the call's share of its gradient."""
    gradients = gradients_of(call, current_pass())
    gradients.stop_awaiting(slot)
    if not (call.passed_through and gradients.is_found_elsewhere(slot)):
        gradients.add_share(slot, grads[0])


@always_eager
def before_outer_node(call: HookedCall, slot: int, adds_share: bool, grads: Grads) -> Grads | None:
    """The pre-hook of an argument's outer node: replace its gradient by the share that hooks left.

    `adds_share` is for an argument whose inner node has no hook, so that its share is noted here.
    """
    running = current_pass()
    gradients = running.notes.get(call) or gradients_of(call, running)
    if call.passed_through and gradients.is_found_elsewhere(slot):
        return None
    for each in call.argument_checks:
        if each.view() is not None:
            each.check(call.module_ref)
    if adds_share:
        gradients.stop_awaiting(slot)  # under `torch.func`, it has several outer nodes
        gradients.add_share(slot, grads[0])
    share = gradients.hand_on(slot, running)
    return None if share is grads[0] else (share,)


def _nothing() -> None:
    pass


def _begin(call: HookedCall, _: Grads) -> None:
    gradients_of(call, current_pass())


def _refuse_late(call: HookedCall, path: str) -> None:
    call.refuse_inputs(
        f"Part of the gradient of {call.label(path)} arrived after the hooks had run, so they did "
        "not see it. That can happen when a call spans devices or threads, writes into an argument "
        "under no_grad, or runs under compiled autograd. Use a grad hook on the output before it."
    )


# --- At the output, and the short path for one tensor in and one out --------------------------


@always_eager
def before_output_node(
    call: HookedCall,
    slot: int,
    nodes: Sequence[ArgumentNodes],
    output: int,
    shape: Size | None,
    locator: Locator | None,
    grads: Grads,
) -> None:
    """The pre-hook of an output's node: keep `grads[output]` for the call's backward hooks.

    With a `shape`, the node is that of the output's base, and the gradient is reshaped to fit. With
    a `locator`, the output is a view, and nothing is kept here in a pass that has its gradient at
    the base.
    """
    grad = grads[output]
    if grad is None or (locator is not None and locator.is_view_skipped()) or is_repeated():
        return
    if shape is not None:
        grad = grad.reshape(*shape or ((),))  # torch reads a `Size` at twice the cost
    if call.is_one_to_one and not is_grad_enabled() and will_run(nodes[0][2]):
        current_pass().waiting[call] = hold(call, grad)
    else:
        on_output(call, slot, nodes, grad)


@always_eager
def at_only_outer_node(call: HookedCall, slot: int, grad: Tensor | None) -> Tensor | None:
    """The tensor hook at the outer node of a call's only argument: run the hooks on its share."""
    running = current_pass()
    if (grad_output := running.waiting.pop(call, None)) is None:
        edited = before_outer_node(call, slot, True, (grad,))
        return None if edited is None else edited[0]
    for each in call.argument_checks:
        if each.view() is not None:
            each.check(call.module_ref)
    if running.unfinished or running.has_workers:
        before_hooks(call, running, grad)
    shares = {} if grad is None else {slot: grad}
    run_backward_hooks(call, shares, {0: take(call, grad_output)})
    return None if (share := shares.get(slot)) is grad else share


# --- Keeping an output's gradient until the hooks run -----------------------------------------


def hold(call: HookedCall, grad: Tensor, must_copy: bool = False) -> Held:
    """Keep an output's gradient until the call's backward hooks run. `take` gives it back.

    Cloning each would cost too much, and others hardly ever write into one. But a weight may take
    that very memory as its `.grad`, to which a reentrant checkpoint adds, so such a call clones:

        def forward(x):
            return checkpoint(lambda x: x * w, x, use_reentrant=True) + w.view_as(x)

    So does a call that ends in a custom `Function`, since fused kernels often work in place.
    """
    if must_copy or call.may_overwrite_gradients or call.module_ref.notes.copies_gradients:
        return grad.clone(), None
    try:
        return grad, version_of(grad)
    except RuntimeError:  # a pass in inference mode counts no writes
        return grad, None


def take(call: HookedCall, held: Held) -> Tensor:
    """The gradient that `hold` kept. If it was written since, refuse, and clone in later passes."""
    grad, version = held
    if version is not None and version_of(grad) != version:
        call.module_ref.notes.copies_gradients = True
        call.refuse_inputs(
            f"The gradient of {call.label('output')} was written in place while it waited for the "
            "backward hooks, as by a tensor hook or a custom backward. Later passes copy it first, "
            "so run this one again, or use a grad hook."
        )
    return grad
