"""The state of one backward pass.

A graph may be run many times, and by several threads at once. So hooks keep no gradient on a node
or a call, but in the `Pass` that `current_pass` finds by the engine's id for the running pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.nodes import TAG, walk
from hookkit._torch.dynamo import always_eager, in_compiled_autograd
from hookkit._torch.engine import (
    BackwardRequest,
    after_backward_pass,
    backward_pass_id,
    backward_request,
    has_worker_threads,
    keeps_graph,
    metadata_of,
    running_node,
)

Held = tuple[Tensor, int | None]
"""A gradient that waits for hooks, and its version on arrival, or `None` to skip the check."""
Edge = tuple[Node, int]
"""One tensor's place in the graph: the node that made it, and which of its outputs it is."""


class Graph:
    """The graph of the running pass, indexed so that one can ask which nodes used a tensor."""

    def __init__(self, roots: list[Node]) -> None:
        self.roots = set(roots)
        """The nodes where the pass starts. Each gets a gradient that no other node accounts for."""
        self.nodes = [*walk(self.roots, lambda node: True)]
        self._by_tag = {metadata_of(node).get(TAG): node for node in self.nodes}
        self._users: dict[Edge, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for position, (below, output) in enumerate(node.next_functions):
                if below is not None:
                    self._users.setdefault((below, output), []).append((node, position))

    def find(self, tag: int) -> Node | None:
        """The node with this tag, if the pass includes it."""
        return self._by_tag.get(tag)

    def users(self, edge: Edge) -> list[tuple[Node, int]]:
        """Each operation that read a tensor, and as which of its inputs."""
        return self._users.get(edge, [])


class Pass:
    """Whatever hooks keep during one pass.

    Only the engine holds it, as the callback for the end of the pass. So it is freed when the pass
    ends or fails, and no later pass can find stale gradients.
    """

    has_workers: bool
    notes: dict[object, Any]
    """Whatever anyone has worked out for this pass, under a key of their own, such as a call."""
    waiting: dict[object, Held]
    """For each call on the short path, its `grad_output`, until its outer node runs."""
    unfinished: dict[int, Callable[[], None]]
    """What `finish` is to run, highest key first. A call's hooks are under the call's moment."""

    @cached_property
    def graph(self) -> Graph:
        """The pass's graph. Building it visits every node, so ordinary calls never ask for it."""
        return Graph(self.request.roots)

    @cached_property
    def request(self) -> BackwardRequest:
        return backward_request()

    @always_eager
    def finish(self) -> None:
        while self.unfinished:
            for moment in sorted(self.unfinished, reverse=True):
                if (finish := self.unfinished.pop(moment, None)) is not None:
                    finish()

    def after_all_hooks(self, finish: Callable[[], None]) -> None:
        """Run `finish` at the very end of the pass."""
        self.unfinished[-id(finish)] = finish


class _CompiledPass(Pass):
    """Compiled autograd drops its callbacks, so being freed is the only sign of the end."""

    __del__ = Pass.finish


_running: dict[int, weakref.ref[Pass]] = {}
_MOST_KEPT = 8


@always_eager  # compiled autograd traces hooks
def current_pass() -> Pass:
    """The state of the backward pass that is running this hook, which is made on first use."""
    if (reference := _running.get(pass_id := backward_pass_id())) is None:
        if len(_running) > _MOST_KEPT:
            _forget_ended()
        new = _CompiledPass() if in_compiled_autograd() else Pass()
        new.notes, new.waiting, new.unfinished, new.has_workers = {}, {}, {}, has_worker_threads()
        after_backward_pass(new.finish)
        reference = _running.setdefault(pass_id, weakref.ref(new))  # devices may race
    return reference()  # type: ignore[return-value]


def _forget_ended() -> None:
    for key, reference in [*_running.items()]:
        if reference() is None:
            _running.pop(key, None)


_HAS_RUN = "hookkit.has_run"
_was_graph_kept = False
"""Most programs never retain a graph, and their hooks then need not look at their node."""


def is_repeated() -> bool:
    """Whether the running node's hooks have had this gradient already, in an earlier pass.

    Pipeline schedules split backward in two. The first pass goes to the inputs, and notes the
    gradient that some nodes get. The second goes on from there to the weights, by `GradientEdge`s:

        autograd.grad(loss, x, retain_graph=True)           # a hook halves what Addmm gets
        autograd.grad(GradientEdge(addmm, 0), w, halved)    # it must not halve that again
    """
    global _was_graph_kept
    _was_graph_kept = _was_graph_kept or keeps_graph()
    if not _was_graph_kept or (node := running_node()) is None:
        return False
    if _HAS_RUN in node.metadata:  # type: ignore[operator]
        return current_pass().request.starts_at_edges
    if keeps_graph() and not current_pass().request.starts_at_edges:
        metadata_of(node)[_HAS_RUN] = True
    return False
