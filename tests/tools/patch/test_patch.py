from contextlib import ExitStack

import pytest
import torch
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import Out, listed, tiny_gpt2


def test_function_and_constant(mlp):
    x, constant = torch.randn(3), torch.tensor([-1.0, 1.0, -2.0, 2.0])
    with hk.patch(mlp, "first", torch.neg):
        negated = mlp(x)
    with hk.patch(mlp, "first", constant):
        replaced = mlp(x)
    assert_close(negated, mlp.last((-mlp.first(x)).relu()))
    assert_close(replaced, mlp.last(constant.relu()))
    assert constant.min() == -2
    assert not hk.list_hooks(mlp)


def test_inside_an_output(make):
    module = make(lambda x: (Out(x), x))
    with hk.patch(module, "", torch.neg, at="output.0.y"):
        assert listed(module(torch.ones(1))) == (Out([-1]), [1])


@pytest.mark.parametrize(
    "call", [lambda m: m(1, 2), lambda m: m(1, scale=2), lambda m: m(scale=2, x=1), lambda m: m(1)]
)
def test_an_argument_however_it_was_passed(make, call):
    module = make(lambda x, scale=2: x * scale)
    with hk.patch(module, "", lambda scale: scale + 5, at="input.scale"):
        assert call(module) == 7
    with hk.patch(module, "", lambda named: named | {"x": 4}, at="input"):
        assert call(module) == 8


@pytest.mark.parametrize(
    ("calls", "expected"), [(1, [3, 0, 3]), ([0, 2], [0, 3, 0]), (range(1, 9), [3, 0, 0])]
)
def test_chosen_calls(make, calls, expected):
    module = make()
    with hk.patch(module, "", 0, calls=calls):
        assert [module(1) for _ in range(3)] == expected


def test_chosen_calls_that_never_come(make):
    module = make()
    with pytest.raises(hk.HookError, match="None of the chosen"), hk.patch(module, "", 0, calls=4):
        module(1)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda y: None, {}, r"returned None.*paths are output, output\.y, output\.note"),
        (0, {"at": "output.z"}, r"nothing at 'output\.z'.*output\.y"),
        (0, {"at": "input.z"}, r"input\.x"),
        (0, {"at": "input"}, "dict of all the arguments"),
        (None, {}, "whole output None"),
        (0, {"calls": [-1]}, "call numbers"),
        (0, {"calls": "a"}, "call numbers"),
    ],
)
def test_bad_patches(make, edit, options, message):
    module = make(lambda x: Out(x))
    with pytest.raises(hk.HookError, match=message), hk.patch(module, "", edit, **options):
        module(torch.ones(1))
    assert not hk.list_hooks(module)


@pytest.mark.parametrize("capture_first", [False, True])
@pytest.mark.parametrize(("at", "expected"), [("output", 40), ("input.x", 20)])
def test_tools_nest(make, capture_first, at, expected):
    module = make()
    with ExitStack() as stack:
        early = stack.enter_context(hk.capture(module, "", at=at)) if capture_first else None
        stack.enter_context(hk.patch(module, "", lambda value: value + 1, at=at))
        stack.enter_context(hk.patch(module, "", lambda value: value * 10, at=at))
        acts = early if capture_first else stack.enter_context(hk.capture(module, "", at=at))
        module(1)
    assert acts[""] == expected


def test_hidden_states_show_the_patch():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2]])
    assert model(ids, output_hidden_states=True).hidden_states[1].any()
    with hk.patch(model, "transformer.h.0", torch.zeros_like):
        assert not model(ids, output_hidden_states=True).hidden_states[1].any()
