"""Calling the model and the metric for a sweep, and restoring what those calls change."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, NoReturn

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
        self._model, self._arguments, self._metric, self.patch = model, arguments, metric, patch
        self._shape: torch.Size | None = None
        """That of the metric's first value."""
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
        return Result(copy_of(output), self.measure(output))

    def measure(self, output: Any) -> Tensor:
        """The metric's one number, or its number for each example, in float32 or wider."""
        value = self._metric(output)
        if isinstance(value, Real):
            value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor):
            self._refuse(f"gave {value!r:.80}. Return a number or a tensor.")
        shape = torch.Size([] if value.numel() == 1 else value.shape[:1])
        if self._shape is None:
            # Inputs may have their batch second, or be no tensors, so the output has a say too.
            batches = {len(t) for _, t in leaves((self._arguments, output)) if t.dim() > 0}
            if shape.numel() != value.numel() or (shape and shape[0] not in batches - {0}):
                self._refuse(
                    f"gave the shape {tuple(value.shape)} for a batch of {self.batch}. Reduce the "
                    "other dimensions, as with .mean(1)."
                )
            self._shape = shape
        elif shape != self._shape or shape.numel() != value.numel():
            self._refuse(
                f"gave the shape {tuple(self._shape)} with no edit, and {tuple(value.shape)} with "
                "one. Keep every example, whatever its result."
            )
        # A copy, since a view would keep the whole output alive.
        return value.reshape(shape).to(torch.promote_types(value.dtype, torch.float32), copy=True)

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(
            f"sweep: the metric {name_of(self._metric)} must give one number, or one for each "
            f"example, but {problem}"
        )
