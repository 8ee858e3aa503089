"""The count, mean, spread and range of many tensors together, without reading from their device.

Each tensor gives one row of five numbers, in double precision. Its spread is taken around its own
mean, and rows are joined by the parallel-variance formula, so a small spread on a large mean stays
exact where a sum of squares would lose it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookkit._torch.operations import outside_modes
from hookkit.tools._statistics.numbers import numbers_in

_MOST_ROWS = 64
_CHUNK = 1 << 24  # elements, which bounds the memory for their copy in double precision
_NO_NUMBERS = 0.0, 0.0, 0.0, math.inf, -math.inf


class Moments:
    """Rows of (finite elements, their mean, their summed squared deviation, min, max)."""

    def __init__(self) -> None:
        self.calls = self.elements = 0
        self.rows: dict[torch.device, list[Tensor]] = {}

    def add(self, tensor: Tensor) -> None:
        with outside_modes(), torch.no_grad():
            numbers = numbers_in(tensor).as_subclass(Tensor).reshape(-1)
            self.calls += 1
            self.elements += numbers.numel()
            rows = self.rows.setdefault(numbers.device, [])
            for start in range(0, numbers.numel(), _CHUNK):
                rows.append(_row_of(numbers[start : start + _CHUNK]))
            if len(rows) >= _MOST_ROWS:
                rows[:] = [_joined(torch.stack(rows))]


def _row_of(numbers: Tensor) -> Tensor:
    wide = torch.float32 if numbers.is_mps else torch.float64  # which that device lacks
    if numbers.is_cpu:  # where looking costs no wait, and saves half of the work
        low, high = (float(end) for end in torch.aminmax(numbers))
        if math.isfinite(low) and math.isfinite(high):
            centred = numbers.to(wide, copy=True)
            mean = centred.mean()
            squares = centred.sub_(mean).dot(centred)
            return centred.new_tensor([len(centred), float(mean), float(squares), low, high])
    is_finite = numbers.isfinite()
    count = is_finite.sum().to(wide)
    centred = numbers.nan_to_num(0, 0, 0).to(wide)
    mean = centred.sum() / count.clamp(min=1)
    squares = centred.sub_(mean).mul_(is_finite).square_().sum()
    ends = numbers.where(is_finite, math.inf).amin(), numbers.where(is_finite, -math.inf).amax()
    return torch.stack([count, mean, squares, ends[0].to(wide), ends[1].to(wide)])


def _joined(rows: Tensor) -> Tensor:
    counts, means, squares, lows, highs = rows.unbind(1)
    count = counts.sum()
    mean = (counts * means).sum() / count.clamp(min=1)
    spread = (squares + counts * (means - mean).square()).sum()
    return torch.stack([count, mean, spread, lows.amin(), highs.amax()])


class Total(NamedTuple):
    """`Moments` as plain numbers."""

    calls: int
    elements: int
    rows: list[Sequence[float]]

    @staticmethod
    def join(totals: Sequence[Total]) -> Total:
        rows = [row for total in totals for row in total.rows]
        return Total(sum(t.calls for t in totals), sum(t.elements for t in totals), rows)

    def figures(self) -> tuple[Any, ...]:
        """Calls, mean, standard deviation, min, max, root mean square, and non-finite elements."""
        rows = torch.tensor([_NO_NUMBERS, *self.rows], dtype=torch.float64, device="cpu")
        count, mean, squares, low, high = _joined(rows).tolist()
        if not count:
            return self.calls, *[None] * 5, self.elements
        std, rms = (
            math.sqrt(squares / max(count - 1, 1)),
            math.hypot(mean, math.sqrt(squares / count)),
        )
        return self.calls, mean, std, low, high, rms, self.elements - int(count)


def read_all(every: Sequence[Moments]) -> list[Total]:
    """With one read from each device."""
    waiting: dict[torch.device, list[Tensor]] = {}
    for moments in every:
        for device, rows in moments.rows.items():
            waiting.setdefault(device, []).extend(rows)
    read = {device: iter(torch.stack(rows).tolist()) for device, rows in waiting.items() if rows}
    return [
        Total(
            m.calls,
            m.elements,
            [next(read[device]) for device, rows in m.rows.items() for _ in rows],
        )
        for m in every
    ]
