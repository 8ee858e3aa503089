"""What `at` selects, and the `Place` that tells a function where it is."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import leaf, listed, tiny_gpt2


def test_a_function_that_requires_it_is_given_its_place(make):
    model, places = nn.Sequential(make(lambda x: {"y": 3 * x})), []

    def note(tensor, place):
        places.append(place)
        return tensor

    with (
        hk.capture(model, "0", keep=note, grads=True),
        hk.patch(model, "0", note, at="input.0", calls=1),
    ):
        with hk.patch(model, "0", lambda y, scale=2: y * scale, at="output.y"):
            model(leaf())
            output = model(leaf())
            assert listed(output) == {"y": [6, 12]}
            output["y"].sum().backward()
    assert places == [
        hk.Place("0", 0, "output.y", "forward"),
        hk.Place("0", 1, "input.0", "forward"),
        hk.Place("0", 1, "output.y", "forward"),
        hk.Place("0", 1, "output.y", "backward"),
    ]


@pytest.mark.parametrize(
    "call", [lambda m: m(1, 2), lambda m: m(1, b=2), lambda m: m(b=2, a=1), lambda m: m(1)]
)
def test_arguments_by_number(make, call):
    module = make(lambda a, b=2, *, c=3: (a, b, c))
    with (
        hk.patch(module, "", lambda b: -b, at="input.1"),
        hk.capture(module, at=["input.0", "input.2"]) as acts,
    ):
        assert call(module) == (1, -2, 3)
    assert acts[""] == {"input.0": 1, "input.2": 3}


class Pair(nn.Module):
    def forward(self, x, y):
        return x, y


def wrapped_function(module):
    return functools.wraps(Pair.forward)(
        lambda *args, **kwargs: Pair.forward(module, *args, **kwargs)
    )


def wrapped_partial(module):
    def new_forward(module, *args, **kwargs):
        return Pair.forward(module, *args, **kwargs)

    return functools.update_wrapper(functools.partial(new_forward, module), new_forward)


@pytest.mark.parametrize("wrap", [wrapped_function, wrapped_partial])
@pytest.mark.parametrize("around", [False, True])
def test_a_forward_that_claims_an_unbound_signature(make, wrap, around):
    module = make.like(Pair)
    module.forward = wrap(module)
    if around:
        make.around(module, lambda m, forward, x, y: forward(x, y))
    with hk.patch(module, "", 0, at="input.x"):
        assert module(1, 2) == (0, 2)


def test_a_mapping_gives_each_module_its_paths():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2]])
    at = {"": "input.input_ids", "transformer.h.*": "output", model.transformer.h[1]: ["input.0"]}
    with hk.capture(model, at=at) as acts:
        states = model(ids, output_hidden_states=True).hidden_states
    assert_close([acts[""], acts["transformer.h.0"]], [ids, states[1]])
    assert_close(acts["transformer.h.1"]["input.0"], states[1])
    assert list(acts["transformer.h.1"]) == ["output", "input.0"]
    with pytest.raises(hk.UsageError, match="no other selection"):
        hk.capture(model, "", at=at)
