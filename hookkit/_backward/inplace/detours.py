"""Deciding, in each pass, whether a view's gradient is at its own node or at its base's.

`written_outputs` listens at both, and tells why.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import Call
from hookkit._backward.collect.chain import Listener
from hookkit._backward.collect.gradients import ArgumentNodes
from hookkit._backward.collect.passes import Edge, Graph, current_pass
from hookkit._backward.collect.totals import LATER, has_total
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.kept_aliases import REMEDY, ShapeCheck
from hookkit._backward.inplace.later_writes import LaterWrites
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.nodes import first_inputs, tag_of
from hookkit._errors import HookError, describe, warn
from hookkit._torch.dynamo import always_eager, in_compiled_autograd
from hookkit._torch.engine import (
    ALIAS,
    COMPILED_GRAPH,
    RENEWED_VIEW,
    WRITE_THROUGH_VIEW,
    leaf_of,
    metadata_of,
    next_node_number,
    node_number,
    will_run,
    window_of,
)
from hookkit._torch.tensors import base_of, has_own_kernels, in_func_transform, version_of

REROUTED = "hookkit.rerouted"
"""On a write whose gradient `written_arguments` sends through views: a `Rerouting` per call."""


class Rerouting(NamedTuple):
    call_start: int
    views: list[int]
    """The tags of the views that the gradient is sent through."""
    base_id: int


class Leaving(Protocol):
    """What is needed of the call that is ending. It is an `OpenCall`."""

    call: Call
    start: int
    end: int
    arguments: Sequence[Argument]
    nodes: Sequence[ArgumentNodes]
    view_detours: Sequence[tuple[Tensor, Any]]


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
LOSS = (
    "is a view whose memory was later written in place. Hooks miss the gradient of its uses after "
    f"that write. {REMEDY}"
)


class ViewDetour:
    """The way around one view's node. Little is done until a pass finds that it was written."""

    _shapes: ShapeCheck | None = None
    """If the view is our own."""
    _later_writes: LaterWrites | None = None
    has_any_name = False
    """The call wrote into it as an argument or our alias, so uses under any name count."""
    base_has_alias = False
    """The caller got our view in place of the base, so a write through either looks alike."""

    def __init__(
        self,
        leaving: Leaving,
        slot: int,
        view: Tensor,
        region: Region,
        witness: Any,
        node: Node,
        base_node: Node,
        run_hooks: Listener | None,
    ) -> None:
        self._owner, self._path = leaving.call.owner, leaving.call.outputs.paths[slot]
        self._call_start, self._returned = leaving.start, next_node_number()
        self.region, self._run_hooks = region, run_hooks
        self._witness, self.first_version = witness, version_of(witness)
        self._is_plain = type(view) is Tensor or not has_own_kernels(view)
        self._view_tag, self._base_tag = tag_of(node), tag_of(base_node)
        base: Any = base_of(view)
        self._base_output, self._base_id = base.output_nr, id(base)

    def follow(self, view: Tensor, shapes: ShapeCheck | None) -> None:
        """Find out which node is the next write. `shapes` does so already, for a view of ours."""
        if shapes is not None:
            self._shapes, self._later_writes = shapes, shapes.writes
        elif self._is_plain and not in_func_transform():
            self._later_writes = LaterWrites(base_of(view))
            self._on_freed = weakref.ref(view, self._later_writes.look)

    def is_taken(self) -> bool:
        """Whether, in this pass, the gradient is to be found at the base."""
        if version_of(self._witness) == self.first_version and not self.has_any_name:
            return False
        return self._route() is not Route.DIRECT

    @always_eager
    def at_view(self, grad: Tensor | None) -> Tensor | None:
        """Runs the grad hooks at the view's node."""
        return None if grad is None or self.is_taken() else self._run_hooks(grad)  # type: ignore[misc]

    def if_taken(self, listener: Listener, grad: Tensor) -> Tensor | None:
        """At the base's node."""
        edited = listener(grad) if self.is_taken() else None
        if edited is not None and (flaw := _FLAWS.get(self._route())):
            raise HookError(f"{self._name()} {flaw}, and cannot edit it. {REMEDY}")
        return edited

    @always_eager
    def at_base(self, listener: Listener, grad: Tensor | None) -> Tensor | None:
        """The same for a listener to the view's own gradient."""
        return None if grad is None else self.if_taken(partial(self._on_part, listener), grad)

    def _on_part(self, listener: Listener, grad: Tensor) -> Tensor | None:
        edited = listener(self.region.take(grad))
        return None if edited is None else self.region.put(grad, edited)

    def _name(self) -> str:
        return f"{self._path!r} of {describe(self._owner())}"

    def _writes(self) -> int:
        return version_of(self._witness) - self.first_version

    def _route(self) -> Route:
        running = current_pass()
        if self not in running.notes:
            running.notes[self] = self._find_route(running.graph)
        route: Route = running.notes[self]
        return route

    def _find_route(self, graph: Graph) -> Route:
        if self._shapes is not None and self._shapes.was_freed_in_time:
            return Route.DIRECT
        base = graph.find(self._base_tag)
        if not graph.nodes:  # it could not be read
            return self._lose()
        if base is None:  # then only a use inside the call can be in this pass, at an earlier node
            return Route.BASE if self.has_any_name else Route.DIRECT
        edge, separable = (base, self._base_output), self.region.is_separable()
        if self.has_any_name and separable:
            view = graph.find(self._view_tag)
            is_alone = all(user is view for user, _ in users_of(graph, edge)) and has_total(*edge)
            is_alone = is_alone and not any(is_later_node_of(root, base) for root in graph.roots)
            return Route.DIRECT if is_alone or not will_run(base) else Route.BASE
        # A compiled graph that writes into one of two aliases reads both from their base.
        users = [node for node, _ in users_of(graph, edge)]
        compiled = any(node.name() == COMPILED_GRAPH and self._is_later(node) for node in users)
        if separable and self._is_plain and not compiled and not self._is_gone_around(graph, edge):
            return Route.DIRECT
        if not separable or leaf_of(base) is not None:
            return self._lose()
        if any(map(self._is_write_of_enclosing_call, users)):
            route = Route.LATE
        elif compiled or self.base_has_alias or not self._is_only_use(graph, edge):
            route = Route.MIXED
        else:
            return Route.BASE
        return self._admit(route)

    def _admit(self, route: Route) -> Route:
        warn(f"{self._name()} {_FLAWS[route]}. {REMEDY}")
        return route

    def _lose(self) -> Route:
        if self._writes():
            warn(f"{self._name()} {LOSS}")
        return Route.DIRECT

    def _is_gone_around(self, graph: Graph, base: Edge) -> bool:
        """Whether any view of this memory took part in a write, or was used after one."""
        versions, first = [base], None
        if self._later_writes is not None:
            self._later_writes.look()
            first = self._later_writes.first
        for writes_left in range(self._writes(), -1, -1):
            # An in-place operation has the old value as its first input.
            users = [n for edge in versions for n, at in users_of(graph, edge) if at == 0]
            users = [n for n in users if self._is_later(n) and not self._is_rerouted(graph, n)]
            users = [n for n in users if all(r.base_id == self._base_id for r in _reroutings(n))]
            if versions == [base]:  # a view that an earlier write left behind is renewed here too
                users = [n for n in users if not self._is_other_view(n)]
            names = {node.name() for node in users}
            if RENEWED_VIEW in names or (writes_left and WRITE_THROUGH_VIEW in names):
                return True
            # A node does not show whether it wrote in place, so all may have, if we cannot know.
            versions = [(n, 0) for n in dict.fromkeys(users) if first in (None, node_number(n))]
            first = None
        return False

    def _is_other_view(self, node: Node) -> bool:
        """Whether this user of the base's old node renews a view that was not made from ours."""
        if node.name() != RENEWED_VIEW:
            return False
        if self._later_writes is not None and self._later_writes.is_first_recorded:
            return True  # ours is renewed only after a write, and then leads to that write's node
        if None in (window := window_of(node)):
            return False
        ours, theirs = self.region.view.span(), Layout(*window, kind=None).span()
        return theirs.start < ours.start or theirs.stop > ours.stop

    def _is_later(self, node: Node) -> bool:
        """Whether a node was made after the call. A write has the number of the node inside it."""
        return node_number(node) >= self._returned or node.name() == WRITE_THROUGH_VIEW

    def _is_rerouted(self, graph: Graph, write: Node) -> bool:
        """Whether a later call that was given this view sends the write's gradient through it."""
        return not in_compiled_autograd() and any(
            graph.find(each.views[0]) is not None and self._view_tag in each.views
            for each in _reroutings(write)
        )

    def _is_write_of_enclosing_call(self, user: Node) -> bool:
        starts = [each.call_start for each in _reroutings(user)]
        return self._is_later(user) and any(start <= self._call_start for start in starts)

    def _is_only_use(self, graph: Graph, base: Edge) -> bool:
        """Whether all of the base's gradient comes from the view's node and from one write."""
        view = graph.find(self._view_tag)
        between = list(takewhile(lambda node: node is not base[0], first_inputs(view)))
        if between and between[-1].next_functions[:1] != (base,):
            return False
        if any(map(self._is_callers_view, between)):
            return False  # the write may have gone through that view, and not through ours
        edges = [base, *((node, 0) for node in between[1:])]
        others = [
            node for edge in edges for node, _ in users_of(graph, edge) if node not in between
        ]
        return len(others) <= 1

    def _is_callers_view(self, node: Node) -> bool:
        return node.name() != ALIAS and node_number(node) < self._call_start


