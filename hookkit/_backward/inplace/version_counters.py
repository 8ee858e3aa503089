"""Telling whether a tensor's memory was written, and by which nodes, without keeping it alive.

A base and all its views share one version counter, which each in-place operation raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import takewhile

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hookkit._backward.collect.chain import HookChain, chain_at
from hookkit._backward.collect.totals import is_later_node
from hookkit._backward.nodes import first_inputs
from hookkit._torch.engine import metadata_of, node_number
from hookkit._torch.tensors import in_func_transform, unwrapped, version_of

REPEATED_RESHAPE = "hookkit.repeated_reshape"
"""Metadata key of a node that we made to repeat a reshape on the caller's tensor."""

_empty: dict[torch.device, Tensor] = {}


def version_counter_of(tensor: Tensor) -> Tensor:
    """A tensor that shares the version counter of `tensor`, to be read with `version_of`.

    Hooks read the version in backward. Holding the tensor itself for that would keep its memory,
    and make a cycle through its node. A detached tensor shares the counter even after it is given
    other data, so a plain one is given empty data.
    """
    counter = tensor.detach()
    if in_func_transform():
        return unwrapped(counter)
    if type(counter) is Tensor and counter.layout is torch.strided and not counter.is_nested:
        device = counter.device
        if device not in _empty:
            _empty[device] = counter.new_empty(0)
        counter.data = _empty[device]
    return counter


def chain_with_counter(base: Tensor) -> HookChain:
    """The `HookChain` at the node of `base`, ready to take `after_write` listeners."""
    chain = chain_at(base.grad_fn, base.output_nr, base)
    if chain.counter is None:
        counter = version_counter_of(base)
        chain.after_write, chain.if_none, chain.version = [], [], version_of(counter)
        chain.counter = counter
    return chain


def is_ours(node: Node) -> bool:
    """Whether we made this node by an in-place operation that changed no data."""
    return is_later_node(node) or REPEATED_RESHAPE in metadata_of(node)


class LaterWrites:
    """The writes into a base from now on. It does not keep the base alive.

    In the graph, `h.add_(1)` looks like `h + 1`. Only `h.grad_fn` tells which nodes were writes.
    """

    __slots__ = ("base", "number", "version")

    def __init__(self, base: Tensor, node: Node) -> None:
        self.base: Callable[[], Tensor | None] = weakref.ref(base)
        self.version, self.number = version_of(base), node_number(node)

    def nodes(self) -> list[Node] | None:
        """The nodes of the model's writes into the base, oldest first. `None` if it is gone."""
        if (base := self.base()) is None:
            return None
        later = takewhile(lambda node: node_number(node) != self.number, first_inputs(base.grad_fn))
        return [node for node in later if not is_ours(node)][::-1]

    def explained(self) -> int:
        """How many steps of the version counter `nodes` account for. A custom `Function` takes two.

        Any further steps are from writes that left no node, such as those under `no_grad`.
        """
        return sum(1 + isinstance(node, BackwardCFunction) for node in self.nodes() or ())
