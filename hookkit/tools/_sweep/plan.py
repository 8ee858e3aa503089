"""Running all cells with one choice of shortcuts, and checking those against plain calls.

One cell in the middle of every batch has no edit, and must come out as the baseline. That shows
rows which affect each other, and state that a reused module should have filled. And the cells that
moved most are run again as plain calls. Each check compares both the output and the metric's value
as the batch gave it. What counts as small is known only once the effects are, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookkit.tools._runtime.tool import Tool
from hookkit.tools._sweep.batches import copy_of, share_of
from hookkit.tools._sweep.calls import ModelCalls, Result
from hookkit.tools._sweep.cells import NotBatchedError
from hookkit.tools._sweep.checks import (
    NOISE,
    SHORTCUT,
    Differences,
    ShortcutError,
    distance,
    rounding_of,
)
from hookkit.tools._sweep.probes import RoutingProbe
from hookkit.tools._sweep.shortcuts import BaselineCall, Replay, SharedRows
from hookkit.tools._sweep.targets import Cell

_CELLS_FOR_A_CHECK = 48
"""A module with this many cells gets a check by a plain call."""
_CELLS_FOR_A_CONTROL = 12
"""Where cells have a call each, a module gets one with no edit after this many have run."""
_CELLS_FOR_A_BATCH = 4
"""With fewer cells in a module, the one that has no edit takes what a batch saves."""


class _Candidate(NamedTuple):
    """A cell that may be checked: its result by a shortcut, and its distance from the baseline."""

    movement: float
    name: str
    cell: Cell
    result: Result


class Plan:
    """One attempt to compute all cells. `run` raises `ShortcutError` if a check fails."""

    def __init__(
        self, calls: ModelCalls, baseline: Result, size: int, earlier: dict[str, list[BaselineCall]]
    ) -> None:
        """A call has up to `size` cells. `earlier` has the calls to reuse, for each module."""
        self._calls, self._baseline, self._size, self._earlier = calls, baseline, size, earlier
        self._targets = calls.patch.targets
        self._in_outputs, self._in_metric = Differences(), Differences()
        self._checked: set[tuple[str, Cell]] = set()
        self._withheld_uses: list[object] = []
        self._has_checked_routing = False
        self._cells_until_control = 0
        self._spare = torch.empty(0, device="cpu").untyped_storage()
        self._farthest: _Candidate | None = None
        """The cell whose output moved most."""
        self._greatest: _Candidate | None = None
        """The cell whose metric moved most. Its output is not kept."""

    def run(self, progress: Any) -> dict[str, Tensor]:
        baseline, targets = self._baseline.value, self._targets
        results = {n: baseline.expand(t.sizes + baseline.shape).clone() for n, t in targets.items()}
        work = {n: [*map(tuple, t.changes.nonzero().tolist())] for n, t in targets.items()}
        # A module may store a value on itself, which a reused call does not renew. Going from the
        # last module to the first, no edit has reached such a value yet.
        names = sorted(
            filter(work.__getitem__, work), key=lambda name: -self._targets[name].calls_before
        )
        for name in names:
            size = self._size if len(work[name]) >= _CELLS_FOR_A_BATCH else 1
            try:
                best = self._run_module(name, work[name], size, results[name], progress)
            except NotBatchedError:
                best = self._run_module(name, work[name], 1, results[name], progress)
            self._farthest = _farther(self._farthest, best)
            is_in_doubt = best is not None and self._in_outputs.error > SHORTCUT * best.movement
            if (is_in_doubt and not self._checked) or len(work[name]) >= _CELLS_FOR_A_CHECK:
                self._check(best)
            if self._in_outputs.effect:  # a plan that is far off need not run to its end
                self._in_outputs.require(NOISE)
        self._check(self._farthest)
        self._check(self._greatest)
        self._in_outputs.require(SHORTCUT)
        self._in_metric.require(SHORTCUT, rounding_of(self._baseline.value))
        if self._in_metric.error and not self._in_metric.effect:
            raise ShortcutError  # rounding would look like an effect, where there may be none
        return results

    def _run_module(
        self, name: str, cells: list[Cell], size: int, values: Tensor, progress: Any
    ) -> _Candidate | None:
        """Fill in `values`. If that took a shortcut, give the cell that is best to check.

        If a batch runs out of memory, the rest of the sweep goes on with half as many cells a call.
        """
        if size == 1 and not self._earlier.get(name):
            for cell in cells:
                output = self._calls.output(self._calls.patch.editing(name, [cell]))
                values[cell] = self._calls.measure(output)
                progress.update(1)
            return None
        count, best = math.ceil(len(cells) / max(size - 1, 1)), None
        if size == 1 and self._cells_until_control <= len(cells):
            self._run_batch(name, [None], values)
            self._cells_until_control = _CELLS_FOR_A_CONTROL + len(cells)
        self._cells_until_control -= len(cells)
        for number in range(count):
            batch: list[Cell | None] = [*cells[number::count]]
            if size > 1:
                batch.insert(len(batch) // 2, None)
            try:
                best = _farther(best, self._run_batch(name, batch, values))
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not _is_out_of_memory(error):
                    raise
                break  # Until this clause ends, the error holds the failed call's memory.
            progress.update(len(batch) - (size > 1))
        else:
            return best
        half, self._spare = len(batch) // 2, torch.empty(0, device="cpu").untyped_storage()
        self._size = half if half > 2 else 1  # a batch of two has only one cell with an edit
        rest = [cell for at, cell in enumerate(cells) if at % count >= number]
        return _farther(best, self._run_module(name, rest, self._size, values, progress))

    def _run_batch(self, name: str, batch: list[Cell | None], values: Tensor) -> _Candidate | None:
        """Fill in `values` for the cells of one call, and give the one whose output moved most."""
        outputs, baseline, best = self._outputs(name, batch), self._baseline, None
        moved = [distance(output, baseline.output) for output in outputs]
        # The first cell is a poor check: it comes out right even if the model only handles row 0.
        places = [at for at, cell in enumerate(batch) if cell is not None][batch[0] is not None :]
        chosen = max(places, key=moved.__getitem__, default=0)
        for at, (cell, output) in enumerate(zip(batch, outputs, strict=True)):
            kept = copy_of(output) if at == chosen else None
            self._withheld_uses.clear()
            value = self._calls.measure(output)
            if self._withheld_uses:
                raise ShortcutError
            if cell is None:
                self._in_outputs.error = max(self._in_outputs.error, moved[at])
                self._in_metric.note(value, baseline.value, baseline.value)
                continue
            values[cell], effect = value, distance(value, baseline.value)
            by_effect = _Candidate(effect, name, cell, Result(None, value))
            self._greatest = _farther(self._greatest, by_effect)
            if at == chosen:
                best = _Candidate(moved[at], name, cell, Result(kept, value))
        return best

    def _outputs(self, name: str, batch: Sequence[Cell | None]) -> list[Any]:
        """The output for each cell of `batch`, from one call of the model."""
        calls, times, plain = self._calls, len(batch), self._baseline.output
        tools: list[Tool[Any]] = [calls.patch.editing(name, batch)]
        if self._earlier.get(name):
            tools.append(Replay(self._earlier[name], times, calls.batch))
        if times == 1:
            return [calls.output(*tools)]
        routing = RoutingProbe(forces=False)
        output = calls.output(
            routing, *tools, SharedRows(times, batch.index(None), self._spare), times=times
        )
        if routing.has_seen_one and not self._has_checked_routing:
            self._check_routing()
            return self._outputs(name, batch)  # so that the metric follows its own call
        return [share_of(output, plain, at, times, self._withheld_uses) for at in range(times)]

    def _check_routing(self) -> None:
        """Compare a batch with a single call, while all tokens are forced to the same expert."""
        times = min(
            self._size, 1 + max(math.prod(target.sizes) for target in self._targets.values())
        )
        plain = copy_of(self._calls.output(RoutingProbe(forces=True)))
        output = self._calls.output(RoutingProbe(forces=True), times=times)
        self._in_outputs.note(share_of(output, plain, times - 1, times, []), plain, plain)
        self._calls.output()  # so that what a reused module has stored on itself is plain again
        self._has_checked_routing = True

    def _check(self, candidate: _Candidate | None) -> None:
        """Run a cell again as a plain call, and note how far the shortcut was off."""
        if candidate is None or (candidate.name, candidate.cell) in self._checked:
            return
        _, name, cell, result = candidate
        self._checked.add((name, cell))
        plain = self._calls.result(self._calls.patch.editing(name, [cell]))
        self._in_outputs.note(result.output, plain.output, self._baseline.output)
        self._in_metric.note(result.value, plain.value, self._baseline.value)


def _is_out_of_memory(error: Exception) -> bool:
    """On the CPU and on Apple's GPUs, torch raises a plain `RuntimeError` for it."""
    says_so = any(words in str(error) for words in ("out of memory", "DefaultCPUAllocator"))
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _farther(one: _Candidate | None, other: _Candidate | None) -> _Candidate | None:
    return other if one is None or (other is not None and other.movement > one.movement) else one
