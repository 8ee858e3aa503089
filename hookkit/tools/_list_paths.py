"""Showing which paths a module offers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from hookkit._calls.block import Block, in_backward, inside
from hookkit._signature import forward_parameters
from hookkit._text import Rows
from hookkit._tree.walk import leaves_under
from hookkit._types import Args, Kwargs
from hookkit.tools._select import Where, select
from hookkit.tools._statistics.numbers import shape_of

if TYPE_CHECKING:
    from hookkit._inside.requests import Request, Source

_LONGEST_SOURCE = 90


def list_paths(model: nn.Module, *where: Where) -> AbstractContextManager[PathList, None]:
    """Within a `with` block, fill a table with the paths of each selected module's first call.

    It has a row for each tensor among the inputs, the operations, the parts of an attention and
    the outputs. Any of them can be given to `capture`, `patch` or `monitor` as `at=`.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
    """
    return _Listing(select(model, *where))


class PathRow(NamedTuple):
    """One tensor. `source` is the file, line and expression that made it, as `file:line: code`."""

    module: str
    path: str
    shape: tuple[int | None, ...]
    source: str


class PathList(Rows[PathRow]):
    """Each module's paths in the order in which it ran them, and the modules as they began."""

    _columns = PathRow._fields

    def __init__(self) -> None:
        self.by_module: dict[str, list[PathRow]] = {}

    @property
    def _rows(self) -> list[PathRow]:  # type: ignore[override]
        return [row for rows in self.by_module.values() for row in rows]

    def __iter__(self) -> Any:
        return iter(self._rows)

    def _cell(self, column: str, value: Any) -> str:
        if column != "source":
            return super()._cell(column, value)
        place, _, code = value.partition(": ")
        text = f"{os.path.basename(place)}: {code}" if code else os.path.basename(place)
        return text if len(text) <= _LONGEST_SOURCE else text[: _LONGEST_SOURCE - 3] + "..."


class _Listing(Block[list[PathRow]]):
    tool = "list_paths"

    def set_up(self) -> PathList:
        self._table = PathList()
        return self._table

    def install(self, name: str, module: nn.Module) -> None:
        self.follow_calls(name, module, reads_inputs=True)
        self.follow_inside(name, module)

    def begin(self, name: str) -> list[PathRow] | None:
        if in_backward() or self.count(name) > 0:
            return None
        return self._table.by_module.setdefault(name, [])

    def on_inputs(
        self, name: str, call: list[PathRow], module: nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        _add(
            call,
            name,
            "input",
            forward_parameters(module).by_name(args, kwargs),
            _source_of(module),
        )

    def on_output(self, name: str, call: list[PathRow], output: Any) -> None:
        _add(call, name, "output", output, _source_of(self.modules[name]))

    def requests(self, name: str, call: list[PathRow]) -> Sequence[Request]:
        return [
            inside().Request.for_everything(
                partial(_add_operation, call, name), partial(_add_part, call, name)
            )
        ]


def _source_of(module: nn.Module) -> str:
    from hookkit._inside.requests import Source

    return str(Source.of_function(type(module).forward) or "")


def _add(rows: list[PathRow], name: str, path: str, value: Any, source: str) -> None:
    rows += [
        PathRow(name, leaf, shape_of(tensor), source) for leaf, tensor in leaves_under(path, value)
    ]


def _add_operation(
    rows: list[PathRow], name: str, point: str, source: Source, arguments: Any, result: Any, _: int
) -> None:
    if not in_backward():
        _add(
            rows,
            name,
            point if isinstance(result, Tensor) else f"{point}.output",
            result,
            str(source),
        )


def _add_part(
    rows: list[PathRow], name: str, point: str, source: Source, shape: Sequence[int]
) -> None:
    if not in_backward():
        rows.append(PathRow(name, point, tuple(shape), str(source)))
