"""The rows of `summary()`."""

import math

import torch

import hookkit as hk
from tests.helpers import leaf


def test_summary(make):
    module = make(lambda x: {"y": 3 * x, "bad": torch.tensor([math.nan, 2]), "none": torch.ones(0)})
    with hk.capture(module, "", grads=True) as acts:
        (2 * module(leaf(-1.0, 1.0, 3.0))["y"]).sum().backward()
    assert str(acts.summary()).splitlines() == [
        "module  call  path         phase     shape  dtype    mean  std  min  max    rms  nonfinite",
        "(root)     0  output.y     forward   (3,)   float32     3    6   -3    9  5.745          0",
        "(root)     0  output.bad   forward   (2,)   float32     2    0    2    2      2          1",
        "(root)     0  output.none  forward   (0,)   float32     -    -    -    -      -          0",
        "(root)     0  output.y     backward  (3,)   float32     2    0    2    2      2          0",
    ]
    assert acts.grads.summary() == acts.summary()[3:]
