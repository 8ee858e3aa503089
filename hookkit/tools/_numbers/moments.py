"""The count, mean, spread and range of many tensors together, without reading from their device.

Each tensor gives a row of seven numbers in double precision, or with `by` seven for each index.
Its variance is taken around its own mean, and rows are joined by the parallel-variance formula,
so a small spread on a large mean stays exact where a sum of squares would lose it.

A device cannot pick out the finite elements without a wait for their number, and a mask in each
reduction would triple the traffic. So each NaN or infinity is replaced by the greatest finite
element, which changes neither end of the range, and `_joined` takes those copies out again:

    [1, nan, 3]  ->  [1, 3, 3]  ->  finite 2, copies 1, mean 7/3  ->  mean (7 - 3) / 2
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookkit.tools._numbers.plain import (
    outside_modes_and_transforms,
    stream_of,
    wait_for,
    widest_float,
)

Row = Tensor | tuple[float, ...]
"""Finite elements, copies among them, non-finite elements, mean, variance, min and max."""

_NO_NUMBERS = (0.0,) * 7
_MOST_ROWS = 64
_CHUNK = 1 << 24  # elements, which bounds the memory for their copy in double precision
_CPU_CHUNK = 1 << 17  # whose copy stays in the cache


def rows_of(numbers: Tensor, by: int | None = None, scale: Tensor | None = None) -> list[Row]:
    """The rows that sum up a plain real tensor, divided by `scale`. A large one gives several."""
    if not numbers.numel():
        return []
    if numbers.is_cpu and by is None:
        return _rows_by_looking(
            numbers.reshape(-1), 1.0 if scale is None else float(scale) or math.nan
        )
    numbers = numbers.unsqueeze(0) if by is None else numbers.movedim(by, 0)
    numbers = numbers.unsqueeze(1) if numbers.dim() == 1 else numbers
    count = math.ceil(numbers.numel() / _CHUNK)
    longest = max(range(1, numbers.dim()), key=numbers.size)
    return [_row_without_waiting(chunk, scale) for chunk in numbers.chunk(count, longest)]


def _rows_by_looking(numbers: Tensor, scale: float) -> list[Row]:
    """Rows for a CPU tensor. Reading results costs no wait there, and saves 90% of the time."""
    numbers = numbers if numbers.is_floating_point() else numbers.double()
    low, high = (end.item() for end in torch.aminmax(numbers))
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = numbers[numbers.isfinite()]
        bad = 0.0, 0.0, numbers.numel() - finite.numel(), 0.0, 0.0, 0.0, 0.0
        return [bad, *(_rows_by_looking(finite, scale) if finite.numel() else [])]
    rows: list[Row] = []
    ends = low / scale, high / scale
    size = numbers.numel()
    for start in range(0, size, _CPU_CHUNK):
        count = min(size - start, _CPU_CHUNK)
        wide = _scratch.of(count).copy_(
            numbers if count == size else numbers[start : start + count]
        )
        mean, mean_square = wide.sum().item() / count, wide.dot(wide).item() / count
        variance = mean_square - mean * mean
        if not variance > mean_square / 100:  # the subtraction has cost more than two digits
            variance = wide.sub_(mean).dot(wide).item() / count
        rows.append((count, 0.0, 0.0, mean / scale, variance / scale / scale, *ends))
    return rows


class _Scratch(threading.local):
    """One buffer for each thread. New memory for each copy takes nearly twice the time."""

    _buffer: Tensor | None = None

    def of(self, count: int) -> Tensor:
        if self._buffer is None:
            with torch.inference_mode(False):
                self._buffer = torch.empty(_CPU_CHUNK, dtype=torch.float64, device="cpu")
        return self._buffer if count == _CPU_CHUNK else self._buffer[:count]


_scratch = _Scratch()


def _row_without_waiting(numbers: Tensor, scale: Tensor | None) -> Tensor:
    """A row for each index of the first dimension, as a `(7, size)` tensor on the device."""
    wide = widest_float(numbers.device)
    rest = [*range(1, numbers.dim())]
    if not numbers.is_floating_point():
        numbers = numbers.to(torch.bfloat16 if numbers.dtype is torch.bool else wide)
    marked = numbers.nan_to_num(-math.inf, -math.inf, -math.inf)
    is_bad, high = marked.isneginf(), marked.amax(rest, keepdim=True)
    filled = torch.where(is_bad, high, marked)
    variance, mean = torch.var_mean(filled.to(wide), rest, correction=0)
    bad = is_bad.sum(rest).to(wide)
    ends = filled.amin(rest).to(wide), high.flatten().to(wide)
    row = torch.stack([numbers.numel() // len(numbers) - bad, bad, bad, mean, variance, *ends])
    if scale is not None:
        row[3:].div_(scale)
        row[4].div_(scale)
    return row


def _joined(rows: Tensor) -> Tensor:
    """Join stacked rows into one, and take out the copies that stood for non-finite elements."""
    is_empty = rows[:, 0] == 0
    counts, copies, bad, means, variances, lows, highs = rows.unbind(1)
    gaps = (highs - means) * copies / counts  # how far the copies have moved the mean
    squares = (counts + copies) * (variances - gaps * (highs - means))
    means, squares = (means - gaps).masked_fill(is_empty, 0), squares.masked_fill(is_empty, 0)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    variance = (squares + counts * (means - mean).square()).sum(0) / count.clamp(min=1)
    low = lows.masked_fill(is_empty, math.inf).amin(0)
    high = highs.masked_fill(is_empty, -math.inf).amax(0)
    variance = variance.clamp(min=0).masked_fill(low == high, 0)
    return torch.stack([count, torch.zeros_like(count), bad.sum(0), mean, variance, low, high])


def _on_host(rows: Sequence[tuple[float, ...]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, 7, 1)


class Moments:
    """The rows of one value's calls, in constant memory. `width` is the size of `by`."""

    def __init__(self, width: int | None = None) -> None:
        self.width, self.calls = width, 0
        self.on_host: list[tuple[float, ...]] = []
        self.by_stream: dict[Any, list[Tensor]] = {}
        """Rows on devices, by the stream that made them. Another stream would have to wait."""
        self.voided: Tensor | None = None
        """How many of the calls do not count, which only the device knows."""

    def add(self, rows: list[Row], unless: Tensor | None = None) -> None:
        """One call, which does not count if the boolean `unless` turns out true."""
        self.calls += 1
        if unless is not None:
            self.voided = unless.float() + (0 if self.voided is None else self.voided)
        for row in rows:
            if isinstance(row, tuple):
                self.on_host.append(_NO_NUMBERS if unless else row)
                if len(self.on_host) >= _MOST_ROWS:
                    with outside_modes_and_transforms():
                        self.on_host = [(*_joined(_on_host(self.on_host)).flatten().tolist(),)]
            else:
                waiting = self.by_stream.setdefault(stream_of(row.device) or row.device, [])
                waiting.append(row if unless is None else row.masked_fill(unless.to(row.device), 0))
                if len(waiting) >= _MOST_ROWS:
                    with outside_modes_and_transforms():
                        waiting[:] = [_joined(torch.stack(waiting))]


