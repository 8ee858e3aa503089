"""Hiding hookkit's own arithmetic from torch's modes."""

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from hookkit._torch.operations import outside_dispatch_modes, outside_modes


@pytest.mark.parametrize("outside", [outside_modes, outside_dispatch_modes])
def test_dispatch_modes_see_only_what_comes_before_and_after(outside):
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as first, FlopCounterMode(display=False) as second:
        x @ x
        with pytest.raises(ZeroDivisionError), outside():
            x @ x, 1 / 0
        x @ x
    assert first.get_total_flops() == second.get_total_flops() == 32


def test_fake_tensors_stay_fake():
    with FakeTensorMode(), outside_modes():
        assert isinstance(torch.ones(1), FakeTensor)
