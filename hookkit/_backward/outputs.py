"""Finding or making a node for each tensor of a call's output."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import starmap

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import junction, marks, splits
from hookkit._backward.bypass import Bypass, warn_if_written
from hookkit._backward.call import Call
from hookkit._backward.inputs import Argument, Grads, Origin
from hookkit._backward.passes import first_inputs
from hookkit._backward.region import Layout, Region
from hookkit._backward.visit import Gate, visit_of


class Outputs:
    """Attaches one call's hooks to its output. It lives only as long as the call.

    Grad hooks want a tensor's total gradient, which its own node has. Backward hooks want only
    what comes from outside, which takes a new node that the uses inside do not pass.
    """

    __slots__ = ("_by_node", "_bypasses", "call", "gates", "start")

    def __init__(self, call: Call, arguments: Sequence[Argument], start: int) -> None:
        self.call = call
        self._by_node: dict[Node | None, tuple[Gate, Origin]] = {
            gate.collect: (gate, origin)
            for argument in arguments
            for gate, origin in zip(argument.gates, argument.origins, strict=True)
        }
        self.gates = [gate for gate, _ in self._by_node.values()]
        self.start = start
        self._bypasses: dict[int, list[Bypass]] = {}  # by the id of the base

    def watch(self, slot: int, tensor: Tensor, *, is_new: bool, is_unused: bool) -> Tensor:
        """Attach the hooks, and give the tensor for the caller.

        `is_new`: the call made it. `is_unused`: nothing inside the call can have read it.
        """
        plan = self.call.plan
        if not is_new and (plan.on_output or plan.has_backward):
            tensor, is_unused = self._alias_of_old(slot, tensor), True
        if not plan.has_backward or (is_unused and all(starmap(can_serve, marks.nodes_of(tensor)))):
            self._listen(slot, tensor, totals=True, outside=plan.has_backward)
            return tensor
        self._listen(slot, tensor, totals=True, outside=False, shares=False)
        earlier = splits.before_new_node(tensor)
        # Second-order gradients enter at a saved tensor's node, and those are from inside.
        if marks.can_rebase(tensor) and (is_unused or not _torch.is_held_by_others(tensor)):
            self._rebase(slot, tensor)
        else:
            for layer in marks.tracked_layers(tensor):
                for bypass in self._bypasses.get(id(layer), ()):
                    bypass.has_twin = True
            tensor = marks.alias(tensor)
            self._listen(slot, tensor, totals=False, outside=True)
        splits.leave_on(tensor, earlier)
        return tensor

    def _alias_of_old(self, slot: int, tensor: Tensor) -> Tensor:
        """A tensor that the call did not make has other uses, which its hooks must not see."""
        result = marks.alias(tensor)
        if not tensor.is_leaf and not marks.can_view(tensor):
            check = warn_if_written(tensor, self.call.subject(self.call.outputs.paths[slot]))
            for layer, node in marks.nodes_of(result):
                junction.listen(layer, node, junction.now(), check)
        return result

    def _rebase(self, slot: int, tensor: Tensor) -> None:
        marks.rebase(tensor)
        assert tensor.grad_fn is not None
        # After the node, so that a grad hook below it is handed this same tensor.
        tensor.grad_fn.register_hook(partial(_after_rebase, self.call, slot, self.gates))

    def _listen(
        self, slot: int, tensor: Tensor, *, totals: bool, outside: bool, shares: bool = True
    ) -> None:
        """Listen for grad hooks (`totals`), backward hooks (`outside`) and arguments' `shares`."""
        call = self.call
        totals = totals and bool(call.plan.on_output)
        shares = shares and bool(self.gates)
        if not (totals or outside or shares):
            return
        for layer, node in marks.nodes_of(tensor):
            base, bypass = _torch.base_of(layer), None
            if base is not None and marks.can_view(layer):
                subject = call.subject(call.outputs.paths[slot])
                bypass = Bypass(layer, node, marks.WriteCounter(tensor), subject, self.start)
                self._bypasses.setdefault(id(base), []).append(bypass)
                self._listen_at_base(slot, base, bypass, totals=totals, outside=outside)
                if shares:
                    self._note_if_passed_through(layer, base, bypass)
            if totals:
                splits.listen_to_total(layer, node, partial(_at_own_node, call, slot, bypass))
            if outside:
                # Unlike a tensor hook, this is skipped by a pass that stops at the output.
                hook = partial(_before_node, call, slot, self.gates, bypass, layer.output_nr)
                node.register_prehook(hook)

    def _listen_at_base(
        self, slot: int, base: Tensor, bypass: Bypass, *, totals: bool, outside: bool
    ) -> None:
        call = self.call
        if outside:
            # A base older than the call lies below the gates, so it must not hold them.
            node = base.grad_fn
            gates = self.gates if node and _torch.node_number(node) >= self.start else ()
            arrive = partial(_arrive, call, slot, gates)
            bypass.listen(base, junction.now(), bypass.in_view_shape(arrive))
        if totals:
            run_hooks = partial(_run_grad_hooks, call, slot)
            bypass.listen(base, junction.now(), bypass.in_view_shape(run_hooks))

    def _note_if_passed_through(self, view: Tensor, base: Tensor, bypass: Bypass) -> None:
        """A write into a view of an argument leads around the argument's nodes as well."""
        below = first_inputs(view.grad_fn)
        node = next((n for n in below if _torch.node_number(n) < self.start), None)
        gate, origin = self._by_node.get(node, (None, None))
        if gate and origin and origin.base is base and not origin.was_written():
            region = Region(Layout.of(origin.view), bypass.region.base)
            self.call.passed_through.setdefault(gate.slot, []).append(bypass)
            listener = partial(_share_at_base, self.call, gate.slot, region)
            bypass.listen(base, self.call.moment, listener)


