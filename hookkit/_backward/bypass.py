"""Finding the gradient of a view that was written into after the call returned it.

Autograd records such a write on the view's *base*. Later uses of the view then reach the base
without passing the view's own node. So we listen at the base too, and each pass decides which of
the two places has the gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import junction, marks
from hookkit._backward.passes import Edge, Graph, current_pass, first_inputs, metadata_of, tag_of
from hookkit._backward.region import Layout, Region
from hookkit._errors import HookError, warn

REROUTED = "hookkit.rerouted"
"""On a write whose gradient `writes` sends back through views: a `Rerouting` for each call."""

_WRITE_THROUGH_VIEW = "torch::autograd::CopySlices"
_COMPILED = "CompiledFunctionBackward"
_REMEDY = "Make that write out of place, or clone the output before it."


class Rerouting(NamedTuple):
    call_start: int
    views: list[object]
    """The tags of the views that the gradient is sent through."""


class Route(Enum):
    DIRECT = auto()
    """All of the gradient passes the view's node."""
    BASE = auto()
    """It is the view's part of the base's gradient."""
    MIXED = auto()
    """It is at the base, summed with that of other uses of the base."""
    LATE = auto()
    """It is at the base, which it reaches after the hooks of an enclosing call."""


_FLAWS = {
    Route.MIXED: (
        "shares memory with a tensor that has other uses, and that memory was later written in "
        "place, so autograd adds their gradients together. Hooks see their sum"
    ),
    Route.LATE: (
        "shares memory with an argument of an enclosing module, which later wrote into it. Hooks "
        "see that argument's gradient, after the hooks of the enclosing module"
    ),
}


