"""Making a checkpoint recompute with the hooks and tools that its first run had, and no others.

    with hook:                        the region notes that the hook ran in it
        y = checkpoint(block, x)
    other = register(...)             the hook's removal left the region a way to put it back
    y.backward()                      it is back while the region runs again, and `other` sits out

Each hook, and each tool's presence on one module, is a `Guest`. It asks `takes_part` as a call
begins. A guest that was put back is really in torch's tables, as compiled code needs it to be, and
so it is also that answer which hides it from other callers meanwhile.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn, Protocol
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import is_inference_mode_enabled
from torch.compiler import is_dynamo_compiling

from hookkit._entries.tables import HookGroup, lock
from hookkit._errors import HookError, describe, name_of
from hookkit._torch import dynamo, frames
from hookkit._torch.checkpoints import (
    Recomputation,
    enclosing_recomputations,
    in_torch_recomputation,
    saved_tensor_hooks,
    waiting_recomputations,
)
from hookkit._torch.dynamo import eager_unless_inlined, read_at_each_run
from hookkit._torch.engine import after_backward_pass, backward_pass_id, keeps_graph
from hookkit._torch.tensors import forward_ad_enabled
from hookkit._types import PerCallHook


class Guest:
    """Something of ours that runs in a module's calls."""

    __slots__ = ()

    @property
    def users_function(self) -> object:
        """What the user gave to be run."""
        raise NotImplementedError

    def describe(self, module: object) -> str:
        """What a message calls it."""
        return f"The hook {name_of(self.users_function)} on {describe(module)}"

    def use_copy(self) -> None:
        """It has ended. From here on, run a copy of the user's function."""

    def has_caller(self) -> bool:
        """Whether it serves the code that is running now."""
        function = self.users_function
        return not isinstance(function, PerCallHook) or function.has_caller()

    @property
    @eager_unless_inlined
    def runs_now(self) -> bool:
        """A table entry asks this. Outside checkpoints, a local hook looks at the caller itself."""
        return not may_repeat() or self._only_serves_others() or takes_part(self)

    def _only_serves_others(self) -> bool:
        """Whether this entry is for a group of hooks or for tools, which ask for themselves."""
        function = self.users_function
        if isinstance(function, PerCallHook):
            return not function.is_users
        return isinstance(getattr(function, "__self__", None), HookGroup)


class _InGraphs(Guest):
    """Stands for all the hooks and edits in compiled graphs, which cannot say who they are."""


IN_GRAPHS = _InGraphs()


def runs_now(guest: Guest) -> bool:
    """`guest.runs_now`, also from traced code."""
    answer: bool = read_at_each_run(guest, "runs_now") if is_dynamo_compiling() else guest.runs_now
    return answer


class WayBack(Protocol):
    """How a guest that has left returns for a while."""

    def put_back(self) -> Guest | None:
        """Gives what is now in the tables, or `None` if the guest was there again anyway."""

    def take_away(self) -> None: ...


