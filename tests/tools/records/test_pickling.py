"""A capture that is pickled, today or by an earlier release."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import ROOT, Out, leaf, listed
from tests.tools.helpers import a_capture


def saved_and_loaded(acts):
    file = io.BytesIO()
    torch.save(acts, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "stored",
    [
        lambda: pickle.loads(pickle.dumps(a_capture())),
        lambda: saved_and_loaded(a_capture()),
        lambda: torch.load(ROOT / "tests/fixtures/pickled-capture-v1.pt", weights_only=False),
    ],
)
def test_a_pickled_capture(stored):
    acts = stored()
    assert listed(acts.calls("")[1]["output"][0]) == Out([3, 6])
    assert repr(acts.calls("")[0]["output"][1]) == "<SimpleNamespace, not captured>"
    assert listed(acts.grads.calls("")[1]) == {
        "input.x": [3, 3],
        "output": [Out([1, 1], None), None],
    }
    assert acts.summary() == a_capture().summary()
    with pytest.raises(hk.HookError, match="No gradient arrived for call 0"):
        acts.grads.calls("")[0]


def a_capture_with_a_withheld_value():
    model = nn.Sequential(nn.ReLU(), nn.Identity())
    with hk.capture(model, "*", detach=False) as acts:
        checkpoint(model[0], leaf(5.0), use_reentrant=True)
        model(torch.tensor([-1.0, 2.0]))
    return acts


@pytest.mark.parametrize(
    "stored",
    [
        lambda: saved_and_loaded(a_capture_with_a_withheld_value()),
        lambda: torch.load(ROOT / "tests/fixtures/pickled-capture-v2.pt", weights_only=False),
    ],
)
def test_a_pickled_capture_keeps_its_passes_and_what_was_withheld(stored):
    acts = stored()
    assert (acts.passes, listed(acts["1"])) == (2, [0, 2])
    with pytest.raises(hk.HookError, match="use_reentrant=False"):
        acts.calls("0")
