"""Answering the calls that end before an edit with what they gave in an earlier run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from hookkit._torch.tables import has_forward, weights_under
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.state import hidden_state
from hookkit.tools._runtime.tool import Call, Tap, Tool
from hookkit.tools._sweep.batches import copy_of, repeated


@dataclass(eq=False)
class Past:
    """One call of a module in the run without an edit."""

    module: nn.Module
    number: int
    first: int
    """How many calls had ended when it began. Those from there up to itself ran inside it."""
    can_stand_in: bool
    output: Any = None


class _Around(Tool[None]):
    """Outside users' around hooks and inside their forward hooks, so that each acts once."""

    name = "sweep"

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = dict.fromkeys(modules)

    def taps(self) -> Iterator[Tap]:
        return (Tap("", module, around="outermost") for module in self._modules)


class Timeline(_Around):
    """Notes the calls of all modules with weights, in the order in which they end."""

    def __init__(self, model: nn.Module) -> None:
        modules = [m for m in model.modules() if has_forward(m) and not isinstance(m, ScriptModule)]
        super().__init__(m for m in modules if next(weights_under(m), None) is not None)
        self.ended: list[Past] = []

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        first, output = len(self.ended), forward(*args, **kwargs)
        self.ended.append(Past(call.module, call.number, first, not hidden_state(output)))
        return output

    def before(self, moment: int) -> list[Past]:
        """The largest calls that had ended when `moment` calls had, in their order."""
        found = []
        while moment > 0:
            past = self.ended[moment - 1]
            found += [past] * past.can_stand_in
            moment = past.first if past.can_stand_in else moment - 1
        return found[::-1]


class Keeper(_Around):
    """Keeps the outputs of these calls, in a second run."""

    def __init__(self, wanted: Iterable[Past]) -> None:
        self._wanted = {(past.module, past.number): past for past in wanted}
        super().__init__(module for module, _ in self._wanted)

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        output = forward(*args, **kwargs)
        if (past := self._wanted.get((call.module, call.number))) is not None:
            past.output = copy_of(output)
        return output


class Replay(_Around):
    """Gives those outputs again, each `times` over."""

    def __init__(self, calls: list[Past], times: int, batch: int) -> None:
        super().__init__(past.module for past in calls)
        self._waiting, self._times, self._batch = deque(calls), times, batch

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        if self._waiting and self._waiting[0].module is call.module:
            return repeated(self._waiting.popleft().output, self._times, self._batch)
        return forward(*args, **kwargs)
