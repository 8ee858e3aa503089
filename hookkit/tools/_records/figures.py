"""Plotting a number for each layer."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hookkit._errors import import_extra
from hookkit._text import module_label, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 50
_LONGEST_LABEL = 56


class Point(NamedTuple):
    module: str
    phase: str
    value: float | None
    flagged: bool


def scales(points: Sequence[Point]) -> Figure:
    titles = {"forward": "activation", "backward": "gradient", "update": "update"}
    titles = {phase: f"{title} scale (RMS)" for phase, title in titles.items()}
    return by_layer(points, titles, flag="holds NaN or inf")


def new_figure(width: float, height: float) -> Figure:
    """A figure made without pyplot, which would keep it alive and may open a window."""
    make = import_extra("matplotlib.figure", "plot").Figure
    figure: Figure = make(figsize=(width, height), layout="constrained")
    vars(figure)["_repr_png_"] = partial(_png, figure)  # for notebooks that have not used pyplot
    return figure


def by_layer(points: Sequence[Point], titles: dict[str, str], flag: str) -> Figure:
    """One row for each module, first at the top, and one panel for each phase."""
    rows = {module: row for row, module in enumerate(dict.fromkeys(p.module for p in points))}
    phases = [phase for phase in titles if any(p.phase == phase for p in points)] or ["forward"]
    step = math.ceil(len(rows) / _MOST_LABELS) or 1
    labelled = list(rows)[::step]
    figure = new_figure(3.5 + 3.5 * len(phases), 1.6 + 0.19 * len(labelled))
    panels = figure.subplots(1, len(phases), sharey=True, squeeze=False)[0]
    for panel, phase in zip(panels, phases, strict=True):
        _draw(panel, [point for point in points if point.phase == phase], rows, flag)
        panel.set_xlabel(titles[phase])
    labels = [label_of(module) for module in labelled]
    panels[0].set_yticks([rows[m] for m in labelled], labels, fontsize=8, parse_math=False)
    panels[0].set_ylim(len(rows) - 0.5 + step / 2, -0.5 - step / 2)
    if step > 1:
        panels[0].set_ylabel(f"{len(rows)} modules, one in {step} labelled")
    return figure


def _draw(panel: Any, points: Sequence[Point], rows: dict[str, int], flag: str) -> None:
    positive = [p.value for p in points if p.value and math.isfinite(p.value)]
    # A log scale has no place for zero or infinity, so those sit at the edges.
    low, high = (min(positive) / 4, max(positive) * 4) if positive else (0.25, 4.0)
    size = 16 if len(rows) <= 100 else 7
    groups = {
        ("o", "tab:blue", None): [p for p in points if not p.flagged and p.value],
        ("<", "tab:gray", "zero"): [p for p in points if not p.flagged and p.value == 0],
        ("x", "tab:red", flag): [p for p in points if p.flagged],
    }
    for (marker, color, label), group in groups.items():
        if group:
            xs = [high if p.value is None else max(low, min(high, p.value)) for p in group]
            ys = [rows[p.module] for p in group]
            panel.scatter(xs, ys, s=size, marker=marker, color=color, label=label)
    panel.set_xscale("log")
    panel.set_xlim(low / 1.5, high * 1.5)
    panel.grid(alpha=0.3)
    if panel.get_legend_handles_labels()[1]:
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=8, frameon=False)


def label_of(module: str) -> str:
    text = printable(module_label(module))
    return text if len(text) <= _LONGEST_LABEL else "..." + text[3 - _LONGEST_LABEL :]


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
