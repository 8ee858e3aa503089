"""What a capture on disk may be resumed with."""

import shutil

import pytest
import torch
from torch import nn

import hookkit as hk
from hookkit.tools._storage import writer
from tests.helpers import ROOT, listed
from tests.tools.helpers import contents


def harvest(folder, x, width=2, **options):
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh()).to(x.dtype)
    with hk.capture(model, "*", to=folder, resume=True, **options):
        model(x)


@pytest.mark.parametrize("shard_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 3}, r"parameter 0 is \[2, 2\], and not \[3, 2\]"),
        ({"x": torch.ones(1, 2).double()}, "float32 .* now gives a float64"),
        ({"x": torch.ones(1, 1, 2)}, "rank 2 at 'output', and now gives .* rank 3"),
        ({"keep": lambda t, at: t.numpy() if at.module == "1" else t}, "'1' gave .* array"),
    ],
)
def test_resuming_with_something_else(folder, monkeypatch, shard_bytes, options, message):
    monkeypatch.setattr(writer, "SHARD_BYTES", shard_bytes)
    harvest(folder, torch.ones(1, 2))
    before = contents(folder)
    with pytest.raises(hk.HookError, match=message):
        harvest(folder, **{"x": torch.ones(1, 2)} | options)
    assert contents(folder) == before
    harvest(folder, torch.ones(5, 2))
    assert [len(value) for value in hk.load(folder).calls("1")] == [1, 5]


def test_version_2_is_resumed(folder):
    shutil.copytree(ROOT / "tests/fixtures/capture-v2", folder)
    model = nn.Sequential(nn.Identity())
    at = {"": "input.input", "0": ["output"]}
    with hk.capture(model, at=at, grads=True, to=folder, resume=True):
        model(torch.tensor([7.0, 8.0], requires_grad=True)).sum().backward()
    assert listed(hk.load(folder).calls("")) == [[1, 2], [5, 6], [7, 8]]
