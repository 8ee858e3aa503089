"""Ordering the hooks that meet at one tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from torch import Tensor
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward.passes import metadata_of

_KEY = "hookkit.junction"

Listener = Callable[[Tensor], Tensor | None]

now: Callable[[], int] = itertools.count().__next__
"""A moment of the forward pass. Backward meets the moments in reverse."""


class Junction(list[tuple[int, Listener]]):
    """Runs listeners latest first, where torch would run tensor hooks earliest first.

    A module and its last child return the same tensor, and the parent must see it first.
    """

    __slots__ = ()

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:  # a node that ran without being given a gradient
            return None
        for _, listener in self if len(self) == 1 else sorted(self, key=lambda pair: -pair[0]):
            if (edited := listener(grad)) is not None:
                grad = edited
        return grad


def at(tensor: Tensor, node: Node) -> Junction:
    """The listeners to the value that `tensor`, made by `node`, has now."""
    key = _KEY, tensor.output_nr
    junction: Junction | None = metadata_of(node).get(key)
    if junction is None:
        junction = metadata_of(node)[key] = Junction()
        _torch.add_tensor_hook(tensor, node, junction)
    return junction


def listen(tensor: Tensor, node: Node, moment: int, listener: Listener) -> None:
    """Show `listener` all the gradient that reaches `tensor` at `node`."""
    at(tensor, node).append((moment, listener))


def has_listeners(tensor: Tensor, node: Node) -> bool:
    return (_KEY, tensor.output_nr) in metadata_of(node)