class LeafViewDetour(ViewDetour):
    """For a view of a leaf, such as a weight. Only `no_grad` code can write into one."""

    def __init__(self, leaving: Leaving, slot: int, view: Tensor, *rest: Any) -> None:
        self._view = weakref.ref(view)
        super().__init__(leaving, slot, view, *rest)

    def __del__(self) -> None:
        # We live as long as the view's node. A view that outlives it has been given a new one.
        if self._view() is not None:
            self._lose()


def _reroutings(node: Node) -> Sequence[Rerouting]:
    found: Sequence[Rerouting] = metadata_of(node).get(REROUTED, ())
    return found


def users_of(graph: Graph, edge: Edge) -> list[tuple[Node, int]]:
    """The users of a tensor, looking through the later nodes that we gave that same tensor."""
    found = []
    for node, position in graph.users(edge):
        is_ours = position == 0 and _is_rebase(node)
        found += users_of(graph, (node, 0)) if is_ours else [(node, position)]
    return found


def _is_rebase(node: Node) -> bool:
    return LATER in metadata_of(node) and node.name() != ALIAS


def is_later_node_of(node: Node, earlier: Node) -> bool:
    return earlier is node or any(
        each.next_functions[0][0] is earlier for each in takewhile(_is_rebase, first_inputs(node))
    )
