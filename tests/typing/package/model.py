# pyright: strict
"""Modules that call modules, and use the results in every position."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .base import Module

T = TypeVar("T")


def first(items: Sequence[T]) -> T:
    return items[0]


def logged(value: T) -> T:
    return value


class Attended(NamedTuple):
    values: Tensor
    weights: Tensor | None


@dataclass
class Output:
    logits: Tensor
    hidden: list[Tensor]


class Attention(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, weights: bool = False) -> Attended:
        scores = (x @ x.mT if mask is None else x @ x.mT + mask).softmax(-1)
        return Attended(self.project(scores @ x), scores if weights else None)


class Block(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.norm = Attention(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        values, _ = self.attention(self.norm(x))
        result: Tensor = x + values
        return result


class Pyramid(Module):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [x, x / 2]


class Heads(Module):
    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"mean": x.mean(), "max": x.amax()}


class Maybe(Module):
    def forward(self, x: Tensor) -> Tensor | None:
        return x if self.training else None


class Wrapped(Module, Generic[T]):
    def __init__(self, function: Callable[[Tensor], T]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> T:
        return self.function(x)


class Model(Module):
    def __init__(self, width: int = 4) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(8, width), nn.Linear(width, 8)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.last, self.pyramid = Block(width), Pyramid()

    def forward(self, ids: Tensor) -> Output:
        x: Tensor = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        levels: list[Tensor] = self.pyramid(self.last(x))
        return Output(self.head(torch.stack(self.pyramid(x)).sum(0)), levels)


class Layer(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


def in_every_position(x: Tensor) -> Iterable[Tensor]:
    pyramid, heads, block = Pyramid(), Heads(), Block(4)
    as_sequence: Sequence[Tensor] = pyramid(x)
    as_optional: list[Tensor] | None = pyramid(x)
    by_name: dict[str, Tensor] = logged(heads(x))
    pair: tuple[Tensor, Tensor | None] = Attention(4)(x, weights=True)
    nested: list[list[Tensor]] = [pyramid(x), logged(pyramid(x))]
    wrapped: list[Tensor] = Wrapped(pyramid)(x)
    layers: list[Layer] = [block, nn.ReLU(), torch.tanh]
    functions: dict[str, Callable[[Tensor], Tensor]] = {"block": block}
    either = block if x.dim() else nn.Identity()
    yield from (*as_sequence, *(as_optional or []), *by_name.values(), pair[0], *nested[0])
    yield from (first(pyramid(x)), *wrapped, layers[0](x), functions["block"](x), either(x))
    yield from (*pyramid(x), max(heads(x).values(), key=Tensor.numel), torch.cat(pyramid(x)))
    if (value := Maybe()(x)) is not None:
        yield value
