"""Two ways to leave out work that a sweep's cells have in common.

Reused calls. To edit block 9, blocks 0 to 8 need not run again. `Timeline` finds the calls that end
before the edit, `OutputRecorder` keeps their outputs, and `Replay` returns those in place of
running `forward`.

Shared rows. An edit leaves most rows of a matrix product as they were: in a causal model, all the
positions before the first one that it changes. `SharedRows` computes those only once.
"""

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
from hookkit._torch.tensors import is_unused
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
    """How many calls had ended when it began. `Timeline.ended[first:]` starts with its children."""
    can_stand_in: bool
    """Whether its output can be reused. One that holds state, such as a cache, cannot."""
    output: Any = None


class _Around(Tool[None]):
    """A tool that wraps the `forward` of these modules.

    It stands outside users' around hooks, whose work is part of a recorded output, and inside their
    forward hooks, which run on a replayed output. So each hook acts once.
    """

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
        """The outermost reusable calls among the first `calls_before` that ended, in order."""
        found = []
        while calls_before > 0:
            earlier = self.ended[calls_before - 1]
            found += [earlier] * earlier.can_stand_in
            calls_before = earlier.first if earlier.can_stand_in else calls_before - 1
        return found[::-1]


class OutputRecorder(_Around):
    """Sets the `output` of each of these calls, in a second run of the model with no edit."""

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
    """Answers these calls with their recorded outputs, repeated for `times` cells."""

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
"""For a weight matrix with fewer elements, comparing the rows costs more than it saves."""
_LARGE = 1 << 25
"""A result with more bytes than this is put into memory that an earlier one has left."""


class SharedRows(Mode):
    """Computes the rows of a `linear` or `addmm` only once where cells have them in common.

    The batch holds `cells` shares, of which number `control` has no edit. A row of another share
    that equals the control's row gets that row's result. This holds for any model, since a matrix
    product takes each row by itself.
    """

    def __init__(self, cells: int, control: int, spare: torch.UntypedStorage) -> None:
        super().__init__()
        self._cells, self._control, self._spare = cells, control, spare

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
        whole = results.new_empty(0)
        # Getting fresh pages for a batch's logits takes ten times as long as filling them.
        if places.numel() * results[0].nbytes > _LARGE and is_unused(self._spare):
            whole.set_(self._spare).resize_(0)
        torch.index_select(results, 0, places.flatten(), out=whole)
        return whole.view(*given.shape[:-1], -1)

    def _is_worth_it(self, func: Any, args: Any, at: int) -> bool:
        """Whether this is a large, plain product on the CPU, with its rows in `args[at]`.

        On another device, counting the rows would mean a wait for that device.
        """
        if len(args) < at + 2 or any(type(each) not in _PLAIN for each in args):
            return False
        given, weight, bias = args[at], args[at + 1], args[0] if at else (*args, None)[2]
        is_by_row = weight.dim() == 2 and (bias is None or bias.dim() <= 1)
        is_dense = given.is_cpu and given.layout is torch.strided and not given.is_nested
        if not (is_by_row and is_dense and weight.numel() >= _LEAST_WEIGHT and given.dim() > 1):
            return False
        return not torch.is_grad_enabled() and bool(
            given.numel() > 0 and len(given) % self._cells == 0
        )


_PLAIN = Tensor, torch.nn.Parameter, type(None)
