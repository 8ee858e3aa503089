"""Taking a hook out for a while, and putting it back in its place.

A paused hook really leaves its table, so torch and other libraries treat the module as they would
without it. Meanwhile an `_Order` remembers where it stood:

    the table  a b c      pause b:  a c      remove a, prepend d:  d c      resume b:  d b c
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hookkit._entries.tables import LAST_ID, WATCH_ID, Table, keep_last
from hookkit._torch.dynamo import after_hooks_changed
from hookkit._torch.tables import lock

PutBack = Callable[[], None]
ListId = tuple[int, object]
"""Stands for one ordered list of hooks: the id of a table, and which of its lists is meant."""


class _Order:
    """The ids in one list of hooks, those of paused ones included."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.pauses = 0

    def update(self, live: Table) -> None:
        """Add the ids that are new in the table `live`, each beside its neighbours there."""
        keys = [key for key in [*live] if key not in (LAST_ID, WATCH_ID)]
        known = [at for at, key in enumerate(keys) if key in self.ids]
        first, last = (known[0], known[-1]) if known else (0, -1)
        for at in range(last - 1, first, -1):
            if keys[at] not in self.ids:
                self.ids.insert(self.ids.index(keys[at + 1]), keys[at])
        self.ids = [*keys[:first], *self.ids, *keys[last + 1 :]]


_orders: dict[ListId, _Order] = {}


def is_any_paused() -> bool:
    return bool(_orders)


def note_prepended(list_id: ListId, key: int) -> None:
    """Note that a new hook goes first. If all others are paused, no neighbour would show that."""
    if (order := _orders.get(list_id)) is not None:
        order.ids = [key, *(other for other in order.ids if other != key)]


def remember_place(list_id: ListId, live: Table, key: int) -> Callable[[Table | None], None]:
    """Note where `key` stands. The result moves it there again, once it is back in a table."""
    order = _orders.setdefault(list_id, _Order())
    order.update(live)
    order.pauses += 1

    def restore(table: Table | None) -> None:
        order.pauses -= 1
        if not order.pauses:
            del _orders[list_id]
        if table is not None and key in table:
            order.update(OrderedDict.fromkeys(other for other in [*table] if other != key))
            move_before(table, key, order.ids[order.ids.index(key) + 1 :])

    return restore


def ids_after(list_id: ListId, live: Table, key: int) -> list[int]:
    """The ids that follow `key`, those of paused hooks included."""
    order = _orders.get(list_id) or _Order()
    order.update(live)
    return order.ids[order.ids.index(key) + 1 :]


def move_before(table: Table, key: int, later: list[int]) -> None:
    """Move the entry `key` so that exactly those of `later` which are in the table follow it."""
    for other in key, *later:
        if other in table:
            table.move_to_end(other)
    keep_last(table)


class Pause:
    """One hook that is out of its table, however many handles have paused it."""

    def __init__(self) -> None:
        self.depth = 0
        self.was_removed = False


_pauses: dict[tuple[int, int], Pause] = {}
_put_backs: dict[Pause, PutBack] = {}


@contextmanager
def paused(home: Table, key: int, take_out: Callable[[Pause], PutBack]) -> Iterator[None]:
    """Pause the hook `key` of the table `home`. Pauses of one hook nest.

    `take_out` runs as the first begins, and the function that it returns runs as the last ends.
    """
    with lock:
        pause = _pauses.get((id(home), key)) or Pause()
        if not pause.depth:
            _put_backs[pause] = take_out(pause)
            _pauses[id(home), key] = pause
            after_hooks_changed()
        pause.depth += 1
    try:
        yield
    finally:
        with lock:
            pause.depth -= 1
            if not pause.depth:
                del _pauses[id(home), key]
                _put_backs.pop(pause)()


def is_paused(home: Any, key: int) -> bool:
    return bool(_pauses) and (id(home), key) in _pauses


def paused_ids(home: Any) -> list[int]:
    return [key for table, key in [*_pauses] if table == id(home)]


def note_removed(home: Any, key: int) -> None:
    """Note that a hook has been removed, so that a pause of it does not put it back."""
    if _pauses and (pause := _pauses.get((id(home), key))) is not None:
        pause.was_removed = True
