"""Putting a tap into a module's hook tables, taking it out, and pausing it.

A tap's place in the tables decides which value it sees. From the first to run to the last:

    FIRST_ID    tools that edit, so that every hook sees the edited value
    any id      users' hooks, and tools that watch, in the order of registration
    LAST_ID     tools that take gradients, so that a value and its gradient are of one tensor
    WATCH_ID    the gradient engine
"""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

from hookkit._backward import GradientHook
from hookkit._context.recomputation import (
    RecomputedHook,
    has_notes,
    note_arrival,
    note_departure,
)
from hookkit._entries.adapters import PreAdapter
from hookkit._entries.around import AroundEntry, notice_late_hook
from hookkit._entries.handles import Handle, remove_hook
from hookkit._entries.pauses import move_before
from hookkit._entries.tables import (
    AROUND_ID,
    FIRST_ID,
    LAST_ID,
    WATCH_ID,
    Table,
    Tables,
    new_id,
    tables_of,
)
from hookkit._entries.temporary import remove_from_copies, users_hook
from hookkit._register import add_around_hook, add_gradient_hook, free_id, open_tables, temporary_id
from hookkit._torch import dynamo
from hookkit._torch.parallel import converts_for_parallelism
from hookkit._torch.tables import lock
from hookkit.tools._runtime.hooks import AfterCall, AroundCall, BeforeCall, OnGradients, ToolHook
from hookkit.tools._runtime.tool import Tap

_rank = attrgetter("tool.rank")


def attach(tap: Tap, *, in_old_place: bool = False) -> None:
    """Put a tap on its module.

    Each step first notes how it is undone, so that Ctrl-C at any line leaves nothing behind.
    """
    module = tap.module
    tables = open_tables(module)
    _join_pair(tap, tables, tap.earlier if in_old_place else None)
    for kind in tap.gradients:
        hook = OnGradients(tables, free_id(tables), [], (tap,))
        hook.kind = kind
        tap.undo.append(partial(_remove, hook))
        add_gradient_hook(tables, hook.key, GradientHook(hook, kind))
        notice_late_hook(module, tables, hook.key)
        if in_old_place and (watch := tables.group(WATCH_ID)) is not None:
            later = [key for key in watch.by_id if key not in {hook.key, *tap.earlier}]
            move_before(watch.by_id, hook.key, later)
            watch.changed()
    if tap.around is not None:
        around = AroundCall(tables, free_id(tables), [], (tap,))
        entry = AroundEntry(around)
        entry.is_innermost = tap.around == "innermost"
        tap.undo.append(partial(_remove, around))
        add_around_hook(module, tables, around.key, entry, prepend=True)
    if tap.inside is not None:
        tap.inside(tap)


def _join_pair(tap: Tap, tables: Tables, earlier: set[int] | None) -> None:
    """Add the tap to a pre-hook and a forward hook, which other tools may have put there.

    `earlier` has the ids that stood before the tap, if it is coming back from a pause.
    """
    edits, is_long = tap.tool.edits, tap.inputs or tap.gives_inputs or tap.gives_positions
    if edits or tap.gradients:
        key, earlier, is_long = FIRST_ID if edits else LAST_ID, None, True
    elif earlier is None and tables.forward:
        key = _shareable_id(tables, is_long)
    else:
        key = temporary_id(tables)
    after = tables.forward.get(key)
    if type(after) is AfterCall:
        tap.undo.append(partial(_leave_pair, tap, after))
        at = bisect(after.taps, tap.tool.rank, key=_rank)
        after.taps = after.before.taps = (*after.taps[:at], tap, *after.taps[at:])
    else:
        if after is not None:
            after()  # a `LeftoverHook`, in a copy that was made inside a block
        after = AfterCall(tables, key, [], (tap,))
        after.before = pre = BeforeCall(tables, key, after.copies, after.taps)
        tap.undo.append(partial(_leave_pair, tap, after))
        tables.add(
            key, _adapted(pre) if is_long else pre, after, pre_kwargs=is_long, forward_always=True
        )
    if earlier is not None:
        before = {key, FIRST_ID, AROUND_ID, *earlier}
        for table in tables.pre, tables.forward:
            move_before(table, key, [other for other in table if other not in before])
    if edits:
        _move_first(tables.pre)
        _move_first(tables.forward)
    if tap.tool.may_be_compiled:
        notice_late_hook(tap.module, tables, key)


def _adapted(before: BeforeCall) -> PreAdapter:
    adapter = PreAdapter(before, merges=False)
    adapter.is_ours = True
    return adapter


