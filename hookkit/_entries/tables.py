"""Putting entries into torch's hook tables, and taking them out again."""

from __future__ import annotations

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Container
from operator import itemgetter
from types import MethodType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import nn

from hookkit._stored import stored
from hookkit._torch.tables import ALL_TABLES, FORWARD_TABLES, IS_REPLICA, lock
from hookkit._types import AnyHook

Table = OrderedDict[int, Any]
H = TypeVar("H")

# torch counts its ids from 0 in every process, and so overwrites hooks loaded from a file.
# Ours start far above, and skip any that a loaded module already uses. See `next_id` in
# https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/hooks.py
FIRST_ID = 1 << 39
"""The tools take the first free id from here, since Dynamo compiles anew for each new one."""
WATCH_ID = 1 << 40
"""The id of the two entries that serve a module's backward and grad hooks. They stay last."""
AROUND_ID = WATCH_ID - 1
"""The id of the pre-hook entry that serves a module's around hooks."""

LAST_ID = WATCH_ID - 2
"""The id of the entries of tools that take gradients. Only those of `WATCH_ID` come after them, so
that no hook can replace a value between its capture and the point where its gradient is taken."""

_ids = itertools.count(WATCH_ID + 1)
_get_tables = itemgetter(*FORWARD_TABLES)
_OWNER = "_hookkit_tables_owner"


class HookGroup(ABC, Generic[H]):
    """A module's hooks of one kind that torch has no table for: around hooks, or gradient hooks.

    The group keeps them in order itself, and stands in torch's tables under the fixed id `key`.
    """

    is_hook_group = True
    """For checkpoints, which let the group's entries run and ask each of its hooks instead."""
    key: ClassVar[int]
    by_id: OrderedDict[int, H]
    """The hooks, in running order."""

    def add(self, key: int, hook: H, *, prepend: bool) -> None:
        self.by_id[key] = hook
        self.by_id.move_to_end(key, last=not prepend)
        self.changed()

    def discard(self, key: int) -> None:
        if self.by_id.pop(key, None) is not None:
            self.changed()

    def is_empty(self) -> bool:
        return not self.by_id

    @abstractmethod
    def changed(self) -> None:
        """Called after `by_id` has changed."""

    @abstractmethod
    def install(self, tables: Tables) -> None:
        """Add the group's entries."""

    @abstractmethod
    def uninstalled(self) -> None:
        """Called as the group's entries are about to be removed."""

    @abstractmethod
    def copy(self) -> HookGroup[H]:
        """The same hooks, in a group of their own."""


class Tables(NamedTuple):
    """The five dicts in which one module keeps its pre-hooks, its forward hooks and their flags."""

    pre: Table
    pre_kwargs: Table
    forward: Table
    forward_kwargs: Table
    forward_always: Table

    def add(
        self,
        key: int,
        pre: AnyHook | None = None,
        forward: AnyHook | None = None,
        *,
        pre_kwargs: bool = False,
        forward_kwargs: bool = False,
        forward_always: bool = False,
        prepend: bool = False,
    ) -> None:
        """Add a pre-hook, a forward hook or both under one id: all of it, or nothing.

        Flags come before their entries, and a forward hook before its pre-hook, so that a call in
        another thread never finds one without what it needs.
        """
        try:
            if forward is not None:
                if forward_kwargs:
                    self.forward_kwargs[key] = True
                if forward_always:
                    self.forward_always[key] = True
                    if key >= WATCH_ID:  # the tools' hooks never remove themselves
                        _add_reader(self.forward)
                self.forward[key] = forward
                if prepend or WATCH_ID in self.forward:
                    _place(self.forward, key, prepend)
            if pre is not None:
                if pre_kwargs:
                    self.pre_kwargs[key] = True
                self.pre[key] = pre
                if prepend or WATCH_ID in self.pre:
                    _place(self.pre, key, prepend)
                    if key == WATCH_ID:
                        _add_reader(self.pre)
        except BaseException:
            self._remove_entries(key)
            raise

    def group(self, key: int) -> HookGroup[Any] | None:
        """The group with this id, if the module has hooks of its kind."""
        return group_in(self.pre, key) or group_in(self.forward, key)

    def groups(self) -> list[HookGroup[Any]]:
        """The module's group of around hooks and its group of gradient hooks, where it has them."""
        around = self.pre.get(AROUND_ID)
        found = [] if around is None else [around]
        if WATCH_ID in self.pre or WATCH_ID in self.forward:
            found.append(self.group(WATCH_ID))
        return found

    def remove(self, key: int) -> None:
        """Remove a hook of any kind, and whatever only it had needed."""
        self._remove_entries(key)
        if AROUND_ID in self.pre or WATCH_ID in self.pre or WATCH_ID in self.forward:
            for group in self.groups():
                group.discard(key)
                if group.is_empty():
                    group.uninstalled()  # first, so that after Ctrl-C the group is found again
                    if group.key == AROUND_ID:  # on an older torch, a late hook sets this flag
                        self.forward_always.pop(AROUND_ID, None)
                    self._remove_entries(group.key)

    def _remove_entries(self, key: int) -> None:
        pre, pre_kwargs, forward, forward_kwargs, forward_always = self
        for table in pre, forward, pre_kwargs, forward_kwargs, forward_always:
            if key in table:
                del table[key]
        if key == WATCH_ID:
            _drop_reader(pre)
        if type(forward.items) is MethodType and not forward_always:  # it has a reader
            _drop_reader(forward)


