"""Rows as aligned text and as HTML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar, overload

Row = TypeVar("Row", bound=tuple[Any, ...])


class Rows(Sequence[Row]):
    """A sequence of named tuples that prints as a table, and renders as one in a notebook."""

    _columns: ClassVar[tuple[str, ...]]

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = list(rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows | list | tuple) and self._rows == list(other)

    def __repr__(self) -> str:
        return aligned([list(self._columns), *self._cells()], self._numeric_columns())

    def _repr_html_(self) -> str:
        return as_html([list(self._columns), *self._cells()], self._numeric_columns())

    def _cells(self) -> Iterator[list[str]]:
        for row in self._rows:
            yield [printable(self._cell(name, getattr(row, name))) for name in self._columns]

    def _cell(self, column: str, value: Any) -> str:
        if column == "module":
            return module_label(value)
        if isinstance(value, float):
            return f"{value:.4g}"
        return "-" if value is None else str(value).removeprefix("torch." * (column == "dtype"))

    def _numeric_columns(self) -> list[bool]:
        return [
            any(type(getattr(row, name)) in (int, float) for row in self._rows)
            for name in self._columns
        ]


def aligned(lines: Sequence[Sequence[str]], is_numeric: Sequence[bool]) -> str:
    """The first line is the heading. Numeric columns are set to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.rjust if numeric else str.ljust for numeric in is_numeric]
    return "\n".join(
        "  ".join(f(c, w) for f, c, w in zip(aligns, line, widths, strict=True)).rstrip()
        for line in lines
    )


def as_html(lines: Sequence[Sequence[str]], is_numeric: Sequence[bool], caption: str = "") -> str:
    from html import escape  # a tenth of hookkit's import time

    sides = ["right" if numeric else "left" for numeric in is_numeric]

    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(sides, cells, strict=True)
        inner = "".join(f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for s, c in pairs)
        return f"<tr>{inner}</tr>"

    top = f"<caption>{escape(caption)}</caption>" if caption else ""
    body = "\n".join(line("td", cells) for cells in lines[1:])
    return f"<table>{top}<thead>{line('th', lines[0])}</thead><tbody>\n{body}\n</tbody></table>"


def module_label(name: str) -> str:
    return name or "(root)"


def printable(text: str) -> str:
    """`text` with line breaks and terminal codes spelled out."""
    return text if text.isprintable() else repr(text)[1:-1]
