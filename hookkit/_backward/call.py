"""What backward remembers of one call, and of the module that was called."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from hookkit._backward.hooks import HookSet, refuse
from hookkit._backward.leaves import ONE_TENSOR, LeafIndex
from hookkit._errors import describe, warn
from hookkit._signature import forward_parameters

now: Callable[[], int] = itertools.count().__next__
"""Gives the next *moment*: a number that only rises, in all threads together.

Calls and listeners note the moment at which they were made, so that backward can run them in
reverse. torch's node numbers would not do, since each thread has its own.
"""

T = TypeVar("T")


class PrunedList(Generic[T]):
    """Items in the order of adding, from which `append` drops those that are no longer needed.

    Each call of a module may add an item, so a plain list would grow through all of training. A
    fixed length would drop items that are still needed. The newest eight are always kept.
    """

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
    """What all the calls of one hooked module share."""

    def __init__(self) -> None:
        self.module: Callable[[], object] = type(None)
        """A weak reference to the module, once it has been called."""
        self.warned: set[str] = set()
        """The problems that the module's user has been warned of."""
        self.alias_checks: PrunedList[Any] = PrunedList(lambda each: each.view() is not None)
        """An `AliasCheck` for each alias that was handed out. They run when the last hook goes."""
        self.copies_gradients = False
        """Whether to clone each `grad_output` that waits for the hooks. See `gradients.take`."""


class ModuleRef(weakref.ref[Any]):
    """How a call's backward nodes find their module: strongly while it has hooks, and weakly after.

    A module may store its own output: module -> output -> node -> our hook -> module. Python's
    garbage collector cannot follow that cycle through the C++ graph, so a plain reference would
    leak the module for good. `Watch.uninstalled` breaks the cycle by clearing `kept`.
    """

    __slots__ = ("__weakref__", "kept", "notes")
    kept: object
    notes: ModuleNotes

    def warn_once(self, problem: str) -> None:
        """Warn that the module's hooks have this problem, unless its user has been told already."""
        if problem not in self.notes.warned:
            self.notes.warned.add(problem)
            warn(f"The backward and grad hooks on {describe(self())} {problem}")


def module_ref_for(module: object, notes: ModuleNotes) -> ModuleRef:
    """A reference that keeps `module` alive until its `kept` is cleared."""
    module_ref = ModuleRef(module)
    module_ref.kept, module_ref.notes, notes.module = module, notes, weakref.ref(module)
    return module_ref


class Locator(Protocol):
    """Tells whether a write has led a view's gradient around its node, in the running pass.

    This is what `collect/` needs of `inplace.locators.ViewLocator`, which it may not import.
    """

    def is_view_skipped(self) -> bool: ...


class HookedCall:
    """One call of a hooked module, as the hooks on its nodes remember it until the graph is freed.

    It holds no node and no forward tensor: the nodes hold it, so that would be a cycle through C++,
    which is never collected. What belongs to a single pass is in `PendingGradients`.
    """

    inputs: LeafIndex
    outputs = ONE_TENSOR
    passed_through: Mapping[int, Sequence[Locator]] = {}
    """By slot, each argument of which the output holds views, with the locators of those views."""
    is_one_to_one = False
    """Whether it has one output and one unwritten argument, and so can take the short path."""
    argument_checks: Sequence[Any] = ()
    """An `AliasCheck` for the alias of each argument, in case `forward` has stored that alias."""
    is_withheld = False
    """Whether `refuse_inputs` was called, after which no hook gets its arguments' gradients."""
    may_overwrite_gradients = False
    """Whether its backward is apt to write into `grad_output`, which `hold` must then clone."""
    has_second_order_graph = False
    """Whether a pass with `create_graph=True` has gone through this call."""
    has_nodes_from_worker = False
    """Whether that graph was made on a thread of the engine, which numbers nodes by itself."""

    def __init__(self, module_ref: ModuleRef, hooks: HookSet) -> None:
        self.module_ref = module_ref
        self.hooks = hooks
        self.moment = now()
        self.thread = get_ident()

    def label(self, path: str) -> str:
        return tensor_label(self.module_ref(), path)

    def refuse_inputs(self, reason: str) -> None:
        """Refuse the hooks that need the arguments' gradients, since those would be wrong."""
        refuse(self.hooks.on_inputs, reason)
        self.is_withheld = True


def tensor_label(module: object, path: str) -> str:
    """What a message calls one of a call's tensors."""
    return f"{public_path(module, path)!r} of {describe(module)}"


def public_path(module: object, path: str) -> str:
    """The path that users know: `args.0.mask` is `input.batch.mask` for `forward(self, batch)`.

    It takes the signature of `forward`, so it is worked out only when a hook or a message needs it.
    """
    group, _, rest = path.partition(".")
    if group not in ("args", "kwargs") or not isinstance(module, nn.Module):
        return path
    if group == "args" and rest:
        index, dot, tail = rest.partition(".")
        names = forward_parameters(module).positional
        rest = (names[int(index)] if int(index) < len(names) else index) + dot + tail
    return f"input.{rest}" if rest else f"grad_{group}"
