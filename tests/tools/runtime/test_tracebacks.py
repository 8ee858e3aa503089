"""An error in a user's function shows few of hookkit's frames."""

import traceback
from pathlib import Path

import pytest
import torch
from torch import nn

import hookkit as hk


class Attend(nn.Module):
    def forward(self, x):
        fused = nn.functional.scaled_dot_product_attention(x, x, x)
        return {"fused": fused * 2}


class Written(hk.HookableModule):
    def forward(self, x):
        return {"fused": ((x @ x.mT).softmax(-1) @ x) * 2}


def failing(value):
    raise ValueError("mine")


def failing_with_place(value, place):
    return value.view(7)


def failing_in_backward(value, place):
    return value if place.phase == "forward" else failing(value)


def own_frames(error):
    package = str(Path(hk.__file__).parent)
    return [
        f.name for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(package)
    ]


@pytest.mark.parametrize("kind", [Attend, Written])
@pytest.mark.parametrize("function", [failing, failing_with_place])
@pytest.mark.parametrize(
    "at",
    [
        "output",
        "output.fused",
        "input.x",
        "ops.mul.0",
        "attention.heads",
        "attention.probs",
        "attention.query",
    ],
)
@pytest.mark.parametrize("tool", ["patch", "capture", "monitor"])
def test_at_most_four_frames(tool, at, function, kind):
    model = kind()
    options = {"edit" if tool == "patch" else "keep": function, "at": at, "index": 0}
    with getattr(hk, tool)(model, "", **options):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            model(torch.ones(1, 2, 3, 4))
    first = caught.value.__cause__ or caught.value
    assert traceback.extract_tb(first.__traceback__)[-1].name == function.__name__
    assert len(own_frames(caught.value)) <= 4, own_frames(caught.value)


def test_in_backward():
    model = nn.Linear(2, 2)
    with hk.capture(model, "", grads=True, keep=failing_in_backward):
        with pytest.raises(ValueError, match="mine") as caught:
            model(torch.ones(2)).sum().backward()
    assert len(own_frames(caught.value)) <= 4, own_frames(caught.value)


def test_a_fault_of_our_own_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("hookkit.tools._patch.edit.Edit.require_shapes", None)
    model = nn.Identity()
    with hk.patch(model, "", 0), pytest.raises(TypeError) as caught:
        model(torch.ones(1))
    assert own_frames(caught.value)[-1] == "by_constant"