class Checkpoint:
    """What we know of one checkpointed region."""

    def __init__(self, *, is_reentrant: bool) -> None:
        self.is_reentrant = is_reentrant
        self.moment = next(_clock)
        self.notes: WeakKeyDictionary[Guest, list[Any] | None] = WeakKeyDictionary()
        """The guests that it met: `None` for one that sat out. A tool adds a note for each call."""
        self.own: WeakSet[Guest] = WeakSet()
        """Those that the region's own code made. It makes them again, so we do not."""
        self.ways_back: dict[Guest, WayBack] = {}
        self.changes: WeakKeyDictionary[Guest, list[Any]] = WeakKeyDictionary()
        """What each run of a user's function changed, for `_repeat_check`."""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Around each recomputation."""
        outer = _thread.repeat
        with ExitStack() as stack:
            # The last to leave comes back first, and so each finds the neighbours that it had.
            for guest, way_back in reversed([*self.ways_back.items()]):
                if (present := stack.enter_context(_borrowing(guest, way_back))) is not None:
                    self.notes.setdefault(present, self.notes.get(guest))
            repeat = _Repeat(self)
            for guest, arrival in [] if self.is_reentrant else self._latecomers():
                if arrival.is_waiting_for_us():
                    stack.enter_context(arrival.paused(guest))
                else:
                    repeat.in_the_way.add(guest)
            try:
                _thread.repeat = repeat
                yield
            finally:
                _thread.repeat = outer
        # A hook may hold outputs, which hold this region, in a cycle that Python cannot collect.
        if self.is_reentrant and not keeps_graph():
            self.ways_back.clear()

    def _latecomers(self) -> list[tuple[Guest, _Arrival]]:
        with lock:
            late = [(g, at) for g, at in [*_arrivals.items()] if at.moment > self.moment]
        return [(guest, at) for guest, at in late if not (guest in self.notes or guest in self.own)]


Pausing = Callable[[Any], AbstractContextManager[None]]
"""Takes one guest out of the tables for a while."""


class _Arrival(NamedTuple):
    """Of a guest that came while compiled regions may have been waiting for their backward pass.

    To sit out is not enough there. Any entry in a module's tables makes Dynamo order a graph's
    inputs differently, and the tensors that it saves with them. So the guest must leave.
    """

    moment: int
    thread: threading.Thread
    paused: Pausing

    def is_waiting_for_us(self) -> bool:
        """Whether the thread that brought the guest is not relying on it meanwhile."""
        is_device = not any(f.f_globals is vars(torch.autograd.graph) for f in frames())
        return is_device or self.thread is threading.current_thread() or not self.thread.is_alive()


class _Repeat:
    """One recomputation that is under way."""

    def __init__(self, region: Checkpoint) -> None:
        self.region = region
        self.calls: Counter[Guest] = Counter()
        self.checks: Counter[Guest] = Counter()
        self.in_the_way: set[Guest] = set()
        """Latecomers that could not be asked to leave."""


class _Thread(threading.local):
    repeat: _Repeat | None = None


_thread = _Thread()
_clock = itertools.count()
_arrivals: WeakKeyDictionary[Guest, _Arrival] = WeakKeyDictionary()
_regions_of: WeakKeyDictionary[Guest, WeakSet[Checkpoint]] = WeakKeyDictionary()
_borrowed: Counter[Guest] = Counter()
"""The guests that are back, each for so many recomputations."""
_stand_ins: dict[Guest, Guest] = {}
"""What is in the tables for each guest that is back. That is mostly the guest itself."""


def may_repeat() -> object:
    """A quick test for a checkpoint or a recomputation. If it is false, `takes_part` is needless.

    A non-reentrant one has hooks for saved tensors. A reentrant one is an autograd `Function`,
    which turns forward-mode AD off. So does inference mode, under which we take it for none.
    """
    return (
        _borrowed
        or saved_tensor_hooks() is not None
        or backward_pass_id() != -1
        or not (forward_ad_enabled() or is_inference_mode_enabled())
    )


def has_notes() -> bool:
    """Whether any region has noted a guest that still exists."""
    return bool(_regions_of)


def is_repeating() -> bool:
    """Whether this thread is recomputing a region in which guests ran."""
    return _thread.repeat is not None


def takes_part(guest: Guest) -> bool:
    """Whether `guest` runs in the call that begins now. Any region around the call notes it."""
    repeat = _thread.repeat
    if repeat is not None and guest in repeat.region.notes:
        answer = repeat.region.notes[guest] is not None
    elif repeat is not None and guest not in repeat.region.own:
        answer = _is_never_noted() and _has_caller(guest)
        if guest in repeat.in_the_way and dynamo.is_in_compiled_call(Recomputation.__call__):
            after_backward_pass(_refuse_latecomer)
    elif repeat is None and backward_pass_id() != -1 and in_torch_recomputation():
        answer = _is_never_noted() and _has_caller(guest)  # no guest ran in this region
    else:
        answer = _has_caller(guest)
    # To compiled code it matters that a guest is there, even if it sits out.
    for region in _regions_around(guest) if answer or dynamo.is_in_use() else ():
        if region.notes.get(guest) is None:
            region.notes[guest] = [] if answer else None
            with lock:
                _regions_of.setdefault(guest, WeakSet()).add(region)
    return answer


def _refuse_latecomer() -> NoReturn:
    raise HookError(
        "Another thread added a hook or tool to a compiled module between a checkpoint's forward "
        "pass and its recomputation, which then saved other tensors. The gradients are wrong. Add "
        "it before the forward pass or after the backward pass."
    )


def _is_never_noted() -> bool:
    """Under inference mode a reentrant region cannot be told cheaply, so such calls are as new."""
    return is_inference_mode_enabled() and saved_tensor_hooks() is None


def _has_caller(guest: Guest) -> bool:
    return guest not in _borrowed and guest.has_caller()


def _region_of(recomputation: Recomputation) -> Checkpoint:
    if Checkpoint not in recomputation.contexts:
        recomputation.contexts[Checkpoint] = Checkpoint(is_reentrant=recomputation.is_reentrant)
    region: Any = recomputation.contexts[Checkpoint]
    return region  # type: ignore[no-any-return]


def _regions_around(guest: Guest | None) -> list[Checkpoint]:
    found = [_region_of(r) for r in enclosing_recomputations() if isinstance(r, Recomputation)]
    return [region for region in found if guest is None or guest not in region.own]


def note_call(guest: Guest, note: object) -> None:
    """Leave `note` for each recomputation of this call."""
    for region in _regions_around(guest):
        region.notes[guest] = notes = region.notes.get(guest) or []
        notes.append(note)


def next_note(guest: Guest) -> Any:
    """The note of the call that is now being repeated, or `None`."""
    repeat = _thread.repeat
    notes = [] if repeat is None else repeat.region.notes.get(guest) or []
    if repeat is None or repeat.calls[guest] >= len(notes):
        return None
    repeat.calls[guest] += 1
    return notes[repeat.calls[guest] - 1]


def is_checked(guest: Guest) -> bool:
    """Whether the call under way is a recomputation, or may get one."""
    if not may_repeat() or _is_never_noted():
        return False
    return _thread.repeat is not None or bool(_regions_around(guest))


def exchange_changes(guest: Guest, changes: Any) -> Any:
    """Note what a function has changed. In a recomputation, gives what it changed at first."""
    if _is_never_noted():
        return None
    for region in _regions_around(guest):
        region.changes.setdefault(guest, []).append(changes)
    if (repeat := _thread.repeat) is None:
        return None
    first, number = repeat.region.changes.get(guest, ()), repeat.checks[guest]
    repeat.checks[guest] += 1
    return first[number] if number < len(first) else None


def has_changed_a_value(guest: Guest) -> bool:
    """Whether it did so in a region that may yet be recomputed."""
    regions = [*_regions_of.get(guest, ())]
    return any(any(r.changes.get(guest) or r.changes.get(IN_GRAPHS, ())) for r in regions)


def copy_of(function: Any) -> Any:
    """A function that goes on reading what this one's outer variables hold now.

        for k in 1, 3:
            with patch(block, "", lambda h: h + k):
                losses.append(checkpoint(block, x).sum())
        sum(losses).backward()

    Both lambdas read the one variable `k`, which is 3 by the time of backward. Each copy has a `k`
    of its own. It has only the globals that it names, as the others would keep old graphs alive.
    """
    if isinstance(function, PerCallHook) and function.is_users:  # it is from inside `local()`
        local: Any = function
        local.hook = copy_of(local.hook)
    if type(function) is partial:
        return partial(copy_of(function.func), *function.args, **function.keywords)
    if type(function) is MethodType:
        return MethodType(copy_of(function.__func__), function.__self__)
    if type(function) is not FunctionType:
        return function
    code, scope = function.__code__, function.__globals__
    names = {"__builtins__", "__name__", "__package__", *_names_in(code)} & scope.keys()
    cells = tuple(CellType() for _ in code.co_freevars)
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value
            cell.cell_contents = original.cell_contents
    own_scope = {name: scope[name] for name in names}
    copy = FunctionType(code, own_scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy


def _names_in(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def note_arrival(guests: Sequence[Guest], paused: Pausing, *, is_new: bool = True) -> None:
    """Guests have been made, perhaps by a checkpointed function, or have come back from a pause."""
    if is_new and may_repeat():
        repeat = _thread.repeat
        for region in (*_regions_around(None), *([] if repeat is None else [repeat.region])):
            region.own.update(guests)
    if dynamo.is_in_use() and [*map(_region_of, waiting_recomputations())]:
        arrival = _Arrival(next(_clock), threading.current_thread(), paused)
        _arrivals.update(dict.fromkeys(guests, arrival))


def note_departure(guest: object, way_back: Callable[[], WayBack], *, for_all: bool = True) -> None:
    """A guest is about to be removed or paused. Without `for_all`, reentrant regions let it go."""
    if isinstance(guest, Guest) and (regions := _regions_of.get(guest)):
        way = way_back()
        for region in [*regions]:
            if for_all or not region.is_reentrant:
                region.ways_back.pop(guest, None)
                region.ways_back[guest] = way


@contextmanager
def _borrowing(guest: Guest, way_back: WayBack) -> Iterator[Guest | None]:
    """Several devices may recompute at once, so the last one to finish takes the guest away."""
    with lock:
        if (present := _stand_ins.get(guest) or way_back.put_back()) is not None:
            _stand_ins[guest] = present
            _borrowed[present] += 1
    try:
        yield present
    finally:
        with lock:
            if present is not None and _borrowed[present] > 1:
                _borrowed[present] -= 1
            elif present is not None:
                way_back.take_away()
                del _borrowed[present], _stand_ins[guest]


def insist_on(who: str, is_present: Callable[[], bool]) -> None:
    """A guest has changed a value. Refuse a backward pass that may repeat the call without it.

    An autograd `Function` that calls modules may run them again in a way that we cannot join.
    """
    for node in enclosing_recomputations():
        if not isinstance(node, Recomputation):
            node.register_prehook(partial(_insist, name_of(node), who, is_present))


def _insist(node: str, who: str, is_present: Callable[[], bool], _: object) -> None:
    if not is_present():
        raise HookError(
            f"{node} may run a module again, but {who} has ended, so gradients would be wrong. "
            "Run backward inside the block, or use torch.utils.checkpoint."
        )


def insist_on_entry(entry: Guest, table: Mapping[int, object]) -> None:
    """The same for a hook, which must still be in `table`."""
    if not is_dynamo_compiling() and not forward_ad_enabled():  # as it is inside a `Function`
        who = f"the hook {name_of(entry.users_function)}"
        insist_on(who, partial(_holds, ref(table), ref(entry)))


def _holds(table: ref[Any], entry: ref[Guest]) -> bool:
    return any(each is entry() for each in [*(table() or {}).values()])
