"""Gathering the gradients of one call in one pass, until its hooks can run."""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import partial
from operator import methodcaller
from threading import get_ident

from torch import Tensor, is_grad_enabled
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall
from hookkit._backward.collect import workers
from hookkit._backward.collect.held import Held, hold, take
from hookkit._backward.collect.passes import Pass, current_pass
from hookkit._backward.collect.running import apply_changes, run_backward_hooks, run_on_share
from hookkit._backward.nodes import Grads
from hookkit._torch.checkpoints import any_reentrant
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import will_run

ArgumentNodes = tuple[int, Node, Node]
"""An argument's slot, and the two nodes that its gradient passes: `collect`, then `release`."""

_is_taken = methodcaller("is_taken")


class CallGradients:
    """One backward pass going through one call.

    Gradients arrive at the outputs, are collected at each argument's first node, and are released
    at its second. The engine runs later nodes first, so by the first release all have been
    collected and the parameters have theirs: the backward hooks run then. No node joins two
    arguments, so hooks never draw a branch of the graph into a pass that would not have run it.
    """

    awaited: Set[int] = frozenset()
    released: Set[int] = frozenset()
    nodes: Sequence[ArgumentNodes] = ()
    done = False

    def __init__(self, call: HookedCall) -> None:
        self.call = call
        self.outputs: dict[int, Held] = {}
        self.shares: dict[int, Tensor] = {}
        """The call's share of each argument's gradient."""
        self.is_second_order = call.has_second_order_graph

    def output_arrived(self, slot: int, grad: Tensor, nodes: Sequence[ArgumentNodes]) -> None:
        if self.done:
            _refuse_late(self.call, self.call.outputs.paths[slot])
            return
        if not self.outputs:
            self.nodes = nodes
            if len(nodes) > 1 or self.call.has_second_order_graph:
                self.expect(nodes)
        # With no release to come, it waits while the checkpoints before the call run as well.
        must_copy = any_reentrant() and not any(will_run(release) for _, _, release in nodes)
        self.outputs[slot] = hold(self.call, grad, must_copy)

    def expect(self, nodes: Sequence[ArgumentNodes]) -> None:
        """Node order holds only within one device and thread, and not for writes. So count too."""
        if len(nodes) > 1:
            self.awaited = {*self.awaited} | {
                slot
                for slot, collect, release in nodes
                if slot not in self.shares and will_run(release) and will_run(collect)
            }
        elif nodes and self.call.has_nodes_from_worker and not self.is_second_order:
            # A lone argument has a hook only at its release, which is too late to postpone it.
            nodes[0][1].register_prehook(partial(_begin, self.call))

    def collect(self, slot: int, grad: Tensor | None) -> bool:
        """Add to an argument's share, which the release hands on. False if that has passed."""
        if grad is None:
            return True
        if self.done or slot in self.released:
            _refuse_late(self.call, self.call.inputs.paths[slot])
            if slot in self.released:
                return False
        earlier = self.shares.get(slot)
        self.shares[slot] = grad if earlier is None else earlier + grad
        return True

    def stop_awaiting(self, slot: int) -> None:
        if isinstance(self.awaited, set):
            self.awaited.discard(slot)

    def release(self, slot: int, running: Pass) -> Tensor | None:
        """The argument's share, after the hooks if they can run yet."""
        call = self.call
        if not call.hooks.has_backward:
            if slot in self.shares:
                hooks = call.hooks.on_inputs
                changes = run_on_share(call, hooks, slot, self.shares[slot])
                apply_changes(call, hooks[0].function, changes, self.shares, self.released)
        elif (
            not self.done
            and not self.awaited
            and (not call.passed_through or self.is_complete(slot))
        ):
            running.unfinished.pop(call.moment, None)
            before_hooks(call, running, self.shares.get(slot))
            self()
        if isinstance(self.released, set):
            self.released.add(slot)
        else:
            self.released = {slot}
        return self.shares.pop(slot, None) if self.done else self.shares.get(slot)

    def is_found_elsewhere(self, slot: int) -> bool:
        """Whether a write leads this argument's share around its nodes, to its base."""
        return any(map(_is_taken, self.call.passed_through.get(slot, ())))

    def is_complete(self, releasing: int | None = None) -> bool:
        missing = self.call.passed_through.keys() - {*self.shares, *self.released, releasing}
        return not self.awaited and not any(map(self.is_found_elsewhere, missing))

    def waits_for_nothing(self, thread: int) -> bool:
        has_release = any(will_run(release) for _, _, release in self.nodes)
        return self.call.thread == thread and self.is_complete() and not has_release

    def __call__(self) -> None:
        """Run the backward hooks."""
        self.done = True
        if self.outputs or self.shares:
            outputs = {slot: take(self.call, held) for slot, held in self.outputs.items()}
            run_backward_hooks(self.call, self.shares, outputs, self.released, self.is_second_order)
        self.outputs.clear()


def before_hooks(call: HookedCall, running: Pass, share: Tensor | None) -> None:
    """At the release where a call's backward hooks are about to run."""
    unfinished = running.unfinished
    if max([0, *unfinished]) > call.moment:
        # Later calls whose arguments get no gradient have no release, but must come first.
        for moment in sorted([m for m in [*unfinished] if m > call.moment], reverse=True):
            other = unfinished.get(moment)
            if isinstance(other, CallGradients) and other.waits_for_nothing(call.thread):
                unfinished.pop(moment, _nothing)()
    if running.has_workers and share is not None and not call.hooks.only_watch:
        workers.check_weights_elsewhere(running, call, share.device)


def gradients_of(call: HookedCall, running: Pass) -> CallGradients:
    """The state of `call` in the running pass."""
    gradients: CallGradients | None = running.notes.get(call)
    if gradients is None:
        new = CallGradients(call)
        gradients = running.notes.setdefault(call, new)  # two devices may arrive at once
        if gradients is new and call.hooks.has_backward:
            running.unfinished[call.moment] = gradients
        if call.has_nodes_from_worker:
            workers.postpone_releases(running)
        if is_grad_enabled():
            call.has_second_order_graph, call.is_one_to_one = True, False
            call.has_nodes_from_worker |= running.has_workers and get_ident() != call.thread
    return gradients


# --- The hooks that `attach` puts on a call's nodes, which compiled autograd must not trace ---


def on_output(
    call: HookedCall, slot: int, nodes: Sequence[ArgumentNodes], grad: Tensor | None
) -> None:
    if grad is not None:
        gradients_of(call, current_pass()).output_arrived(slot, grad, nodes)


@always_eager
def before_collect(call: HookedCall, slot: int, grads: Grads) -> None:
    gradients = gradients_of(call, current_pass())
    gradients.stop_awaiting(slot)
    if not (call.passed_through and gradients.is_found_elsewhere(slot)):
        gradients.collect(slot, grads[0])


@always_eager
def before_release(call: HookedCall, slot: int, collects_too: bool, grads: Grads) -> Grads | None:
    running = current_pass()
    gradients = running.notes.get(call) or gradients_of(call, running)
    if call.passed_through and gradients.is_found_elsewhere(slot):
        return None
    for name in call.stored_views:
        if name.view() is not None:
            name.check(call.hooked)
    if collects_too:
        gradients.stop_awaiting(slot)  # under `torch.func`, one argument has several releases
        gradients.collect(slot, grads[0])
    share = gradients.release(slot, running)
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