def tables_of(module: nn.Module) -> Tables:
    return tuple.__new__(Tables, _get_tables(module.__dict__))


def group_in(table: Table, key: int) -> HookGroup[Any] | None:
    """The group under `key`, if any.

    The entry is the group, or an adapter around a method of it.
    """
    entry = table.get(key)
    if entry is None or isinstance(entry, HookGroup):
        return entry
    group: HookGroup[Any] = entry.hook.__self__
    return group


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
    """Whether this is a `DataParallel` replica that still uses its original's tables."""
    state = module.__dict__
    return IS_REPLICA in state and state.get(_OWNER) != id(module)


def unshare_tables(replica: nn.Module) -> None:
    """Give a `DataParallel` replica the original's hooks, in tables of its own."""
    state = replica.__dict__
    for name in ALL_TABLES:
        shared = state[name]
        state[name] = OrderedDict(shared.items())
        if "items" in vars(shared):
            _add_reader(state[name])
    state[_OWNER] = id(replica)
    tables = tables_of(replica)
    for group in tables.groups():
        group.copy().install(tables)


def _place(table: Table, key: int, prepend: bool) -> None:
    if prepend:
        table.move_to_end(key, last=False)
    else:
        keep_last(table)


def keep_last(table: Table) -> None:
    """Move the entries of gradient tools and gradient hooks behind all others again."""
    for key in LAST_ID, WATCH_ID:
        if key in table:
            table.move_to_end(key)


class _Reader:
    """Stands in for the `items` and `values` methods of one table, by which torch's call reads it.

    Two things would go wrong without it. torch's own `register_forward_hook` appends behind the
    entries for gradient hooks, which must see the final output, so this moves those last again. And
    after an error torch iterates over the live table, which raises if an `always_call` hook removes
    itself, so this gives a list.

    A subclass of the table would not do, because existing handles refer to this very object.
    """

    __slots__ = ("_table",)

    def __init__(self, table: Table) -> None:
        self._table = weakref.ref(table)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """Copies and pickles the table, so that the copy gets a reader of its own."""
        return table_with_reader, (), None, None, iter(self.items())

    def items(self) -> list[tuple[int, Any]]:
        table: Any = self._table()
        if len(items := [*dict.items(table)]) < 2:  # in no particular order, but fast
            return items
        items = [*OrderedDict.items(table)]
        if WATCH_ID in table and items and items[-1][0] != WATCH_ID:
            items.sort(key=lambda item: (item[0] == WATCH_ID, item[0] == LAST_ID))
            with lock:
                keep_last(table)
        return items

    def values(self) -> list[Any]:
        table: Any = self._table()
        values = [*dict.values(table)]
        return values if len(values) < 2 else [value for _, value in self.items()]


@stored
def table_with_reader() -> Table:
    """An empty table with a `_Reader`, into which a pickle or a copy then puts the entries."""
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
