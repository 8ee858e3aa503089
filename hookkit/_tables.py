"""Adding entries to torch's hook tables, and taking them out again."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Container
from typing import Any, NamedTuple

from torch import nn

from hookkit import _torch
from hookkit._types import AnyHook

Table = OrderedDict[int, Any]

# torch counts its ids from 0 in every process, and so overwrites hooks loaded from a file.
# Ours start far above, and skip any that a loaded module already uses.
WATCH_ID = 1 << 40
"""The id of the two entries that serve a module's backward and grad hooks. They stay last."""

_ids = itertools.count(WATCH_ID + 1)
_OWNER = "_hookkit_tables_owner"

lock = threading.RLock()
"""Held while tables change. Calls never take it."""


class Tables(NamedTuple):
    """The forward hook tables of one module."""

    pre: Table
    pre_kwargs: Table
    forward: Table
    forward_kwargs: Table
    forward_always: Table

    def add_pre_hook(self, key: int, entry: AnyHook, *, kwargs: bool, prepend: bool) -> None:
        # Flags come first and go last, so that another thread never finds an entry without them.
        if kwargs:
            self.pre_kwargs[key] = True
        _insert(self.pre, key, entry, prepend)
        if key == WATCH_ID:
            _Snapshot.install(self.pre)

    def add_forward_hook(
        self, key: int, entry: AnyHook, *, kwargs: bool, always: bool, prepend: bool
    ) -> None:
        if kwargs:
            self.forward_kwargs[key] = True
        if always:
            self.forward_always[key] = True
            _Snapshot.install(self.forward)
        _insert(self.forward, key, entry, prepend)

    def discard(self, key: int) -> None:
        for table in self:
            table.pop(key, None)
        if WATCH_ID not in self.pre:
            _Snapshot.uninstall(self.pre)
        if not self.forward_always:
            _Snapshot.uninstall(self.forward)


def tables_of(module: nn.Module) -> Tables:
    return Tables._make(map(module.__dict__.__getitem__, _torch.FORWARD_TABLES))


def new_id(*taken: Container[int]) -> int:
    """An id that this process has not used, and that is in none of the tables."""
    key = next(_ids)
    while any(key in table for table in taken):
        key = next(_ids)
    return key


def retire_id(key: int) -> None:
    """Never give out `key`, which belongs to a handle from another process."""
    global _ids
    with lock:
        _ids = itertools.count(max(next(_ids), key + 1))


def shares_tables(module: nn.Module) -> bool:
    return _torch.is_replica(module) and module.__dict__.get(_OWNER) != id(module)


def unshare_tables(replica: nn.Module) -> None:
    """Give a `DataParallel` replica hook tables of its own."""
    state = replica.__dict__
    for name in _torch.ALL_TABLES:
        shared = state[name]
        state[name] = OrderedDict(shared.items())
        if "items" in vars(shared):
            _Snapshot.install(state[name])
    state[_OWNER] = id(replica)


def _insert(table: Table, key: int, entry: AnyHook, prepend: bool) -> None:
    table[key] = entry
    if prepend:
        table.move_to_end(key, last=False)
    elif WATCH_ID in table:
        table.move_to_end(WATCH_ID)


class _Snapshot:
    """Stands in for the `items` method of one table, which is how torch reads it for a call.

    It puts the watch last, behind hooks that torch's own methods have added since. And it gives a
    list, since torch iterates over the live table while `always_call` hooks may remove themselves.
    A subclass of the table would not do: existing handles refer to this very object.
    """

    __slots__ = ("_table",)

    def __init__(self, table: Table) -> None:
        self._table = weakref.ref(table)

    def __call__(self) -> list[tuple[int, Any]]:
        table = self._table()
        assert table is not None
        items = [*OrderedDict.items(table)]
        if items and items[-1][0] != WATCH_ID and WATCH_ID in table:
            items.sort(key=lambda item: item[0] == WATCH_ID)
            with lock:
                if WATCH_ID in table:
                    table.move_to_end(WATCH_ID)
        return items

    def __reduce__(self) -> tuple[Any, ...]:
        return _Snapshot, (self._table(),)

    @staticmethod
    def install(table: Table) -> None:
        if "items" not in vars(table):
            vars(table)["items"] = _Snapshot(table)

    @staticmethod
    def uninstall(table: Table) -> None:
        vars(table).pop("items", None)
