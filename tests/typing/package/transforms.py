# torch leaves parts of these functions unannotated, which is the same with any module.
# pyright: strict, reportUnknownMemberType=false, reportUnknownVariableType=false
"""Modules that are passed as functions."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .model import Attention, Block, Model, Pyramid

P = ParamSpec("P")
T = TypeVar("T")


def call(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def twice(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return layer(layer(x))


def as_functions(x: Tensor) -> list[object]:
    block, pyramid = Block(4), Pyramid()
    results: list[object] = [
        torch.compile(Model(), backend="eager"),
        torch.vmap(block)(x[None]),
        checkpoint(block, x, use_reentrant=False),
        partial(Attention(4), x, weights=True)(),
        call(pyramid, x),
        twice(block, x),
        list(map(pyramid, [x])),
        nn.Sequential(block, pyramid)(x),
        torch.func.functional_call(block, {}, (x,)),
    ]
    with ThreadPoolExecutor() as pool:
        return [*results, pool.submit(block, x).result(), *pool.map(pyramid, [x])]


async def in_a_thread(x: Tensor) -> list[Tensor]:
    levels: list[Tensor] = await asyncio.to_thread(Pyramid(), x)
    return levels
