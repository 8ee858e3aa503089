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


@pytest.fixture(params=["eager", "compiled"])
def runner(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda model: model
    return lambda model: torch.compile(lambda *a: model(*a), backend="aot_eager", fullgraph=True)
