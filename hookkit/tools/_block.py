"""What the tools share: hooks that last for one `with` block, and follow each call."""

from __future__ import annotations

import copy
import itertools
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from hookkit import _torch
from hookkit._adapters import PreAdapter, Spent
from hookkit._backward.hooks import GradientHook, Kind
from hookkit._errors import UsageError, warn
from hookkit._handle import Handle
from hookkit._register import add_to_watch, open_tables
from hookkit._tables import Tables, lock
from hookkit._text import module_label
from hookkit._types import AnyHook, Args, Kwargs

T = TypeVar("T")
Place = tuple[int, Tables]
"""A hook's id and tables. A `Handle` for each would double the cost of a capture's set-up."""

OpenCall = tuple[Any, BaseException | None, Any]
"""What `begin` gave, the exception then being handled, and the module's next outer `OpenCall`."""

_NO_CALL: OpenCall = None, None, None

COMPILE_REMEDY = (
    "A model that was compiled before the block ignores new hooks: call torch.compiler.reset() "
    "first, use the uncompiled model, or give those modules hookkit.HookMixin."
)


class ToolHook:
    """A hook of a tool, which a copy of the model must not inherit."""

    __slots__ = ("block", "name", "place")

    def __init__(self, block: Block[Any], name: str, place: Place) -> None:
        self.block = block
        self.name = name
        self.place = place

    @property
    def __name__(self) -> str:
        return self.block.tool

    def __reduce__(self) -> tuple[Any, ...]:
        return Spent, (), {"handle": Handle(*self.place)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Spent:
        spent = memo[id(self)] = Spent()
        spent.handle = copy.deepcopy(Handle(*self.place), memo)
        self.block.handles.append(spent.handle)
        return spent


class _Before(ToolHook):
    __slots__ = ()

    @_torch.always_eager
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        block, name = self.block, self.name
        call = block.begin(name)
        calls = block.open.by_name
        calls[name] = call, sys.exc_info()[1], calls.get(name)
        if call is None or kwargs is None:
            return None
        return block.on_inputs(name, call, module, args, kwargs)


class _After(ToolHook):
    __slots__ = ()

    @_torch.always_eager
    def __call__(self, module: nn.Module, args: Args, output: Any) -> Any:
        block, name = self.block, self.name
        calls = block.open.by_name
        call, being_handled, outer = calls.pop(name, _NO_CALL)
        if outer is not None:
            calls[name] = outer
        if call is None:
            return None
        if sys.exc_info()[1] is not being_handled:  # `always_call` does not say why it called
            return block.on_failure(name, call)
        return block.on_output(name, call, output)


class _OnGradients(ToolHook):
    __slots__ = ("function",)
    function: AnyHook

    def __call__(self, *args: Any) -> Any:
        return self.function(self.name, *args)


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.by_name: dict[str, OpenCall] = {}


class Block(ABC, Generic[T]):
    """A tool's hooks on the selected modules. `T` is what it keeps for a call that is under way."""

    tool: ClassVar[str]
    reads_inputs = True
    """Whether `on_inputs` is called."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self.handles: list[RemovableHandle] = []
        self._places: list[Place] = []
        self.is_active = False
        self.counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.open = _OpenCalls()

    @abstractmethod
    def install(self, name: str, module: nn.Module) -> None:
        """Add the hooks for one module: `follow_calls`, and perhaps `add_gradient_hook`."""

    @abstractmethod
    def begin(self, name: str) -> T | None:
        """A call begins. `None` ignores it."""

    def on_inputs(self, name: str, call: T, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """May return new `(args, kwargs)`."""
        return None

    def on_output(self, name: str, call: T, output: Any) -> Any:
        """May return a new output."""
        return None

    def on_failure(self, name: str, call: T) -> None:
        """The call raised."""
        return

    def on_unknown_function(self, node: Node) -> None:
        """The call runs inside an autograd `Function`, which may recompute it in some own way."""
        return

    def count(self, name: str) -> int:
        """Count a call, and give its number."""
        return next(self.counters[name])

    def current(self, name: str) -> T | None:
        """What `begin` gave for this thread's innermost open call of a module."""
        call: T | None = self.open.by_name.get(name, _NO_CALL)[0]
        return call

    def add_gradient_hook(
        self, name: str, module: nn.Module, function: AnyHook, kind: Kind, *records: str
    ) -> None:
        """`function` is called with the module's name before the usual arguments."""
        place = key, tables = self._new_place(module)
        hook = _OnGradients(self, name, place)
        hook.function = function
        add_to_watch(tables, key, GradientHook(hook, kind, records=records))

    def follow_calls(self, name: str, module: nn.Module, *, prepend: bool = False) -> None:
        place = key, tables = self._new_place(module)
        before: AnyHook = _Before(self, name, place)
        if self.reads_inputs:
            before, tables.pre_kwargs[key] = PreAdapter(before, merges=False), True
        tables.add_pair(key, before, _After(self, name, place), prepend=prepend)

    def _new_place(self, module: nn.Module) -> Place:
        tables, key = open_tables(module)
        self._places.append(place := (key, tables))
        return place

    def start(self) -> None:
        """Install everything, or nothing."""
        if self.is_active:
            raise UsageError(f"This {self.tool}() is in use. Call {self.tool}() again to nest it.")
        self.is_active = True
        try:
            with lock:
                for name, module in self.modules.items():
                    self.install(name, module)
        except BaseException:
            self.stop()
            raise

    def enter(self) -> None:
        """Begin the `with` block."""
        self.start()
        self.counters.clear()

    def stop(self) -> None:
        self.is_active = False
        with lock:
            while self._places:
                key, tables = self._places.pop()
                tables.remove(key)
        while self.handles:
            self.handles.pop().remove()

    @contextmanager
    def hooks_in_place(self) -> Iterator[None]:
        """Put the hooks back for a while, if the block has ended."""
        if self.is_active:
            yield
            return
        self.start()
        try:
            yield
        finally:
            self.stop()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Any:
        self.stop()
        if kind is None and (complaint := self.complaint()):
            warn(complaint)

    def complaint(self) -> str | None:
        """What to warn of at a normal exit."""
        names = [module_label(name) for name in self.modules if name not in self.counters]
        if not names:
            return None
        return (
            f"{self.tool}: these modules never ran: {', '.join(names)}. Hooks are not reached by a "
            "direct .forward(), or on a container or a module whose parent only uses its weights. "
            f"{COMPILE_REMEDY}"
        )


def in_backward() -> bool:
    """Whether a module that runs now is being recomputed, and not called."""
    return _torch.backward_pass_id() != -1
