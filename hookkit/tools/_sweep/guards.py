"""Putting back what a sweep changes, wherever Ctrl-C strikes."""

from __future__ import annotations

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hookkit._context.exiting import SureExit
from hookkit._torch.dynamo import stance_restorer
from hookkit._torch.operations import insert_mode, remove_mode


class StateKept(SureExit):
    """The grad mode, whether torch compiles, and the buffers, which a batch norm may move."""

    def __init__(self, model: nn.Module) -> None:
        self._had_grad, self._restore_stance = torch.is_grad_enabled(), stance_restorer()
        self._kept = [
            (module, name, buffer, buffer.clone())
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
            if not torch.equal(buffer, values):
                buffer.data = values if buffer.shape != values.shape else buffer.data.copy_(values)

    def after_end(self, error: BaseException | None) -> bool:
        return False


class Mode(SureExit, TorchFunctionMode):
    def __enter__(self) -> None:
        insert_mode(self)

    def end(self, error: BaseException | None) -> None:
        remove_mode(self)

    def after_end(self, error: BaseException | None) -> bool:
        return False
