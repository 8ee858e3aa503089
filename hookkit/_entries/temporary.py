"""Hooks that last for one `with` block: those of the tools, and those added inside `local()`.

A model may be copied or pickled inside such a block, and the copy must not keep the hook. But a
copy of a hook table cannot leave an entry out. So the entry is copied as a `LeftoverHook`, which
does nothing, and is removed when the block ends or the copy is first called.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

from torch import nn

from hookkit._context.callers import Callers
from hookkit._context.recomputation import (
    is_repeating,
)
from hookkit._entries.adapters import Adapter
from hookkit._entries.handles import Handle
from hookkit._entries.tables import Tables
from hookkit._errors import name_of
from hookkit._stored import stored
from hookkit._torch.dynamo import always_eager, inline_only
from hookkit._types import AnyHook, PerCallHook


@stored
class LeftoverHook(PerCallHook):
    """What a `TemporaryHook` becomes in a copy. It removes itself at the first chance."""

    handle: Handle | None

    @always_eager
    def __call__(self, *_: object) -> None:
        handle, self.handle = self.handle, None  # a later tool may be given the same id
        if handle is not None:
            handle.remove()

    def for_call(self, module: nn.Module) -> None:
        self()


Copies = list[weakref.ref[LeftoverHook]]


class TemporaryHook(PerCallHook):
    """A hook that lasts for one block, and that a copy of the model must not inherit."""

    __slots__ = ("copies", "key", "tables")
    key: int
    tables: Tables

    copies: Copies
    """What it has become in deep copies, to be removed from them when the block ends."""

    def listed(self) -> list[tuple[AnyHook, Handle]] | None:
        """The rows that `list_hooks` shows for this entry, or `None` to show the entry itself."""
        return None

    def dismiss(self) -> None:
        """Called just before `remove_hooks` removes this entry, while its block is still open."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LeftoverHook, (), {"handle": Handle(self.key, self.tables)}

    def __deepcopy__(self, memo: dict[Any, Any]) -> LeftoverHook:
        place = "hookkit.leftover", id(self.tables.pre), self.key
        if place not in memo:  # a tool's two entries share an id
            memo[place] = leftover = LeftoverHook()
            leftover.handle = copy.deepcopy(Handle(self.key, self.tables), memo)
            self.copies[:] = [*(each for each in self.copies if each()), weakref.ref(leftover)]
        found: LeftoverHook = memo[place]
        return found


def remove_from_copies(copies: Copies) -> None:
    """Remove a temporary hook's leftovers from the deep copies that were made in its block."""
    while copies:
        if (leftover := copies.pop()()) is not None:
            leftover()


class LocalHook(TemporaryHook):
    """A user's hook that was registered inside `local()`."""

    __slots__ = ("callers", "hook")
    is_users = True

    def __init__(self, hook: AnyHook, callers: Callers, tables: Tables, key: int) -> None:
        self.hook, self.callers, self.tables, self.key = hook, callers, tables, key
        self.copies = []

    @property
    def __name__(self) -> str:
        return name_of(self.hook)

    def has_caller(self) -> bool:
        return self.callers.has_caller()

    @always_eager
    def for_call(self, module: nn.Module) -> AnyHook | None:
        # In a recomputation, the table entry has been asked whether it ran the first time.
        return self if is_repeating() or self.callers.has_caller() else None

    @inline_only
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs)


class LocalTableHook(LocalHook):
    """A `LocalHook` for a pre-hook or forward hook. torch never calls `for_call`, so this does."""

    __slots__ = ()

    @always_eager
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args) if self.for_call(args[0]) else None


def users_hook(entry: Any) -> AnyHook:
    """The callable that was registered, without what hookkit put around it."""
    while issubclass(type(entry), Adapter | LocalHook):
        entry = entry.hook
    hook: AnyHook = entry
    return hook
