"""Counting the in-place writes to a tensor's memory."""

from __future__ import annotations

import torch
from torch import Tensor

from hookkit._torch.tensors import in_func_transform, unwrapped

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
