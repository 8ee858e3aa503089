"""`keep`, which chooses what a capture holds of each tensor."""

import numpy as np
import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf, listed
from tests.tools.helpers import captured


@pytest.mark.parametrize("on_disk", [False, True])
def test_numbers_from_keep_have_rows(make, on_disk, tmp_path):
    module, to = make(lambda x: {"y": 3 * x, "n": 7}), tmp_path / "acts" if on_disk else None
    with hk.capture(module, keep=lambda t: t.max().item(), grads=True, to=to) as acts:
        module(leaf())["y"].sum().backward()
    acts = hk.load(to) if on_disk else acts
    assert [(row.path, row.mean) for row in acts.summary()] == [("output.y", 6), ("output.y", 1)]


def test_a_keep_that_fails_names_the_leaf(make):
    model = nn.Sequential(make(lambda x: (x, x.long())))
    with (
        pytest.raises(hk.HookError, match=r"'output\.1' of '0', a torch\.int64"),
        hk.capture(model, "0", keep=torch.norm),
    ):
        model(torch.ones(2))
    with pytest.raises(ZeroDivisionError) as caught, hk.capture(model, "0", keep=lambda t: 1 / 0):
        model(torch.ones(2))
    assert "'output.0' of '0'" in caught.value.__notes__[0]


def test_an_array_from_keep_is_the_value_at_the_call(to):
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    with hk.capture(model, "0", keep=lambda t: t.numpy(), to=to) as acts:
        model(torch.tensor([-1.0, 2.0]))
    assert (type(acts["0"]), acts["0"].tolist()) == (np.ndarray, [-1, 2])
    assert acts.summary()[0].min == -1
    hk.compare(acts, captured(torch.tensor([-1.0, 2.0]), name="0")).assert_close()


def test_keep_may_keep_nothing(to):
    module = nn.Identity()
    with hk.capture(module, keep=lambda t, at: t if at.call else None, grads=True, to=to) as acts:
        for _ in range(2):
            module(torch.ones(1, requires_grad=True)).backward()
    assert listed(acts.calls("")) == listed(acts.grads.calls("")) == [None, [1]]
    assert [row.call for row in acts.summary()] == [1, 1]
