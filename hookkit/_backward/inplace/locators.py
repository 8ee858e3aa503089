"""Deciding, in each pass, whether a view's gradient is at its own node or at its base's.

    y = module(h)        # a view of h. Unless their memory is written, y's own node has it all
    y.mul_(2)            # recorded on h, so later uses of y reach h's node by CopySlices
    (5 * h) + y.mul_(2)  # if h had other uses, its node gets their sum, which we cannot split

These are the three values of `Route`. The writes come after the call has returned, so forward
cannot know which it will be. `written_outputs` therefore listens at both nodes, and each listener
asks a `ViewLocator`, which reads the version counter and then the graph of the pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import tensor_label
from hookkit._backward.collect.chain import Listener
from hookkit._backward.collect.passes import Edge, Graph, current_pass
from hookkit._backward.collect.totals import has_total, is_later_node_of, users_of
from hookkit._backward.hooks import refuse
from hookkit._backward.inplace.alias_checks import REMEDY
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.inplace.state import Argument, ForwardState
from hookkit._backward.inplace.version_counters import LaterWrites
from hookkit._backward.nodes import first_inputs, node_of, tag_of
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
from hookkit._torch.tensors import base_of, has_own_kernels, version_of

REROUTED = "hookkit.rerouted"
"""Metadata key of a write into an argument. Its value: a `Rerouting` for each hooked call."""


class Rerouting(NamedTuple):
    """Says that `written_arguments` sends a write's gradient out through a call's outer node."""

    call_start: int
    views: list[int]
    """The tags of the views that the gradient is sent through."""
    base_id: int


class Route(Enum):
    """Where one pass brings the gradient of a view."""

    DIRECT = auto()
    """All of the gradient passes the view's node."""
    BASE = auto()
    """It is the view's part of the base's gradient."""
    REFUSED = auto()
    """Neither place has it unmixed, and the tools that observe it have been told so."""


MIXED = (
    "shares memory with a tensor that has other uses, and that memory was later written in place, "
    "so autograd adds their gradients together."
)
_LATE = (
    "shares memory with an argument of an enclosing module, which later wrote into it, so its "
    "gradient is known only after the hooks of that module."
)
LOST = (
    "is a view whose memory was later written in place, so the gradient of its uses after that "
    "write cannot be found."
)


