from collections import OrderedDict

import pytest
import torch
from torch import nn


@pytest.fixture
def mlp(make):
    layers = OrderedDict(
        first=make.like(nn.Linear, 3, 4),
        act=make.like(nn.ReLU, inplace=True),
        last=make.like(nn.Linear, 4, 2),
    )
    return make.like(nn.Sequential, layers)


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def runner(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda model: model
    return lambda model: torch.compile(lambda *a: model(*a), backend="aot_eager", fullgraph=True)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "acts"


@pytest.fixture(params=["memory", "disk"])
def to(request, folder):
    return folder if request.param == "disk" else None
