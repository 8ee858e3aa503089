"""Counting the in-place writes to a tensor's memory."""

from __future__ import annotations

import torch
from torch import Tensor

from hookkit._backward.collect.chain import HookChain, chain_at
from hookkit._torch.tensors import in_func_transform, unwrapped, version_of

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