class Bypass:
    """The second route to one view. `subject` names the view in messages."""

    def __init__(
        self,
        view: Tensor,
        node: Node,
        counter: marks.WriteCounter,
        subject: str,
        call_start: int,
    ) -> None:
        base = _torch.base_of(view)
        assert base is not None
        self._call_start, self._returned = call_start, _torch.next_node_number()
        self.region = Region(Layout.of(view), Layout.of(base))
        self._subject = subject
        self._writes = counter
        self._is_plain = not _torch.has_own_kernels(view)
        self._view_tag = tag_of(node)
        # A hook on a leaf would outlive the graph. Only `no_grad` code can write into one.
        self._can_listen = base.grad_fn is not None
        self._base_tag = tag_of(base.grad_fn or [*first_inputs(node)][-1])
        self._base_output = base.output_nr
        self._view = None if self._can_listen else weakref.ref(view)
        self.has_twin = False
        """The caller got our view in place of the base, so a write through either looks alike."""

    def __del__(self) -> None:
        # We live as long as the view's node. A view that outlives it has been given a new one.
        if self._view is not None and self._view() is not None and self._writes.count():
            self._warn_of_loss()

    def is_taken(self) -> bool:
        """Whether, in this pass, the gradient is to be found at the base."""
        return self._route() is not Route.DIRECT

    def listen(self, base: Tensor, moment: int, listener: junction.Listener) -> None:
        """Show `listener` the base's gradient, in the passes that take this route."""

        def at_base(grad: Tensor) -> Tensor | None:
            edited = listener(grad) if self.is_taken() else None
            if edited is not None and (flaw := _FLAWS.get(self._route())):
                raise HookError(f"{self._subject} {flaw}, and cannot edit it. {_REMEDY}")
            return edited

        if (node := base.grad_fn) is not None:
            junction.listen(base, node, moment, at_base)

    def in_view_shape(self, listener: junction.Listener) -> junction.Listener:
        """Adapt a listener to the view's gradient into one to the base's."""

        def at_base(grad: Tensor) -> Tensor | None:
            edited = listener(self.region.take(grad))
            return None if edited is None else self.region.put(grad, edited)

        return at_base

    def _route(self) -> Route:
        if not self._writes.count():
            return Route.DIRECT
        running = current_pass()
        if self not in running.notes:
            running.notes[self] = self._find_route(running.graph)
        route: Route = running.notes[self]
        return route

    def _find_route(self, graph: Graph) -> Route:
        base = graph.find(self._base_tag)
        if base is None:  # the graph could not be read
            self._warn_of_loss()
            return Route.DIRECT
        edge = base, self._base_output
        separable = self.region.is_separable()
        # A compiled graph that writes into one of two aliases reads both from their base.
        compiled = any(n.name() == _COMPILED and self._is_later(n) for n, _ in _users(graph, edge))
        if separable and self._is_plain and not compiled and not self._is_bypassed(graph, edge):
            return Route.DIRECT
        if not (separable and self._can_listen):
            self._warn_of_loss()
            return Route.DIRECT
        if self._is_written_by_enclosing_call(graph, edge):
            route = Route.LATE
        elif compiled or self.has_twin or not self._is_only_use(graph, edge):
            route = Route.MIXED
        else:
            return Route.BASE
        warn(f"{self._subject} {_FLAWS[route]}. {_REMEDY}")
        return route

    def _is_bypassed(self, graph: Graph, base: Edge) -> bool:
        """Whether any view of this memory took part in a write, or was used after one."""
        versions = [base]
        for writes_left in range(self._writes.count(), -1, -1):
            # An in-place operation has the old value as its first input.
            users = [n for edge in versions for n, at in _users(graph, edge) if at == 0]
            users = [n for n in users if self._is_later(n) and not self._is_rerouted(graph, n)]
            names = {node.name() for node in users}
            if marks.RENEWED_VIEW in names or (writes_left and _WRITE_THROUGH_VIEW in names):
                return True
            versions = [(node, 0) for node in dict.fromkeys(users)]
        return False

    def _is_later(self, node: Node) -> bool:
        return _torch.node_number(node) >= self._returned or node.name() == _WRITE_THROUGH_VIEW

    def _is_rerouted(self, graph: Graph, write: Node) -> bool:
        return any(
            graph.find(views[0]) is not None and self._view_tag in views
            for _, views in metadata_of(write).get(REROUTED, ())
        )

    def _is_written_by_enclosing_call(self, graph: Graph, base: Edge) -> bool:
        return any(
            rerouting.call_start <= self._call_start and self._is_later(user)
            for user, _ in _users(graph, base)
            for rerouting in metadata_of(user).get(REROUTED, ())
        )

    def _is_only_use(self, graph: Graph, base: Edge) -> bool:
        """Whether all of the base's gradient comes from the view's node and from one write."""
        view = graph.find(self._view_tag)
        between = list(takewhile(lambda node: node is not base[0], first_inputs(view)))
        if between and between[-1].next_functions[:1] != (base,):
            return False
        if any(map(self._is_callers_view, between)):
            return False  # the write may have gone through that view, and not through ours
        edges = [base, *((node, 0) for node in between[1:])]
        others = [node for edge in edges for node, _ in _users(graph, edge) if node not in between]
        return len(others) <= 1

    def _is_callers_view(self, node: Node) -> bool:
        return node.name() != marks.ALIAS_NODE and _torch.node_number(node) < self._call_start

    def _warn_of_loss(self) -> None:
        warn(
            f"{self._subject} is a view whose memory was later written in place. Hooks miss the "
            f"gradient of its uses after that write. {_REMEDY}"
        )


def _users(graph: Graph, edge: Edge) -> list[tuple[Node, int]]:
    """The users of a tensor, looking through the nodes of our own marks."""
    found = []
    for node, position in graph.users(edge):
        is_mark = position == 0 and marks.is_mark(node)
        found += _users(graph, (node, 0)) if is_mark else [(node, position)]
    return found


def warn_if_written(tensor: Tensor, subject: str) -> Callable[[Tensor], None]:
    """A listener for a `marks.detour`, which later writes cut off from the original."""
    counter = marks.WriteCounter(tensor)

    def check(grad: Tensor) -> None:
        if counter.count():
            warn(
                f"{subject} stands for a tensor that has no views (a sparse or nested one), and "
                f"one of the two was later written in place, which the other missed. {_REMEDY}"
            )

    return check
