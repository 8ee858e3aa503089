"""The handles that remove and pause hooks."""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import Self

from hookkit._context.callers import Local
from hookkit._context.recomputation import (
    RecomputedHook,
    has_changed_a_value,
    has_notes,
    note_arrival,
    note_departure,
)
from hookkit._entries import pauses
from hookkit._entries.around import notice_late_hook
from hookkit._entries.pauses import Pause, PutBack, ids_after, move_before, remember_place
from hookkit._entries.tables import WATCH_ID, HookGroup, Table, Tables, new_id, retire_id
from hookkit._errors import UsageError, describe, name_of, run_checks_after_removal
from hookkit._stored import stored
from hookkit._torch.dynamo import after_hooks_changed, is_in_use
from hookkit._torch.tables import lock


class Handle(RemovableHandle):
    """Removes a hook, by `remove()` or at the end of a `with` block, or pauses it.

    Dropping a handle leaves its hook in place. A handle does not keep the module alive, and one
    that is copied or pickled together with its module removes the copy's hook.

    Attributes:
        id: The hook's id, which is never reused.
    """

    id: int
    _local: Local | None = None
    """The `local()` that would otherwise remove the hook at its end."""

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
            remove_hook(self._live_tables(), self.id, self._module)
            after_hooks_changed()
        if self._local is not None:
            self._local.members.pop(self.id, None)
        run_checks_after_removal()

    def paused(self) -> AbstractContextManager[None]:
        """Within a `with` block, act as if the hook were removed. Then put it back in its place.

        Pauses nest. A pause holds for every thread, and a hook removed during one stays removed.
        """
        tables = self._live_tables()
        return pauses.paused(tables.pre, self.id, partial(self._take_out, tables))

    def _take_out(self, tables: Tables, pause: Pause) -> PutBack:
        """Take the hook out of its table for a pause, and give the function that puts it back."""
        key = self.id
        group = next((group for group in tables.groups() if key in group.by_id), None)
        put_back = _entries_of(tables, key) if group is None else _member_of(tables, group, key)
        _leave_reinstaller(tables, key, self._module)
        tables.remove(key)

        def resume() -> None:
            module = self._module() if self._module else None
            if put_back(not pause.was_removed) and module is not None:
                notice_late_hook(module, tables, key)
                if isinstance(entry := entry_of(tables, key), RecomputedHook):
                    note_arrival([entry], lambda _: self.paused(), is_new=False)

        return resume

    def _live_tables(self) -> Tables:
        """The module's tables. If the module is gone, empty ones, so that removal does nothing."""
        tables = [reference() for reference in self._tables]
        return Tables._make([OrderedDict() if table is None else table for table in tables])

    def __enter__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Handle of {self._description()}>"

    def _description(self) -> str:
        tables = self._live_tables()
        if (entry := entry_of(tables, self.id)) is None:
            return f"a {'paused' if pauses.is_paused(tables.pre, self.id) else 'removed'} hook"
        module = self._module() if self._module else None
        place = "" if module is None else f" on {describe(module)}"
        return f"the hook {name_of(getattr(entry, 'users_function', entry))}{place}"

    # Pickled modules hold this state, so it stays as it is.
    def __getstate__(self) -> tuple[Any, ...]:
        return self.id, tuple(self._live_tables()), self._home

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        key, tables, home = state
        retire_id(key)
        Handle.__init__(self, key, Tables._make(tables), home)


ModuleRef = Callable[[], nn.Module | None] | None


def remove_hook(tables: Tables, key: int, module: ModuleRef = None) -> None:
    """Remove a hook for good, also if it is paused."""
    pauses.note_removed(tables.pre, key)
    if has_notes():
        entry = entry_of(tables, key)
        if isinstance(entry, RecomputedHook) and has_changed_a_value(entry):
            entry.use_copy()
        _leave_reinstaller(tables, key, module)
    tables.remove(key)


def _home_of(tables: Tables, key: int) -> tuple[Table, HookGroup[Any] | None]:
    """The ordered dict that holds the hook `key`, and the group that owns it, if one does."""
    for group in tables.groups():
        if key in group.by_id:
            return group.by_id, group
    return (tables.pre if key in tables.pre else tables.forward), None


def entry_of(tables: Tables, key: int) -> Any:
    """What stands for the hook `key` in its table or group, or `None` if it is not there."""
    return _home_of(tables, key)[0].get(key)


def _leave_reinstaller(tables: Tables, key: int, module: ModuleRef) -> None:
    """Before a hook is taken out, tell the checkpoints in which it ran how to put it back."""
    if has_notes():
        table, group = _home_of(tables, key)
        # A gradient hook is needed only for compiled code to save the same tensors, and in a
        # reentrant region it would even run.
        is_for_gradients = group is not None and group.key == WATCH_ID
        if is_in_use() or not is_for_gradients:
            reinstaller = partial(_Reinstaller, tables, key, module)
            note_departure(table.get(key), reinstaller, for_all=not is_for_gradients)


