"""`sweep`, and its choice of the fastest plan that gives what plain calls give.

A plan may batch cells, reuse what ends before the edit, do both or do neither. A survey first rules
out the plans whose errors no check would notice. The others check themselves as they run. If a
check fails, or the model raises, the sweep starts over with the next plan. The last one is the
plain loop, whose errors reach the user.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._errors import HookError, UsageError, warn
from hookkit._torch import dynamo
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.patching import At, path_for
from hookkit.tools._runtime.indexing import checked_index
from hookkit.tools._runtime.selection import Choice, Where
from hookkit.tools._sweep.batches import copy_of
from hookkit.tools._sweep.calls import ModelCalls, Result, StateKept
from hookkit.tools._sweep.cells import SweepPatch
from hookkit.tools._sweep.checks import NOISE, distance, rounding_of
from hookkit.tools._sweep.estimate import effects_on
from hookkit.tools._sweep.grid import Sweep
from hookkit.tools._sweep.plan import Plan
from hookkit.tools._sweep.probes import MetricReads, OtherHooks
from hookkit.tools._sweep.shortcuts import OutputRecorder, Timeline


@dynamo.always_eager
def sweep(
    model: nn.Module,
    where: Where,
    edit: object,
    *,
    inputs: Tensor | tuple[Any, ...] | Mapping[str, Any],
    metric: Callable[[Any], Tensor | float],
    at: At = "output",
    over: int | Sequence[int] = (),
    index: object = None,
    estimate: bool = False,
    batch_size: int = 16,
) -> Sweep:
    """`metric(output)` under a [`patch`][hookkit.patch] of each module at each index.

    It gives what a loop would. But what ends before the edit is not computed again, and several
    cells share a call. Each shortcut is checked, and left out where it would change the result.

    Args:
        model: Any module that gives one result for one input.
        where: The modules, as for [`select`][hookkit.select]. Each is a row of the result.
        edit: Anything that `patch` takes: a function, a constant or a `Capture`. A tensor with as
            many dimensions as the value gives each cell its own part, as a capture does.
        inputs: A tensor, a tuple of arguments, or a mapping of keyword arguments.
        metric: From the model's output to one number, or to one for each example.
        at: The path of the value to edit, as for `patch`.
        over: The dimension, or several, each of whose indices is patched by itself.
        index: Edit only the part of each cell that this picks from the whole value, such as
            [`tokens[-1]`][hookkit.tokens]. A cell with no such part has the baseline.
        estimate: Give the first-order estimate of each cell (attribution patching), from one
            forward and one backward pass. By example it takes a few backward passes, or one for
            each example if they affect each other.
        batch_size: How many times as large as `inputs` the batch of one call may be. It is halved
            if a call runs out of memory.
    """
    if not callable(metric):
        raise UsageError(f"metric must be a function of the model's output, but got {metric!r}.")
    if type(batch_size) is not int or batch_size < 1:
        raise UsageError(f"batch_size must be a whole number from 1 up, but got {batch_size!r}.")
    choice, dims = Choice(model, [where]), _dimensions(over)
    patch = SweepPatch(choice, edit, path_for(choice, at), dims, checked_index(index))
    runner = Sweeper(model, ModelCalls(model, _arguments(inputs), metric, patch))
    with StateKept(model), dynamo.without_compiling():
        if estimate:
            values = runner.estimate()
        else:
            with torch.no_grad(), _progress_bar(runner.survey) as progress:
                rows = runner.run(batch_size, progress)
            values = torch.stack([rows[name].cpu() for name in choice.modules])
    baseline = runner.baseline.value.cpu()
    runner.refuse_noise_beside(values)
    if distance(values, baseline.expand_as(values)) == 0:
        warn(
            f"sweep: no cell moved the metric. {patch.at.text!r} may be a value that nothing "
            "reads, the edit may leave it as it is, or index= may pick nothing."
        )
    return Sweep(values, [*choice.modules], baseline, patch.at.text, dims)


def _dimensions(over: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, over if isinstance(over, Sequence) else [over]))
    except TypeError:
        raise UsageError(
            f"over must be a dimension or several, such as 1 or (1, 2), but got {over!r}."
        ) from None


def _arguments(inputs: object) -> tuple[Args, Kwargs]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, Tensor | tuple):
        return ((inputs,) if isinstance(inputs, Tensor) else inputs), {}
    raise UsageError(
        "inputs must be a tensor, a tuple of arguments or a mapping of keyword arguments, but got "
        f"a {type(inputs).__name__}. For one argument of another kind, pass inputs=(argument,)."
    )


def _progress_bar(count: Callable[[], int]) -> Any:
    from tqdm.auto import tqdm  # slow to import

    is_shown = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(
        total=count(), desc="sweep", unit="cell", delay=2, leave=False, disable=not is_shown
    )


_REPEATS = 6
"""How often a model that may be random is called again, since two calls can agree by chance."""

_LEAST_CELLS = 7
"""For fewer cells than this, checking a shortcut takes more calls than the shortcut saves."""

_TWO_RESULTS = (
    "sweep: the model gave two results for one input, so the cells could not be compared. If it "
    "has dropout, call model.eval() first."
)


class Sweeper:
    """Runs one sweep: either `survey` and then `run`, or `estimate` alone."""

    baseline: Result

    def __init__(self, model: nn.Module, calls: ModelCalls) -> None:
        self._model, self._calls, self._patch = model, calls, calls.patch
        self._noise = 0.0
        """The most by which the metric differed between plain calls."""

    # --- Randomness ---------------------------------------------------------------------------

    def _compare_plain_calls(self, has_drawn: bool) -> None:
        for _ in range(_REPEATS):
            self._compare(self._calls.result(), has_drawn)

    def _compare(self, result: Result, has_drawn: bool) -> bool:
        """Whether a plain call with no edit differs from the baseline.

        That is an error if the model `has_drawn` random numbers, as dropout does.
        """
        differs = distance(result, self.baseline) > 0
        if differs and has_drawn:
            raise HookError(_TWO_RESULTS)
        self._noise = max(self._noise, distance(result.value, self.baseline.value))
        return differs

    def refuse_noise_beside(self, values: Tensor) -> None:
        """Raise if plain calls differed from each other by much, compared with the effects.

        A sum whose order varies from call to call draws no random number, so `_compare` lets it
        pass. It is harmless only while it is small.
        """
        baseline = self.baseline.value.cpu()
        effects = (values - baseline).abs().nan_to_num(0, 0, 0)
        effect = float(effects.max()) if effects.numel() else 0.0
        if self._noise > max(NOISE * effect, rounding_of(baseline)):
            raise HookError(
                f"{_TWO_RESULTS} The metric differed by {self._noise:.3g}, and the greatest "
                f"effect is {effect:.3g}. If that is rounding, compute in float32."
            )

    # --- The estimate -------------------------------------------------------------------------

    def estimate(self) -> Tensor:
        """The first-order estimate of each cell, from one forward pass."""
        before = _random_state(self._model)
        with torch.inference_mode(False), torch.enable_grad():
            estimating = self._patch.estimating(max(self._calls.batch, 1))
            value = self._calls.measure(self._calls.output(estimating))
            effects = effects_on(value, self._patch)
        if _random_state(self._model) != before:
            with torch.no_grad():  # which may choose other kernels, and so needs its own baseline
                self.baseline = self._calls.result()
                self._compare_plain_calls(has_drawn=True)
        self.baseline = Result(None, value.detach())
        return self.baseline.value.cpu() + effects

    # --- Exact values -------------------------------------------------------------------------

    def survey(self) -> int:
        """Find the baseline and the shortcuts that are allowed, and count the cells to run.

        It takes three calls: to see what can be reused, to try the metric, and to record the
        outputs that will be reused.
        """
        timeline, other_hooks = Timeline(self._model), OtherHooks(self._model)
        before = _random_state(self._model)
        surveying = self._patch.surveying(lambda: len(timeline.ended))
        self.baseline = self._calls.result(timeline, surveying, *other_hooks.tools)
        has_drawn, targets = _random_state(self._model) != before, self._patch.targets
        cells = sum(int(target.changes.sum()) for target in targets.values())
        self._earlier = {
            name: timeline.before(target.calls_before) for name, target in targets.items()
        }

        earlier_reads = self._try_the_metric(other_hooks) if cells >= _LEAST_CELLS else None
        recorder = OutputRecorder(earlier for each in self._earlier.values() for earlier in each)
        output = self._calls.output(recorder)
        value, reads = self._measure_reading(output)
        if self._compare(Result(output, value), has_drawn) or has_drawn:
            self._compare_plain_calls(has_drawn)

        # Integers and strings hide a small error until it tips one cell over.
        shows_errors = any(t.is_floating_point() or t.is_complex() for _, t in leaves(output))
        self._can_check = shows_errors and bool(earlier_reads and reads.are_as_in(earlier_reads))
        self._can_batch = self._calls.batch > 0 and other_hooks.allow_batches
        return cells

    def _measure_reading(self, output: Any) -> tuple[Tensor, MetricReads]:
        """The metric's value, and the tensors that it read beside `output`."""
        output = copy_of(output)  # so that a hook's reference to it counts as another tensor
        with (reads := MetricReads(output)):
            return self._calls.measure(output), reads

    def _try_the_metric(self, other_hooks: OtherHooks) -> MetricReads | None:
        """What the metric reads, or `None` unless it proves to depend on the output alone.

        A metric may read what a hook has kept, which in a batch would be the values of many cells.
        So the model is called with all cells edited at once, which changes whatever hooks keep. The
        metric must then still give the baseline for the baseline's output, and something else for
        the new output.
        """
        with suppress(Exception):
            editing = self._patch.editing_all()
            output = self._calls.output(other_hooks.conversions, editing, *other_hooks.tools)
            has_moved = distance(self._calls.measure(output), self.baseline.value) > 0
            value, reads = self._measure_reading(self.baseline.output)
            return reads if has_moved and distance(value, self.baseline.value) == 0 else None
        # A metric may empty a list that a hook fills, and a call that failed has left some in it.
        with suppress(Exception):
            self._calls.result()
        return None

    def run(self, batch_size: int, progress: Any) -> dict[str, Tensor]:
        """The value of each cell, by module, from the first plan that passes its checks."""
        can_batch = batch_size > 2 and self._can_batch  # a batch has its unedited cell too
        plans = [(batch_size, True), (batch_size, False)] * can_batch + [(1, True)]
        for size, reuses in plans * self._can_check:
            earlier = self._earlier if reuses else {}
            with suppress(Exception):
                return Plan(self._calls, self.baseline, size, earlier).run(progress)
            progress.reset()
        return Plan(self._calls, self.baseline, 1, {}).run(progress)


def _random_state(model: nn.Module) -> list[list[int]]:
    """The states of the generators that the model may draw from."""
    devices = {t.device for t in (*model.parameters(), *model.buffers())}
    # An offloaded weight is on `meta` between calls, which does not tell where it will run.
    if torch.device("meta") in devices and (kind := torch.accelerator.current_accelerator()):
        devices |= {torch.device(kind.type, n) for n in range(torch.accelerator.device_count())}
    modules = [(torch.get_device_module(d), d) for d in devices if d.type not in ("cpu", "meta")]
    states = [m.get_rng_state(device) for m, device in modules if hasattr(m, "get_rng_state")]
    return [state.tolist() for state in (torch.get_rng_state(), *states)]