class Total(NamedTuple):
    """A `Moments` that has been read to the CPU."""

    calls: int
    is_by_index: bool
    rows: Tensor

    def joined(self) -> Tensor:
        return _joined(self.rows)

    def figures(self) -> tuple[Any, ...]:
        """Mean, standard deviation, min, max, root mean square, and non-finite elements."""
        count, _, bad, mean, variance, low, high = self.joined()
        std = (variance * count / (count - 1).clamp(min=1)).sqrt()
        figures = torch.stack([mean, std, low, high, mean.hypot(variance.sqrt())])
        if self.is_by_index:
            return *figures.masked_fill(count == 0, math.nan), bad.long()
        return *(figures.flatten().tolist() if count else [None] * 5), int(bad)


def read_all(every: Sequence[Moments]) -> list[Total]:
    """Bring all these statistics to the CPU, with one read from each device."""
    waiting: list[Tensor] = []
    for device in {rows[0].device for moments in every for rows in moments.by_stream.values()}:
        wait_for(device)
    for moments in every:
        waiting += [torch.stack(rows) for rows in moments.by_stream.values()]
        waiting += [] if moments.voided is None else [moments.voided]
    read = iter(_copied_to_host(waiting))
    totals = []
    for moments in every:
        empty = _on_host([_NO_NUMBERS, *moments.on_host])
        rows = [empty.expand(-1, -1, 1 if moments.width is None else moments.width)]
        rows += [next(read) for _ in moments.by_stream]
        calls = moments.calls - (0 if moments.voided is None else int(next(read)))
        totals.append(Total(calls, moments.width is not None, torch.cat(rows)))
    return totals


def _copied_to_host(tensors: list[Tensor]) -> list[Tensor]:
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor.flatten())
    parts = {
        device: iter(torch.cat(flat).cpu().double().split_with_sizes([*map(len, flat)]))
        for device, flat in by_device.items()
    }
    return [next(parts[tensor.device]).view(tensor.shape) for tensor in tensors]
