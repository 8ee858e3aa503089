"""The result of a sweep, and its tables."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hookkit._errors import UsageError
from hookkit._text import Rows, aligned, as_html, module_label, printable
from hookkit.tools._sweep.heat_map import heat_map

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS, _MOST_COLUMNS = 100, 24


class CellRow(NamedTuple):
    """One cell of a [`Sweep`][hookkit.Sweep]. Over examples, its numbers are means."""

    module: str
    index: tuple[int, ...]  # type: ignore[assignment]
    """One number for each dimension in `over`."""
    value: float
    effect: float
    """The value less the baseline."""
    error: float | None
    """The standard error of the effect. It is `None` with fewer than two examples."""


class CellList(Rows[CellRow]):
    """What [`Sweep.top`][hookkit.Sweep.top] gives: rows that print as a table."""

    _columns = CellRow._fields


class Sweep:
    """What [`sweep`][hookkit.sweep] gives. It prints as a table, and renders as one in a notebook.

    Attributes:
        values: The metric, on the CPU: a row for each module, then a dimension for each in `over`,
            then the examples if the metric gives a number for each.
        modules: The name of each row's module.
        baseline: The metric without an edit.
    """

    def __init__(
        self, values: Tensor, modules: list[str], baseline: Tensor, at: str, over: tuple[int, ...]
    ) -> None:
        self.values: Tensor = values
        self.modules: list[str] = modules
        self.baseline: Tensor = baseline
        self._at, self._over = at, over

    def top(self, count: int | None = None) -> CellList:
        """The cells whose effect is greatest, up or down, in that order. By default all of them."""
        if count is not None and not (isinstance(count, Integral) and count >= 0):
            raise UsageError(f"top takes a number of cells from 0 up, but got {count!r}.")
        by_example = self.values.double() - self.baseline
        values, effects = self._means(self.values), self._means(by_example)
        sizes = effects.abs().nan_to_num(-1, math.inf).flatten()  # a NaN comes last
        order = sizes.argsort(descending=True, stable=True)[:count]
        cells, examples = torch.unravel_index(order, effects.shape), self.baseline.numel()
        errors: list[float | None] = [None] * len(order)
        if examples > 1 and errors:
            errors = (by_example[cells].std(-1) / math.sqrt(examples)).tolist()
        places = torch.stack(cells, 1).tolist()
        rows = zip(places, values[cells].tolist(), effects[cells].tolist(), errors, strict=True)
        return CellList([CellRow(self.modules[at[0]], (*at[1:],), v, e, s) for at, v, e, s in rows])

    @staticmethod
    def cat(grids: Iterable[Sweep]) -> Sweep:
        """One sweep with the examples of all these. One that has one number counts as one."""
        given = [*grids] if isinstance(grids, Iterable) else []
        if not given or not all(isinstance(grid, Sweep) for grid in given):
            raise UsageError(f"Sweep.cat takes a list of sweeps, but got {grids!r:.80}.")
        first = given[0]
        for number, grid in enumerate(given):
            for (what, wanted), found in zip(
                first._kind().items(), grid._kind().values(), strict=True
            ):
                if found != wanted:
                    raise UsageError(
                        f"Sweep.cat: sweep {number} has the {what} {found!r:.200}, and the first "
                        f"has {wanted!r:.200}. Sweep the same cells for each batch."
                    )
        values = torch.cat(
            [g.values if g.baseline.dim() else g.values[..., None] for g in given], -1
        )
        baseline = torch.cat([grid.baseline.reshape(-1) for grid in given])
        return Sweep(values, [*first.modules], baseline, first._at, first._over)

    def _kind(self) -> dict[str, object]:
        sizes = tuple(self.values.shape[1 : 1 + len(self._over)])
        return {"modules": self.modules, "path": self._at, "dimensions": self._over, "sizes": sizes}

    def plot(self, labels: Sequence[object] | None = None) -> Figure:
        """A heat map of the means, white at the baseline. Needs `plot`.

        With two or more dimensions in `over`, each module has a panel. Where cells share a pixel,
        it shows the one with the greatest effect.

        Args:
            labels: A name for each column, which is an index of the last dimension in `over`.
        """
        values, baseline = self._means(self.values), float(self._means(self.baseline))
        return heat_map(values, baseline, self.modules, self._over, self._at, labels)

    def _means(self, values: Tensor) -> Tensor:
        return values.double().mean(-1) if self.baseline.dim() else values.double()

    def __repr__(self) -> str:
        return f"{self._title()}\n{aligned(*self._table())}"

    def _repr_html_(self) -> str:
        return as_html(*self._table(), caption=self._title())

    def _title(self) -> str:
        over = f" over dimension {', '.join(map(str, self._over))}" if self._over else ""
        means = f", means of {len(self.baseline)} examples" if self.baseline.dim() else ""
        baseline = float(self._means(self.baseline))
        return printable(f"Sweep of {self._at}{over}{means}, baseline {baseline:.4g}")

    def _table(self) -> tuple[list[list[str]], list[bool]]:
        """The last dimension runs across, and each other one adds lines."""
        values = self._means(self.values) if self._over else self._means(self.values)[:, None]
        is_cut = values.shape[-1] > _MOST_COLUMNS
        heads = [*map(str, range(values.shape[-1]))] if self._over else ["value"]
        lines = [["module", *heads[:_MOST_COLUMNS], *["..."] * is_cut]]
        places = itertools.product(*map(range, values.shape[:-1]))
        for row, *rest in itertools.islice(places, _MOST_ROWS):
            label = printable(module_label(self.modules[row])) + (f" {rest}" if rest else "")
            numbers = values[(row, *rest)][:_MOST_COLUMNS].tolist()
            lines.append([label, *(f"{number:.4g}" for number in numbers), *["..."] * is_cut])
        if math.prod(values.shape[:-1]) > _MOST_ROWS:
            lines.append(["..."] * len(lines[0]))
        return lines, [False, *[True] * (len(lines[0]) - 1)]
