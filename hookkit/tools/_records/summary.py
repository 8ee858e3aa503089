"""Statistics for each tensor of a capture."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hookkit._text import Rows
from hookkit._tree.state import is_numpy
from hookkit._tree.walk import all_paths, is_under
from hookkit.tools._numbers.moments import Moments, read_all, rows_of
from hookkit.tools._numbers.plain import (
    as_tensor,
    outside_modes_and_transforms,
    real_numbers_in,
    shape_of,
)
from hookkit.tools._records import figures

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
            is_wanted = (is_numpy(value) and value.ndim) or is_under(path, [*reduced])
            tensor = value if isinstance(value, Tensor) else as_tensor(value) if is_wanted else None
            if tensor is not None:
                found[path] = tensor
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
        return figures.scales(
            [figures.Point(r.module, r.phase, r.rms, r.nonfinite > 0) for r in rows]
        )


def summarize(leaves: Iterable[Leaf]) -> Summary:
    rows = []
    for *place, tensor in leaves:  # one at a time, since they may be read from disk
        moments = Moments()
        with outside_modes_and_transforms():
            moments.add(rows_of(real_numbers_in(tensor)))
            statistics = read_all([moments])[0].figures()
        rows.append(SummaryRow._make([*place, shape_of(tensor), tensor.dtype, *statistics]))
    return Summary(rows)
