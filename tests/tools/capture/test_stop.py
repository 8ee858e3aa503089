"""`stop`, which ends a call once the capture has its values."""

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import state_of
from tests.tools.helpers import Model


def test_stop_forward(make):
    later, outer = [], make.like(nn.Sequential, make(), make(), make(lambda x: later.append(x)))
    model = make.like(nn.Sequential, outer)
    before = [state_of(module) for module in model.modules()]
    at = {"": "input.input", "0": "input.input", "0.1": "output"}
    with hk.find_nans(model), hk.capture(model, "0", "0.0") as unfinished:
        with hk.capture(model, at=at, stop="forward") as acts:
            assert [model(n) for n in (1, 2)] == [None, None]
            assert outer(3) is None
    assert {name: acts.calls(name) for name in acts} == {
        "0.1": [9, 18, 27],
        "0": [1, 2, 3],
        "": [1, 2],
    }
    assert (later, unfinished.calls("0")) == ([27], [None])
    assert [state_of(module) for module in model.modules()] == before


@pytest.mark.parametrize("stop", [True, "forward"])
def test_a_stop_runs_always_call_hooks(make, stop):
    model, seen = Model(make), []
    hk.register_forward_hook(model.body, lambda m, args, y: seen.append(y), always_call=True)
    with hk.capture(model, "body.a", stop=stop):
        model(torch.tensor(0))
    assert seen == [None]


def test_a_stop_of_the_block_is_refused_for_a_harvest(tmp_path):
    with pytest.raises(hk.UsageError, match='stop="forward"'):
        hk.capture(nn.Tanh(), stop=True, to=tmp_path)


@pytest.mark.parametrize("stop", [True, "forward"])
@pytest.mark.parametrize("where", [["0", "2"], "2"])
def test_other_tools_say_nothing_of_the_modules_after_a_stop(stop, where):
    model = nn.Sequential(nn.Identity(), nn.Identity(), nn.Identity())
    with hk.monitor(model, "2"), hk.patch(model, where, torch.neg):
        with hk.capture(model, "1", stop=stop) as acts:
            model(torch.ones(()))
    assert acts["1"] == (1 if where == "2" else -1)
