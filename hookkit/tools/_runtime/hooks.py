"""The entries that tools put into torch's hook tables. Each hands a call on to its taps.

Tools that stand next to each other in a module's tables share one pre-hook and one forward hook.
So requests that come and go on other threads seldom change the tables, and a compiled model runs
the same graph for each: the graph depends only on the taps that serve its own caller.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from hookkit._backward import Kind
from hookkit._context.frames import callers_frame, outside_adapters
from hookkit._context.recomputation import (
    may_repeat,
    takes_part,
)
from hookkit._entries.handles import Handle
from hookkit._entries.tables import (
    Tables,
)
from hookkit._entries.temporary import (
    Copies,
    TemporaryHook,
)
from hookkit._torch import dynamo
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._runtime.tool import Tap
from hookkit.tools._runtime.traced import TracedTap


class ToolHook(TemporaryHook):
    """An entry that serves some taps. Other threads read `taps`, so it is replaced whole."""

    __slots__ = ("taps",)

    def __init__(
        self, tables: Tables, key: int, copies: Copies, taps: tuple[Tap, ...] = ()
    ) -> None:
        self.taps, self.tables, self.key, self.copies = taps, tables, key, copies

    @property
    def __name__(self) -> str:
        return "+".join(tap.tool.name for tap in self.taps)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError  # for around and grad hooks, `for_call` gives what runs

    def listed(self) -> list[tuple[Any, Handle]] | None:
        return [(tap, tap.tool.handle_of([tap])) for tap in self.taps if tap.is_selected]

    def dismiss(self) -> None:
        for tap in self.taps:
            tap.tool.handle_of([tap]).remove()
            tap.tool.on_dismissal(tap.name)

    def likeness(self) -> object:
        """A value that is equal for entries which Dynamo would trace into the same graph."""
        return {tap.tool.likeness() for tap in self.taps}

    @property
    @dynamo.eager_unless_inlined
    def serving(self) -> tuple[TracedTap, ...]:
        """The taps that serve the call that begins now, in the form that traced code may read."""
        return tuple([TracedTap.of(tap) for tap in self.taps if tap.serves()])

    @property
    @dynamo.eager_unless_inlined
    def exported(self) -> tuple[TracedTap, ...]:
        """`serving` for a strict export, which leaves out the tools that only watch."""
        for traced in self.serving:
            traced.tool.may_miss_calls = True  # since an exported program reports no call
        return tuple([traced for traced in self.serving if traced.edits])

    def traced_taps(self, module: nn.Module) -> tuple[TracedTap, ...]:
        """`serving`, from traced code. Dynamo reads it again before each run of the graph."""
        dynamo.note_hooked_trace(module)
        name = "exported" if is_exporting() else "serving"
        taps: tuple[TracedTap, ...] = dynamo.read_at_each_run(self, name)
        return taps


class BeforeCall(ToolHook):
    """The pre-hook. It has the short form, which needs no adapter, if no tap wants arguments."""

    __slots__ = ()

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> Any:
        result = None
        if is_dynamo_compiling():
            for traced in self.traced_taps(module):
                if (new := traced.trace_inputs(args, kwargs or {})) is not None:
                    args, kwargs = result = new
            return result
        frame, arguments, in_region = callers_frame(), None, may_repeat()
        if kwargs is not None:
            frame, arguments = outside_adapters(frame), (args, kwargs)
        for tap in self.taps:
            if takes_part(tap) if in_region else tap.has_caller():
                arguments = tap.open(module, arguments, frame, in_region) or arguments
        return arguments


class AfterCall(ToolHook):
    """The forward hook. It also runs when the call raises, so that the taps learn of that."""

    __slots__ = ("before",)
    before: BeforeCall

    @dynamo.eager_unless_inlined
    def __call__(self, module: nn.Module, args: Args, output: Any) -> Any:
        result = None
        if is_dynamo_compiling():
            for traced in self.traced_taps(module):
                if (new := traced.trace_output(output)) is not None:
                    output = result = new
            return result
        for tap in self.taps:
            if (new := tap.close(output, callers_frame())) is not None:
                output = result = new
        return result


class OnGradients(ToolHook):
    """Gives the gradient engine the tool's hook for each call. It has one tap."""

    __slots__ = ("kind",)
    kind: Kind

    def for_call(self, module: nn.Module) -> AnyHook | None:
        [tap] = self.taps
        call = tap.current()
        return None if call is None else tap.tool.gradient_hook(call, self.kind)

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        traced = self.traced_taps(module)
        return traced[0].trace_gradient_hook(self.kind) if traced else None


class AroundCall(ToolHook):
    """Gives the tool's `around` as the around hook for each call. It has one tap."""

    __slots__ = ()

    def for_call(self, module: nn.Module) -> AnyHook | None:
        [tap] = self.taps
        call = tap.current()
        return None if call is None else _BoundAround(tap.tool.around, call)

    def for_traced_call(self, module: nn.Module) -> AnyHook | None:
        traced = self.traced_taps(module)
        if traced and not traced[0].is_traceable:
            dynamo.break_graph("hookkit runs this tool, with these options, as plain Python")
        return _BoundAround(traced[0].tool.around, traced[0].call) if traced else None


class _BoundAround:
    """A tool's `around` for one call, with the signature of an around hook."""

    may_return_none = True
    """As `capture(stop="forward")` does. A user's around hook would be warned of that."""

    def __init__(self, around: Callable[..., Any], call: object) -> None:
        self.around, self.call = around, call

    @dynamo.inline_only
    def __call__(self, module: nn.Module, forward: AnyHook, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.call, forward, args, kwargs)
