"""One call of the model on a sweep's inputs, with some tools on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.state import with_own_state
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.passes import ModelPass
from hookkit.tools._runtime.tool import Tool
from hookkit.tools._sweep.batches import copy_of, repeated
from hookkit.tools._sweep.cells import Cells
from hookkit.tools._sweep.guards import Mode
from hookkit.tools._sweep.metric import measure


class Result(NamedTuple):
    output: Any
    value: Tensor


class Calls:
    def __init__(
        self,
        model: nn.Module,
        arguments: tuple[Args, Kwargs],
        metric: Callable[[Any], Any],
        cells: Cells,
    ) -> None:
        self._model, self._arguments, self.metric, self.cells = model, arguments, metric, cells
        cells.own_pass = ModelPass(0, None, (model, *arguments))
        self.batch = next((len(t) for _, t in leaves(arguments) if t.dim() > 0), 0)

    def output(self, *tools: Tool[Any] | Mode, times: int = 1) -> Any:
        if tools:  # A `with` statement ends its block wherever Ctrl-C strikes. `ExitStack` may not.
            first = tools[0]
            with first if isinstance(first, Mode) else Block(first, is_quiet=True):
                return self.output(*tools[1:], times=times)
        args, kwargs = repeated(with_own_state(self._arguments, self._model), times, self.batch)
        return self._model(*args, **kwargs)

    def result(self, *tools: Tool[Any]) -> Result:
        """With a copy: the metric may write into the output, and the model may use it again."""
        output = self.output(*tools)
        return Result(copy_of(output), measure(self.metric, output))
