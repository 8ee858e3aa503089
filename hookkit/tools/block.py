"""What the tools share: hooks that last for one `with` block, and follow each call."""

from __future__ import annotations

import copy
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from hookkit import _torch
from hookkit._adapters import Spent
from hookkit._errors import UsageError, warn
from hookkit._handle import Handle
from hookkit._register import register_forward_hook, register_forward_pre_hook
from hookkit._text import module_label
from hookkit._types import AnyHook, Args, Kwargs

T = TypeVar("T")

COMPILE_REMEDY = (
    "A model that was compiled before the block ignores new hooks: call torch.compiler.reset() "
    "first, use the uncompiled model, or give those modules hookkit.HookMixin."
)


class ToolHook:
    """A hook of a tool, which a copy of the model must not inherit."""

    __slots__ = ("block", "function", "handle", "name")
    handle: Handle

    def __init__(self, block: Block[Any], function: AnyHook, name: str) -> None:
        self.block = block
        self.function = function
        self.name = name

    @_torch.eager_unless_inlined
    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            _torch.break_graph("hookkit's tools run as plain Python")
        return self.function(self.name, *args)

    @property
    def __name__(self) -> str:
        return self.block.tool

    def __reduce__(self) -> tuple[Any, ...]:
        return Spent, (), {"handle": self.handle}

    def __deepcopy__(self, memo: dict[int, Any]) -> Spent:
        spent = memo[id(self)] = Spent()
        spent.handle = copy.deepcopy(self.handle, memo)
        self.block.handles.append(spent.handle)
        return spent


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.by_name: dict[str, list[tuple[Any, BaseException | None]]] = defaultdict(list)


class Block(ABC, Generic[T]):
    """A tool's hooks on the selected modules. `T` is what it keeps for a call that is under way."""

    tool: ClassVar[str]

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self.handles: list[RemovableHandle] = []
        self.is_active = False
        self.counts: dict[str, int] = {}
        self._open = _OpenCalls()

    @abstractmethod
    def install(self, name: str, module: nn.Module) -> None:
        """Add the hooks for one module: `follow_calls`, and any others through `add`."""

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
        with _counting:
            number = self.counts.get(name, 0)
            self.counts[name] = number + 1
        return number

    def current(self, name: str) -> T | None:
        """What `begin` gave for this thread's innermost open call of a module."""
        calls = self._open.by_name[name]
        return calls[-1][0] if calls else None

    def add(self, register: AnyHook, function: AnyHook, name: str) -> None:
        """Register `function`, to be called with the module's name before the usual arguments."""
        hook = ToolHook(self, function, name)
        hook.handle = register(hook)
        self.handles.append(hook.handle)

    def follow_calls(self, name: str, module: nn.Module, *, prepend: bool = False) -> None:
        before = partial(register_forward_pre_hook, module, prepend=prepend, with_kwargs=True)
        after = partial(
            register_forward_hook, module, prepend=prepend, with_kwargs=False, always_call=True
        )
        self.add(before, self._before, name)
        self.add(after, self._after, name)

    def _before(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        call = self.begin(name)
        self._open.by_name[name].append((call, sys.exc_info()[1]))
        return None if call is None else self.on_inputs(name, call, module, args, kwargs)

    def _after(self, name: str, module: nn.Module, args: Args, output: Any) -> Any:
        calls = self._open.by_name[name]
        call, being_handled = calls.pop() if calls else (None, None)
        if call is None:
            return None
        if sys.exc_info()[1] is not being_handled:  # `always_call` does not say why it called
            return self.on_failure(name, call)
        return self.on_output(name, call, output)

    def start(self) -> None:
        """Install everything, or nothing."""
        if self.is_active:
            raise UsageError(f"This {self.tool}() is in use. Call {self.tool}() again to nest it.")
        self.is_active = True
        try:
            for name, module in self.modules.items():
                self.install(name, module)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.is_active = False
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
        names = [module_label(name) for name in self.modules if name not in self.counts]
        if not names:
            return None
        return (
            f"{self.tool}: these modules never ran: {', '.join(names)}. Hooks are not reached by a "
            "direct .forward(), or on a container or a module whose parent only uses its weights. "
            f"{COMPILE_REMEDY}"
        )


_counting = threading.Lock()


def in_backward() -> bool:
    """Whether a module that runs now is being recomputed, and not called."""
    return _torch.backward_pass_id() != -1
