"""The modules that the samples use."""

from dataclasses import dataclass

from torch import Tensor, nn

import hookkit as hk


@dataclass
class Out:
    logits: Tensor


class Net(hk.HookableModule):
    width: int = 3

    def forward(self, x: Tensor, *, scale: float = 1.0) -> Out:
        return Out(x * scale)


class Linear(hk.HookMixin, nn.Linear):
    pass


class Plain(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        return x, 1
