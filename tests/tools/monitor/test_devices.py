"""The way of computing that devices take, and rare dtypes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hookkit as hk
from hookkit.tools._numbers import moments
from tests.helpers import leaf, needs_torch_2_13
from tests.tools.helpers import captured


class Traffic(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.moved += sum(tensor.nbytes for _, tensor in hk.leaves((args, result)))
        return result


def test_bytes_moved_on_a_device():
    x = torch.empty(1000, 1000, dtype=torch.bfloat16, device="meta")
    with Traffic() as traffic:
        moments.rows_of(x)
    assert 2 <= traffic.moved / x.numel() <= 40


@needs_torch_2_13("float4 cannot be copied")
def test_float4_is_passed_over(make):
    packed, other = (
        torch.full((2,), n, dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for n in (1, 2)
    )
    module = make(lambda x: (packed, x.log()))
    module.register_buffer("packed", packed)
    with hk.monitor(module) as monitor, pytest.raises(hk.NonFiniteError, match=r"output\.1"):
        with hk.find_nans(module):
            module(leaf(-1.0))
    assert [row.path for row in monitor.read()] == ["output.1"]
    assert captured(packed).summary()[0].mean is None
    rows = hk.compare(captured(packed, packed), captured(packed, other))
    assert [row.status for row in rows] == ["close", "differs"]
