"""Reading a capture: its keys, and what it prints and says of a missing value."""

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf, listed, python_calls, total


def test_any_name_that_was_selected(make):
    act = make()
    model = nn.Sequential(act, nn.Identity(), act)
    with hk.capture(model, "0", "2") as acts:
        model(1)
    assert (list(acts), "2" in acts, acts.calls("2"), acts.calls("0")) == (
        ["0"],
        True,
        [3, 9],
        [3, 9],
    )


def test_what_is_said_of_a_module_without_a_value(make):
    model = nn.Sequential(make(lambda x: acts["0"]), make(), make())
    with (
        pytest.warns(hk.HookWarning, match="never ran: 1\\."),
        hk.capture(model, "0", "1", at="input") as acts,
    ):
        with pytest.raises(
            KeyError, match="its call began, but is still running or did not return"
        ):
            model(1)
    for name, message in (
        ("0", "did not return"),
        ("1", "selected, but no call"),
        ("2", "not selected"),
    ):
        with pytest.raises(hk.SelectionError, match=message):
            acts[name]


@pytest.mark.parametrize(
    "keys", [lambda a, b: {1: a, "1": b}, lambda a, b: {"a.b": a, "a": {"b": b}}]
)
def test_keys_that_print_alike(make, keys):
    module = make(lambda x: {"odd": keys(2 * x, 3 * x), "fine": 4 * x})
    with hk.capture(module, at=["output.odd", "output.fine"], grads=True) as acts:
        total(module(leaf(1.0))).backward()
    with pytest.raises(hk.HookError, match="print alike"):
        acts.grads[""]
    assert listed(acts[""]) == {"output.odd": keys([2], [3]), "output.fine": [4]}


def test_any_name_and_the_module_itself_are_keys():
    model = nn.Sequential()
    model.add_module("embedding layer", layer := nn.Embedding(2, 1).requires_grad_(False))
    with hk.capture(model, "**", grads=True) as acts:
        model(torch.tensor([1])).sum().backward()
    assert acts["embedding layer"] == acts[layer] == acts.calls(layer)[0] == layer.weight[1]
    assert (acts.grads[layer], layer in acts, nn.Tanh() in acts) == (1, True, False)
    with pytest.raises(hk.SelectionError, match="This Tanh was not captured"):
        acts[nn.Tanh()]


def test_what_is_printed(make):
    model = nn.Sequential(make(lambda x: {"y": x}))
    with hk.capture(model, "0") as acts, make.forward(model[0], lambda m, args, y: y) as handle:
        model(torch.ones(2, 3)), model(torch.ones(4, 3))
        assert repr(handle) == "<Handle of the hook <lambda> on Net>"
    assert repr(acts) == "Capture of 1 module\n  0: y float32[4, 3] (the last of 2 calls)"
    assert repr(handle) == "<Handle of a removed hook>"


def test_reading_at_each_step_does_not_read_all_again():
    def work(steps):
        def train():
            for _ in range(steps):
                module(leaf()).sum().backward()
                acts.calls("")[-1], acts.grads.calls("")[-1]

        with hk.capture(module := nn.Tanh(), grads=True) as acts:
            return python_calls(train)

    assert work(200) < 11 * work(20)
