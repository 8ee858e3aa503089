"""An argument's views, and what they looked like before `forward`, which may write into them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.inplace.region import Layout, Region
from hookkit._torch.tensors import base_of, version_of


class Argument:
    """original <- outer <- inner, of which `forward` gets `inner`. It lives as long as the call.

    `view` and `outer_view` are the same two, except under `torch.func`. There each layer of the
    tensor has a graph of its own, and so an `Argument` of its own.
    """

    __slots__ = (
        *("slot", "original", "outer", "inner", "outer_view", "view", "collect", "release"),
        *("version", "base", "base_node", "base_output", "base_strides"),
    )

    def __init__(
        self, slot: int, original: Tensor, outer: Tensor, inner: Tensor, below: Any, view: Any
    ) -> None:
        self.slot, self.original, self.outer, self.inner = slot, original, outer, inner
        self.outer_view: Tensor = below
        self.view: Tensor = view
        self.collect: Node = view.grad_fn
        self.release: Node = below.grad_fn
        self.version = version_of(view)
        self.base = base = base_of(view)
        owner = view if base is None else base
        self.base_node: Node | None = owner.grad_fn
        self.base_output: int = owner.output_nr
        self.base_strides = None if base is None or base is original else base.stride()

    def old_region(self) -> Region | None:
        """Where it lay in its base as the call began. `None` if the base has been reshaped since.

        `outer` has kept its shape, since `forward` never had it.
        """
        layout = Layout.of(self.outer_view)
        if self.base is None or self.base_strides is None:
            return Region(layout, layout)
        is_unchanged = self.base.stride() == self.base_strides
        return Region(layout, Layout.of(self.base)) if is_unchanged else None

    def was_written(self) -> bool:
        return version_of(self.view) != self.version

    def has_new_history(self) -> bool:
        """Whether `forward` wrote into the memory in a way that autograd recorded."""
        return (self.view if self.base is None else self.base).grad_fn is not self.base_node
