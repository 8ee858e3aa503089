"""The modules that the samples use."""

from dataclasses import dataclass
from typing import TypeVar, overload

from torch import LongTensor, Tensor, nn

import hookkit as hk

T = TypeVar("T")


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


class Overloaded(hk.HookableModule):
    @overload
    def forward(self, x: Tensor) -> Tensor: ...
    @overload
    def forward(self, x: str) -> str: ...
    def forward(self, x: Tensor | str) -> Tensor | str:
        return x


class Same(hk.HookableModule):
    def forward(self, x: T) -> T:
        return x


class Many(hk.HookableModule):
    def forward(self, xs: list[Tensor], name: str = "") -> list[Tensor]:
        return xs


class Optional(hk.HookableModule):
    def forward(self, ids: LongTensor | None = None, embeds: Tensor | None = None) -> Tensor:
        return Tensor()


class Keywords(hk.HookableModule):
    def forward(self, *, x: Tensor) -> Tensor:
        return x


class Table(hk.HookableModule):
    def forward(self) -> Tensor:
        return Tensor()
