"""Adding entries to torch's hook tables, and taking them out again."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Container
from operator import itemgetter
from types import MethodType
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
_get_tables = itemgetter(*_torch.FORWARD_TABLES)
_OWNER = "_hookkit_tables_owner"

lock = threading.RLock()
"""Held while tables change."""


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
        self.pre[key] = entry
        _place(self.pre, key, prepend)
        if key == WATCH_ID:
            _add_reader(self.pre)

    def add_forward_hook(
        self, key: int, entry: AnyHook, *, kwargs: bool, always: bool, prepend: bool
    ) -> None:
        if kwargs:
            self.forward_kwargs[key] = True
        if always:
            self.forward_always[key] = True
            _add_reader(self.forward)
        self.forward[key] = entry
        _place(self.forward, key, prepend)

    def add_pair(self, key: int, before: AnyHook, after: AnyHook, *, prepend: bool) -> None:
        """A short pre-hook and a short `always_call` hook that never removes itself."""
        self.forward_always[key] = True
        self.forward[key], self.pre[key] = after, before
        if prepend or WATCH_ID in self.pre:
            _place(self.forward, key, prepend)
            _place(self.pre, key, prepend)

    def watch(self) -> Any:
        """The module's `Watch`, if it has backward or grad hooks."""
        return watch_in(self.pre) or watch_in(self.forward)

    def remove(self, key: int) -> None:
        """Remove a hook of any kind, and whatever only it had needed."""
        pre, pre_kwargs, forward, forward_kwargs, forward_always = self
        for table in pre, forward, pre_kwargs, forward_kwargs, forward_always:
            if key in table:
                del table[key]
        if WATCH_ID in pre or WATCH_ID in forward:
            watch = self.watch()
            watch.remove(key)
            if not watch.hooks:
                self.remove(WATCH_ID)
        elif key == WATCH_ID or type(forward.items) is MethodType:  # it has a reader
            _drop_reader(pre)
            if not forward_always:
                _drop_reader(forward)


def tables_of(module: nn.Module) -> Tables:
    return tuple.__new__(Tables, _get_tables(module.__dict__))


def watch_in(table: Table) -> Any:
    entry = table.get(WATCH_ID)
    return None if entry is None else entry.hook.__self__


def new_id(*taken: Container[int]) -> int:
    """An id that this process has not used, and that is in none of the tables."""
    while True:
        key = next(_ids)
        for table in taken:
            if key in table:
                break
        else:
            return key


def retire_id(key: int) -> None:
    """Never give out `key`, which belongs to a handle from another process."""
    global _ids
    with lock:
        _ids = itertools.count(max(next(_ids), key + 1))


def shares_tables(module: nn.Module) -> bool:
    state = module.__dict__
    return _torch.IS_REPLICA in state and state.get(_OWNER) != id(module)


def unshare_tables(replica: nn.Module) -> None:
    """Give a `DataParallel` replica hook tables of its own."""
    state = replica.__dict__
    for name in _torch.ALL_TABLES:
        shared = state[name]
        state[name] = OrderedDict(shared.items())
        if "items" in vars(shared):
            _add_reader(state[name])
    state[_OWNER] = id(replica)


def _place(table: Table, key: int, prepend: bool) -> None:
    if prepend:
        table.move_to_end(key, last=False)
    elif WATCH_ID in table:
        table.move_to_end(WATCH_ID)


class _Reader:
    """Stands in for the `items` and `values` methods of one table, by which a call reads it.

    It puts the watch last, behind hooks that torch's own methods have added since. And it gives a
    list, since torch iterates over the live table while `always_call` hooks may remove themselves.
    A subclass of the table would not do: existing handles refer to this very object.
    """

    __slots__ = ("_table",)

    def __init__(self, table: Table) -> None:
        self._table = weakref.ref(table)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """Copies and pickles the table, so that the copy gets a reader of its own."""
        return table_with_reader, (), None, None, iter(self.items())

    def items(self) -> list[tuple[int, Any]]:
        table: Any = self._table()
        items = [*OrderedDict.items(table)]
        if WATCH_ID in table and items and items[-1][0] != WATCH_ID:
            items.sort(key=lambda item: item[0] == WATCH_ID)
            with lock:
                if WATCH_ID in table:
                    table.move_to_end(WATCH_ID)
        return items

    def values(self) -> list[Any]:
        table: Any = self._table()
        values = [*dict.values(table)]  # in no particular order, but fast
        return values if len(values) < 2 else [value for _, value in self.items()]


def table_with_reader() -> Table:
    """Pickled modules name this function, so it stays as it is."""
    table: Table = OrderedDict()
    _add_reader(table)
    return table


def _add_reader(table: Table) -> None:
    if "items" not in table.__dict__:
        reader = _Reader(table)
        table.__dict__.update(items=reader.items, values=reader.values, __reduce_ex__=reader.reduce)


def _drop_reader(table: Table) -> None:
    for name in "items", "values", "__reduce_ex__":
        table.__dict__.pop(name, None)
