"""The handle that removes a hook."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

from torch.utils.hooks import RemovableHandle
from typing_extensions import Self

from hookkit._tables import Tables, lock, retire_id


class Handle(RemovableHandle):
    """Removes a hook, by `remove()` or at the end of a `with` block.

    Dropping a handle leaves its hook in place. A handle does not keep the module alive, and one
    that is copied or pickled together with its module removes the copy's hook.

    Attributes:
        id: The hook's id, which is never reused.
    """

    id: int

    def __init__(self, id: int, tables: Tables, home: int = 0) -> None:
        # `super().__init__` would draw an id from torch's counter.
        self.id = id
        self._home = home
        self._tables = tuple(map(weakref.ref, tables))
        self.hooks_dict_ref: weakref.ref[Any] = self._tables[home]
        self.extra_dict_ref: tuple[Any, ...] = ()

    def remove(self) -> None:
        """Remove the hook. Safe to call twice, during a call, or after the module is gone."""
        with lock:
            self._live_tables().remove(self.id)

    def _live_tables(self) -> Tables:
        tables = [reference() for reference in self._tables]
        return Tables._make([OrderedDict() if table is None else table for table in tables])

    def __enter__(self) -> Self:
        return self

    # Pickled modules hold this state, so it stays as it is.
    def __getstate__(self) -> tuple[Any, ...]:
        return self.id, tuple(self._live_tables()), self._home

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        key, tables, home = state
        retire_id(key)
        Handle.__init__(self, key, Tables._make(tables), home)