def can_serve(unused: Tensor, node: Node) -> bool:
    """Whether the node of a tensor that has no uses yet will see only what comes from outside."""
    return (
        (node.name() in marks.KEEPS_NO_RESULT or _torch.base_of(unused) is not None)
        and not _torch.tensor_hooks_of(unused)
        and not junction.has_listeners(unused, node)
    )


def _at_own_node(call: Call, slot: int, bypass: Bypass | None, grad: Tensor) -> Tensor | None:
    if bypass is not None and bypass.is_taken():
        return None
    return _run_grad_hooks(call, slot, grad)


def _run_grad_hooks(call: Call, slot: int, given: Tensor) -> Tensor | None:
    grad = given
    for bound in call.plan.on_output:
        grad = call.run_grad_hook(bound, call.outputs, slot, grad)
    if grad is given:
        return None
    if call.plan.has_backward:
        seen = visit_of(call).grad_outputs
        if seen.get(slot) is given:  # all of it came from outside, so the edit is of that
            seen[slot] = grad
    return grad


def _arrive(call: Call, slot: int, gates: Sequence[Gate], grad: Tensor | None) -> None:
    if grad is not None:
        visit_of(call).output_arrived(slot, grad, gates)


def _after_rebase(call: Call, slot: int, gates: Sequence[Gate], grads: Grads, _: Grads) -> None:
    _arrive(call, slot, gates, grads[0])


def _before_node(
    call: Call, slot: int, gates: Sequence[Gate], bypass: Bypass | None, output: int, grads: Grads
) -> None:
    if bypass is None or not bypass.is_taken():
        _arrive(call, slot, gates, grads[output])


def _share_at_base(call: Call, slot: int, argument: Region, grad: Tensor) -> Tensor | None:
    """The argument's share is what the base got where the returned views lie."""
    visit = visit_of(call)
    if slot in visit.released:
        return None
    if not argument.is_separable():
        visit.warn_late(call.inputs.paths[slot])
        return None
    zeros = torch.zeros_like(grad)
    ours, rest = zeros, grad
    for bypass in call.passed_through[slot]:
        if bypass.is_taken():
            part = bypass.region.take(grad)
            ours = bypass.region.put(ours, part)
            rest = bypass.region.put(rest, torch.zeros_like(part))
    share = argument.take(ours)
    visit.awaited.discard(slot)
    visit.collect(slot, share)
    edited = visit.release(slot)
    return None if edited is None or edited is share else rest + argument.put(zeros, edited)
