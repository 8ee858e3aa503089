"""A patch for each module and each index of some dimensions, faster than the loop."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._errors import UsageError, warn
from hookkit._torch import dynamo
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.patching import At, path_for
from hookkit.tools._runtime.selection import Choice, Where
from hookkit.tools._sweep.cells import Cells
from hookkit.tools._sweep.checks import distance
from hookkit.tools._sweep.grid import Sweep
from hookkit.tools._sweep.guards import StateKept
from hookkit.tools._sweep.runner import Sweeper


@dynamo.always_eager
def sweep(
    model: nn.Module,
    where: Where,
    edit: object,
    *,
    inputs: Tensor | tuple[Any, ...] | Mapping[str, Any],
    metric: Callable[[Any], Tensor | float],
    at: At = "output",
    over: int | Sequence[int] = (),
    estimate: bool = False,
    batch_size: int = 16,
) -> Sweep:
    """`metric(output)` under a [`patch`][hookkit.patch] of each module at each index.

    It gives what a loop would. But what ends before the edit is not computed again, and several
    cells share a call. Each shortcut is checked, and left out where it would change the result.

    Args:
        model: Any module that gives one result for one input.
        where: The modules, as for [`select`][hookkit.select]. Each is a row of the result.
        edit: Anything that `patch` takes: a function, a constant or a `Capture`. A tensor with as
            many dimensions as the value gives each cell its own part, as a capture does.
        inputs: A tensor, a tuple of arguments, or a mapping of keyword arguments.
        metric: From the model's output to one number.
        at: The path of the value to edit, as for `patch`.
        over: The dimension, or several, each of whose indices is patched by itself.
        estimate: Give the first-order estimate of each cell (attribution patching), from one
            forward and one backward pass.
        batch_size: How many times as large as `inputs` the batch of one call may be.
    """
    if not callable(metric):
        raise UsageError(f"metric must be a function of the model's output, but got {metric!r}.")
    if type(batch_size) is not int or batch_size < 1:
        raise UsageError(f"batch_size must be a whole number from 1 up, but got {batch_size!r}.")
    choice, dims = Choice(model, [where]), _dimensions(over)
    cells = Cells(choice, edit, path_for(choice, at), dims)
    runner = Sweeper(model, _arguments(inputs), metric, cells)
    with StateKept(model), dynamo.without_compiling():
        if estimate:
            rows = runner.estimate()
        else:
            with torch.no_grad(), _progress_bar(runner.survey) as progress:
                rows = runner.run(batch_size, progress)
    values = torch.stack([rows[name].cpu() for name in choice.modules])
    baseline = runner.baseline.value.cpu()
    runner.refuse_noise_beside(values)
    if distance(values, baseline.expand_as(values)) == 0:
        warn(
            f"sweep: no cell moved the metric. {cells.at.text!r} may be a value that nothing "
            "reads, or the edit may leave it as it is."
        )
    return Sweep(values, [*choice.modules], baseline, cells.at.text, dims)


def _dimensions(over: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, over if isinstance(over, Sequence) else [over]))
    except TypeError:
        raise UsageError(
            f"over must be a dimension or several, such as 1 or (1, 2), but got {over!r}."
        ) from None


def _arguments(inputs: object) -> tuple[Args, Kwargs]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, Tensor | tuple):
        return ((inputs,) if isinstance(inputs, Tensor) else inputs), {}
    raise UsageError(
        "inputs must be a tensor, a tuple of arguments or a mapping of keyword arguments, but got "
        f"a {type(inputs).__name__}. For one argument of another kind, pass inputs=(argument,)."
    )


def _progress_bar(count: Callable[[], int]) -> Any:
    from tqdm.auto import tqdm  # slow to import

    is_shown = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(
        total=count(), desc="sweep", unit="cell", delay=2, leave=False, disable=not is_shown
    )
