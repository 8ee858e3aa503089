"""A registered backward or grad hook, and the set of hooks that serve one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import nn

from hookkit._context.recomputation import RecomputedHook
from hookkit._errors import HookError
from hookkit._stored import stored
from hookkit._types import AnyHook, PerCallHook

Kind = Literal["long", "short", "output", "input"]
"""Which of the four sorts a hook is, and so what it is called with.

    long     backward hook: (module, grad_args, grad_kwargs, grad_output)
    short    backward hook in torch's form: (module, grad_input, grad_output)
    output   grad hook on each tensor of the output: (module, path, grad)
    input    the same on each tensor of the arguments
"""


@stored
class GradientHook(RecomputedHook):
    """One registered backward hook or grad hook.

    Pickled modules name this file and class, and `function`, `kind` and `ticket`: keep those names.
    """

    ticket: Any = None
    """For a user's grad hook, the `CompiledHookKey` by which a compiled graph finds it."""

    def __init__(self, function: AnyHook, kind: Kind) -> None:
        self.function: AnyHook | None = function
        """`None` once the hook is removed, so that a graph that outlives it keeps nothing alive."""
        self.kind = kind

    @property
    def users_function(self) -> object:
        return self.function

    @property
    def withhold(self) -> Callable[[str], object] | None:
        """What to call with the reason, in place of raising, when the right gradient cannot be had.

        Tools that only observe, such as `capture`, set this attribute on their function, since they
        must not stop a model that runs without them. It is `None` for a user's hook.
        """
        return getattr(self.function, "withhold", None)


class _ChosenHook(GradientHook):
    """The function that a `PerCallHook` chose for one call. Removing that hook removes this too."""

    def __init__(self, registered: GradientHook, function: AnyHook) -> None:
        self._registered, self._function, self.kind = registered, function, registered.kind

    @property
    def function(self) -> AnyHook | None:  # type: ignore[override]
        return None if self._registered.function is None else self._function

    @property
    def withhold(self) -> Callable[[str], object] | None:
        return super().withhold or self._registered.withhold


def refuse(hooks: Iterable[GradientHook], reason: str) -> None:
    """Give up on these hooks, because the gradient that they would get is wrong.

    A tool that only observes is told through its `withhold`, and the model runs on. If any other of
    the hooks is still registered, this raises a `HookError`.
    """
    live = [hook.withhold for hook in hooks if hook.function is not None]
    for withhold in filter(None, live):
        withhold(reason)
    if None in live:
        raise HookError(reason)


class HookSet:
    """The gradient hooks that serve a call, in order, and grouped by what they need."""

    __slots__ = ("all", "has_backward", "on_inputs", "on_output", "varies")

    def __init__(self, hooks: Iterable[GradientHook]) -> None:
        self.all = tuple(hooks)
        self.on_output = tuple([hook for hook in self.all if hook.kind == "output"])
        self.on_inputs = tuple([hook for hook in self.all if hook.kind != "output"])
        """Backward hooks and grad hooks on the arguments, which run in one sequence."""
        self.has_backward = any([hook.kind != "input" for hook in self.on_inputs])  # noqa: C419
        self.varies = any([isinstance(hook.function, PerCallHook) for hook in self.all])  # noqa: C419
        """Whether any hook decides call by call if it runs, so that `for_call` must be asked."""

    @property
    def only_observe(self) -> bool:
        """Whether all the hooks are of tools that only observe, which give their own warnings."""
        return all(hook.withhold for hook in self.all)

    @property
    def separates(self) -> bool:
        """Whether an output that the call also uses itself must be given a later node.

        A backward hook needs that to tell the caller's uses from the call's. But it changes what
        `autograd.grad(loss, output)` gives, so it is not done for a tool that only observes.
        """
        return self.has_backward and any(
            hook.kind != "input" and not hook.withhold for hook in self.on_inputs
        )

    def for_call(self, module: nn.Module) -> HookSet | None:
        """The hooks for a call that begins, once each `PerCallHook` has chosen. `None` if none."""
        chosen: list[GradientHook] = []
        for hook in self.all:
            function = registered = hook.function
            if isinstance(registered, PerCallHook):
                function = registered.for_call(module)
            if function is not None:
                chosen.append(hook if function is registered else _ChosenHook(hook, function))
        return HookSet(chosen) if chosen else None
