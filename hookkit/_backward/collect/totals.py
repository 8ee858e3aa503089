"""Finding a tensor's total gradient after a backward hook has given the tensor a later node.

    def forward(x):                          Mul <- later node <- the caller's uses of h
        h = 3 * x                             ^
        return h, h.sin()                     Sin <- the caller's uses of h.sin()

A backward hook wants only what comes from outside, so it listens at the later node. A grad hook
wants all of it, which in this pass is at `Mul`. In a pass where `h.sin()` is unused it is at the
later node, and the hook runs there: that way the backward hook, and the caller's own tensor hooks,
see its edit. Nested modules may add a later node each. Each of a tensor's nodes is a *level*, and
each pass picks a level for each grad hook.

Do not drop this file, `inplace.written_arguments` or `inplace.written_outputs` for simplicity. That
was tried, and hooks on ResNet-18, EfficientNet and mBART got wrong gradients.
"""

from __future__ import annotations

from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd.graph import Node

from hookkit._backward.call import now
from hookkit._backward.collect.chain import Listener, Timed, chain_at, listen
from hookkit._backward.collect.passes import Edge, Graph, current_pass
from hookkit._backward.nodes import first_inputs, tag_of
from hookkit._torch.engine import ALIAS, metadata_of, will_run

LATER = "hookkit.later"
"""Metadata key that marks a later node. Its value: whether the node below may have other users."""

_LEVEL = "hookkit.level"


def is_later_node(node: Node) -> bool:
    """Whether we added this node, which stands for no operation of the model."""
    return LATER in metadata_of(node)


class _Level:
    """One of the nodes that a tensor has had, known by its tag, and linked to the one before."""

    def __init__(self, node: Node, output: int, earlier: _Level | None, may_be_used: bool) -> None:
        self.tag, self.output = tag_of(node), output
        self.earlier = earlier
        self.earlier_may_be_used = may_be_used


class _Totals:
    """The listeners to one value, each with the level that was the latest when it was added."""

    def __init__(self) -> None:
        self.listeners: list[tuple[_Level, Timed]] = []
        self.has_second_order_graph = False
        """If so, a gradient may enter at a node that saved its result, with no use in forward."""

    def listeners_at(self, level: _Level) -> list[Timed]:
        """The listeners that run at this level in the running pass."""
        notes = current_pass().notes
        if self not in notes:
            places: dict[_Level, list[Timed]] = {}
            known: dict[_Level, _Level] = {}
            for latest, timed in self.listeners:
                places.setdefault(self._with_all_uses(latest, known), []).append(timed)
            notes[self] = places
            self.has_second_order_graph |= is_grad_enabled()
        found: list[Timed] = notes[self].get(level, [])
        return found

    def _with_all_uses(self, level: _Level, known: dict[_Level, _Level]) -> _Level:
        """The latest level, up to this one, that all of the value's gradient passes."""
        if level not in known:
            earlier, known[level] = level.earlier, level
            if earlier is not None:
                below = self._with_all_uses(earlier, known)
                if below is not earlier or self._has_other_uses(earlier, level):
                    known[level] = below
        return known[level]

    def _has_other_uses(self, earlier: _Level, later: _Level) -> bool:
        """Whether, in the running pass, any gradient reaches `earlier` without passing `later`."""
        if not (later.earlier_may_be_used or self.has_second_order_graph):
            return False
        graph = current_pass().graph
        node, own = graph.find(earlier.tag), graph.find(later.tag)
        if node is None or not will_run(node):
            return False
        users = graph.users((node, earlier.output))
        return node in graph.roots or any(user is not own for user, _ in users)

    def has_all_at(self, level: _Level) -> bool:
        return self._with_all_uses(level, {}) is level


def _level_of(node: Any, output: int) -> tuple[_Totals, _Level]:
    """The level of one output of a node, and the listeners to that tensor. Made on first use."""
    metadata = metadata_of(node)
    if (_LEVEL, output) not in metadata:
        is_later = LATER in metadata
        totals, earlier = _level_of(*node.next_functions[0]) if is_later else (_Totals(), None)
        level = _Level(node, output, earlier, metadata.get(LATER, False))
        chain_at(node, output).for_this_pass = partial(totals.listeners_at, level)
        metadata[_LEVEL, output] = totals, level
    found: tuple[_Totals, _Level] = metadata[_LEVEL, output]
    return found


def listen_to_total(tensor: Tensor, node: Any, listener: Listener) -> None:
    """Run `listener` on the gradient of all uses of `tensor`, whose present node is `node`.

    Unlike `listen`, this includes the uses from before the tensor was given later nodes.
    """
    if LATER in node.metadata:
        totals, level = _level_of(node, tensor.output_nr)
        totals.listeners.append((level, (now(), listener)))
    else:
        listen(tensor, node, listener)


def has_total(node: Node, output: int) -> bool:
    """Whether, in the running pass, no use of this value goes straight to an earlier node."""
    totals, level = metadata_of(node).get((_LEVEL, output), (None, None))
    return totals is None or bool(totals.has_all_at(level))


def users_of(graph: Graph, edge: Edge) -> list[tuple[Node, int]]:
    """The users of a tensor, looking through the later nodes that we gave that same tensor."""
    found = []
    for node, position in graph.users(edge):
        is_ours = position == 0 and _is_rebase(node)
        found += users_of(graph, (node, 0)) if is_ours else [(node, position)]
    return found


def _is_rebase(node: Node) -> bool:
    """Whether this is a later node that we gave a tensor in place, and not that of an alias."""
    return is_later_node(node) and node.name() != ALIAS


def is_later_node_of(node: Node, earlier: Node) -> bool:
    """Whether `node` is `earlier`, or a later node that we gave the same tensor object."""
    return earlier is node or any(
        each.next_functions[0][0] is earlier for each in takewhile(_is_rebase, first_inputs(node))
    )
