"""Making a checkpoint recompute with the hooks and tools that its first run had, and no others.

    with hook:                        the region notes that the hook ran in it
        y = checkpoint(block, x)
    other = register(...)             the hook's removal left the region a way to put it back
    y.backward()                      it is back for the recomputation, and `other` is not run

A region is the code that one checkpoint covers. Each of our hooks, and each tool on one module, is
a `RecomputedHook`, and asks `takes_part` as a call begins. In a region's first run that goes by the
caller, and the region notes the answer. In a recomputation it goes by that note.

A hook that is put back really stands in torch's tables again, as compiled code needs it to. So it
is also `takes_part` that hides it from other callers meanwhile.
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
from hookkit._torch.tables import lock
from hookkit._torch.tensors import forward_ad_enabled
from hookkit._types import PerCallHook


class RecomputedHook:
    """A hook, or a tool on one module, that a checkpoint repeats if it ran the first time."""

    __slots__ = ()

    @property
    def users_function(self) -> object:
        """The function that the user registered."""
        raise NotImplementedError

    def describe(self, module: object) -> str:
        """The hook on `module`, as the start of a sentence in an error."""
        return f"The hook {name_of(self.users_function)} on {describe(module)}"

    def use_copy(self) -> None:
        """Swap the user's function for `copy_of` it. This is called as the hook is removed."""

    def has_caller(self) -> bool:
        """Whether it serves the code that is running now."""
        function = self.users_function
        return not isinstance(function, PerCallHook) or function.has_caller()

    @property
    @eager_unless_inlined
    def runs_now(self) -> bool:
        """Whether the hook runs in the call that begins now, as far as checkpoints decide that.

        Outside checkpoints it is always true, and a hook from `local()` looks at its caller itself.
        """
        return not may_repeat() or self._only_serves_others() or takes_part(self)

    def _only_serves_others(self) -> bool:
        """Whether this entry is for a group of hooks or for tools, which ask for themselves."""
        function = self.users_function
        if isinstance(function, PerCallHook):
            return not function.is_users
        return hasattr(type(getattr(function, "__self__", None)), "is_hook_group")


class _InGraphs(RecomputedHook):
    """Stands for all the hooks and edits in compiled graphs, which cannot say who they are."""


IN_GRAPHS = _InGraphs()


def runs_now(hook: RecomputedHook) -> bool:
    """`hook.runs_now`, also from traced code."""
    answer: bool = read_at_each_run(hook, "runs_now") if is_dynamo_compiling() else hook.runs_now
    return answer


class Reinstaller(Protocol):
    """Puts a hook that was removed or paused back on its module, for one recomputation."""

    def put_back(self) -> RecomputedHook | None:
        """Add the hook again, and give its entry. Give `None` if it is on the module anyway."""

    def take_away(self) -> None: ...


class Region:
    """What we have noted of one checkpointed region: which hooks ran in it, and what they did."""

    def __init__(self, *, is_reentrant: bool) -> None:
        self.is_reentrant = is_reentrant
        self.moment = next(_clock)
        self.notes: WeakKeyDictionary[RecomputedHook, list[Any] | None] = WeakKeyDictionary()
        """The hooks that it met, with `None` if one did not run. A tool notes each call here."""
        self.own: WeakSet[RecomputedHook] = WeakSet()
        """The hooks that the region's own code added. It adds them again, so we do not."""
        self.reinstallers: dict[RecomputedHook, Reinstaller] = {}
        self.changes: WeakKeyDictionary[RecomputedHook, list[Any]] = WeakKeyDictionary()
        """What each run of a user's function changed, for `_repeat_check`."""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """A context for one recomputation, in which the module has the hooks of the first run."""
        outer = _thread.repeat
        with ExitStack() as stack:
            # The last to leave comes back first, and so each finds the neighbours that it had.
            for hook, reinstaller in reversed([*self.reinstallers.items()]):
                if (present := stack.enter_context(_reinstalling(hook, reinstaller))) is not None:
                    self.notes.setdefault(present, self.notes.get(hook))
            repeat = _Repeat(self)
            for hook, arrival in [] if self.is_reentrant else self._added_since():
                if arrival.can_be_paused():
                    stack.enter_context(arrival.paused(hook))
                else:
                    repeat.could_not_pause.add(hook)
            try:
                _thread.repeat = repeat
                yield
            finally:
                _thread.repeat = outer
        # A hook may hold outputs, which hold this region, in a cycle that Python cannot collect.
        if self.is_reentrant and not keeps_graph():
            self.reinstallers.clear()

    def _added_since(self) -> list[tuple[RecomputedHook, _Arrival]]:
        """The hooks that were added to any module after this region's first run."""
        with lock:
            late = [(g, at) for g, at in [*_arrivals.items()] if at.moment > self.moment]
        return [(hook, at) for hook, at in late if not (hook in self.notes or hook in self.own)]


Pauser = Callable[[Any], AbstractContextManager[None]]
"""Takes one hook out of the tables for a while."""


