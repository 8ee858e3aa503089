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

from hookkit._backward.call import now
from hookkit._torch.dynamo import always_eager
from hookkit._torch.tensors import add_tensor_hooks, version_of

Listener = Callable[[Tensor], Tensor | None]
Timed = tuple[int, Listener]
"""A listener, after the moment of the forward pass at which it was added."""

_moment = itemgetter(0)


class HookChain(list[Timed]):
    """One tensor hook that runs our listeners, latest first."""

    for_this_pass: Callable[[], Sequence[Timed]] | None = None
    """Gives further listeners, whose place each pass decides."""

    after_write: list[Timed]
    """Further listeners, which are needed only once `witness` has left `version`."""
    if_none: list[Callable[[], None]]
    """What runs in their place if no gradient has come."""
    stand_ins = 0
    """How many views of ours were handed out in place of this very tensor."""
    witness: Tensor | None = None
    version: int

    @always_eager  # compiled autograd traces hooks
    def __call__(self, grad: Tensor | None) -> Tensor | None:
        listeners: list[Timed] = self
        if self.witness is not None and version_of(self.witness) != self.version:
            listeners = [*listeners, *self.after_write]
            for notify in self.if_none[::-1] if grad is None else ():
                notify()
        if grad is None:  # a node that ran without being given a gradient
            return None
        if self.for_this_pass is not None:
            listeners = [*listeners, *self.for_this_pass()]
        if not listeners:
            return None
        for _, listener in sorted(listeners, key=_moment, reverse=True):
            if (edited := listener(grad)) is not None:
                grad = edited
        return grad


# A node's metadata holds, under each output's number, the dict of tensor hooks that torch reads for
# us. That has one item: a listener under its moment, until a second one makes it a chain.


def listen(tensor: Tensor, node: Any, listener: Listener) -> None:
    """`listener` may become a tensor hook itself, so it must take `None` and be `always_eager`."""
    metadata, output = node.metadata, tensor.output_nr
    if (key := ("hookkit.chain", output)) in metadata:
        chain_at(node, output).append((now(), listener))
    else:
        metadata[key] = hooks = {now(): listener}
        add_tensor_hooks(tensor, node, hooks)


def chain_at(node: Any, output: int, tensor: Tensor | None = None) -> HookChain:
    """The listeners to one output of a node. `tensor` is that output, if it is at hand."""
    metadata = node.metadata
    hooks = metadata.get(key := ("hookkit.chain", output))
    if hooks is None:
        metadata[key] = hooks = {0: (chain := HookChain())}
        add_tensor_hooks(_stand_in(output) if tensor is None else tensor, node, hooks)
        return chain
    [(moment, chain)] = hooks.items()
    if type(chain) is not HookChain:
        hooks[moment] = chain = HookChain([(moment, chain)])
    return chain


def take_listeners(node: Any) -> list[Listener]:
    """Remove the listeners to a node's first output, and give them in the order of adding."""
    if not has_chain(node, 0):
        return []
    chain = chain_at(node, 0)
    listeners = [listener for _, listener in chain]
    chain.clear()
    return listeners


def has_chain(node: Any, output: int) -> bool:
    return ("hookkit.chain", output) in node.metadata


def _stand_in(output: int) -> Tensor:
    """torch reads from a tensor only which output of the node its hook is for."""
    if output == 0:
        return torch.empty(0, device="cpu")
    return torch.empty(output + 1, device="cpu", requires_grad=True).unbind()[output]
