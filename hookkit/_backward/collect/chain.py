"""Ordering the hooks that meet at one tensor.

    y = outer(x)        # outer returns what its last child returned

Both modules have a grad hook on `y`. torch would run tensor hooks in the order in which they were
added, so the child's first. But backward comes through the parent first, and an edit by the
parent's hook is part of what the child's must see. So torch gets one tensor hook from us for each
tensor, and that runs our listeners in reverse.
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
"""A listener, paired with the moment (see `call.now`) at which it was added."""

_moment = itemgetter(0)


class HookChain(list[Timed]):
    """One tensor hook that runs all our listeners to one tensor, the latest added first."""

    for_this_pass: Callable[[], Sequence[Timed]] | None = None
    """Gives further listeners, which `totals` has placed at this node for the running pass."""

    after_write: list[Timed]
    """Further listeners, which run only if the tensor's memory has been written since `version`."""
    if_none: list[Callable[[], None]]
    """What runs in place of `after_write` when the node gets `None` for a gradient."""
    alias_count = 0
    """How many aliases of ours were handed out in place of this very tensor."""
    counter: Tensor | None = None
    """Shares the tensor's version counter. `chain_with_counter` sets it, and `version`."""
    version: int

    @always_eager  # compiled autograd traces hooks
    def __call__(self, grad: Tensor | None) -> Tensor | None:
        listeners: list[Timed] = self
        if self.counter is not None and version_of(self.counter) != self.version:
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


# For each output of a node, its metadata holds the dict of tensor hooks that torch reads for us.
# That dict has one item. Most tensors have one listener, which is stored as it is, under its
# moment. A second listener turns the item into a `HookChain`.


def listen(tensor: Tensor, node: Any, listener: Listener) -> None:
    """Run `listener` on the gradient of `tensor`, whose node is `node`, before earlier listeners.

    It may become a tensor hook itself, so it must accept `None` and be `always_eager`.
    """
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
        add_tensor_hooks(_dummy_tensor(output) if tensor is None else tensor, node, hooks)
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


def _dummy_tensor(output: int) -> Tensor:
    """A tensor with this `output_nr`, for hooking a node whose own tensor is not at hand.

    When torch adds a tensor hook to a node, it reads nothing else from the tensor.
    """
    if output == 0:
        return torch.empty(0, device="cpu")
    return torch.empty(output + 1, device="cpu", requires_grad=True).unbind()[output]
