"""The result of a sweep: a table, and a heat map."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hookkit._text import aligned, as_html, module_label, printable
from hookkit.tools._records import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS, _MOST_COLUMNS, _MOST_PANELS = 100, 24, 48


class Sweep:
    """What [`sweep`][hookkit.sweep] gives. It prints as a table, and renders as one in a notebook.

    Attributes:
        values: The metric, on the CPU: a row for each module, then a dimension for each in `over`.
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

    def __repr__(self) -> str:
        return f"{self._title()}\n{aligned(*self._table())}"

    def _repr_html_(self) -> str:
        return as_html(*self._table(), caption=self._title())

    def _title(self) -> str:
        over = f" over dimension {', '.join(map(str, self._over))}" if self._over else ""
        return printable(f"Sweep of {self._at}{over}, baseline {float(self.baseline):.4g}")

    def _table(self) -> tuple[list[list[str]], list[bool]]:
        """The last dimension runs across, and each other one adds lines."""
        values = self.values if self._over else self.values[:, None]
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

    def plot(self) -> Figure:
        """A heat map, white at the baseline. Needs `plot`.

        With two or more dimensions in `over`, each module has a panel.
        """
        values, baseline = self.values.double(), float(self.baseline)
        reach = float((values - baseline).nan_to_num(0, 0, 0).abs().max()) or 1.0
        colors = {"cmap": "RdBu", "vmin": baseline - reach, "vmax": baseline + reach}
        if len(self._over) < 2:
            figure, image = self._plot_rows(values.reshape(len(values), -1), colors)
        else:
            figure, image = self._plot_panels(values.flatten(1, -2), colors)
        figure.colorbar(image, ax=figure.axes, label=f"metric (baseline {baseline:.4g})")
        figure.suptitle(printable(self._at), parse_math=False)
        return figure

    def _plot_rows(self, values: Tensor, colors: dict[str, Any]) -> tuple[Figure, Any]:
        step = math.ceil(len(values) / 50)
        figure = figures.new_figure(7, 1.6 + 0.24 * len(values[::step]))
        panel = figure.subplots()
        image = panel.imshow(values.tolist(), aspect="auto", interpolation="nearest", **colors)
        labels = [figures.label_of(name) for name in self.modules[::step]]
        panel.set_yticks(range(0, len(values), step), labels, fontsize=8, parse_math=False)
        if self._over:
            panel.set_xlabel(f"index in dimension {self._over[0]}")
            panel.locator_params(axis="x", integer=True)
        else:
            panel.set_xticks([])
        return figure, image

    def _plot_panels(self, values: Tensor, colors: dict[str, Any]) -> tuple[Figure, Any]:
        shown = range(0, len(values), math.ceil(len(values) / _MOST_PANELS))
        across = min(len(shown), 4)
        down = math.ceil(len(shown) / across)
        figure = figures.new_figure(1.5 + 2.4 * across, 1 + 1.9 * down)
        for place, row in enumerate(shown, 1):
            panel = figure.add_subplot(down, across, place)
            image = panel.imshow(
                values[row].tolist(), aspect="auto", interpolation="nearest", **colors
            )
            panel.set_title(figures.label_of(self.modules[row]), fontsize=8, parse_math=False)
            panel.locator_params(integer=True)
            panel.tick_params(labelsize=7)
        figure.supxlabel(f"index in dimension {self._over[-1]}", fontsize=10)
        figure.supylabel(f"index in dimension {', '.join(map(str, self._over[:-1]))}", fontsize=10)
        return figure, image
