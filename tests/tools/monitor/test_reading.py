"""What a monitor prints, and which rows it has."""

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf


def test_a_monitor_prints_what_it_holds():
    module = nn.Identity()
    with hk.monitor(module) as monitor:
        module(torch.ones(1)), module(torch.ones(1))
        assert repr(monitor).splitlines() == [
            "Monitor of 1 module, running. Unread calls:",
            "  'output' of '(root)' (forward): 2",
        ]
    monitor.read()
    assert repr(monitor) == "Monitor of 1 module, removed. Unread calls: none"


def test_a_withheld_row_is_left_out(make):
    module = make(lambda x: {1: 2 * x, "1": 3 * x})
    with hk.monitor(module, grads=True) as monitor:
        sum(module(leaf()).values()).sum().backward()
    with pytest.warns(hk.HookWarning, match="left out 'output' .*backward.*print alike"):
        reading = monitor.read()
    assert [row.phase for row in reading] == ["forward"]
    assert "left out" in str(reading)
    assert "no gradient" not in str(reading)
    assert "left out &#x27;output" in reading._repr_html_()


@pytest.mark.parametrize("grads", [False, True])
def test_modules_that_got_no_gradient_are_named(make, grads):
    model = nn.Sequential(nn.Linear(2, 2), make(torch.detach), nn.Linear(2, 2))
    model[2].unused = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hk.monitor(model, "**", grads=grads, optimizer=optimizer) as monitor:
        model(leaf()).sum().backward()
        optimizer.step()
    reading, note = monitor.read(), "no gradient was recorded for them: '0', '1'."
    assert str(reading).endswith(note) == ("no gradient" in reading._repr_html_()) == grads
    assert "no gradient" not in str(monitor.read())
