"""`keep` and `by`, which choose what the figures are of."""

import math

import pytest
import torch
from torch import nn

import hookkit as hk
from hookkit.tools._numbers import moments
from tests.tools.helpers import figures_of
from tests.tools.monitor.helpers import read_after


def test_keep():
    x = torch.tensor([-1.0, 0.0, 2.0, 3.0])

    def keep(tensor):
        return {"on": tensor > 0, "top": tensor.max().item(), "at": tensor.argmax(), "no": None}

    assert [(row.path, row.mean) for row in read_after(x, keep=keep)] == [
        ("output.on", 0.5),
        ("output.top", 3),
        ("output.at", 3),
    ]
    assert read_after(x, 2 * x, keep=lambda t, at: t if at.call else None)[0][3:5] == (1, 2)
    with pytest.raises(hk.UsageError, match="keep returned a str for 'output'"):
        read_after(x, keep=lambda t: "text")


@pytest.mark.parametrize("by", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_by(by, dtype, monkeypatch):
    monkeypatch.setattr(moments, "_CHUNK", 50)
    tensors = [(1e3 + torch.randn(3, 4, 5) * 20).to(dtype) for _ in range(40)]
    tensors[0][0, 0, 0], tensors[1][:, 1], tensors[2][:] = math.inf, math.nan, -math.inf
    [row] = read_after(*tensors, by=by)
    assert {(figure.shape, figure.device.type) for figure in row[4:]} == {
        ((tensors[0].shape[by],), "cpu")
    }
    for index in range(tensors[0].shape[by]):
        expected = figures_of([tensor.select(by, index) for tensor in tensors])
        assert (row.calls, *(figure[index].item() for figure in row[4:])) == expected


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 1e-2), (0, 1e30), (0, 1e-30), (0.1, 0)])
@pytest.mark.parametrize("bad", [0, 3, 4990])
def test_accuracy_without_looking(mean, spread, bad):
    x = mean + spread * torch.randn(1, 5000)
    x[0, :bad] = math.nan
    [row] = read_after(x, x, by=0)
    expected = figures_of([x, x], rel=1e-7 if bad > 100 else 1e-9)
    assert (row.calls, *(figure.item() for figure in row[4:])) == expected


def test_by_in_scalars_and_in_print():
    reading = read_after(torch.tensor([1.0, math.nan]), torch.tensor([3.0, math.nan]), by=0)
    assert {tag: value for tag, value in reading.scalars().items() if "/m" in tag} == {
        "(root)/output/forward/mean/0": 2,
        "(root)/output/forward/min/0": 1,
        "(root)/output/forward/max/0": 3,
    }
    assert reading.scalars()["(root)/output/forward/nonfinite/1"] == 2
    assert "[2, nan]" in str(reading)
    assert "0 to 99" in str(read_after(torch.arange(100.0), by=0))
    assert sum(len(dots.get_offsets()) for dots in reading.plot().axes[0].collections) == 2


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 4), "had size 3, and now has 4"), ((2,), "by=1 is no dimension")]
)
def test_a_dimension_that_is_missing_or_changes(shape, message):
    module = nn.Identity()
    with hk.monitor(module, by=1) as monitor:
        module(torch.ones(2, 3))
        with pytest.raises(hk.UsageError, match=message):
            module(torch.zeros(shape))
        module(torch.ones(5, 3))
    assert [(row.calls, row.mean.tolist()) for row in monitor.read()] == [(2, [1, 1, 1])]


@pytest.mark.parametrize(
    "options", [{"by": "heads"}, {"by": True}, {"keep": 3}, {"scaler": 2.0}, {"optimizer": "adam"}]
)
def test_bad_options(options):
    module = nn.Linear(1, 1)
    with pytest.raises(hk.UsageError, match=next(iter(options))):
        hk.monitor(module, **options)
    assert not module._forward_hooks
