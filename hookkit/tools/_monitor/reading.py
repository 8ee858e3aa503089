"""The table that a monitor gives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from hookkit._text import Rows, module_label, printable
from hookkit.tools._monitor.tally import PARAMETERS, Key
from hookkit.tools._records import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 4


class ReadingRow(NamedTuple):
    """One leaf in one phase. The figures are those of all its finite elements, over all calls.

    A figure is `None` if no element was finite. With `by=` it is a 1-D tensor, with NaN for that.
    """

    module: str
    path: str
    phase: str
    calls: int
    # `Any` stands for `Tensor` and `None`, with which a checker would reject `max(r.rms for ...)`.
    mean: float | Any
    std: float | Any
    min: float | Any
    max: float | Any
    rms: float | Any
    nonfinite: int | Any


class Reading(Rows[ReadingRow]):
    """Values in the order of the forward pass, then gradients and updates as they came."""

    _columns = ReadingRow._fields
    _left_out: Sequence[str] = ()
    """Why some values have no row. The default serves readings that release 0.2 pickled."""

    def __init__(self, rows: Sequence[ReadingRow], left_out: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self._left_out = left_out

    def scalars(self) -> dict[str, float]:
        """The figures for a logger, as in `{"blocks.0/output/forward/rms": 0.31}`.

        With `by=` each tag ends with the index, as in `blocks.0/output/forward/rms/3`.
        """
        return {
            f"{module_label(row.module)}/{row.path}/{row.phase}/{name}{ending}": number
            for row in self
            for name, figure in zip(row._fields[4:], row[4:], strict=True)
            for ending, number in _numbers(figure)
            if not math.isnan(number)
        }

    def plot(self) -> Figure:
        """The root mean square in each phase, by layer. Needs the `plot` extra."""
        points = [
            figures.Point(_label(row), row.phase, None if math.isnan(rms) else rms, bad > 0)
            for row in self
            for (_, rms), (_, bad) in zip(_numbers(row.rms), _numbers(row.nonfinite), strict=True)
        ]
        return figures.scales(points)

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *map(printable, self._left_out)])

    def _repr_html_(self) -> str:
        from html import escape

        return super()._repr_html_() + "".join(f"<p>{escape(note)}</p>" for note in self._left_out)

    def _cell(self, column: str, value: Any) -> str:
        if not isinstance(value, Tensor):
            return super()._cell(column, value)
        if len(value) <= _MOST_SHOWN:
            return f"[{', '.join(self._cell(column, each) for each in value.tolist())}]"
        known = value[~value.isnan()].tolist() or [None]
        return f"{self._cell(column, min(known))} to {self._cell(column, max(known))}"


def note_on_missing_gradients(keys: Iterable[Key]) -> list[str]:
    """A sentence that names the modules with a value among `keys` but no gradient, if any."""
    values = [key for key in keys if not key.path.startswith(PARAMETERS)]
    reached = {key.module for key in values if key.phase == "backward"}
    names = {repr(module_label(key.module)): None for key in values if key.module not in reached}
    note = f"These modules ran, but no gradient was recorded for them: {', '.join(names)}."
    return [note] if names else []


def _numbers(figure: Any) -> Iterator[tuple[str, float]]:
    """Each number in a figure, with the ending of its tag."""
    if isinstance(figure, Tensor):
        yield from ((f"/{index}", float(each)) for index, each in enumerate(figure.tolist()))
    else:
        yield "", math.nan if figure is None else float(figure)


def _label(row: ReadingRow) -> str:
    if not row.path.startswith(PARAMETERS):
        return row.module
    return f"{module_label(row.module)} {row.path.removeprefix(PARAMETERS)}"
