"""A registered backward or grad hook, and the hooks that serve one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import nn

from hookkit._context.recomputation import RecomputedHook
from hookkit._errors import HookError
from hookkit._stored import stored
from hookkit._types import AnyHook, PerCallHook

Kind = Literal["long", "short", "output", "input"]
"""A backward hook of the long or short form, or a grad hook on the output or on the arguments."""


@stored
class GradientHook(RecomputedHook):
    """Pickled modules name this class, `function` and `kind`, so they stay as they are."""

    ticket: Any = None
    """For a user's grad hook, the `Ticket` by which a compiled graph finds it."""

    def __init__(self, function: AnyHook, kind: Kind) -> None:
        self.function: AnyHook | None = function
        """`None` once the hook is removed, so that a graph that outlives it keeps nothing alive."""
        self.kind = kind

    @property
    def users_function(self) -> object:
        return self.function

    @property
    def withhold(self) -> Callable[[str], object] | None:
        """A tool that only watches gives its function this attribute. See `refuse`."""
        return getattr(self.function, "withhold", None)


class _OneCallHook(GradientHook):
    """What a `PerCallHook` gave for one call. It is removed together with that hook."""

    def __init__(self, registered: GradientHook, function: AnyHook) -> None:
        self._registered, self._function, self.kind = registered, function, registered.kind

    @property
    def function(self) -> AnyHook | None:  # type: ignore[override]
        return None if self._registered.function is None else self._function

    @property
    def withhold(self) -> Callable[[str], object] | None:
        return super().withhold or self._registered.withhold


def refuse(hooks: Iterable[GradientHook], reason: str) -> None:
    """The gradient for these hooks would be wrong.

    A tool that only watches is told through its `withhold`, and the model runs on. If any other
    hook is still registered, this raises.
    """
    live = [hook.withhold for hook in hooks if hook.function is not None]
    for withhold in filter(None, live):
        withhold(reason)
    if None in live:
        raise HookError(reason)


class CallHooks:
    """The hooks that serve a call, in order, and sorted by what they need."""

    __slots__ = ("all", "has_backward", "on_inputs", "on_output", "varies")

    def __init__(self, hooks: Iterable[GradientHook]) -> None:
        self.all = tuple(hooks)
        self.on_output = tuple([hook for hook in self.all if hook.kind == "output"])
        self.on_inputs = tuple([hook for hook in self.all if hook.kind != "output"])
        """Backward hooks and grad hooks on the arguments, which run in one sequence."""
        self.has_backward = any([hook.kind != "input" for hook in self.on_inputs])  # noqa: C419
        self.varies = any([isinstance(hook.function, PerCallHook) for hook in self.all])  # noqa: C419

    @property
    def only_watch(self) -> bool:
        """Whether all belong to tools that watch, which give their own advice."""
        return all(hook.withhold for hook in self.all)

    @property
    def separates(self) -> bool:
        """Whether the caller's uses of an output must pass a node that those in the call do not.

        That shows in `autograd.grad(loss, output)`, so it is not done for a tool that watches.
        """
        return self.has_backward and any(
            hook.kind != "input" and not hook.withhold for hook in self.on_inputs
        )

    def for_call(self, module: nn.Module) -> CallHooks | None:
        """Ask the hooks that decide call by call. `None` if no hook is left."""
        chosen: list[GradientHook] = []
        for hook in self.all:
            function = registered = hook.function
            if isinstance(registered, PerCallHook):
                function = registered.for_call(module)
            if function is not None:
                chosen.append(hook if function is registered else _OneCallHook(hook, function))
        return CallHooks(chosen) if chosen else None
