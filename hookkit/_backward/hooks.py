"""A registered backward or grad hook, and a module's hooks sorted by what they need."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from hookkit._types import AnyHook

Kind = Literal["long", "short", "output", "input"]
"""A backward hook of the long or short form, or a grad hook on the output or on the arguments."""


class GradientHook:
    """Pickled modules name this class and its attributes, so both stay as they are.

    One that `records` paths is how `capture` lines gradients up with calls. Its function is called
    with no arguments as each call begins, and gives that call's grad hook. That hook runs for every
    path of a tensor, and under the recorded paths also where the model is frozen.
    """

    def __init__(self, function: AnyHook, kind: Kind, *, records: tuple[str, ...] = ()) -> None:
        self.function = function
        self.kind = kind
        self.records = records
        self.removed = False


Bound = tuple[GradientHook, AnyHook]
"""A hook, and the function that it runs for one call."""


class Plan:
    """The hooks that serve a call, in order."""

    def __init__(self, hooks: Iterable[Bound]) -> None:
        self.all = tuple(hooks)
        self.on_output = tuple(pair for pair in self.all if pair[0].kind == "output")
        self.on_inputs = tuple(pair for pair in self.all if pair[0].kind != "output")
        self.has_backward = any(hook.kind != "input" for hook, _ in self.on_inputs)
        self.only_totals = all(hook.kind == "output" and not hook.records for hook, _ in self.all)
        self.only_backward = all(hook.kind in ("long", "short") for hook, _ in self.all)
        self.records = tuple(path for hook, _ in self.all for path in hook.records)
        self.records_output = any(hook.records for hook, _ in self.on_output)

    def for_one_call(self) -> Plan:
        """Ask each hook that records for the function of the call that is beginning."""
        return Plan(
            (hook, (function() or _ignore) if hook.records else function)
            for hook, function in self.all
        )


def _ignore(*_: object) -> None:
    pass
