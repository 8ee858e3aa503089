"""Choosing the fastest plan for a sweep that gives what plain calls give.

A plan may batch cells, reuse what ends before the edit, do both or do neither. A survey first rules
out the plans that no check could vouch for. The others check themselves as they run. If a check
fails, or the model raises, the sweep starts over with the next plan. The last one is the plain
loop, whose errors are the user's to see.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._errors import HookError, UsageError
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._sweep.batches import copy_of
from hookkit.tools._sweep.calls import Calls, Result
from hookkit.tools._sweep.cells import Cells
from hookkit.tools._sweep.checks import (
    NOISE,
    distance,
    rounding_of,
)
from hookkit.tools._sweep.metric import Reads, measure
from hookkit.tools._sweep.neighbours import Neighbours
from hookkit.tools._sweep.plan import Plan
from hookkit.tools._sweep.reuse import Keeper, Timeline

_REPEATS = 6
"""Further calls of a model that may be random. Two can agree by chance."""

_TWO_RESULTS = (
    "sweep: the model gave two results for one input, so the cells could not be compared. If it "
    "has dropout, call model.eval() first."
)


class Sweeper:
    baseline: Result

    def __init__(
        self,
        model: nn.Module,
        arguments: tuple[Args, Kwargs],
        metric: Callable[[Any], Any],
        cells: Cells,
    ) -> None:
        self._model, self._metric, self._cells = model, metric, cells
        self._calls = Calls(model, arguments, metric, cells)
        self._noise = 0.0
        """The most by which the metric differed between plain calls."""

    # --- Randomness ---------------------------------------------------------------------------

    def _compare_plain_calls(self, has_drawn: bool) -> None:
        for _ in range(_REPEATS):
            self._compare(self._calls.result(), has_drawn)

    def _compare(self, result: Result, has_drawn: bool) -> bool:
        """Whether it differs from the baseline."""
        differs = distance(result, self.baseline) > 0
        if differs and has_drawn:
            raise HookError(_TWO_RESULTS)
        self._noise = max(self._noise, distance(result.value, self.baseline.value))
        return differs

    def refuse_noise_beside(self, values: Tensor) -> None:
        """A sum whose order varies draws no random number, and is harmless while it is small."""
        baseline = self.baseline.value.cpu()
        effects = (values - baseline).abs().nan_to_num(0, 0, 0)
        effect = float(effects.max()) if effects.numel() else 0.0
        if self._noise > max(NOISE * effect, rounding_of(baseline)):
            raise HookError(
                f"{_TWO_RESULTS} The metric differed by {self._noise:.3g}, and the greatest "
                f"effect is {effect:.3g}. If that is rounding, compute in float32."
            )

    # --- The estimate -------------------------------------------------------------------------

    def estimate(self) -> dict[str, Tensor]:
        before = _random_state(self._model)
        with torch.inference_mode(False), torch.enable_grad():
            output = self._calls.output(self._cells.estimating())
            value = measure(self._metric, output)
            if not value.requires_grad:
                raise UsageError(
                    "sweep: estimate=True needs the metric's gradient, but its result has none. "
                    "Compute it from the output without .item(), argmax or .detach(). If the model "
                    "itself detaches the edited values, leave out estimate=True."
                )
            gates: Any = {name: site.gate for name, site in self._cells.sites.items()}
            grads = torch.autograd.grad(value, [*gates.values()], allow_unused=True)
        value, rows = value.detach(), {}
        for name, grad in zip(gates, grads, strict=True):
            if grad is None:
                raise self._cells.unreached(name)
            rows[name] = value + grad.to(value)
        if _random_state(self._model) != before:
            with torch.no_grad():  # which may choose other kernels, and so needs its own baseline
                self.baseline = self._calls.result()
                self._compare_plain_calls(has_drawn=True)
        self.baseline = Result(None, value)
        return rows

    # --- Exact values -------------------------------------------------------------------------

    def survey(self) -> int:
        """Three calls: to see what can be reused, to try the metric, and to keep what is reused.

        It gives the number of cells.
        """
        timeline, neighbours = Timeline(self._model), Neighbours(self._model)
        before = _random_state(self._model)
        surveying = self._cells.surveying(lambda: len(timeline.ended))
        self.baseline = self._calls.result(timeline, surveying, *neighbours.tools)
        has_drawn, sites = _random_state(self._model) != before, self._cells.sites
        self._earlier = {name: timeline.before(site.moment) for name, site in sites.items()}

        earlier_reads = self._try_the_metric(neighbours)
        keeper = Keeper(past for each in self._earlier.values() for past in each)
        output = self._calls.output(keeper)
        value, reads = self._measure_reading(output)
        if self._compare(Result(output, value), has_drawn) or has_drawn:
            self._compare_plain_calls(has_drawn)

        # Integers and strings hide a small error until it tips one cell over.
        shows_errors = any(t.is_floating_point() or t.is_complex() for _, t in leaves(output))
        self._can_check = shows_errors and bool(earlier_reads and reads.are_as_in(earlier_reads))
        self._can_batch = self._calls.batch > 0 and neighbours.allow_batches
        return sum(math.prod(site.sizes) for site in sites.values())

    def _measure_reading(self, output: Any) -> tuple[Tensor, Reads]:
        output = copy_of(output)  # so that a hook's reference to it counts as another tensor
        with (reads := Reads(output)):
            return measure(self._metric, output), reads

    def _try_the_metric(self, neighbours: Neighbours) -> Reads | None:
        """What the metric reads, or `None` unless it shows that it goes by the output alone.

        After a call with the edits of all cells at once, whatever a hook kept has moved. The metric
        must still give the baseline for the baseline's output, and something else for the new one.
        """
        with suppress(Exception):
            editing = self._cells.editing_all()
            output = self._calls.output(neighbours.conversions, editing, *neighbours.tools)
            has_moved = distance(measure(self._metric, output), self.baseline.value) > 0
            value, reads = self._measure_reading(self.baseline.output)
            return reads if has_moved and distance(value, self.baseline.value) == 0 else None
        # A metric may empty a list that a hook fills, and a call that failed has left some in it.
        with suppress(Exception):
            self._calls.result()
        return None

    def run(self, batch_size: int, progress: Any) -> dict[str, Tensor]:
        can_batch = batch_size > 2 and self._can_batch  # a batch has its unedited cell too
        plans = [(batch_size, True), (batch_size, False)] * can_batch + [(1, True)]
        for size, reuses in plans * self._can_check:
            earlier = self._earlier if reuses else {}
            with suppress(Exception):
                return Plan(self._calls, self.baseline, size, earlier).run(progress)
            progress.reset()
        return Plan(self._calls, self.baseline, 1, {}).run(progress)


def _random_state(model: nn.Module) -> list[list[int]]:
    devices = {t.device for t in (*model.parameters(), *model.buffers())} - {torch.device("cpu")}
    modules = [(torch.get_device_module(device), device) for device in devices]
    states = [m.get_rng_state(device) for m, device in modules if hasattr(m, "get_rng_state")]
    return [state.tolist() for state in (torch.get_rng_state(), *states)]
