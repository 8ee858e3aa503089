"""Counting a hooked child's uses of a view that it wrote into.

    def child(x):                    x is our view of v, and v is a view of h. After the write,
        x.mul_(2)                    autograd renews each of the two straight from h:
        return 3 * x
                                     CopySlices <- AsStrided (v) <- the parent's uses of v
    t = child(v := h[:2])            CopySlices <- AsStrided (x) <- Mul

Without hooks, x is v. So the total of v is the sum of both, which only the node of h has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.collect.chain import Listener
from hookkit._backward.collect.passes import Graph
from hookkit._backward.collect.totals import is_later_node_of, users_of
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.detours import MIXED, Route, ViewDetour
from hookkit._backward.nodes import node_of, tag_of
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import WRITE_THROUGH_VIEW, metadata_of, node_number, will_run
from hookkit._torch.tensors import base_of

_CHILD_NODES = "hookkit.child_nodes"
"""On a view's node: the number and tag of each node that it has in a child, the innermost first."""


def link(argument: Argument) -> None:
    """As a call ends, tell the caller's view of the node that it had in `forward`."""
    if base_of(argument.original) is None or not argument.has_new_history():
        return
    own, inside = node_of(argument.original), node_of(argument.inner)
    if own is not None and inside is not None:
        deeper = metadata_of(inside).get(_CHILD_NODES, ())
        metadata_of(own)[_CHILD_NODES] = *deeper, (node_number(inside), tag_of(inside))


def child_nodes_of(node: Node, start: int) -> list[int]:
    """The tags of those that were made in the call that began at `start`."""
    return [tag for number, tag in metadata_of(node).get(_CHILD_NODES, ()) if number >= start]


class ChildUses(ViewDetour):
    """Taken in a pass that includes a use by a child. Other passes go the view's usual way."""

    def __init__(self, tags: Sequence[int], *rest: Any) -> None:
        self._tags = tags
        super().__init__(*rest)

    def is_taken(self) -> bool:
        return self._route() is not Route.DIRECT

    @always_eager
    def unless_taken(self, listener: Listener, grad: Tensor | None) -> Tensor | None:
        return None if grad is None or self.is_taken() else listener(grad)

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
