"""Calling the model and the metric for a sweep, and restoring what those calls change."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookkit._context.exiting import SureExit
from hookkit._errors import UsageError, name_of
from hookkit._torch.dynamo import stance_restorer
from hookkit._torch.operations import insert_mode, remove_mode
from hookkit._tree.walk import leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.state import with_own_state
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.passes import ModelPass
from hookkit.tools._runtime.tool import Tool
from hookkit.tools._sweep.batches import copy_of, repeated
from hookkit.tools._sweep.cells import SweepPatch


class StateKept(SureExit):
    """Restores the grad mode, whether torch compiles, and the model's buffers, even on Ctrl-C.

    Without it, a batch norm in training mode would keep the statistics of the edited calls. The
    copies are on the CPU, since a quantized model's buffers may be its weights and fill its device.
    """

    def __init__(self, model: nn.Module) -> None:
        self._had_grad, self._restore_stance = torch.is_grad_enabled(), stance_restorer()
        self._kept = [
            (module, name, buffer, None if buffer.is_meta else buffer.to("cpu", copy=True))
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    def __enter__(self) -> None:
        pass

    def end(self, error: BaseException | None) -> None:
        torch.set_grad_enabled(self._had_grad)
        self._restore_stance()
        for module, name, buffer, values in self._kept:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if values is None or torch.equal(buffer.cpu(), values):
                continue
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
            else:
                buffer.data = values.to(buffer.device)

    def after_end(self, error: BaseException | None) -> bool:
        return False


class Mode(SureExit, TorchFunctionMode):
    """A torch function mode that is sure to leave torch's stack, wherever Ctrl-C strikes."""

    def __enter__(self) -> None:
        insert_mode(self)

    def end(self, error: BaseException | None) -> None:
        remove_mode(self)

    def after_end(self, error: BaseException | None) -> bool:
        return False


class Result(NamedTuple):
    """The model's output, and the metric's value for it."""

    output: Any
    value: Tensor


class ModelCalls:
    """Calls the model on fresh copies of the sweep's inputs, which it may write into."""

    def __init__(
        self,
        model: nn.Module,
        arguments: tuple[Args, Kwargs],
        metric: Callable[[Any], Any],
        patch: SweepPatch,
    ) -> None:
        self._model, self._arguments, self.metric, self.patch = model, arguments, metric, patch
        patch.own_pass = ModelPass(0, None, (model, *arguments))
        self.batch = next((len(t) for _, t in leaves(arguments) if t.dim() > 0), 0)

    def output(self, *tools: Tool[Any] | Mode, times: int = 1) -> Any:
        """The model's output with these tools on, for the inputs repeated `times` over."""
        if tools:  # A `with` statement ends its block wherever Ctrl-C strikes. `ExitStack` may not.
            first = tools[0]
            with first if isinstance(first, Mode) else Block(first, is_quiet=True):
                return self.output(*tools[1:], times=times)
        args, kwargs = repeated(with_own_state(self._arguments, self._model), times, self.batch)
        return self._model(*args, **kwargs)

    def result(self, *tools: Tool[Any]) -> Result:
        """Call the model and the metric. The output is copied first, as either may overwrite it."""
        output = self.output(*tools)
        return Result(copy_of(output), measure(self.metric, output))


def measure(metric: Callable[[Any], Any], output: Any) -> Tensor:
    """`metric(output)` as a tensor with no dimensions, in float32 or wider."""
    value = metric(output)
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor) or value.numel() != 1:
        what = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
        raise UsageError(
            f"sweep: the metric {name_of(metric)} must give one number for a call of the "
            f"model, but gave {what}. For a batch, take the mean."
        )
    # A copy, since a view would keep the whole output alive.
    return value.reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
