"""Statistics for each tensor of a capture."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hookkit._text import Rows
from hookkit._tree.copies import is_numpy
from hookkit._tree.walk import all_paths, is_under
from hookkit.tools._reports import figures
from hookkit.tools._statistics.numbers import numbers_in, shape_of, widened

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Leaf(NamedTuple):
    module: str
    call: int
    path: str
    phase: str
    tensor: Tensor


def leaves_of(by_path: dict[str, Any], reduced: Collection[str]) -> dict[str, Tensor]:
    """The tensors and arrays of one call, and the numbers that `keep` gave at `reduced`."""
    found = {}
    for at, root in by_path.items():
        for path, value in all_paths(root, at):
            if isinstance(value, Tensor):
                found[path] = value
            elif is_numpy(value) and (value.ndim or is_under(path, [*reduced])):
                if value.dtype.kind in "biufc":
                    native = value[...].astype(value.dtype.newbyteorder("="), order="C")
                    found[path] = torch.from_numpy(native)
            elif isinstance(value, Number) and is_under(path, [*reduced]):
                found[path] = torch.tensor(
                    value, dtype=torch.float64 if isinstance(value, float) else None
                )
    return found


class SummaryRow(NamedTuple):
    """One tensor. The statistics cover its finite elements, by magnitude if they are complex."""

    module: str
    call: int
    path: str
    phase: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    rms: float | None
    nonfinite: int


class Summary(Rows[SummaryRow]):
    """Values in the order of the forward pass, then gradients in the order of the backward pass."""

    _columns = SummaryRow._fields

    def plot(self) -> Figure:
        """The root mean square of the activations and gradients, by layer. Needs `plot`."""
        rows = [row for row in self if row.dtype.is_floating_point or row.dtype.is_complex]
        return plot_scales(rows)


def plot_scales(rows: Iterable[Any]) -> Figure:
    points = [figures.Point(r.module, r.phase, r.rms, r.nonfinite > 0) for r in rows]
    titles = {"forward": "activation scale (RMS)", "backward": "gradient scale (RMS)"}
    return figures.by_layer(points, titles, flag="holds NaN or inf")


def summarize(leaves: Iterable[Leaf]) -> Summary:
    return Summary([_row(leaf) for leaf in leaves])


def _row(leaf: Leaf) -> SummaryRow:
    numbers = widened(numbers_in(leaf.tensor))
    finite = numbers[numbers.isfinite()]
    finite = finite.abs() if finite.is_complex() else finite
    statistics: list[Any] = [None] * 5
    if finite.numel():
        spread = finite.std() if finite.numel() > 1 else finite.new_zeros(())
        parts = finite.mean(), spread, finite.min(), finite.max(), finite.square().mean().sqrt()
        statistics = torch.stack(parts).tolist()
    description = shape_of(leaf.tensor), leaf.tensor.dtype
    return SummaryRow._make([*leaf[:4], *description, *statistics, numbers.numel() - len(finite)])
