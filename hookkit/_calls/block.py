"""What the tools share: hooks that last for one block, and follow each call.

Activation checkpointing runs calls again in backward, perhaps on another thread and after the block
has ended. A tool that must then repeat what it did notes each call with the regions around it.
When a region is recomputed, the hooks are put back and are handed those notes again, in order.
"""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from torch import nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling

from hookkit._adapters import PreAdapter, Spent, TemporaryHook
from hookkit._around import notice_late_hook
from hookkit._backward import GradientHook, Kind
from hookkit._calls.traced import Channel
from hookkit._errors import UsageError, checks_after_removal, run_checks_after_removal, warn
from hookkit._handle import remove_hook
from hookkit._local import Scope, current_scope
from hookkit._register import add_gradient_hook, free_id, open_tables, temporary_id
from hookkit._tables import Tables, lock
from hookkit._text import module_label
from hookkit._torch import dynamo
from hookkit._torch.checkpoints import Recomputation, enclosing_recomputations
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.replicas import replica_of_this_thread
from hookkit._types import AnyHook, Args, Kwargs

if TYPE_CHECKING:
    from hookkit._inside.requests import Request

T = TypeVar("T")

OpenCall = tuple[Any, BaseException | None, Any]
"""What `begin` gave, the exception then being handled, and the module's next outer `OpenCall`."""

_NO_CALL: OpenCall = None, None, None


class ToolHook(TemporaryHook):
    """A hook of a tool on one module."""

    __slots__ = ("block", "channel", "name")
    channel: Channel

    def __init__(self, block: Block[Any], name: str, tables: Tables, key: int) -> None:
        self.block, self.name, self.tables, self.key = block, name, tables, key

    @property
    def __name__(self) -> str:
        return self.block.tool

    def adopt(self, spent: Spent) -> None:
        self.block.at_end.append(spent)

    def likeness(self) -> object:
        """Equal for the hooks of blocks that Dynamo would trace alike."""
        return self.block.likeness()

    def prepare(self) -> None:
        """Get ready to be traced."""
        self.channel = self.block.channel_to(self.name)

    def traced_channel(self, module: nn.Module) -> Channel:
        """From traced code: what runs this tool from inside the graph, or else a graph break."""
        dynamo.note_hooked_trace(module)
        if not self.block.is_traceable:
            dynamo.break_graph("hookkit runs this tool, with these options, as plain Python")
        dynamo.prepare_now(self)
        return self.channel


class _Before(ToolHook):
    __slots__ = ()

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        if is_dynamo_compiling():
            return self.block.trace_inputs(self.traced_channel(module), args, kwargs)
        return self.block.open_call(self.name, module, args, kwargs)


class _After(ToolHook):
    __slots__ = ()

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, output: Any) -> Any:
        if is_dynamo_compiling():
            return self.block.trace_output(self.traced_channel(module), output)
        return self.block.close_call(self.name, output)


class _OnGradients(ToolHook):
    __slots__ = ("kind",)
    kind: Kind

    def __call__(self, *_: object) -> None:
        raise NotImplementedError  # `for_call` gives what runs

    def for_call(self, module: nn.Module) -> AnyHook | None:
        call = self.block.current(self.name)
        return None if call is None else self.block.gradient_hook(self.name, call, self.kind)

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        return self.traced_channel(module).gradient_hook(self.kind)


class ThreadState(threading.local):
    """What a block knows of the calls on one thread."""

    replay: dict[str, Iterator[Any]] | None = None
    """The calls still to come in the region that is being recomputed."""
    in_graph = False
    """Whether the tool is being run from inside a compiled graph, where values have no history."""

    def __init__(self) -> None:
        self.open: dict[str, OpenCall] = {}
        self.latest: dict[str, Any] = {}
        """For each module, the call that a compiled graph reported last."""
        self.replica = replica_of_this_thread()
        self.calls_in_replica: dict[str, int] = defaultdict(int)


_entered: weakref.WeakSet[Block[Any]] = weakref.WeakSet()


