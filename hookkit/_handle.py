"""The handles that remove and pause hooks."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import Self

from hookkit import _pausing
from hookkit._around import notice_late_hook
from hookkit._errors import UsageError, run_checks_after_removal
from hookkit._pausing import Pause, PutBack, remember_place
from hookkit._tables import HookGroup, Table, Tables, lock, new_id, retire_id
from hookkit._torch.dynamo import after_hooks_changed


class Handle(RemovableHandle):
    """Removes a hook, by `remove()` or at the end of a `with` block, or pauses it.

    Dropping a handle leaves its hook in place. A handle does not keep the module alive, and one
    that is copied or pickled together with its module removes the copy's hook.

    Attributes:
        id: The hook's id, which is never reused.
    """

    id: int

    def __init__(
        self, id: int, tables: Tables, home: int = 0, module: nn.Module | None = None
    ) -> None:
        # `super().__init__` would draw an id from torch's counter.
        self.id = id
        self._home = home
        self._tables = tuple(map(weakref.ref, tables))
        self._module = None if module is None else weakref.ref(module)
        self.hooks_dict_ref: weakref.ref[Any] = self._tables[home]
        self.extra_dict_ref: tuple[Any, ...] = ()

    def remove(self) -> None:
        """Remove the hook. Safe to call twice, during a call, or after the module is gone."""
        with lock:
            remove_hook(self._live_tables(), self.id)
            after_hooks_changed()
        run_checks_after_removal()

    def paused(self) -> AbstractContextManager[None]:
        """Within a `with` block, act as if the hook were removed. Then put it back in its place.

        Pauses nest. A pause holds for every thread, and a hook removed during one stays removed.
        """
        tables = self._live_tables()
        return _pausing.paused(tables.pre, self.id, partial(self._take_out, tables))

    def _take_out(self, tables: Tables, pause: Pause) -> PutBack:
        key = self.id
        group = next((group for group in tables.groups() if key in group.by_id), None)
        put_back = _entries_of(tables, key) if group is None else _member_of(tables, group, key)
        tables.remove(key)

        def resume() -> None:
            module = self._module() if self._module else None
            if put_back(not pause.was_removed) and module is not None:
                notice_late_hook(module, tables, key)

        return resume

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


def remove_hook(tables: Tables, key: int) -> None:
    """Remove a hook for good, also if it is paused."""
    _pausing.note_removed(tables.pre, key)
    tables.remove(key)


def _entries_of(tables: Tables, key: int) -> Callable[[bool], bool]:
    """A function that adds this id's entries again if told to, and says whether it has."""
    pre, forward = tables.pre.get(key), tables.forward.get(key)
    flags = {name: key in getattr(tables, name) for name in Tables._fields if "_" in name}
    homes = [table for table in (tables.pre, tables.forward) if key in table]
    places = [remember_place((id(table), None), table, key) for table in homes]

    def put_back(wanted: bool) -> bool:
        if wanted:
            tables.add(key, pre, forward, **flags)
        for restore, table in zip(places, homes, strict=True):
            restore(table)
        return wanted and bool(homes)

    return put_back


def _member_of(tables: Tables, group: HookGroup[Any], key: int) -> Callable[[bool], bool]:
    """The same for a hook in a group. By then the module may have another group, or none."""
    hook = group.by_id[key]
    function = hook.function  # removal makes the hook forget it
    restore = remember_place((id(tables.pre), group.key), group.by_id, key)

    def put_back(wanted: bool) -> bool:
        current = tables.group(group.key) or group
        if wanted:
            hook.function = function
            current.add(key, hook, prepend=False)
            current.install(tables)
        restore(current.by_id)
        current.changed()
        return wanted

    return put_back


class TorchHandle(Handle):
    """For a hook that torch registered: an entry in one table, and flags in others."""

    def __init__(self, id: int, table: Table | None, flags: Sequence[Table | None] = ()) -> None:
        self.id = id
        self.hooks_dict_ref = weakref.ref(OrderedDict() if table is None else table)
        self.extra_dict_ref = tuple(weakref.ref(each) for each in flags if each is not None)

    def _flags(self) -> list[Table]:
        return [table for each in self.extra_dict_ref if (table := each()) is not None]

    def remove(self) -> None:
        with lock:
            _pausing.note_removed(self.hooks_dict_ref(), self.id)
            RemovableHandle.remove(self)
            after_hooks_changed()

    def paused(self) -> AbstractContextManager[None]:
        table = self.hooks_dict_ref()
        if table is None:
            return nullcontext()
        return _pausing.paused(table, self.id, partial(self._take_from, table))

    def _take_from(self, table: Table, pause: Pause) -> PutBack:
        key = self.id
        if key not in table:
            return lambda: None
        restore, hook = remember_place((id(table), None), table, key), table.pop(key)
        # torch's own handle also clears the flags, so a flag shows whether it was used meanwhile.
        witnesses = self._flags()[:1]
        borrowed = [flags for flags in witnesses if not flags.setdefault(key, False)]

        def resume() -> None:
            is_wanted = not pause.was_removed and all(key in flags for flags in witnesses)
            for flags in borrowed:
                flags.pop(key, None)
            if is_wanted:
                table[key] = hook
            restore(table)

        return resume

    def __getstate__(self) -> tuple[Any, ...]:
        return self.id, self.hooks_dict_ref(), self._flags()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        TorchHandle.__init__(self, *state)


class GroupHandle(Handle):
    """Removes and pauses several hooks together."""

    def __init__(self, handles: Iterable[Handle] = ()) -> None:
        self.id: int = new_id()
        self._handles = list(handles)

    def remove(self) -> None:
        for handle in reversed(self._handles):
            handle.remove()

    def paused(self) -> AbstractContextManager[None]:
        return _all_paused(self._handles)

    def __getstate__(self) -> tuple[Any, ...]:
        return (self._handles,)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        GroupHandle.__init__(self, *state)


@contextmanager
def _all_paused(handles: Sequence[Handle]) -> Iterator[None]:
    with ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle.paused())
        yield


def group(handles: Iterable[RemovableHandle]) -> Handle:
    """One handle that removes and pauses all of `handles`, whether hookkit or torch gave them.

    If the iterable raises, the hooks of the handles that it had given are removed.

    Examples:
        >>> layers = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
        >>> hooks = group(layer.register_forward_hook(print) for layer in layers)
        >>> hooks.remove()
    """
    if not isinstance(handles, Iterable):
        raise UsageError(
            f"group takes an iterable of handles, such as a list, but got {handles!r}."
        )
    given: list[Handle] = []
    try:
        for handle in handles:
            given.append(_as_handle(handle))
        return GroupHandle(given)
    except BaseException:
        GroupHandle(given).remove()
        raise


def _as_handle(handle: Any) -> Handle:
    if isinstance(handle, Handle):
        return handle
    if not isinstance(handle, RemovableHandle):
        raise UsageError(
            f"group takes the handles that register_* functions return, but got {handle!r}."
        )
    if hasattr(handle, "handles"):  # from torch's `register_multi_grad_hook`
        return GroupHandle(map(_as_handle, handle.handles))
    return TorchHandle(handle.id, handle.hooks_dict_ref(), [ref() for ref in handle.extra_dict_ref])
