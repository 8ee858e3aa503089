"""Giving `forward` views of its arguments, to learn the call's share of each gradient."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from torch import Tensor

from hookkit import _torch
from hookkit._backward import marks
from hookkit._backward.call import Call
from hookkit._backward.visit import Gate, visit_of

Grads = tuple[Tensor | None, ...]


class Argument(NamedTuple):
    """One tensor that `forward` is given a view of. It lives only as long as the call.

    original <- outer <- inner. `forward` gets `inner`, whose node collects the share, and the node
    of `outer` releases it. There is a gate and an origin for each layer of the tensor.
    """

    slot: int
    original: Tensor
    outer: Tensor
    inner: Tensor
    gates: list[Gate]
    origins: list[Origin]

    def was_written(self) -> bool:
        return any(origin.was_written() for origin in self.origins)

    def connect(self, call: Call, *, alone: bool) -> None:
        """Add the hooks. Not sooner: `forward` may run a backward pass of its own."""
        for gate in self.gates:
            if alone:
                gate.release.register_prehook(partial(_collect_and_release, call, self.slot))
            else:
                gate.collect.register_prehook(partial(_collect, call, self.slot))
                gate.release.register_prehook(partial(_release, call, self.slot))


class Origin:
    """What one layer of an argument looked like before `forward`, which may write into it."""

    __slots__ = ("base", "node", "output", "version", "view")

    def __init__(self, view: Tensor) -> None:
        self.view = view
        self.version = _torch.version_of(view)
        self.base = _torch.base_of(view)
        owner = view if self.base is None else self.base
        self.node, self.output = owner.grad_fn, owner.output_nr

    def was_written(self) -> bool:
        return _torch.version_of(self.view) != self.version

    def has_new_history(self) -> bool:
        """Whether `forward` wrote into the memory in a way that autograd recorded."""
        return (self.view if self.base is None else self.base).grad_fn is not self.node


def open_arguments(tensors: dict[int, Tensor]) -> list[Argument]:
    """All outer views are made first, so that backward has collected before it releases."""
    outers = {slot: marks.alias(t) for slot, t in tensors.items() if marks.tracked_layers(t)}
    return [_open(slot, tensors[slot], outer) for slot, outer in outers.items()]


def _open(slot: int, original: Tensor, outer: Tensor) -> Argument:
    inner = marks.alias(outer)
    layers = [*zip(marks.nodes_of(inner), marks.nodes_of(outer), strict=True)]
    gates = [Gate(slot, collect, release) for (_, collect), (_, release) in layers]
    return Argument(slot, original, outer, inner, gates, [Origin(view) for (view, _), _ in layers])


def _collect(call: Call, slot: int, grads: Grads) -> None:
    visit = visit_of(call)
    visit.awaited.discard(slot)
    if not visit.awaits_bypass(slot):
        visit.collect(slot, grads[0])


def _release(call: Call, slot: int, grads: Grads) -> Grads | None:
    visit = visit_of(call)
    if visit.awaits_bypass(slot):
        return None
    share = visit.release(slot)
    if share is None or share is grads[0]:
        return None
    if grads[0] is None:
        visit.stranded[slot] = share
        return None
    return (share,)


def _collect_and_release(call: Call, slot: int, grads: Grads) -> Grads | None:
    _collect(call, slot, grads)
    return _release(call, slot, grads)
