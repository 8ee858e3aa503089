"""Gathering the gradients of one call, and running its hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import edits
from hookkit._backward.call import Call
from hookkit._backward.hooks import Bound
from hookkit._backward.passes import current_pass
from hookkit._errors import warn
from hookkit._tree.walk import fill
from hookkit._types import AnyHook


class Gate(NamedTuple):
    """The two nodes that an argument's gradient passes on its way out of the call."""

    slot: int
    collect: Node
    release: Node


class Visit:
    """One backward pass going through one call.

    Gradients arrive at the outputs, are collected at each argument's first node, and are released
    at its second. The engine runs later nodes first, so by the first release all have been
    collected and the parameters have theirs: the backward hooks run then. No node joins two
    arguments, so hooks never draw a branch of the graph into a pass that would not have run it.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.grad_outputs: dict[int, Tensor] = {}
        self.shares: dict[int, Tensor] = {}
        self.awaited: set[int] = set()
        self.released: set[int] = set()
        self.stranded: dict[int, Tensor] = {}
        """Shares whose release was given `None`, which autograd lets no hook replace."""
        self.done = False
        self.is_second_order = call.has_second_order_graph
        if torch.is_grad_enabled():
            call.has_second_order_graph = True

    def output_arrived(self, slot: int, grad: Tensor, gates: Sequence[Gate]) -> None:
        if self.done:
            self.warn_late(self.call.outputs.paths[slot])
            return
        if not self.grad_outputs:
            self.expect(gates)
        self.grad_outputs[slot] = grad

    def expect(self, gates: Sequence[Gate]) -> None:
        """Node order holds only within one device and thread, and not for writes. So count too."""
        for slot, collect, release in gates:
            if slot not in self.shares and _torch.will_run(release) and _torch.will_run(collect):
                self.awaited.add(slot)

    def collect(self, slot: int, grad: Tensor | None) -> bool:
        """Add to an argument's share, which the release hands on. False if that has passed."""
        if grad is None:
            return True
        if self.done or slot in self.released:
            self.warn_late(self.call.inputs.paths[slot])
        if slot in self.released:
            return False
        earlier = self.shares.get(slot)
        self.shares[slot] = grad if earlier is None else earlier + grad
        return True

    def release(self, slot: int) -> Tensor | None:
        """The argument's share, after the hooks if they can run yet."""
        call = self.call
        if not call.plan.has_backward:
            self._run_hooks_on_share(slot)
        elif not self.done and self._is_complete():
            self._finish_calls_inside()
            self()
        self.released.add(slot)
        return self.shares.pop(slot, None) if self.done else self.shares.get(slot)

    def awaits_bypass(self, slot: int) -> bool:
        """Whether this argument's share will be found at its base, and not at its own nodes."""
        return any(bypass.is_taken() for bypass in self.call.passed_through.get(slot, ()))

    def _is_complete(self) -> bool:
        missing = (slot for slot in self.call.passed_through if slot not in self.shares)
        return not self.awaited and not any(map(self.awaits_bypass, missing))

    def _finish_calls_inside(self) -> None:
        """Later calls whose arguments get no gradient have no release, but must come first."""
        unfinished = current_pass().unfinished
        del unfinished[self.call.moment]
        for moment in sorted([m for m in [*unfinished] if m > self.call.moment], reverse=True):
            other = unfinished.get(moment)
            if isinstance(other, Visit) and other._is_ready_in(self.call.thread):
                unfinished.pop(moment)()

    def _is_ready_in(self, thread: int) -> bool:
        return self.call.thread == thread and self._is_complete()

    def __call__(self) -> None:
        """Run the backward hooks, and the grad hooks on the arguments among them."""
        self.done = True
        if self.grad_outputs or self.shares:
            for bound in self.call.plan.on_inputs:
                if bound[0].kind == "input":
                    for slot in sorted(self.shares):
                        self._run_grad_hook(bound, slot)
                elif not bound[0].removed:
                    self._run_backward_hook(bound[1], long=bound[0].kind == "long")
        self.grad_outputs.clear()

    def _run_hooks_on_share(self, slot: int) -> None:
        if slot in self.shares:
            for bound in self.call.plan.on_inputs:
                self._run_grad_hook(bound, slot)

    def _run_grad_hook(self, bound: Bound, slot: int) -> None:
        grad = self.call.run_grad_hook(bound, self.call.inputs, slot, self.shares[slot])
        if grad is not self.shares[slot]:
            self._replace(bound[1], slot, grad)

    def _run_backward_hook(self, function: AnyHook, *, long: bool) -> None:
        call = self.call
        grads = call.inputs.spread(self.shares)
        args, kwargs = call.inputs.outlines
        grad_output = fill(call.outputs.outlines[0], call.outputs.spread(self.grad_outputs))
        if long:
            result = function(call.module, fill(args, grads), fill(kwargs, grads), grad_output)
        elif self.is_second_order and not self.grad_outputs:
            return  # as in torch, whose hooks count on having a `grad_output`
        else:
            as_tuple = grad_output if isinstance(grad_output, tuple) else (grad_output,)
            result = function(call.module, fill(args, grads), as_tuple)
        if result is not None:
            for slot, grad in call.checked_changes(function, result, grads, long=long).items():
                self._replace(function, slot, grad)

    def _replace(self, function: AnyHook, slot: int, grad: Tensor) -> None:
        if slot in self.released:
            problem = (
                "a new gradient, but the old one had to move on before the call's other gradients "
                "were known (after an in-place write, or across devices or threads). Edit it with "
                "register_grad_hook(inputs=True), on a module with no backward hook"
            )
            error = edits.BadEditError(self.call.inputs.paths[slot], problem)
            raise self.call.blame(function, error)
        self.shares[slot] = grad

    def warn_late(self, path: str) -> None:
        warn(
            f"Part of the gradient of {self.call.subject(path)} arrived after the hooks had run, "
            "so they did not see it. That can happen when a call spans devices or threads, or "
            "writes into an argument under no_grad."
        )


def visit_of(call: Call) -> Visit:
    """The state of `call` in the running pass."""
    running = current_pass()
    visit: Visit | None = running.notes.get(call)
    if visit is None:
        visit = running.notes[call] = Visit(call)
        if call.plan.has_backward:
            running.unfinished[call.moment] = visit
    return visit
