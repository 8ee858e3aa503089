# pyright: strict
"""Reusable hooks, and each tool."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hookkit as hk

from .model import Attended, Attention, Block, Model, Output

Grads = tuple[Tensor | None, ...]


class Norms:
    def __init__(self) -> None:
        self.seen: dict[str, float] = {}

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self.seen["output"] = float(output.detach().abs().sum())

    def backward(self, name: str, module: nn.Module, into: Grads, out: tuple[Tensor, ...]) -> None:
        self.seen[name] = float(out[0].abs().sum())


def centre(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0] - args[0].mean(),)


def with_weights(
    module: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, {"weights": True}


def scaled(factor: float) -> hk.ForwardHook[Block, Tensor]:
    def hook(module: Block, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return output * factor

    return hook


def bypass(module: Block, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return x


def hooks(model: Model) -> hk.Handle:
    norms = Norms()
    handles = [
        hk.register_forward_pre_hook(model.head, centre),
        hk.register_forward_pre_hook(model.last.attention, with_weights),
        hk.register_forward_hook(model.head, norms),
        hk.register_around_hook(model.last, bypass),
        hk.register_grad_hook(model.embed, lambda module, path, grad: grad.clamp(-1, 1)),
    ]
    for name, block in hk.select(model, Block).items():
        handles.append(hk.register_forward_hook(block, scaled(0.5)))
        handles.append(hk.register_backward_hook(block, partial(norms.backward, name)))
    for module in model.blocks.children():
        handles.append(hk.register_backward_hook(module, partial(norms.backward, "any")))
    return hk.group(handles)


def without_values(old: Attended) -> Attended:
    return old._replace(values=torch.zeros_like(old.values))


def by_place(value: Tensor, place: hk.Place) -> Tensor:
    return value * place.call


def largest(acts: hk.Capture) -> str:
    summary: hk.Summary = acts.summary()
    return max(summary, key=lambda row: row.rms or 0).module


def tools(model: Model, ids: Tensor, folder: Path) -> tuple[Output, dict[str, float]]:
    with hk.capture(model, Block, keep=by_place, to=folder) as acts:
        model(ids)
    largest(acts)
    with hk.capture(model, Block) as acts, hk.find_nans(model):
        model(ids)
    hidden: Tensor = acts[model.last]
    comparison: hk.Comparison = hk.compare(acts, hk.load(folder), names={"last": "last"})
    if comparison.first is not None:
        print(comparison.first.module, largest(acts), hidden.shape, hk.__version__)
    with (
        hk.patch(model, model.last.attention, without_values),
        hk.patch(model, "blocks.*", by_place, calls=[0]),
        hk.patch(model, "last", lambda hidden, at: hidden * at.call),
        hk.patch(model, model.head, lambda logits: logits * 2),
        hk.monitor(model, nn.Linear, grads=True) as monitor,
    ):
        output: Output = model(ids)
        reading: hk.Reading = monitor.read()
    try:
        with hk.list_paths(model, model.head) as paths:
            model(ids)
        print(paths[0].path)
    except hk.PathError as error:
        print(error)
    return output, reading.scalars()
