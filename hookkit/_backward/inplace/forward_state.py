"""What is known of a call while its forward tensors are at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.autograd.graph import Node

from hookkit._backward.call import Hooked, HookedCall
from hookkit._backward.collect.gradients import ArgumentNodes
from hookkit._backward.hooks import CallHooks
from hookkit._backward.inplace.argument import Argument


class ForwardState:
    """It lasts from the call's last pre-hook to its last forward hook. No node holds it."""

    hooked: Hooked
    hooks: CallHooks
    call: HookedCall
    """Grad hooks on a simple output need none, so for them it is made only as the call ends."""
    start: int
    """The number of the first node that `forward` makes."""
    end: int
    older: Sequence[Node | None] = ()
    """The nodes of the arguments. Numbers are per thread, so one of these may seem to be new."""
    inputs: object = ()
    """The arguments that `forward` had, once it has returned."""
    arguments: Sequence[Argument] = ()
    nodes: Sequence[ArgumentNodes] = ()
    written: Sequence[Argument] = ()
    view_detours: dict[int, list[Any]] | None = None
    """The `ViewDetour` of each view in the output so far, by the id of its base."""