class ViewLocator:
    """Finds, for each pass, the gradient of one output that is a view: at its node, or at its base.

    While the memory is unwritten, that takes only a look at the version counter.
    """

    counts_all_aliases = False
    """Set if `forward` wrote into an argument and returned it. Without hooks the output would be
    the caller's own tensor, so the uses of that tensor count as the output's too.
    """
    is_of_argument = False
    """The view is of an argument, whose share of the gradient is found by the same route."""
    base_has_alias = False
    """The call returned the base too, as in `return h, h[0]`, and the caller got our view of it.
    A write into that `h` then looks like one into `h[0]`."""

    def __init__(
        self,
        state: ForwardState,
        slot: int,
        view: Tensor,
        region: Region,
        counter: Any,
        later_writes: LaterWrites,
        node: Node,
        base_node: Node,
        run_hooks: Listener | None,
    ) -> None:
        self._module_ref, self._hooks = state.module_ref, state.hooks
        self._path = state.call.outputs.paths[slot]
        self._call_start, self._returned = state.start, next_node_number()
        self.region, self._run_hooks = region, run_hooks
        self._counter, self.first_version = counter, version_of(counter)
        self._is_plain = type(view) is Tensor or not has_own_kernels(view)
        self._view_tag, self._base_tag = tag_of(node), tag_of(base_node)
        base: Any = base_of(view)
        self._base_output, self._base_id = base.output_nr, id(base)
        self._later_writes = later_writes

    def is_view_skipped(self) -> bool:
        """Whether, in the running pass, some of the view's gradient goes around the view's node."""
        if version_of(self._counter) == self.first_version and not self.counts_all_aliases:
            return False
        return self._route() is not Route.DIRECT

    @always_eager
    def at_view(self, grad: Tensor | None) -> Tensor | None:
        """The listener at the view's node: run the grad hooks, if all the gradient comes by."""
        return None if grad is None or self.is_view_skipped() else self._run_hooks(grad)  # type: ignore[misc]

    def if_view_skipped(self, listener: Listener, grad: Tensor) -> Tensor | None:
        """Runs a listener to the base's whole gradient, if the view's is to be found in that."""
        return listener(grad) if self.is_view_skipped() and self._route() is Route.BASE else None

    @always_eager
    def at_base(self, listener: Listener, grad: Tensor | None) -> Tensor | None:
        """At the base's node: run `listener` on the view's part, if the route is `BASE`."""
        return (
            None if grad is None else self.if_view_skipped(partial(self._on_part, listener), grad)
        )

    def _on_part(self, listener: Listener, grad: Tensor) -> Tensor | None:
        edited = listener(self.region.take(grad))
        return None if edited is None else self.region.put(grad, edited)

    def _writes(self) -> int:
        return version_of(self._counter) - self.first_version

    def _route(self) -> Route:
        running = current_pass()
        if self not in running.notes:
            running.notes[self] = self._find_route(running.graph)
        route: Route = running.notes[self]
        return route

    def _find_route(self, graph: Graph) -> Route:
        """Work out the route from the nodes that use the base's old node in this pass."""
        base = graph.find(self._base_tag)
        if not graph.nodes:  # it could not be read
            return self._refuse_if_written()
        if base is None:  # then only a use inside the call can be in this pass, at an earlier node
            return Route.BASE if self.counts_all_aliases else Route.DIRECT
        edge, separable = (base, self._base_output), self.region.is_separable()
        if self.counts_all_aliases and separable:  # the view's node will do if all uses pass it
            view = graph.find(self._view_tag)
            is_alone = all(user is view for user, _ in users_of(graph, edge)) and has_total(*edge)
            is_alone = is_alone and not any(is_later_node_of(root, base) for root in graph.roots)
            return Route.DIRECT if is_alone or not will_run(base) else Route.BASE
        # A compiled graph that writes into one of two aliases reads both from their base.
        users = [node for node, _ in users_of(graph, edge)]
        compiled = any(node.name() == COMPILED_GRAPH and self._is_later(node) for node in users)
        if (
            separable
            and self._is_plain
            and not compiled
            and not self._has_path_around_view(graph, edge)
        ):
            return Route.DIRECT
        if not separable or leaf_of(base) is not None:
            return self._refuse_if_written()
        if any(map(self._is_write_of_enclosing_call, users)):
            return self._refuse(_LATE)
        if compiled or self.base_has_alias or not self._is_only_use(graph, edge):
            return self._refuse(MIXED)
        return Route.BASE

    def _refuse(self, problem: str) -> Route:
        hooks = [hook for hook in self._hooks.all if hook.kind != "input" or self.is_of_argument]
        refuse(hooks, f"{tensor_label(self._module_ref(), self._path)} {problem} {REMEDY}")
        return Route.REFUSED

    def _refuse_if_written(self) -> Route:
        """For a gradient that cannot be found at the base: only an unwritten view is all right."""
        return self._refuse(LOST) if self._writes() else Route.DIRECT

    def _has_path_around_view(self, graph: Graph, base: Edge) -> bool:
        """Whether any view of this memory took part in a write, or was used after one.

        It follows the base from node to node, one step for each write, and looks for a `CopySlices`
        or a renewed view among the users. Without those, all of the view's uses came before the
        writes.
        """
        versions, writes = [base], self._later_writes.nodes()
        first = node_number(writes[0]) if writes else None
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
            # A node does not show whether its operation was in place. Unless the base is alive to
            # tell us, any of the users may have been the next write.
            versions = [(n, 0) for n in dict.fromkeys(users) if first in (None, node_number(n))]
            first = None
        return False

    def _is_other_view(self, node: Node) -> bool:
        """Whether this user of the base's old node renews a view that was not made from ours."""
        if node.name() != RENEWED_VIEW:
            return False
        if self._later_writes.explained() >= self._writes():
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
        """Whether this node is a later write into an argument of a hooked call around this one."""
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
        return len(others) <= 1 and all(map(self._is_known_write, others))

    def _is_known_write(self, user: Node) -> bool:
        """Whether this user of the base's old node is surely a write, or a view renewed after one.

        `h + 1` and `h.add_(1)` leave the same node, and only a base that is alive tells which.
        """
        if user.name() == RENEWED_VIEW:  # after a write under no_grad, or else an earlier one
            return self.first_version == 0
        return user.name() == WRITE_THROUGH_VIEW or user in (self._later_writes.nodes() or ())

    def _is_callers_view(self, node: Node) -> bool:
        return node.name() != ALIAS and node_number(node) < self._call_start