class Block(ABC, Generic[T]):
    """A tool's hooks on the selected modules. `T` is what it keeps for a call that is under way."""

    tool: ClassVar[str]
    can_be_traced = False
    """Whether, with its options, the tool works from inside a compiled graph."""
    is_users = True
    """False for a block that another tool enters for its own purposes."""
    rank = 1 << 62
    """Where several tools meet at a value inside a forward, the lowest rank comes first."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self.at_end: list[Callable[[], object]] = []
        """What to undo when the hooks are removed."""
        self.places: list[tuple[Tables, int, nn.Module]] = []
        """The hooks. A `Handle` for each would double the cost of a capture's set-up."""
        self.counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.is_entered = self.serves_all = self.is_traceable = self._has_met_another = False
        self.scope: Scope | None = None
        self.thread = ThreadState()
        self._users = 0
        self._notes: dict[object, Any] = {}
        self._channels: dict[str, Channel] = {}

    # --- For a tool to fill in ----------------------------------------------------------------

    def set_up(self) -> Any:
        """Get ready, before any hook is added. The result is what `with ... as` gives."""
        return None

    def after_install(self) -> None:
        """Add what is needed once, and not again for a recomputation."""
        return

    def tear_down(self, error: BaseException | None) -> None:
        """The hooks are gone. It also runs if `set_up` was interrupted."""
        return

    @abstractmethod
    def install(self, name: str, module: nn.Module) -> None:
        """Add the hooks for one module: `follow_calls`, and perhaps others."""

    @abstractmethod
    def begin(self, name: str) -> T | None:
        """A call or a recomputation begins. `None` ignores it."""

    def on_inputs(self, name: str, call: T, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """May return new `(args, kwargs)`."""
        return None

    def on_output(self, name: str, call: T, output: Any) -> Any:
        """May return a new output."""
        return None

    def on_failure(self, name: str, call: T) -> None:
        """The call raised."""
        return

    def gradient_hook(self, name: str, call: T, kind: Kind) -> AnyHook | None:
        """The hook of this kind for one call."""
        return None

    def requests(self, name: str, call: T) -> Sequence[Request]:
        """What the tool wants from inside one call's `forward`."""
        return ()

    def on_unknown_function(self, node: Node) -> None:
        """The call runs inside an autograd `Function`, which may recompute it in some own way."""
        return

    def trace_inputs(self, channel: Channel, args: Args, kwargs: Kwargs | None) -> Any:
        """What Dynamo traces in place of `open_call`. It must not read the module's name."""
        return channel.report_inputs(args, kwargs)

    def trace_output(self, channel: Channel, output: Any) -> Any:
        """The same for `close_call`."""
        return channel.report_output(output)

    def traced_options(self, name: str) -> Any:
        """What those two need to know of a module. They find it in `channel.options`."""
        return None

    def likeness(self) -> object:
        return self.tool, self.is_traceable

    def complaint(self) -> str | None:
        """What to warn of at a normal exit."""
        names = [module_label(name) for name in self.modules if name not in self.counters]
        if not names:
            return None
        return f"{self.tool}: these modules never ran: {', '.join(names)}. {self.why_unseen()}"

    def why_unseen(self) -> str:
        return (
            "Hooks are not reached by a direct .forward(), or on a container or a module whose "
            "parent only uses its weights."
        ) + " Under local(), calls from elsewhere do not count." * (self.scope is not None)

    # --- Adding hooks -------------------------------------------------------------------------

    def follow_calls(
        self, name: str, module: nn.Module, *, reads_inputs: bool, prepend: bool = False
    ) -> None:
        tables = open_tables(module)
        key = temporary_id(tables)
        self.places.append((tables, key, module))
        before, after = _Before(self, name, tables, key), _After(self, name, tables, key)
        pre = PreAdapter(before, merges=False) if reads_inputs else before
        tables.add(key, pre, after, pre_kwargs=reads_inputs, forward_always=True, prepend=prepend)
        if self._is_compiling:
            self._announce(module, before, after)

    def follow_gradients(self, name: str, module: nn.Module, kind: Kind) -> None:
        """Ask `gradient_hook` at each call."""
        tables = open_tables(module)
        hook = _OnGradients(self, name, tables, free_id(tables))
        hook.kind = kind
        self.places.append((tables, hook.key, module))
        add_gradient_hook(tables, hook.key, GradientHook(hook, kind))
        if self._is_compiling:
            self._announce(module, hook)

    def follow_inside(self, name: str, module: nn.Module) -> None:
        """Ask `requests` at each call."""

        def requests() -> Sequence[Request]:
            call = self.current(name)
            return () if call is None else self.requests(name, call)

        client = inside().Client(self.tool, name, self.rank, requests, self._notes)
        inside().follow(module, client, self.at_end)

    def _announce(self, module: nn.Module, *hooks: ToolHook) -> None:
        notice_late_hook(module, hooks[0].tables, hooks[0].key)
        for hook in hooks if self.is_traceable else ():
            hook.prepare()  # or the guards of the graph from the last such block would fail

    def channel_to(self, name: str) -> Channel:
        if name not in self._channels:
            self._channels[name] = Channel(self, name, self.traced_options(name))
        return self._channels[name]

    # --- Following calls ----------------------------------------------------------------------

    def open_call(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs | None) -> Any:
        call = self.begin(name) if self.serves_all or self._serves_this_call() else None
        calls = self.thread.open
        calls[name] = call, sys.exc_info()[1], calls.get(name)
        if call is None or kwargs is None:
            return None
        return self.on_inputs(name, call, module, args, kwargs)

    def close_call(self, name: str, output: Any) -> Any:
        calls = self.thread.open
        call, being_handled, outer = calls.pop(name, _NO_CALL)
        if outer is not None:
            calls[name] = outer
        if call is None:
            return None
        if sys.exc_info()[1] is not being_handled:  # `always_call` does not say why it called
            return self.on_failure(name, call)
        return self.on_output(name, call, output)

    def _serves_this_call(self) -> bool:
        if self.thread.replay is not None:
            return True
        return self.is_entered and (self.scope is None or self.scope.has_caller())

    def current(self, name: str) -> T | None:
        """What `begin` gave for this thread's innermost open call of a module."""
        call: T | None = self.thread.open.get(name, _NO_CALL)[0]
        return call

    def count(self, name: str) -> int:
        """Count a call, and give its number. Replicas are numbered in the order of the batch."""
        if (thread := self.thread).replica is None:
            return next(self.counters[name])
        position, batch = thread.replica
        thread.calls_in_replica[name] += 1
        with lock:  # the first replica to make its nth call takes the numbers for all
            key = self, name, thread.calls_in_replica[name]
            if key not in batch.notes:
                batch.notes[key] = [*itertools.islice(self.counters[name], batch.size)]
        number: int = batch.notes[key][position]
        return number

    def is_own_call(self) -> bool:
        """Whether the code that entered the block is making this call, itself or by a replica."""
        replica = self.thread.replica
        return (
            self._entered_by == _caller()
            if replica is None
            else replica.batch.caller == self._entered_by[0]
        )

    # --- Recomputation ------------------------------------------------------------------------

    def repeatable(self, name: str, new: Callable[[str], Any]) -> Any:
        """`new(name)` for a call, and the same again for its recomputation.

        `None` for the recomputation of a call that the tool did not see.
        """
        if (replay := self.thread.replay) is not None:
            note = next(replay.get(name, iter(())), None)
        else:
            note = None if in_backward() else new(name)
        for region in () if note is None else enclosing_recomputations():
            if isinstance(region, Recomputation):
                notes: Any = region.contexts.setdefault(self, _Replay(self))
                notes.by_name[name].append(note)
            else:
                self.on_unknown_function(region)
        return note

    @contextmanager
    def replaying(self, notes: dict[str, list[Any]]) -> Iterator[None]:
        thread = self.thread
        outer, thread.replay = thread.replay, {name: iter(each) for name, each in notes.items()}
        self._add_user()
        try:
            yield
        finally:
            thread.replay = outer
            self._drop_user()

    # --- Beginning and end --------------------------------------------------------------------

    def _add_user(self) -> None:
        """The hooks are there while the block, or a recomputation on any thread, needs them."""
        with lock:
            if self._users == 0:
                self._is_compiling = dynamo.is_in_use()
                try:
                    for name, module in self.modules.items():
                        self.install(name, module)
                except BaseException:
                    self._remove_hooks()
                    raise
            self._users += 1

    def _drop_user(self) -> None:
        with lock:
            self._users = max(self._users - 1, 0)
            if self._users == 0:
                self._remove_hooks()

    def _remove_hooks(self) -> None:
        while self.places:
            tables, key, _ = self.places[-1]
            remove_hook(tables, key)
            self.places.pop()
        while self.at_end:
            self.at_end.pop()()
        self._channels = {}
        dynamo.after_hooks_changed()

    def __enter__(self) -> Any:
        if self.is_entered:
            raise UsageError(f"This {self.tool}() is in use. Call {self.tool}() again to nest it.")
        try:  # all of it, so that Ctrl-C at any line leaves nothing behind
            self.is_entered, self.scope, self._entered_by = True, current_scope(), _caller()
            self.is_traceable = self.can_be_traced and self.scope is None
            self.counters.clear()
            result = self.set_up()
            self._add_user()
            self.after_install()
            self.serves_all = self.scope is None
            self._meet_others()
            return result
        except BaseException as error:
            self.end(error)
            raise

    def end(self, error: BaseException | None = None) -> None:
        if self.is_entered:
            self.is_entered = self.serves_all = False
            try:
                self._drop_user()
            finally:
                _entered.discard(self)
                self.tear_down(error)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Any:
        self.end(error)
        if kind is not None:
            checks_after_removal.clear()  # a pass that failed has no results to doubt
            return
        run_checks_after_removal()
        if complaint := self.complaint():
            warn(complaint)

    def _meet_others(self) -> None:
        with lock:
            others = [other for other in _entered if other._entered_by != self._entered_by]
            _entered.add(self)
        for other in others:
            if self.serves_all and other.serves_all and self.is_users and other.is_users:
                theirs = {*other.modules.values()}
                shared = next((n for n, m in self.modules.items() if m in theirs), None)
                if shared is not None:
                    was_told = other._has_met_another or self._has_met_another
                    other._has_met_another = self._has_met_another = True
                    if not was_told:
                        warn(
                            f"{self.tool} and {other.tool} were entered from two threads or tasks, "
                            f"and both serve every call of {module_label(shared)!r}, the other's "
                            "too. To keep them apart, enter each inside `with hookkit.local():`."
                        )


class ModelBlock(Block[T]):
    """Follows the calls of the model itself, on behalf of a capture."""

    tool = "capture"
    is_users = False
    can_be_traced = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__({"": model})

    def install(self, name: str, module: nn.Module) -> None:
        self.follow_calls(name, module, reads_inputs=False)


class _Replay:
    """One block's calls in one checkpointed region."""

    def __init__(self, block: Block[Any]) -> None:
        self.block = block
        self.by_name: dict[str, list[Any]] = defaultdict(list)

    def __call__(self) -> Any:
        return self.block.replaying(self.by_name)


@cache
def inside() -> Any:
    """`follow`, `Client` and `Request`. Their package is large, and only some paths need it."""
    return import_module("hookkit._inside.following")


def _caller() -> tuple[int, int | None]:
    """This thread, and the asyncio task that it is running, if any."""
    asyncio: Any = sys.modules.get("asyncio")
    loop = asyncio and asyncio.events._get_running_loop()
    return threading.get_ident(), id(asyncio.current_task()) if loop else None


@contextmanager
def dropping_unfinished_calls() -> Iterator[None]:
    """For code that goes on after a `BaseException`, on which torch runs no forward hook."""
    before = [(block, dict(block.thread.open)) for block in [*_entered]]
    try:
        yield
    finally:
        for block, kept in before:
            calls = block.thread.open
            for name in [*calls]:
                while calls.get(name) is not kept.get(name) and name in calls:
                    call, _, outer = calls.pop(name)
                    calls.update({} if outer is None else {name: outer})
                    if call is not None:
                        block.on_failure(name, call)


def in_backward() -> bool:
    """Whether a module that runs now is being recomputed, and not called."""
    return backward_pass_id() != -1
