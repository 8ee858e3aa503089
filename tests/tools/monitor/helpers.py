"""A small model, and short ways to get and look at a reading."""

from torch import nn

import hookkit as hk


def read_after(*values, **options):
    module = nn.Identity()
    with hk.monitor(module, **options) as monitor:
        for value in values:
            module(value)
    return monitor.read()


def rows_of(reading):
    return {row[:3]: row[3:] for row in reading}


def small_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