def _reroutings(node: Node) -> Sequence[Rerouting]:
    found: Sequence[Rerouting] = metadata_of(node).get(REROUTED, ())
    return found


# --- A hooked child wrote into the view, and went on using it ---------------------------------


_CHILD_NODES = "hookkit.child_nodes"
"""On a view's node: the number and tag of each node that it has in a child, the innermost first."""


def link_to_child(argument: Argument) -> None:
    """As a call that wrote into a view ends, note on that view's node the node of its alias.

    If an enclosing module returns the view, its `ChildUsesLocator` finds this call's uses by that.
    """
    if base_of(argument.original) is None or not argument.has_new_history():
        return
    own, inside = node_of(argument.original), node_of(argument.inner)
    if own is not None and inside is not None:
        deeper = metadata_of(inside).get(_CHILD_NODES, ())
        metadata_of(own)[_CHILD_NODES] = *deeper, (node_number(inside), tag_of(inside))


def child_nodes_of(node: Node, start: int) -> list[int]:
    """The tags that `link_to_child` left on `node`, for nodes numbered from `start` up."""
    return [tag for number, tag in metadata_of(node).get(_CHILD_NODES, ()) if number >= start]


class ChildUsesLocator(ViewLocator):
    """Finds the total gradient of a view that a hooked child wrote into and went on using.

        def child(x):                    x is our alias of v, and v is a view of h. After the write,
            x.mul_(2)                    autograd renews each of the two straight from h:
            return 3 * x
                                         CopySlices <- AsStrided (v) <- the parent's uses of v
        t = child(v := h[:2])            CopySlices <- AsStrided (x) <- Mul

    Without hooks, x is v. So the total of v is the sum of both, which only the node of h has. In a
    pass with no use by a child, the route is `DIRECT`, and the view's ordinary locator decides.
    """

    def __init__(self, tags: Sequence[int], *rest: Any) -> None:
        self._tags = tags
        super().__init__(*rest)

    def is_view_skipped(self) -> bool:
        return self._route() is not Route.DIRECT

    @always_eager
    def unless_view_skipped(self, listener: Listener, grad: Tensor | None) -> Tensor | None:
        return None if grad is None or self.is_view_skipped() else listener(grad)

    def _find_route(self, graph: Graph) -> Route:
        used = [node for node in map(graph.find, self._tags) if node is not None and will_run(node)]
        if not used or not self.region.is_separable():
            return Route.DIRECT
        base: Any = used[0].next_functions[0]
        names = graph.find(self._view_tag), *used
        others = [node.name() for node, _ in users_of(graph, base) if node not in names]
        is_root = any(is_later_node_of(root, base[0]) for root in graph.roots)
        if is_root or others not in ([], [WRITE_THROUGH_VIEW]):
            return self._refuse(MIXED)
        return Route.BASE
