"""The hooks that put a module's calls under a mode. All tools on one module share them.

An around hook, inside any others, runs `forward` under the mode. Each child gets a pair of hooks
that take the mode away for the child's call, so that it runs as fast as ever and keeps any fused
path. Whether an operation counts does not depend on those: see `_context/origins.py`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.jit import ScriptModule

from hookkit._context.origins import around_code, is_plain
from hookkit._entries.around import AroundEntry, InstanceForward, around_hooks_in
from hookkit._entries.handles import remove_hook
from hookkit._entries.tables import Tables
from hookkit._entries.temporary import Copies, remove_from_copies
from hookkit._register import add_around_hook, free_id, open_tables, temporary_id
from hookkit._torch.dynamo import always_eager, eager_unless_inlined
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.operations import insert_mode, remove_mode
from hookkit._torch.tables import children_of, has_forward, lock
from hookkit._types import AnyHook, Args
from hookkit.tools._inside.delivery import refuse
from hookkit.tools._inside.operations import OperationMode
from hookkit.tools._runtime.hooks import ToolHook
from hookkit.tools._runtime.requests import EVERYTHING, Request
from hookkit.tools._runtime.tool import Tap


def attach_inside(tap: Tap) -> None:
    """Attach a tap to the inside of its module's `forward`."""
    with lock:
        tables = open_tables(tap.module)
        hooks = [entry.function for entry in around_hooks_in(tables).hooks]
        known = [hook for hook in hooks if type(hook) is _UnderMode]
        around = known[0] if known else _UnderMode(tables, free_id(tables), [])
        tap.undo.append(partial(around.drop, tap))
        around.add(tap)


_rank = attrgetter("tool.rank")
_PROJECTIONS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


class _Calls(threading.local):
    """The modes of the calls that are under way on this thread, with the innermost last."""

    def __init__(self) -> None:
        self.open: list[OperationMode] = []


_calls = _Calls()


class _SharedHook(ToolHook):
    """A hook that works for all taps on a module. Users list and remove the taps, and not this."""

    __slots__ = ()

    def listed(self) -> None:
        return None

    def dismiss(self) -> None:
        pass


class _UnderMode(_SharedHook):
    """The around hook of one module. It also installs and removes the hooks on its children."""

    def __init__(self, tables: Tables, key: int, copies: Copies) -> None:
        super().__init__(tables, key, copies)
        self._entries: list[ToolHook] = []

    def add(self, tap: Tap) -> None:
        if not self._entries:
            self._entries.append(self)
            entry = AroundEntry(self)
            entry.is_innermost = True
            add_around_hook(tap.module, self.tables, self.key, entry)
            for child in _called_children(tap.module, {}):
                tables = open_tables(child)
                place = tables, (key := temporary_id(tables)), self.copies
                self._entries += (pair := (_BeforeChild(*place), _AfterChild(*place)))
                tables.add(key, *pair, forward_always=True)
        self._serve(sorted([*self.taps, tap], key=_rank))

    def drop(self, tap: Tap) -> None:
        with lock:
            self._serve([other for other in self.taps if other is not tap])
            while self._entries and not self.taps:
                remove_hook(self._entries[-1].tables, self._entries[-1].key)
                self._entries.pop()
            if not self.taps:
                remove_from_copies(self.copies)

    def _serve(self, taps: list[Tap]) -> None:
        for entry in self, *self._entries:
            entry.taps = tuple(taps)

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        if is_exporting() and not self.traced_taps(module):
            return None
        return super().for_traced_call(module)

    def for_call(self, module: nn.Module) -> AnyHook | None:
        """The around hook for the call that begins, or `None` if no tool wants anything in it."""
        requests: list[Request] = []
        for tap in self.taps:
            call, tool = tap.current(), tap.tool
            for request in () if call is None else tool.requests(call):
                request.tool, request.module_name, request.notes = tool.name, tap.name, tool.notes
                requests.append(request)
        return _Run(requests) if requests else None


class _Run:
    """The around hook for one call, which runs `forward` under an `OperationMode`."""

    may_return_none = True

    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests
        self._has_run = False

    @always_eager
    def __call__(self, module: nn.Module, forward: AnyHook, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_run and backward_pass_id() == -1:  # and so this is no recomputation
            refuse(
                [r for r in self._requests if r.effect != "edit" and r.point != EVERYTHING],
                "has an around hook that runs its forward more than once in a call, so a path "
                "inside it has several values. Call the module itself each time instead.",
            )
        self._has_run = True
        call = OperationMode(module, self._requests)
        _calls.open.append(call)
        try:
            for request in self._requests:
                if request.on_inputs is not None:
                    request.on_inputs(args, kwargs)
            output = call.run(forward, args, kwargs)
        finally:
            _calls.open.remove(call)
        for request in self._requests:
            if request.on_output is not None:
                request.on_output(output)
        return output


class _OnChild(_SharedHook):
    """A hook on a child. It breaks a compiled graph, but must leave a strict export whole."""

    __slots__ = ()

    @eager_unless_inlined
    def __call__(self, child: nn.Module, args: Args, output: object = None) -> None:
        if not (is_dynamo_compiling() and is_exporting()):
            self.run(child, args, output)

    def run(self, child: nn.Module, args: Args, output: object) -> None:
        raise NotImplementedError


class _BeforeChild(_OnChild):
    """Suspends the mode as a child's call begins, unless the child may be part of an attention."""

    __slots__ = ()

    @always_eager
    def run(self, child: nn.Module, args: Args, output: object) -> None:
        call = _calls.open[-1] if _calls.open else None
        if call is None or call.suspended is not None or call.module is child:
            return
        call.has_called_child = True
        if call.is_finished:
            call.suspended = None, remove_mode(call)  # for the rest of the call
        elif call.attention is None or not (
            is_plain(child) or call.attention.is_given_to_child(args)
        ):
            call.suspended = child, remove_mode(call)


class _AfterChild(_OnChild):
    """Puts the mode back where it stood, as the child that suspended it returns."""

    __slots__ = ()

    @always_eager
    def run(self, child: nn.Module, args: Args, output: object) -> None:
        call = _calls.open[-1] if _calls.open else None
        if call is not None and call.suspended is not None and call.suspended[0] is child:
            if call.attention is not None and isinstance(child, _PROJECTIONS):
                call.attention.folds.notice_projection(output, isinstance(child, nn.Linear))
            below, call.suspended = call.suspended[1], None
            if below is not None:
                insert_mode(call, below)


def _called_children(module: nn.Module, found: dict[nn.Module, None]) -> Iterable[nn.Module]:
    """The children that have a `forward`, looking through containers such as `ModuleList`."""
    for child in children_of(module).values():
        if child is None or isinstance(child, ScriptModule):
            continue
        if has_forward(child):
            found[child] = None
        else:
            _called_children(child, found)
    return found


# `origins` tells whose an operation is from the frames above it, and must know which of those run
# around hooks.
around_code.run_hook = InstanceForward.run.__code__
around_code.run_forward = InstanceForward.run_forward.__code__
[around_code.given_forward] = [
    each for each in around_code.run_hook.co_consts if getattr(each, "co_name", None) == "forward"
]
