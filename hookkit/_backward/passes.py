"""The state of one backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter
from typing import Any

from torch.autograd.graph import Node

from hookkit import _torch

Edge = tuple[Node, int]
"""One tensor's place in the graph: the node that made it, and which of its outputs it is."""


metadata_of: Callable[[Node], dict[Any, Any]] = attrgetter("metadata")
"""A dict that lasts as long as its node."""

_TAG = "hookkit.tag"


def tag_of(node: Node) -> object:
    """Stands for a node, and does not hold it. A hook that held its own node would leak."""
    return metadata_of(node).setdefault(_TAG, object())


def walk(starts: Iterable[Node], follow: Callable[[Node], bool]) -> Iterator[Node]:
    """Each node that `starts` lead to, through nodes that `follow` accepts."""
    seen = {node for node in starts if follow(node)}
    stack = list(seen)
    while stack:
        node = stack.pop()
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen and follow(below):
                seen.add(below)
                stack.append(below)


def first_inputs(node: Node | None) -> Iterator[Node]:
    """`node`, the node of its first input, and so on. From a view, this leads to its base."""
    while node is not None:
        yield node
        below = node.next_functions
        node = below[0][0] if below else None


class Graph:
    """The graph of the running pass, with its edges reversed."""

    def __init__(self) -> None:
        self._nodes: dict[object, Node] = {}
        self._users: dict[Edge, list[tuple[Node, int]]] = {}
        for node in walk(_torch.backward_roots(), lambda node: True):
            self._nodes[metadata_of(node).get(_TAG)] = node
            for position, (below, output) in enumerate(node.next_functions):
                if below is not None:
                    self._users.setdefault((below, output), []).append((node, position))

    def find(self, tag: object) -> Node | None:
        """The node with this tag, if the pass includes it."""
        return self._nodes.get(tag)

    def users(self, edge: Edge) -> list[tuple[Node, int]]:
        """Each operation that read a tensor, and as which of its inputs."""
        return self._users.get(edge, [])


class Pass:
    """Whatever hooks keep during one pass.

    Only the engine's callback holds it, so it is freed when the pass ends or fails, and no later
    pass can find stale gradients.
    """

    def __init__(self) -> None:
        self.notes: dict[object, Any] = {}
        self.unfinished: dict[int, Callable[[], None]] = {}
        """What remains to be done for each call, by the moment at which it began."""

    @cached_property
    def graph(self) -> Graph:
        """Read only when a gradient may have gone around one of our nodes."""
        return Graph()

    def _end(self) -> None:
        while self.unfinished:
            for moment in sorted(self.unfinished, reverse=True):
                if (finish := self.unfinished.pop(moment, None)) is not None:
                    finish()


_running: dict[int, weakref.ref[Pass]] = {}


def has_unfinished_calls(pass_id: int) -> bool:
    return pass_id in _running and bool(current_pass().unfinished)


def current_pass() -> Pass:
    key = _torch.backward_pass_id()
    reference = _running.get(key)
    if reference is None:
        new = Pass()
        _torch.after_backward_pass(new._end)
        # `setdefault`, since each device has a thread of its own.
        reference = _running.setdefault(key, weakref.ref(new, lambda _: _running.pop(key, None)))
    found = reference()
    assert found is not None
    return found
