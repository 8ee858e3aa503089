"""Showing which paths a module offers."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookkit._context.origins import Source
from hookkit._text import Rows
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import backward_pass_id
from hookkit._tree.walk import leaves_under
from hookkit._types import Args, Kwargs
from hookkit.tools._inside.following import attach_inside
from hookkit.tools._numbers.plain import shape_of
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.requests import Request
from hookkit.tools._runtime.selection import Choice, Where
from hookkit.tools._runtime.tool import Call, Tap, Tool

_LONGEST_SOURCE = 90


@always_eager
def list_paths(
    model: nn.Module, *where: Where, shared: bool = False
) -> AbstractContextManager[PathList, None]:
    """Within a `with` block, fill a table with the paths of each selected module's first call.

    It has a row for each tensor among the inputs, the operations, the parts of an attention and
    the outputs. Any of them can be given to `capture`, `patch` or `monitor` as `at=`.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
        shared: Serve every caller, and not only the calls made from inside the block.
    """
    return Block(_Listing(Choice(model, where)), shared=shared)


class PathRow(NamedTuple):
    """One tensor. `source` is the file, line and expression that made it, as `file:line: code`."""

    module: str
    path: str
    shape: tuple[int | None, ...]
    source: str
    dtype: torch.dtype | None = None
    """`None` only in a row that an older release pickled."""


class PathList(Rows[PathRow]):
    """Each module's paths in the order in which it ran them, and the modules as they began."""

    _columns = "module", "path", "shape", "dtype", "source"

    def __init__(self) -> None:
        self.by_module: dict[str, list[PathRow]] = {}

    @property
    def _rows(self) -> list[PathRow]:  # type: ignore[override]
        return [row for rows in self.by_module.values() for row in rows]

    def __iter__(self) -> Iterator[PathRow]:
        return iter(self._rows)

    def _cell(self, column: str, value: Any) -> str:
        if column != "source":
            return super()._cell(column, value)
        place, _, code = value.partition(": ")
        text = f"{os.path.basename(place)}: {code}" if code else os.path.basename(place)
        return text if len(text) <= _LONGEST_SOURCE else text[: _LONGEST_SOURCE - 3] + "..."


class _Listing(Tool[list[PathRow]]):
    name = "list_paths"

    def __init__(self, choice: Choice) -> None:
        self._choice = choice

    def start(self) -> PathList:
        self._table = PathList()
        return self._table

    def taps(self) -> Iterator[Tap]:
        for name, module in self._choice.modules.items():
            yield Tap(name, module, inputs=True, inside=attach_inside)

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        if ran is not None:
            self._choice.warn_of_unused(self.name, ran)
        return False

    def begin(self, call: Call[list[PathRow]]) -> bool:
        # A recomputation adds no rows. It still runs under the mode, so that compiled code inside
        # it takes the same way as it did the first time.
        call.state = (
            [] if call.is_recomputation else self._table.by_module.setdefault(call.name, [])
        )
        return call.number == 0

    def on_inputs(self, call: Call[list[PathRow]], args: Args, kwargs: Kwargs) -> None:
        named = call.parameters.by_name(args, kwargs)
        _add(call.state, call.name, "input", named, _source_of(call.module))

    def on_output(self, call: Call[list[PathRow]], output: Any) -> None:
        _add(call.state, call.name, "output", output, _source_of(call.module))

    def requests(self, call: Call[list[PathRow]]) -> Sequence[Request]:
        listeners = (partial(add, call.state, call.name) for add in (_add_operation, _add_part))
        return [Request.for_everything(*listeners)]


def _source_of(module: nn.Module) -> str:
    return str(Source.of_function(type(module).forward) or "")


def _add(rows: list[PathRow], name: str, path: str, value: Any, source: str) -> None:
    rows += [
        PathRow(name, leaf, shape_of(tensor), source, tensor.dtype)
        for leaf, tensor in leaves_under(path, value)
    ]


def _add_operation(
    rows: list[PathRow], name: str, point: str, source: Source, arguments: Any, result: Any, _: int
) -> None:
    if backward_pass_id() == -1:  # or else a checkpoint inside the forward is run again
        _add(
            rows,
            name,
            point if isinstance(result, Tensor) else f"{point}.output",
            result,
            str(source),
        )


def _add_part(
    rows: list[PathRow],
    name: str,
    point: str,
    source: Source,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> None:
    if backward_pass_id() == -1:  # or else a checkpoint inside the forward is run again
        rows.append(PathRow(name, point, tuple(shape), str(source), dtype))