def _shareable_id(tables: Tables, is_long: bool) -> int:
    """The id of a pair of tools' hooks that no other hook follows, or else a new id."""
    key = _last_id(tables.forward)
    is_last = key == _last_id(tables.pre) and type(tables.forward.get(key)) is AfterCall
    return key if is_last and (key in tables.pre_kwargs or not is_long) else temporary_id(tables)


def _last_id(table: Table) -> int:
    ids = [key for key in [*table] if key not in (FIRST_ID, LAST_ID, AROUND_ID, WATCH_ID)]
    return ids[-1] if ids else -1


def _move_first(table: Table) -> None:
    """Edits come first, so that captures and transformers' `hidden_states` see the edited value.

    Only tensor parallelism comes before: its hooks are what makes the module's value.
    """
    entries = [*table.items()]
    earlier = [key for key, hook in entries if key == AROUND_ID or converts_for_parallelism(hook)]
    if [key for key, _ in entries[: len(earlier) + 1]] != [*earlier, FIRST_ID]:
        for key in FIRST_ID, *reversed(earlier):
            table.move_to_end(key, last=False)


def _leave_pair(tap: Tap, after: AfterCall) -> None:
    at = bisect_left(after.taps, tap.tool.rank, key=_rank)
    if after.taps[at : at + 1] == (tap,):  # unless Ctrl-C struck before it had joined
        after.taps = after.before.taps = after.taps[:at] + after.taps[at + 1 :]
    if not after.taps:
        if after.tables.forward.get(after.key, after) is after:  # the id may be another's
            remove_hook(after.tables, after.key)
        if after.copies:
            remove_from_copies(after.copies)


def _remove(entry: ToolHook) -> None:
    remove_hook(entry.tables, entry.key)
    remove_from_copies(entry.copies)


def detach(tap: Tap) -> None:
    """Take a tap off its module. A checkpoint in which it ran is told how to put it back."""
    if has_notes():
        note_departure(tap, partial(_Reinstaller, tap))
    while tap.undo:
        tap.undo[-1]()
        tap.undo.pop()
    if tap.is_removed:
        tap.traced = None


def remove(tap: Tap) -> None:
    """Take a tap off for good."""
    tap.is_removed = True
    detach(tap)


class _Reinstaller:
    """Puts a tap back on its module while a checkpoint recomputes."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap

    def put_back(self) -> RecomputedHook | None:
        if self._tap.undo:
            return None
        self._tap.tool.may_be_compiled = dynamo.is_in_use()
        attach(self._tap)
        dynamo.after_hooks_changed()
        return self._tap

    def take_away(self) -> None:
        detach(self._tap)
        dynamo.after_hooks_changed()


class TapHandle(Handle):
    """Removes or pauses a tool on some modules."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        self.id: int = new_id()
        self._taps = taps

    def remove(self) -> None:
        with lock:
            for tap in self._taps:
                remove(tap)
            dynamo.after_hooks_changed()

    def paused(self) -> AbstractContextManager[None]:
        for tap in self._taps:
            tap.tool.may_miss_calls = True
        return _paused([*self._taps])

    def _description(self) -> str:
        return ", ".join(f"{tap.__name__} on {tap.name!r}" for tap in self._taps)


def paused_tap(tap: Tap) -> AbstractContextManager[None]:
    return _paused([tap])


@contextmanager
def _paused(taps: list[Tap]) -> Iterator[None]:
    paused = []
    try:
        with lock:
            for tap in taps:
                tap.pauses += 1
                paused.append(tap)
                if tap.pauses == 1:
                    tap.earlier = _ids_before(tap)
                    detach(tap)
            dynamo.after_hooks_changed()
        yield
    finally:
        with lock:
            for tap in paused:
                tap.pauses -= 1
                if not (tap.pauses or tap.is_removed or tap.undo):
                    tap.tool.may_be_compiled = dynamo.is_in_use()
                    attach(tap, in_old_place=True)
            note_arrival([tap for tap in paused if tap.undo], paused_tap, is_new=False)


def _ids_before(tap: Tap) -> set[int]:
    """The ids of the hooks that run before the tap, in any of its module's lists."""

    def is_before(item: tuple[int, Any]) -> bool:
        entry = users_hook(getattr(item[1], "users_function", item[1]))
        return not (isinstance(entry, ToolHook) and tap in entry.taps)

    tables = tables_of(tap.module)
    lists = tables.pre, tables.forward, *(group.by_id for group in tables.groups())
    entries = [takewhile(is_before, [*table.items()]) for table in lists]
    return {key for each in entries for key, _ in each}
