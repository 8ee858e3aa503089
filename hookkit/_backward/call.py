"""What backward remembers of one call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, Protocol

from torch import nn

from hookkit._backward.hooks import CallHooks
from hookkit._backward.leaves import ONE_TENSOR, LeafIndex
from hookkit._errors import describe, warn
from hookkit._signature import forward_parameters

now: Callable[[], int] = itertools.count().__next__
"""A moment of the forward pass. Backward meets the moments in reverse."""


class Owner(weakref.ref[Any]):
    """The module of some calls. It is kept alive for them only while it has hooks.

    A module that stores its own output would otherwise never be freed, since the collector cannot
    follow a cycle through the graph.
    """

    __slots__ = ("__weakref__", "complaints", "kept")
    kept: object
    complaints: set[str]
    """The problems that the module's user has been warned of."""

    def complain(self, problem: str) -> None:
        """Warn of each problem once."""
        if problem not in self.complaints:
            self.complaints.add(problem)
            warn(f"The backward and grad hooks on {describe(self())} {problem}")


def owner_for(module: object, complaints: set[str]) -> Owner:
    owner = Owner(module)
    owner.kept, owner.complaints = module, complaints
    return owner


class Detour(Protocol):
    """A way that an in-place write may have opened around one of the call's nodes."""

    def is_taken(self) -> bool: ...


class Call:
    """Held by the hooks on the call's nodes.

    It holds no node and no forward tensor: that would be a cycle through C++, never collected.
    """

    inputs: LeafIndex
    outputs = ONE_TENSOR
    passed_through: Mapping[int, Sequence[Detour]] = {}
    """For each argument of which the output holds views, the ways around those views."""
    is_one_to_one = False
    """Whether gradients can only come in at one output, and leave by one unwritten argument."""
    has_reentrant_checkpoint = False
    has_second_order_graph = False
    has_nodes_from_worker = False
    """Whether that graph was made on a thread of the engine, which numbers nodes by itself."""

    def __init__(self, owner: Owner, hooks: CallHooks) -> None:
        self.owner = owner
        self.hooks = hooks
        self.moment = now()
        self.thread = get_ident()

    def name_of(self, path: str) -> str:
        """What a message calls one of the call's tensors."""
        return f"{public_path(self.owner(), path)!r} of {describe(self.owner())}"


def public_path(module: object, path: str) -> str:
    """`args.0.mask` as `input.batch.mask`: reading `forward`'s names can wait until needed."""
    group, _, rest = path.partition(".")
    if group not in ("args", "kwargs") or not isinstance(module, nn.Module):
        return path
    if group == "args" and rest:
        index, dot, tail = rest.partition(".")
        names = forward_parameters(module).positional
        rest = (names[int(index)] if int(index) < len(names) else index) + dot + tail
    return f"input.{rest}" if rest else f"grad_{group}"
