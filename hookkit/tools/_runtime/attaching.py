"""Putting taps on modules.

Tools that stand next to each other in a module's hook tables share one pair of entries, a station.
So requests that come and go on other threads seldom change the tables, and a compiled model runs
the same graph for each: the graph depends only on the taps that serve its own caller.

    edits          other hooks and tools that watch          tools that take gradients     the watch
    FIRST_ID       in the order of registration              LAST_ID                       WATCH_ID
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from hookkit._context.recomputation import (
    Guest,
    has_notes,
    may_repeat,
    note_arrival,
    note_departure,
    takes_part,
)
from hookkit._entries import adapters as _adapters
from hookkit._entries.adapters import (
    PreAdapter,
    Spent,
    TemporaryHook,
    remove_from_copies,
    users_hook,
)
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
    lock,
    new_id,
    tables_of,
)
from hookkit._register import add_around_hook, add_gradient_hook, free_id, open_tables, temporary_id
from hookkit._torch import dynamo
from hookkit._torch.parallel import converts_for_parallelism
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._runtime.account import Tap
from hookkit.tools._runtime.tool import inside
from hookkit.tools._runtime.traced import Channel

if TYPE_CHECKING:
    from hookkit._backward import Kind
    from hookkit.tools._runtime.requests import Request

_rank = attrgetter("account.rank")


class _Entry(TemporaryHook):
    """An entry for some taps, which are replaced as a whole: other threads may be reading them."""

    __slots__ = ("taps",)
    taps: tuple[Tap, ...]

    def __init__(
        self, tables: Tables, key: int, copies: list[weakref.ref[Spent]], taps: tuple[Tap, ...]
    ) -> None:
        self.taps, self.tables, self.key, self.copies = taps, tables, key, copies

    @property
    def __name__(self) -> str:
        return "+".join(tap.__name__ for tap in self.taps)

    def listed(self) -> list[tuple[Any, Handle]]:
        shown = [tap for tap in self.taps if tap.target.is_selected]
        return [(tap, TapHandle([tap])) for tap in shown]

    def dismiss(self) -> None:
        for tap in self.taps:
            remove(tap)
            tap.account.tool.on_dismissal(tap.target.name)

    def likeness(self) -> object:
        return {tap.account.tool.likeness() for tap in self.taps}

    @property
    @dynamo.eager_unless_inlined
    def channels(self) -> tuple[Channel, ...]:
        """Of the taps that serve the call that begins now."""
        return tuple([Channel.of(tap) for tap in self.taps if tap.serves()])

    def traced_channels(self, module: nn.Module) -> tuple[Channel, ...]:
        dynamo.note_hooked_trace(module)
        channels: tuple[Channel, ...] = dynamo.read_at_each_run(self, "channels")
        return channels


class _Before(_Entry):
    """It has the short form, which needs no adapter, if no tap of its station wants arguments."""

    __slots__ = ()

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        result = None
        if is_dynamo_compiling():
            for channel in self.traced_channels(module):
                if (new := channel.trace_inputs(args, kwargs or {})) is not None:
                    args, kwargs = result = new
            return result
        frame: Any = sys._getframe(1)
        while frame.f_globals is _ADAPTERS:
            frame = frame.f_back
        arguments, in_region = None if kwargs is None else (args, kwargs), may_repeat()
        for tap in self.taps:
            if takes_part(tap) if in_region else tap.has_caller():
                arguments = tap.open(module, arguments, frame, in_region) or arguments
        return arguments


_ADAPTERS = vars(_adapters)


class _After(_Entry):
    __slots__ = ("before",)
    before: _Before

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, output: Any) -> Any:
        result = None
        if is_dynamo_compiling():
            for channel in self.traced_channels(module):
                if (new := channel.trace_output(output)) is not None:
                    output = result = new
            return result
        for tap in self.taps:
            if (new := tap.close(output, sys._getframe(1))) is not None:
                output = result = new
        return result


class _OnGradients(_Entry):
    __slots__ = ("kind",)
    kind: Kind

    def __call__(self, *_: object) -> None:
        raise NotImplementedError  # `for_call` gives what runs

    def for_call(self, module: nn.Module) -> AnyHook | None:
        [tap] = self.taps
        call = tap.current()
        return None if call is None else tap.account.tool.gradient_hook(call, self.kind)

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        channels = self.traced_channels(module)
        return channels[0].trace_gradient_hook(self.kind) if channels else None


class _Around(_Entry):
    __slots__ = ()

    def __call__(self, *_: object) -> None:
        raise NotImplementedError  # `for_call` gives what runs

    def for_call(self, module: nn.Module) -> AnyHook | None:
        [tap] = self.taps
        call = tap.current()
        return None if call is None else _AroundCall(tap.account.tool.around, call)

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        channels = self.traced_channels(module)
        if channels and not channels[0].is_traceable:
            dynamo.break_graph("hookkit runs this tool, with these options, as plain Python")
        return _AroundCall(channels[0].tool.around, channels[0].call) if channels else None


class _AroundCall:
    may_return_none = True

    def __init__(self, around: Callable[..., Any], call: object) -> None:
        self.around, self.call = around, call

    @dynamo.inline_only
    def __call__(self, module: nn.Module, forward: AnyHook, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.call, forward, args, kwargs)


def attach(tap: Tap, *, in_old_place: bool = False) -> None:
    """Each step first notes how it is undone, so that Ctrl-C at any line leaves nothing behind."""
    target, module = tap.target, tap.target.module
    tables = open_tables(module)
    _join_station(tap, tables, tap.earlier if in_old_place else None)
    for kind in target.gradients:
        from hookkit._backward import GradientHook  # large, and many programs never need it

        hook = _OnGradients(tables, free_id(tables), [], (tap,))
        hook.kind = kind
        tap.detach.append(partial(_remove, hook))
        add_gradient_hook(tables, hook.key, GradientHook(hook, kind))
        notice_late_hook(module, tables, hook.key)
        if in_old_place and (watch := tables.group(WATCH_ID)) is not None:
            later = [key for key in watch.by_id if key not in {hook.key, *tap.earlier}]
            move_before(watch.by_id, hook.key, later)
            watch.changed()
    if target.around is not None:
        around = _Around(tables, free_id(tables), [], (tap,))
        entry = AroundEntry(around)
        entry.is_innermost = target.around == "innermost"
        tap.detach.append(partial(_remove, around))
        add_around_hook(module, tables, around.key, entry, prepend=True)
    if target.inside:
        account, requests = tap.account, partial(_requests, tap)
        client = inside().Client(tap.__name__, target.name, account.rank, requests, account.notes)
        inside().follow(module, client, tap.detach)


def _requests(tap: Tap) -> Sequence[Request]:
    call = tap.current()
    return () if call is None else tap.account.tool.requests(call)


def _join_station(tap: Tap, tables: Tables, earlier: set[int] | None) -> None:
    """`earlier` has the ids that stood before the tap, if it is coming back from a pause."""
    edits, is_long = tap.account.tool.edits, tap.wants_arguments
    if edits or tap.target.gradients:
        key, earlier, is_long = FIRST_ID if edits else LAST_ID, None, True
    elif earlier is None and tables.forward:
        key = _shareable_id(tables, is_long)
    else:
        key = temporary_id(tables)
    after = tables.forward.get(key)
    if type(after) is _After:
        tap.detach.append(partial(_leave_station, tap, after))
        after.taps = after.before.taps = tuple(sorted([*after.taps, tap], key=_rank))
    else:
        if after is not None:
            after()  # a `Spent`, in a copy that was made inside a block
        after = _After(tables, key, [], (tap,))
        after.before = pre = _Before(tables, key, after.copies, after.taps)
        tap.detach.append(partial(_leave_station, tap, after))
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
    if tap.account.may_be_compiled:
        notice_late_hook(tap.target.module, tables, key)


def _adapted(before: _Before) -> PreAdapter:
    adapter = PreAdapter(before, merges=False)
    adapter.is_ours = True
    return adapter


def _shareable_id(tables: Tables, is_long: bool) -> int:
    """That of a station with no hook behind it, or else a new one."""
    key = _last_id(tables.forward)
    is_last = key == _last_id(tables.pre) and type(tables.forward.get(key)) is _After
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


def _leave_station(tap: Tap, after: _After) -> None:
    others = () if after.taps == (tap,) else tuple([each for each in after.taps if each is not tap])
    after.taps = after.before.taps = others
    if not after.taps:
        if after.tables.forward.get(after.key, after) is after:  # the id may be another's
            remove_hook(after.tables, after.key)
        if after.copies:
            remove_from_copies(after.copies)


def _remove(entry: _Entry) -> None:
    remove_hook(entry.tables, entry.key)
    remove_from_copies(entry.copies)


def detach(tap: Tap) -> None:
    if has_notes():
        note_departure(tap, partial(_WayBack, tap))
    while tap.detach:
        tap.detach[-1]()
        tap.detach.pop()
    if tap.is_removed:
        tap.channel = None


def remove(tap: Tap) -> None:
    tap.is_removed = True
    detach(tap)


class _WayBack:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap

    def put_back(self) -> Guest | None:
        if self._tap.detach:
            return None
        self._tap.account.may_be_compiled = dynamo.is_in_use()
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
            tap.account.was_paused = True
        return _paused([*self._taps])

    def _description(self) -> str:
        return ", ".join(f"{tap.__name__} on {tap.target.name!r}" for tap in self._taps)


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
                if not (tap.pauses or tap.is_removed or tap.detach):
                    tap.account.may_be_compiled = dynamo.is_in_use()
                    attach(tap, in_old_place=True)
            note_arrival([tap for tap in paused if tap.detach], paused_tap, is_new=False)


def _ids_before(tap: Tap) -> set[int]:
    def is_before(item: tuple[int, Any]) -> bool:
        entry = users_hook(getattr(item[1], "users_function", item[1]))
        return not (isinstance(entry, _Entry) and tap in entry.taps)

    tables = tables_of(tap.target.module)
    lists = tables.pre, tables.forward, *(group.by_id for group in tables.groups())
    entries = [takewhile(is_before, [*table.items()]) for table in lists]
    return {key for each in entries for key, _ in each}
