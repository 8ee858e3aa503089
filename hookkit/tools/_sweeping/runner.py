"""Running a sweep's cells by the fastest plan that gives what plain calls give.

A plan may batch cells, reuse what ends before the edit, do both or do neither. Each is checked as
it runs. One cell in the middle of every batch has no edit, and must come out as the plain call did:
that shows rows which affect each other, and state that a reused module should have filled. And some
edited cells are run again as plain calls. If a check fails, or the model raises, the sweep starts
over with the next plan. The last one is the plain loop, whose errors are the user's to see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._calls.block import Block
from hookkit._calls.tool import ModelPass, Tool
from hookkit._errors import HookError, UsageError, name_of
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._editing.state import with_own_state
from hookkit.tools._sweeping import batches
from hookkit.tools._sweeping.batches import ShortcutError, agree, is_close
from hookkit.tools._sweeping.cells import Cell, Cells, SiteError
from hookkit.tools._sweeping.reuse import Keeper, Replay, Timeline
from hookkit.tools._sweeping.routes import Routes
from hookkit.tools._sweeping.rows import SharedRows

_CELLS_FOR_A_CHECK = 48
"""A module with this many cells has one run again as a plain call. The first and last always do."""


class Sweeper:
    def __init__(
        self,
        model: nn.Module,
        arguments: tuple[Args, Kwargs],
        metric: Callable[[Any], Any],
        cells: Cells,
    ) -> None:
        self._model, self._arguments, self._metric, self._cells = model, arguments, metric, cells
        cells.own_pass = ModelPass(0, None, (model, *arguments))
        self._batch = next((len(t) for _, t in leaves(arguments) if t.dim() > 0), 0)
        self._largest_batch = 1
        """The most cells that a call of this sweep can hold."""

    def _call(self, *tools: Tool[Any], times: int = 1, control: int | None = None) -> Any:
        arguments = with_own_state(self._arguments, self._model)
        args, kwargs = batches.repeated(arguments, times, self._batch)
        with ExitStack() as stack:
            for tool in tools:
                stack.enter_context(Block(tool, is_quiet=True))
            if control is not None:
                stack.enter_context(SharedRows(times, control))
            return self._model(*args, **kwargs)

    def _measure(self, output: Any) -> Tensor:
        value = self._metric(output)
        if isinstance(value, Real):
            return torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor) or value.numel() != 1:
            what = (
                f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
            )
            raise UsageError(
                f"sweep: the metric {name_of(self._metric)} must give one number for a call of the "
                f"model, but gave {what}. For a batch, take the mean."
            )
        # A copy, since a view would keep the whole output alive.
        return value.reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)

    def _refuse_if_other(self, output: Any, first: Any, baseline: Tensor) -> None:
        if not (agree(output, first) and self._is_alike(self._measure(output), baseline, first)):
            raise HookError(
                "sweep: the model gave two results for one input, so the cells could not be "
                "compared. If it has dropout, call model.eval() first."
            )

    @staticmethod
    def _is_alike(value: Tensor, expected: Tensor, output: Any) -> bool:
        """A metric is often a small difference of large outputs, and has their rounding errors."""
        floats = [tensor for _, tensor in leaves(output) if tensor.is_floating_point()]
        rooms = [batches.tolerance_of(t.dtype) * batches.scale_of(t) for t in floats]
        room = max(rooms, default=0) + batches.tolerance_of(torch.float32) * abs(float(expected))
        return is_close(value, expected) or abs(float(value) - float(expected)) <= room

    # --- The estimate -------------------------------------------------------------------------

    def estimate(self) -> tuple[dict[str, Tensor], Tensor]:
        before = _random_state(self._model)
        with torch.inference_mode(False), torch.enable_grad():
            output = self._call(self._cells.estimating())
            baseline = self._measure(output)
            if not baseline.requires_grad:
                raise UsageError(
                    "sweep: estimate=True needs the metric's gradient, but its result has none. "
                    "Return a tensor that is computed from the output, without .item() or argmax."
                )
            gates: Any = {name: site.gate for name, site in self._cells.sites.items()}
            grads = torch.autograd.grad(baseline, [*gates.values()], materialize_grads=True)
        baseline = baseline.detach()
        if not all(map(torch.equal, before, _random_state(self._model))):
            with torch.no_grad():
                self._refuse_if_other(self._call(), output, baseline)
        return {n: baseline + g.to(baseline) for n, g in zip(gates, grads, strict=True)}, baseline

    # --- Exact values -------------------------------------------------------------------------

    def survey(self) -> int:
        """Two plain calls: one to see what can be reused, and one to keep it. Counts the cells."""
        timeline = Timeline(self._model)
        first = self._call(timeline, self._cells.surveying(lambda: len(timeline.ended)))
        sites = self._cells.sites
        self._earlier = {name: timeline.before(site.moment) for name, site in sites.items()}
        baseline = self._measure(first)
        first = batches.repeated(first, 1, 0)  # the model may reuse the memory of its output
        self._output = self._call(Keeper(p for each in self._earlier.values() for p in each))
        self._refuse_if_other(self._output, first, baseline)
        self.baseline, self._output = (
            self._measure(self._output),
            batches.repeated(self._output, 1, 0),
        )
        self._shapes = batches.shapes_of(self._output)
        return sum(math.prod(site.sizes) for site in sites.values())

    def run(self, batch_size: int, progress: Any) -> dict[str, Tensor]:
        can_batch = batch_size > 2 and self._batch > 0  # a batch has its unedited cell too
        most = max(math.prod(site.sizes) for site in self._cells.sites.values())
        self._largest_batch = min(batch_size, most + 1)
        plans = [(batch_size, True), (batch_size, False)] * can_batch + [(1, True)]
        for size, reuses in plans:
            try:
                return self._run_plan(size, reuses, progress)
            except Exception:
                progress.reset()
        return self._run_plan(1, False, progress)

    def _run_plan(self, size: int, reuses: bool, progress: Any) -> dict[str, Tensor]:
        # The last module first: what a reused module has stored on itself is then never edited.
        names = sorted(self._cells.sites, key=lambda name: -self._cells.sites[name].moment)
        results = {}
        for name in names:
            site = self._cells.sites[name]
            cells = [cell for cell in site.cells() if site.changes is None or site.changes[cell]]
            results[name] = values = self.baseline.expand(site.sizes).clone()
            progress.update(values.numel() - len(cells))
            is_checked = name in (names[0], names[-1]) or len(cells) >= _CELLS_FOR_A_CHECK
            try:
                self._run_module(name, cells, values, size, reuses, is_checked, progress)
            except SiteError:
                self._run_module(name, cells, values, 1, reuses, is_checked, progress)
        return results

    def _run_module(
        self,
        name: str,
        cells: list[Cell],
        values: Tensor,
        size: int,
        reuses: bool,
        is_checked: bool,
        progress: Any,
    ) -> None:
        reuses = reuses and bool(self._earlier[name])
        if size == 1 and reuses and cells:
            self._check(self._outputs(name, [None], reuses)[0], self._output, self.baseline)
        count = math.ceil(len(cells) / max(size - 1, 1))
        for number in range(count):
            chunk: list[Any] = cells[number::count]
            if size > 1:
                chunk.insert(len(chunk) // 2, None)
            outputs = dict(zip(chunk, self._outputs(name, chunk, reuses), strict=True))
            if None in outputs:
                self._check(outputs.pop(None), self._output, self.baseline)
            for cell, output in outputs.items():
                values[cell] = self._measure(output)
            if is_checked and number == 0 and (size > 1 or reuses):
                cell = max(outputs, key=lambda each: float((values[each] - self.baseline).abs()))
                output = batches.repeated(outputs[cell], 1, 0)
                [plain] = self._outputs(name, [cell], False)
                self._check(output, plain, self._measure(plain))
            progress.update(len(outputs))
            del outputs, output  # before the next batch needs the room

    def _outputs(self, name: str, cells: Sequence[Cell | None], reuses: bool) -> list[Any]:
        """One for each cell, from one call of the model."""
        times = len(cells)
        tools: list[Tool[Any]] = [self._cells.editing(name, cells)]
        tools += [Replay(self._earlier[name], times, self._batch)] * reuses
        if times == 1:
            return [self._call(*tools)]
        with Routes(forces=False) as routes:
            output = self._call(*tools, times=times, control=cells.index(None))
        if routes.has_seen_one and self._has_a_shared_capacity:
            raise ShortcutError
        return [batches.share_of(output, at, times, self._shapes) for at in range(times)]

    @cached_property
    def _has_a_shared_capacity(self) -> bool:
        times = self._largest_batch
        with Routes(forces=True):
            plain, output = batches.repeated(self._call(), 1, 0), self._call(times=times)
        return not agree(batches.share_of(output, times - 1, times, self._shapes), plain)

    def _check(self, output: Any, expected: Any, value: Tensor) -> None:
        if not (agree(output, expected) and self._is_alike(self._measure(output), value, expected)):
            raise ShortcutError


def _random_state(model: nn.Module) -> list[Tensor]:
    devices = {weight.device for weight in model.parameters()} - {torch.device("cpu")}
    modules = [(torch.get_device_module(device), device) for device in devices]
    states = [m.get_rng_state(device) for m, device in modules if hasattr(m, "get_rng_state")]
    return [torch.get_rng_state(), *states]
