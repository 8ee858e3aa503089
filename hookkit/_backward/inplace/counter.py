"""Counting the in-place writes to a tensor's memory."""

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

CARRIED_BACK = "hookkit.carried_back"
"""In the metadata of a node that we made to repeat a reshape, and that stands for no write."""

_empty: dict[torch.device, Tensor] = {}


def witness_of(tensor: Tensor) -> Tensor:
    """A tensor with the same version counter, which keeps neither the graph nor the memory alive.

    A detached tensor shares the counter, even after it is given other data.
    """
    witness = tensor.detach()
    if in_func_transform():
        return unwrapped(witness)
    if type(witness) is Tensor and witness.layout is torch.strided and not witness.is_nested:
        device = witness.device
        if device not in _empty:
            _empty[device] = witness.new_empty(0)
        witness.data = _empty[device]
    return witness


def chain_with_witness(base: Tensor) -> HookChain:
    """The listeners at the node of `base`, ready for those that wait for a write."""
    chain = chain_at(base.grad_fn, base.output_nr, base)
    if chain.witness is None:
        witness = witness_of(base)
        chain.after_write, chain.if_none, chain.version = [], [], version_of(witness)
        chain.witness = witness
    return chain


def is_ours(node: Node) -> bool:
    """Whether we made this node by an in-place operation that changed no data."""
    return is_later_node(node) or CARRIED_BACK in metadata_of(node)


class LaterWrites:
    """The writes into a base from now on. It does not keep the base alive.

    In the graph, `h.add_(1)` looks like `h + 1`. Only `h.grad_fn` tells which nodes were writes.
    """

    __slots__ = ("base", "number", "version")

    def __init__(self, base: Tensor, node: Node) -> None:
        self.base: Callable[[], Tensor | None] = weakref.ref(base)
        self.version, self.number = version_of(base), node_number(node)

    def nodes(self) -> list[Node] | None:
        """Those of the model's writes, oldest first. `None` once the base is gone."""
        if (base := self.base()) is None:
            return None
        later = takewhile(lambda node: node_number(node) != self.number, first_inputs(base.grad_fn))
        return [node for node in later if not is_ours(node)][::-1]

    def explained(self) -> int:
        """How far those have moved the version counter. A custom `Function` moves it twice."""
        return sum(1 + isinstance(node, BackwardCFunction) for node in self.nodes() or ())
