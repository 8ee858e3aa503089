from collections import OrderedDict

import pytest
from torch import nn


@pytest.fixture
def mlp(make):
    layers = OrderedDict(
        first=make.like(nn.Linear, 3, 4),
        act=make.like(nn.ReLU, inplace=True),
        last=make.like(nn.Linear, 4, 2),
    )
    return make.like(nn.Sequential, layers)
