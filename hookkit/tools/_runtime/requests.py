"""What a tool asks for from one call's `forward`."""

from __future__ import annotations

import inspect
import itertools
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from torch import Tensor

from hookkit._types import Args, Kwargs


class Source(NamedTuple):
    """A place in the model's code. It prints as `file:line: expression`."""

    code: CodeType
    line: int
    instruction: int | None = None

    @staticmethod
    def of_function(function: Any) -> Source | None:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return None if code is None else Source(code, code.co_firstlineno)

    def __str__(self) -> str:
        place = f"{self.code.co_filename}:{self.line}"
        return f"{place}: {text}" if (text := self._expression()) else place

    def _expression(self) -> str:
        if self.instruction is None:
            return f"{self.code.co_name}(...)"
        file = self.code.co_filename
        spans: Any = getattr(self.code, "co_positions", tuple)()
        span: Any = next(itertools.islice(spans, self.instruction // 2, None), [None])
        if None in span:  # Python 3.10 knows only the line
            return linecache.getline(file, self.line).strip()
        first, last, start, end = span
        lines = [linecache.getline(file, number).encode() for number in range(first, last + 1)]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        return " ".join(b" ".join(lines).decode(errors="replace").split())


Locate = Callable[[Any, str], tuple[Any, str]]
"""From a value and a path into it: both again, with a default filled in or a name for a number."""

OnOperation = Callable[[str, Source, Any, Any, int], None]
"""Gets an operation's path, source, arguments and result, and the number of its first node."""

OnPart = Callable[[str, Source, Sequence[int]], None]
"""Gets the path, source and shape of a part of the attention."""

EVERYTHING = "*"


@dataclass
class Request:
    point: str
    """Such as `ops.add.0` or `attention.probs`."""
    side: str
    """`"output"` for the result, or `"input"` for the arguments by name."""
    effect: Literal["watch", "graph", "edit"]
    """With `"graph"`, the value must be one that the model's gradient passes."""
    visit: Callable[[Any, Locate], Any]
    """Gets the value, and gives the one to go on with."""
    on_gradient: Callable[[str, Tensor], None] | None = None
    """A grad hook, whose paths begin with `side`."""
    on_operation: OnOperation | None = None
    on_part: OnPart | None = None
    withhold: Callable[[str], None] | None = None
    """For a tool that only watches: gets the reason why a value would be wrong, and the model runs
    on. Without it, that reason is raised."""
    client: Client = field(init=False)

    on_inputs: Callable[[Args, Kwargs], None] | None = field(default=None, init=False)
    on_output: Callable[[Any], None] | None = field(default=None, init=False)
    sees_kernels: bool = field(default=False, init=False)
    """These three are for one that wants everything, and follows the flow of data. It is then also
    shown the operations inside a custom autograd `Function`, which have no path."""

    @staticmethod
    def for_everything(on_operation: OnOperation, on_part: OnPart | None = None) -> Request:
        return Request(EVERYTHING, "output", "watch", lambda v, _: v, None, on_operation, on_part)


@dataclass(eq=False)
class Client:
    """One tool's interest in one module."""

    tool: str
    module_name: str
    rank: int
    """Where tools meet at a value, the lowest comes first."""
    requests: Callable[[], Sequence[Request]]
    """Asked as each call begins."""
    notes: dict[object, Any]
    """Shared by all of the tool's modules, and kept from call to call."""