class _Arrival(NamedTuple):
    """When, and by whom, a hook was added while compiled regions may have awaited backward.

    It is not enough there that the hook does not run. Any entry in a module's tables makes Dynamo
    order a graph's inputs differently, and the tensors that it saves with them. So the hook is
    paused for the recomputation.
    """

    moment: int
    thread: threading.Thread
    paused: Pauser

    def can_be_paused(self) -> bool:
        """False if the thread that added the hook may be calling the module right now."""
        is_device = not any(f.f_globals is vars(torch.autograd.graph) for f in frames())
        return is_device or self.thread is threading.current_thread() or not self.thread.is_alive()


class _Repeat:
    """One recomputation that is under way."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.calls: Counter[RecomputedHook] = Counter()
        self.checks: Counter[RecomputedHook] = Counter()
        self.could_not_pause: set[RecomputedHook] = set()
        """Hooks that were added after the first run, and that another thread still relies on."""


class _Thread(threading.local):
    repeat: _Repeat | None = None


_thread = _Thread()
_clock = itertools.count()
_arrivals: WeakKeyDictionary[RecomputedHook, _Arrival] = WeakKeyDictionary()
_regions_of: WeakKeyDictionary[RecomputedHook, WeakSet[Region]] = WeakKeyDictionary()
_reinstalled: Counter[RecomputedHook] = Counter()
"""The hooks that are back, each for so many recomputations."""
_stand_ins: dict[RecomputedHook, RecomputedHook] = {}
"""What is in the tables for each hook that is back. That is mostly the hook itself."""


def may_repeat() -> object:
    """A quick test of whether the running code may be in a checkpoint or in a recomputation.

    A non-reentrant checkpoint has hooks for saved tensors. A reentrant one is an autograd
    `Function`, which turns forward-mode AD off. Inference mode turns that off too, and we then
    assume no checkpoint. If the result is false, `takes_part` need not be asked.
    """
    return (
        _reinstalled
        or saved_tensor_hooks() is not None
        or backward_pass_id() != -1
        or not (forward_ad_enabled() or is_inference_mode_enabled())
    )


def has_notes() -> bool:
    """Whether a checkpoint that may yet be recomputed has met any hook.

    If not, removal is simple.
    """
    return bool(_regions_of)


def is_repeating() -> bool:
    """Whether this thread is recomputing a region in which hooks ran."""
    return _thread.repeat is not None


def takes_part(hook: RecomputedHook) -> bool:
    """Whether `hook` runs in the call that begins now. Any region around the call notes it."""
    repeat = _thread.repeat
    if repeat is not None and hook in repeat.region.notes:
        answer = repeat.region.notes[hook] is not None
    elif repeat is not None and hook not in repeat.region.own:
        answer = _is_never_noted() and _has_caller(hook)
        if hook in repeat.could_not_pause and dynamo.is_in_compiled_call(Recomputation.__call__):
            after_backward_pass(_refuse_added_hook)
    elif repeat is None and backward_pass_id() != -1 and in_torch_recomputation():
        answer = _is_never_noted() and _has_caller(hook)  # no hook ran in this region
    else:
        answer = _has_caller(hook)
    # To compiled code it matters that a hook is there, even if it does not run.
    for region in _regions_around(hook) if answer or dynamo.is_in_use() else ():
        if region.notes.get(hook) is None:
            region.notes[hook] = [] if answer else None
            with lock:
                _regions_of.setdefault(hook, WeakSet()).add(region)
    return answer


def _refuse_added_hook() -> NoReturn:
    raise HookError(
        "Another thread added a hook or tool to a compiled module between a checkpoint's forward "
        "pass and its recomputation, which then saved other tensors. The gradients are wrong. Add "
        "it before the forward pass or after the backward pass."
    )


def _is_never_noted() -> bool:
    """Whether this call is under inference mode, and so is treated as new in both runs.

    There a reentrant checkpoint cannot be told cheaply from none.
    """
    return is_inference_mode_enabled() and saved_tensor_hooks() is None


def _has_caller(hook: RecomputedHook) -> bool:
    """Whether a hook serves the running code.

    One that is back for a recomputation serves no other.
    """
    return hook not in _reinstalled and hook.has_caller()


def _region_of(recomputation: Recomputation) -> Region:
    if Region not in recomputation.contexts:
        recomputation.contexts[Region] = Region(is_reentrant=recomputation.is_reentrant)
    region: Any = recomputation.contexts[Region]
    return region  # type: ignore[no-any-return]


def _regions_around(hook: RecomputedHook | None) -> list[Region]:
    """The regions whose first run the caller is in, but for those whose own code made `hook`."""
    found = [_region_of(r) for r in enclosing_recomputations() if isinstance(r, Recomputation)]
    return [region for region in found if hook is None or hook not in region.own]


def note_call(hook: RecomputedHook, note: object) -> None:
    """Keep `note` about a tool's call, for `next_note` to give in its recomputation."""
    for region in _regions_around(hook):
        region.notes[hook] = notes = region.notes.get(hook) or []
        notes.append(note)


