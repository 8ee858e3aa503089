"""What a tool asks for from one call's `forward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from hookkit._context.origins import Source
from hookkit._types import Args, Kwargs

Locate = Callable[[Any, str], tuple[Any, str]]
"""From a value and a path into it: both again, with a default filled in or a name for a number."""

OnOperation = Callable[[str, Source, Any, Any, int], None]
"""Gets an operation's path, source, arguments and result, and the number of its first node."""

OnPart = Callable[[str, Source, Sequence[int], torch.dtype], None]
"""Gets the path, source, shape and dtype of a part of the attention."""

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

    tool: str = field(init=False)
    module_name: str = field(init=False)
    notes: dict[object, Any] = field(init=False)
    """These three are filled in from the tap that asks. `notes` are the tool's."""

    on_inputs: Callable[[Args, Kwargs], None] | None = field(default=None, init=False)
    on_output: Callable[[Any], None] | None = field(default=None, init=False)
    sees_kernels: bool = field(default=False, init=False)
    """These three are for one that wants everything, and follows the flow of data. It is then also
    shown the operations inside a custom autograd `Function`, which have no path."""

    @staticmethod
    def for_everything(on_operation: OnOperation, on_part: OnPart | None = None) -> Request:
        return Request(EVERYTHING, "output", "watch", lambda v, _: v, None, on_operation, on_part)
