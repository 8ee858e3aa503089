"""Drawing a sweep."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d

from hookkit._errors import UsageError
from hookkit._text import printable
from hookkit.tools._records import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS, _MOST_PANELS, _LONGEST_LABEL = 50, 48, 24
_LEAST_PIXELS = 3
"""The least width of what is drawn, so that it shows beside a frame or in a smaller picture."""


def heat_map(
    values: Tensor,
    baseline: float,
    modules: list[str],
    over: tuple[int, ...],
    title: str,
    labels: object,
) -> Figure:
    if not values.numel():
        raise UsageError(f"This sweep has no cell to plot: its shape is {tuple(values.shape)}.")
    effects = (values if over else values[:, None]) - baseline
    names = None if labels is None else _checked(labels, effects.shape[-1])
    if len(over) < 2:
        figure, grids = _one_panel(effects, modules), [effects]
    else:
        figure, grids = _panels(effects.flatten(1, -2), modules)
        figure.supylabel(f"index in dimension {', '.join(map(str, over[:-1]))}", fontsize=10)
    if over and names is None:
        figure.supxlabel(f"index in dimension {over[-1]}", fontsize=10)
    reach = float(effects.nan_to_num(0, 0, 0).abs().max()) or 1.0
    panels, images = figure.axes, []
    for panel, (rows, columns) in zip(panels, (grid.shape for grid in grids), strict=True):
        image = panel.imshow([[baseline]], "RdBu", extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
        image.set(clim=(baseline - reach, baseline + reach), interpolation="nearest")
        images.append(image)
        panel.set(aspect="auto", facecolor="gray")  # which shows where a value is NaN
        if names is not None:
            step = math.ceil(columns / (_MOST_LABELS if len(over) < 2 else _MOST_LABELS // 2))
            style: Any = {"rotation": 90, "fontsize": 8 if len(over) < 2 else 6}
            panel.set_xticks(range(0, columns, step), names[::step], parse_math=False, **style)
        elif over:
            panel.locator_params(axis="x", integer=True)
        else:
            panel.set_xticks([])
    figure.colorbar(image, ax=panels, label=f"metric (baseline {baseline:.4g})")
    figure.suptitle(printable(title), parse_math=False)
    figure.draw_without_rendering()  # which gives each panel its size
    for panel, image, grid in zip(panels, images, grids, strict=True):
        room = [max(int(pixels) // _LEAST_PIXELS, 1) for pixels in panel.bbox.size[::-1]]
        shown = _greatest(grid, *room).clamp(-reach, reach)
        image.set_data((shown + baseline).tolist())
    return figure


def _checked(labels: object, columns: int) -> list[str]:
    given = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"labels must be a list with a name for each column, not {given!r:.80}.")
    names = [printable(str(label)) for label in given]
    if len(names) != columns:
        raise UsageError(f"labels has {len(names)} names, and the sweep has {columns} columns.")
    return [n if len(n) <= _LONGEST_LABEL else n[: _LONGEST_LABEL - 3] + "..." for n in names]


def _greatest(effects: Tensor, rows: int, columns: int) -> Tensor:
    """At most so many rows and columns, each with the greatest effect of those it stands for."""
    size = min(rows, len(effects)), min(columns, effects.shape[1])
    _, places = adaptive_max_pool2d(effects.abs().nan_to_num(-1)[None], size, return_indices=True)
    return effects.flatten()[places[0]]


def _one_panel(effects: Tensor, modules: list[str]) -> Figure:
    step = math.ceil(len(effects) / _MOST_LABELS)
    names = [figures.label_of(name) for name in modules[::step]]
    figure = figures.new_figure(8, 2 + 0.24 * len(names))
    figure.subplots().set_yticks(range(0, len(effects), step), names, fontsize=8, parse_math=False)
    return figure


def _panels(effects: Tensor, modules: list[str]) -> tuple[Figure, list[Tensor]]:
    """A panel for each module, or for several if there are many, and what each is to show."""
    step = math.ceil(len(effects) / _MOST_PANELS)
    groups = torch.split(effects, step)
    grids = [_greatest(each.flatten(1), 1, each[0].numel()).view_as(each[0]) for each in groups]
    across = min(len(grids), 4)
    down = math.ceil(len(grids) / across)
    figure = figures.new_figure(1.5 + 2.4 * across, 1 + 1.9 * down)
    for place, first in enumerate(range(0, len(modules), step), 1):
        panel, more = figure.add_subplot(down, across, place), len(modules[first:][1:step])
        title = figures.label_of(modules[first]) + f" and {more} more" * (more > 0)
        panel.set_title(title, fontsize=8, parse_math=False)
        panel.locator_params(axis="y", integer=True)
        panel.tick_params(labelsize=7)
    return figure, grids
