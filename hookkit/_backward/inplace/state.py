"""What is known of a call and its arguments while its forward tensors are at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall, ModuleRef
from hookkit._backward.collect.gradients import ArgumentNodes
from hookkit._backward.hooks import HookSet
from hookkit._backward.inplace.region import Layout, Region
from hookkit._torch.tensors import base_of, version_of


class ForwardState:
    """What `attach/` and `inplace/` know of a call, from `Watch.enter` to `Watch.leave`.

    Unlike `HookedCall`, it holds tensors and nodes, so no hook on a node may keep it.
    """

    module_ref: ModuleRef
    hooks: HookSet
    call: HookedCall
    """What backward will keep. With only grad hooks on the output, it is made late or never."""
    start: int
    """The number of the first node that `forward` makes."""
    end: int
    """One more than the number of the call's last node."""
    older: Sequence[Node | None] = ()
    """The arguments' nodes. Each thread numbers its own, so one may seem to be made by the call."""
    inputs: object = ()
    """The arguments that `forward` had, once it has returned."""
    arguments: Sequence[Argument] = ()
    nodes: Sequence[ArgumentNodes] = ()
    written: Sequence[Argument] = ()
    """Those of `arguments` whose memory `forward` wrote into."""
    view_locators: dict[int, list[Any]] | None = None
    """The `ViewLocator` of each view in the output so far, by the id of its base."""


class Argument:
    """One tensor argument, its two aliases, and the state of its base before `forward` ran.

        original <- outer <- inner        `forward` gets `inner`

    `view` and `outer_view` are `inner` and `outer` again, except under `torch.func`. There a tensor
    is wrapped once for each transform, and each layer has its own graph and its own `Argument`.
    """

    __slots__ = (
        *("slot", "original", "outer", "inner", "outer_view", "view", "inner_node", "outer_node"),
        *("version", "base", "base_node", "base_output", "base_strides"),
    )

    def __init__(
        self, slot: int, original: Tensor, outer: Tensor, inner: Tensor, below: Any, view: Any
    ) -> None:
        self.slot, self.original, self.outer, self.inner = slot, original, outer, inner
        self.outer_view: Tensor = below
        self.view: Tensor = view
        self.inner_node: Node = view.grad_fn
        self.outer_node: Node = below.grad_fn
        self.version = version_of(view)
        self.base = base = base_of(view)
        owner = view if base is None else base
        self.base_node: Node | None = owner.grad_fn
        self.base_output: int = owner.output_nr
        self.base_strides = None if base is None or base is original else base.stride()

    def old_region(self) -> Region | None:
        """Where the argument lay in its base at first. `None` if the base was reshaped since.

        It is read from `outer`, which has kept its shape, since `forward` never had it.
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