class _Reinstaller:
    """Puts a removed or paused hook back in its old place, while a checkpoint recomputes."""

    def __init__(self, tables: Tables, key: int, module: ModuleRef) -> None:
        self._tables, self._key, self._module = tables, key, module
        table, group = _home_of(tables, key)
        list_id = (id(table), None) if group is None else (id(tables.pre), group.key)
        self._later = ids_after(list_id, table, key)
        self._group, self._entry = group, table[key]
        if group is None:
            self._add = _entries_adder(tables, key)
        elif group.key == WATCH_ID:  # graphs hold the hook itself, to which it must stay removed
            self._entry = copy.copy(self._entry)

    def put_back(self) -> RecomputedHook | None:
        tables, key = self._tables, self._key
        if key in _home_of(tables, key)[0]:
            return None
        if self._group is None:
            self._add()
        else:
            group = tables.group(self._group.key) or self._group
            is_watch = group.key == WATCH_ID
            group.add(key, copy.copy(self._entry) if is_watch else self._entry, prepend=False)
            group.install(tables)
        table, holder = _home_of(tables, key)
        move_before(table, key, self._later)
        if holder is not None:
            holder.changed()
        if (module := self._module() if self._module else None) is not None:
            notice_late_hook(module, tables, key)
        after_hooks_changed()
        entry: RecomputedHook = table[key]
        return entry

    def take_away(self) -> None:
        _leave_reinstaller(self._tables, self._key, self._module)
        self._tables.remove(self._key)
        after_hooks_changed()


def _entries_adder(tables: Tables, key: int) -> Callable[[], None]:
    """A function that adds the entries with this id again, with the flags that they have now."""
    flags = {name: key in getattr(tables, name) for name in Tables._fields if "_" in name}
    return partial(tables.add, key, tables.pre.get(key), tables.forward.get(key), **flags)


def _entries_of(tables: Tables, key: int) -> Callable[[bool], bool]:
    """Prepare to pause a pre-hook or forward hook.

    The result ends the pause. It is told whether the hook is still wanted, and says whether it has
    put the hook back.
    """
    add = _entries_adder(tables, key)
    homes = [table for table in (tables.pre, tables.forward) if key in table]
    places = [remember_place((id(table), None), table, key) for table in homes]

    def put_back(wanted: bool) -> bool:
        if wanted:
            add()
        for restore, table in zip(places, homes, strict=True):
            restore(table)
        return wanted and bool(homes)

    return put_back


def _member_of(tables: Tables, group: HookGroup[Any], key: int) -> Callable[[bool], bool]:
    """`_entries_of` for an around, backward or grad hook, which stands in a group.

    When the pause ends the module may have a new group, or none, since an empty group is removed.
    """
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


@stored
class TorchHandle(Handle):
    """Our handle for a hook that torch registered in `table`, with its flags in `flags`."""

    def __init__(self, id: int, table: Table | None, flags: Sequence[Table | None] = ()) -> None:
        self.id = id
        self.hooks_dict_ref = weakref.ref(OrderedDict() if table is None else table)
        self.extra_dict_ref = tuple(weakref.ref(each) for each in flags if each is not None)

    def _description(self) -> str:
        hook = (self.hooks_dict_ref() or {}).get(self.id)
        return "a hook that is not in place" if hook is None else f"the hook {name_of(hook)}"

    def _flags(self) -> list[Table]:
        return [table for each in self.extra_dict_ref if (table := each()) is not None]

    def remove(self) -> None:
        with lock:
            pauses.note_removed(self.hooks_dict_ref(), self.id)
            RemovableHandle.remove(self)
            after_hooks_changed()

    def paused(self) -> AbstractContextManager[None]:
        table = self.hooks_dict_ref()
        if table is None:
            return nullcontext()
        return pauses.paused(table, self.id, partial(self._take_from, table))

    def _take_from(self, table: Table, pause: Pause) -> PutBack:
        """Take the hook out of `table` for a pause, and give the function that puts it back."""
        key = self.id
        if key not in table:
            return lambda: None
        restore, hook = remember_place((id(table), None), table, key), table.pop(key)
        # The user may call torch's own handle during the pause. That clears the hook's flags too,
        # so we set one if there is none, and see afterwards whether it is still there.
        first_flags = self._flags()[:1]
        borrowed = [flags for flags in first_flags if not flags.setdefault(key, False)]

        def resume() -> None:
            is_wanted = not pause.was_removed and all(key in flags for flags in first_flags)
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


@stored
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

    def _description(self) -> str:
        shown = [handle._description() for handle in self._handles[:3]]
        return ", ".join(
            [f"{len(self._handles)} hooks", *shown, *["..."] * (len(self._handles) > 3)]
        )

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
            given.append(as_handle(handle))
        return GroupHandle(given)
    except BaseException:
        GroupHandle(given).remove()
        raise


def as_handle(handle: Any) -> Handle:
    """One of our handles for `handle`, which may be torch's."""
    if isinstance(handle, Handle):
        return handle
    if not isinstance(handle, RemovableHandle):
        raise UsageError(
            f"group takes the handles that register_* functions return, but got {handle!r}."
        )
    if hasattr(handle, "handles"):  # from torch's `register_multi_grad_hook`
        return GroupHandle(map(as_handle, handle.handles))
    return TorchHandle(handle.id, handle.hooks_dict_ref(), [ref() for ref in handle.extra_dict_ref])
