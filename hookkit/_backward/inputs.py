"""Giving `forward` views of its arguments, to learn the call's share of each gradient."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from hookkit import _torch
from hookkit._backward import marks
from hookkit._backward.call import Call
from hookkit._backward.visit import Gate, visit_of

Grads = tuple[Tensor | None, ...]


class Argument:
    """One tensor that `forward` is given a view of. It lives only as long as the call.

    original <- outer <- inner. `forward` gets `inner`, whose node collects the share, and the node
    of `outer` releases it.
    """

    __slots__ = ("gates", "inner", "is_view", "original", "origins", "outer", "slot")

    def __init__(self, slot: int, original: Tensor) -> None:
        self.slot = slot
        self.original = original
        self.is_view = marks.can_view(original)
        self.outer = marks.alias(original)

    def open(self) -> Tensor:
        """Make `inner`. All outer views come first, so that backward meets them last."""
        self.inner = inner = marks.alias(self.outer)
        self.gates: list[Gate] = []
        self.origins: list[Origin] = []
        layers = zip(marks.nodes_of(inner), marks.nodes_of(self.outer), strict=True)
        for (layer, collect), (_, release) in layers:
            self.gates.append(Gate(self.slot, collect, release))
            self.origins.append(Origin(layer))
        return inner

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
    return None if share is None or grads[0] is None or share is grads[0] else (share,)


def _collect_and_release(call: Call, slot: int, grads: Grads) -> Grads | None:
    _collect(call, slot, grads)
    return _release(call, slot, grads)
