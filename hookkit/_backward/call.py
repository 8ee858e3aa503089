"""What backward remembers of one call."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from hookkit._backward.hooks import CallHooks, refuse
from hookkit._backward.leaves import ONE_TENSOR, LeafIndex
from hookkit._errors import describe, warn
from hookkit._signature import forward_parameters

now: Callable[[], int] = itertools.count().__next__
"""A moment of the forward pass. Backward meets the moments in reverse."""

T = TypeVar("T")


class Backlog(Generic[T]):
    """What calls leave for later, in order. An item goes only once it is old and not needed."""

    def __init__(self, is_needed: Callable[[T], bool]) -> None:
        self.items: dict[T, None] = {}
        self._is_needed, self._limit = is_needed, 16

    def append(self, item: T) -> None:
        self.items[item] = None
        if len(self.items) > self._limit:  # which doubles, so that the time stays linear
            for old in itertools.filterfalse(self._is_needed, [*self.items][:-8]):
                self.items.pop(old, None)
            self._limit = 2 * len(self.items)


class ModuleNotes:
    """What one module's calls leave for later ones, and for the removal of its hooks."""

    def __init__(self) -> None:
        self.module: Callable[[], object] = type(None)
        self.complaints: set[str] = set()
        """The problems that the module's user has been warned of."""
        self.second_names: Backlog[Any] = Backlog(lambda name: name.view() is not None)
        """The views that we handed out, each as a `SecondName`."""
        self.copies_gradients = False
        """Set once something has written into a `grad_output` that waited for the hooks."""


class Hooked(weakref.ref[Any]):
    """The module of some calls. It is kept alive for them only while it has hooks.

    A module that stores its own output would otherwise never be freed, since the collector cannot
    follow a cycle through the graph.
    """

    __slots__ = ("__weakref__", "kept", "notes")
    kept: object
    notes: ModuleNotes

    def complain(self, problem: str) -> None:
        """Warn of each problem once."""
        if problem not in self.notes.complaints:
            self.notes.complaints.add(problem)
            warn(f"The backward and grad hooks on {describe(self())} {problem}")


def hooked_for(module: object, notes: ModuleNotes) -> Hooked:
    hooked = Hooked(module)
    hooked.kept, hooked.notes, notes.module = module, notes, weakref.ref(module)
    return hooked


class Detour(Protocol):
    """A way that an in-place write may have opened around one of the call's nodes."""

    def is_taken(self) -> bool: ...


class HookedCall:
    """Held by the hooks on the call's nodes.

    It holds no node and no forward tensor: that would be a cycle through C++, never collected.
    """

    inputs: LeafIndex
    outputs = ONE_TENSOR
    passed_through: Mapping[int, Sequence[Detour]] = {}
    """For each argument of which the output holds views, the ways around those views."""
    is_one_to_one = False
    """Whether gradients can only come in at one output, and leave by one unwritten argument."""
    stored_views: Sequence[Any] = ()
    """A `SecondName` for the view of each argument, in case `forward` has stored it."""
    is_withheld = False
    """Whether the tools that watch its arguments were told that they get nothing."""
    may_overwrite_gradients = False
    """Whether it has code that is apt to write into its output's gradient. See `held`."""
    has_second_order_graph = False
    has_nodes_from_worker = False
    """Whether that graph was made on a thread of the engine, which numbers nodes by itself."""

    def __init__(self, hooked: Hooked, hooks: CallHooks) -> None:
        self.hooked = hooked
        self.hooks = hooks
        self.moment = now()
        self.thread = get_ident()

    def label(self, path: str) -> str:
        return tensor_label(self.hooked(), path)

    def refuse_inputs(self, reason: str) -> None:
        """Its backward hooks, and its grad hooks on arguments, would get a wrong gradient."""
        refuse(self.hooks.on_inputs, reason)
        self.is_withheld = True


def tensor_label(module: object, path: str) -> str:
    """What a message calls one of a call's tensors."""
    return f"{public_path(module, path)!r} of {describe(module)}"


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
