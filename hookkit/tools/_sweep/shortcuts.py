"""Answering the calls that end before an edit with what they gave in an earlier run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.functional import linear

from hookkit._torch.tables import has_forward, weights_under
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.state import hidden_state
from hookkit.tools._runtime.tool import Call, Tap, Tool
from hookkit.tools._sweep.batches import copy_of, repeated
from hookkit.tools._sweep.calls import Mode


@dataclass(eq=False)
class BaselineCall:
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
        self.ended: list[BaselineCall] = []

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        first, output = len(self.ended), forward(*args, **kwargs)
        self.ended.append(BaselineCall(call.module, call.number, first, not hidden_state(output)))
        return output

    def before(self, calls_before: int) -> list[BaselineCall]:
        """The largest calls that had ended when `moment` calls had, in their order."""
        found = []
        while calls_before > 0:
            earlier = self.ended[calls_before - 1]
            found += [earlier] * earlier.can_stand_in
            calls_before = earlier.first if earlier.can_stand_in else calls_before - 1
        return found[::-1]


class OutputRecorder(_Around):
    """Keeps the outputs of these calls, in a second run."""

    def __init__(self, wanted: Iterable[BaselineCall]) -> None:
        self._wanted = {(earlier.module, earlier.number): earlier for earlier in wanted}
        super().__init__(module for module, _ in self._wanted)

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        output = forward(*args, **kwargs)
        if (earlier := self._wanted.get((call.module, call.number))) is not None:
            earlier.output = copy_of(output)
        return output


class Replay(_Around):
    """Gives those outputs again, each `times` over."""

    def __init__(self, calls: list[BaselineCall], times: int, batch: int) -> None:
        super().__init__(earlier.module for earlier in calls)
        self._waiting, self._times, self._batch = deque(calls), times, batch

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        if self._waiting and self._waiting[0].module is call.module:
            return repeated(self._waiting.popleft().output, self._times, self._batch)
        return forward(*args, **kwargs)


_LEAST_WEIGHT = 1 << 15
"""With fewer elements, comparing the rows costs more than it saves."""


class SharedRows(Mode):
    def __init__(self, cells: int, control: int) -> None:
        super().__init__()
        self._cells, self._control = cells, control

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = 0 if func is linear else 1 if func is torch.addmm else None
        if at is None or kwargs or not self._is_worth_it(func, args, at):
            return func(*args, **(kwargs or {}))
        given = args[at]
        rows = given.reshape(self._cells, -1, given.shape[-1])
        is_own = (rows != rows[self._control]).any(-1)
        is_own[self._control] = True
        if is_own.sum() > 0.9 * is_own.numel():
            return func(*args)
        results = func(*args[:at], rows[is_own], *args[at + 1 :])
        # Where each row's result is among those that were computed.
        places = is_own.flatten().cumsum(0).view(is_own.shape) - 1
        places = torch.where(is_own, places, places[self._control])
        return results.index_select(0, places.flatten()).view(*given.shape[:-1], -1)

    def _is_worth_it(self, func: Any, args: Any, at: int) -> bool:
        """Only on the CPU: a device would have to be waited for, to count the rows."""
        if len(args) < at + 2 or any(type(each) not in _PLAIN for each in args):
            return False
        given, weight, bias = args[at], args[at + 1], args[0] if at else (*args, None)[2]
        is_by_row = weight.dim() == 2 and (bias is None or bias.dim() <= 1)
        is_dense = given.is_cpu and given.layout is torch.strided and not given.is_nested
        if not (is_by_row and is_dense and weight.numel() >= _LEAST_WEIGHT and given.dim() > 1):
            return False
        return bool(given.numel() > 0 and len(given) % self._cells == 0)


_PLAIN = Tensor, torch.nn.Parameter, type(None)
