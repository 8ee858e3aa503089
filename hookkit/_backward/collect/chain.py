"""Ordering the hooks that meet at one tensor.

    y = outer(x)        # outer returns what its last child returned

Both modules have a grad hook on `y`. torch would run tensor hooks in the order in which they were
added, so the child's first. But backward comes through the parent first, and an edit by the
parent's hook is part of what the child's must see.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hookkit._torch.dynamo import always_eager
from hookkit._torch.tensors import add_tensor_hook

Listener = Callable[[Tensor], Tensor | None]
Timed = tuple[int, Listener]
"""A listener, after the moment of the forward pass at which it was added."""

_moment = itemgetter(0)


class HookChain(list[Timed]):
    """One tensor hook that runs our listeners, latest first."""

    for_this_pass: Callable[[], Sequence[Timed]] | None = None
    """Gives further listeners, whose place each pass decides."""

    @always_eager  # compiled autograd traces hooks
    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:  # a node that ran without being given a gradient
            return None
        listeners = self if self.for_this_pass is None else [*self, *self.for_this_pass()]
        if len(listeners) > 1:
            listeners = sorted(listeners, key=_moment, reverse=True)
        for _, listener in listeners:
            if (edited := listener(grad)) is not None:
                grad = edited
        return grad


def chain_at(node: Any, output: int, tensor: Tensor | None = None) -> HookChain:
    """The listeners to one output of a node. `tensor` is that output, if it is at hand."""
    metadata = node.metadata
    chain: HookChain | None = metadata.get(key := ("hookkit.chain", output))
    if chain is None:
        chain = metadata[key] = HookChain()
        add_tensor_hook(_stand_in(output) if tensor is None else tensor, node, chain)
    return chain


def has_chain(node: Any, output: int) -> bool:
    return ("hookkit.chain", output) in node.metadata


def _stand_in(output: int) -> Tensor:
    """torch reads from a tensor only which output of the node its hook is for."""
    if output == 0:
        return torch.empty(0, device="cpu")
    return torch.empty(output + 1, device="cpu", requires_grad=True).unbind()[output]