def next_note(hook: RecomputedHook) -> Any:
    """The note that `note_call` kept for the call which is now being repeated, or `None`."""
    repeat = _thread.repeat
    notes = [] if repeat is None else repeat.region.notes.get(hook) or []
    if repeat is None or repeat.calls[hook] >= len(notes):
        return None
    repeat.calls[hook] += 1
    return notes[repeat.calls[hook] - 1]


def is_checked(hook: RecomputedHook) -> bool:
    """Whether the call under way is a recomputation, or may get one."""
    if not may_repeat() or _is_never_noted():
        return False
    return _thread.repeat is not None or bool(_regions_around(hook))


def exchange_changes(hook: RecomputedHook, changes: Any) -> Any:
    """Note what a function has changed. In a recomputation, gives what it changed at first."""
    if _is_never_noted():
        return None
    for region in _regions_around(hook):
        region.changes.setdefault(hook, []).append(changes)
    if (repeat := _thread.repeat) is None:
        return None
    first, number = repeat.region.changes.get(hook, ()), repeat.checks[hook]
    repeat.checks[hook] += 1
    return first[number] if number < len(first) else None


def has_changed_a_value(hook: RecomputedHook) -> bool:
    """Whether `hook` changed a value in any region that may yet be recomputed."""
    regions = [*_regions_of.get(hook, ())]
    return any(any(r.changes.get(hook) or r.changes.get(IN_GRAPHS, ())) for r in regions)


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


def note_arrival(hooks: Sequence[RecomputedHook], paused: Pauser, *, is_new: bool = True) -> None:
    """Note that `hooks` have been added, or without `is_new` that their pause has ended.

    A checkpointed function that adds hooks will add them again when it is recomputed, so we must
    not. And compiled regions that ran earlier need `paused`, to take each hook out while they
    recompute.
    """
    if is_new and may_repeat():
        repeat = _thread.repeat
        for region in (*_regions_around(None), *([] if repeat is None else [repeat.region])):
            region.own.update(hooks)
    if dynamo.is_in_use() and [*map(_region_of, waiting_recomputations())]:
        arrival = _Arrival(next(_clock), threading.current_thread(), paused)
        _arrivals.update(dict.fromkeys(hooks, arrival))


def note_departure(
    hook: object, reinstaller: Callable[[], Reinstaller], *, for_all: bool = True
) -> None:
    """Before `hook` is taken out, give each region in which it ran the means to put it back.

    Without `for_all`, reentrant regions are left out.
    """
    if isinstance(hook, RecomputedHook) and (regions := _regions_of.get(hook)):
        way = reinstaller()
        for region in [*regions]:
            if for_all or not region.is_reentrant:
                region.reinstallers.pop(hook, None)
                region.reinstallers[hook] = way


@contextmanager
def _reinstalling(
    hook: RecomputedHook, reinstaller: Reinstaller
) -> Iterator[RecomputedHook | None]:
    """Keep a removed hook on its module within a `with` block, which gives its entry.

    Several devices may recompute at once, so the last one to finish takes it away again.
    """
    with lock:
        if (present := _stand_ins.get(hook) or reinstaller.put_back()) is not None:
            _stand_ins[hook] = present
            _reinstalled[present] += 1
    try:
        yield present
    finally:
        with lock:
            if present is not None and _reinstalled[present] > 1:
                _reinstalled[present] -= 1
            elif present is not None:
                reinstaller.take_away()
                del _reinstalled[present], _stand_ins[hook]


def refuse_if_removed(who: str, is_present: Callable[[], bool]) -> None:
    """Make backward raise if it may repeat this call after the edit `who` has ended.

    That is for an autograd `Function` that calls modules, as home-made checkpoints do. It may run
    them again in a way of its own, where we cannot put a hook back.
    """
    for node in enclosing_recomputations():
        if not isinstance(node, Recomputation):
            node.register_prehook(partial(_require_presence, name_of(node), who, is_present))


def _require_presence(node: str, who: str, is_present: Callable[[], bool], _: object) -> None:
    if not is_present():
        raise HookError(
            f"{node} may run a module again, but {who} has ended, so gradients would be wrong. "
            "Run backward inside the block, or use torch.utils.checkpoint."
        )


def refuse_if_entry_is_removed(entry: RecomputedHook, table: Mapping[int, object]) -> None:
    """`refuse_if_removed` for a user's hook, which counts as there while it is in `table`."""
    if not is_dynamo_compiling() and not forward_ad_enabled():  # as it is inside a `Function`
        who = f"the hook {name_of(entry.users_function)}"
        refuse_if_removed(who, partial(_holds, ref(table), ref(entry)))


def _holds(table: ref[Any], entry: ref[RecomputedHook]) -> bool:
    return any(each is entry() for each in [*(table() or {}).values()])
