"""Small models and inputs for sweeps."""

import torch
from torch import nn


def ids(*shape):
    return torch.randint(1, 50, shape)


class Stack(nn.Module):
    """Its `step` runs each layer. The layers are wide enough for rows to be shared."""

    def __init__(self, step=lambda self, layer, x: layer(x).tanh(), finish=lambda x: x, width=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.step, self.finish = step, finish

    def forward(self, x):
        self.notes = []
        for layer in self.layers:
            x = self.step(self, layer, x)
        return self.finish(x)


def after(change):
    return lambda: Stack(lambda self, layer, x: change(layer(x)).tanh())


def batch_norm():
    model = Stack(lambda self, layer, x: self.norm(layer(x)).tanh())
    model.norm = nn.BatchNorm1d(5)
    return model
