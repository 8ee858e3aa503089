"""The models, captures and checks that the tests of several tools share."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import Out, leaf


class Body(nn.Module):
    def __init__(self, make, error):
        super().__init__()
        self.a, self.b, self.error, self.failing = make(lambda x: x), make(lambda x: x), error, {1}

    def forward(self, x):
        x = self.a(x)
        if x.item() in self.failing:
            raise self.error
        return self.b(x)


class Model(nn.Module):
    def __init__(self, make, error=ValueError):
        super().__init__()
        self.body = Body(make, error)

    def forward(self, x):
        return self.body(x)

    def encode(self, x):
        return self.body.forward(x)


def captured(*values, name="m", **options):
    model = nn.ModuleDict({name: nn.Identity()})
    with hk.capture(model, "*", **options) as acts:
        for value in values:
            model[name](value)
    return acts


T = torch.tensor([1.001, math.inf, math.nan])


def figures_of(tensors, rel=1e-9):
    numbers = torch.cat([tensor.cpu().double().flatten() for tensor in tensors])
    finite = numbers[numbers.isfinite()]
    figures = finite.mean(), finite.std(), finite.min(), finite.max(), finite.square().mean().sqrt()
    return pytest.approx((len(tensors), *map(float, figures), len(numbers) - len(finite)), rel=rel)


def a_capture():
    module = type(
        "Net", (nn.Module,), {"forward": lambda self, x: [Out(3 * x), SimpleNamespace(x=x)]}
    )()
    with hk.capture(module, at=["input.x", "output"], grads=True) as acts:
        module(leaf(5.0))
        module(leaf())[0].y.sum().backward()
    return acts


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
