"""A grad hook's total is the same whatever backward hooks there are further in."""

import weakref

import pytest
import torch

import hookkit as hk
from tests.helpers import Log, grad_times_ten, leaf, listed, settle, tiny_gpt2

FIRST_STEPS = {
    "plain": lambda x: 3 * x,
    "view": lambda x: (3 * x).view(2),
    "second output of a node": lambda x: torch.stack([x, 3 * x]).unbind()[1],
    "second output, no view": lambda x: torch.std_mean(torch.stack([2 * x, 4 * x]), 0)[1],
}


def nothing(module, grad_args, grad_kwargs, grad_output):
    return None


def feeding(make, first=FIRST_STEPS["plain"]):
    """Gives `h = 3 * x`, and `y = h * h`."""
    return make(lambda x: (h := first(x), h * h))


@pytest.mark.parametrize("first", FIRST_STEPS.values(), ids=FIRST_STEPS)
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda h, y: 10 * h + y, [16, 22]),
        (lambda h, y: y, [6, 12]),
        (lambda h, y: 10 * h, [10, 10]),
    ],
    ids=["both", "inside", "outside"],
)
def test_one_output_feeds_another(make, first, depth, loss, expected):
    module, log = feeding(make, first), Log()
    for _ in range(depth):
        make.backward(module, nothing)
        module = make(module.__call__)
    make.grad(module, log.grad)
    loss(*module(leaf())).sum().backward()
    assert [grad for path, grad in log if path == "output.0"] == [expected]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_only_output_feeds_a_loss_that_is_set_aside(make, depth):
    aside, log = [], Log()
    module = make(lambda x: (h := 3 * x, aside.append(2 * h))[0])
    for _ in range(depth):
        make.backward(module, log.backward)
        module = make(module.__call__)
    make.grad(module, log.grad)
    (10 * module(leaf()) + aside[0]).sum().backward()
    assert log == [("output", [12, 12]), *[(([36, 36],), {}, [10, 10])] * depth]


def test_an_argument_that_is_written_used_and_returned(make):
    inner, log = make(lambda x: (x.mul_(2), 3 * x)), Log()
    outer = make(lambda x: inner(5 * x))
    make.backward(inner, nothing)
    make.grad(outer, log.grad)
    sum(outer(leaf())).sum().backward()
    assert log == [("output.1", [1, 1]), ("output.0", [4, 4])]


def test_uses_at_several_levels_are_edited_once_from_the_outside_in(make):
    inner, x, log = feeding(make), leaf(), Log()
    middle = make(lambda x: (*(pair := inner(x)), 100 * pair[0]))
    outer = make(middle.__call__)
    for module in inner, middle:
        make.backward(module, nothing)
    for module in inner, middle, outer:
        make.grad(module, log.grad)
    make.grad(outer, lambda module, path, grad: 2 * grad if path == "output.0" else None)
    sum(outer(x)).sum().backward()
    assert [grad for path, grad in log if path == "output.0"] == [[107, 113], *[[214, 226]] * 2]
    assert listed(x.grad) == [642, 678]


def test_each_pass_has_its_own_uses(make):
    inner, x, log = feeding(make), leaf(), Log()
    outer = make(lambda x: (pair := inner(x), aside.append(pair[1]))[0][0])
    aside = []
    make.backward(inner, log.backward)
    make.grad(outer, grad_times_ten)
    h = outer(x)
    h.sum().backward(retain_graph=True)
    (h + aside[0]).sum().backward()
    assert log == [(([30, 30],), {}, ([10, 10], None)), (([210, 390],), {}, ([1, 1], [1, 1]))]


def test_a_pass_that_stops_at_the_output(make):
    inner, log = feeding(make), Log()
    outer = make(inner.__call__)
    make.backward(inner, nothing)
    make.grad(outer, log.grad)
    h, _ = outer(leaf())
    torch.autograd.grad((10 * h).sum(), h)
    assert log == [("output.0", [10, 10])]


def test_under_torch_func(make):
    inner = feeding(make)
    outer = make(inner.__call__)
    make.backward(inner, nothing)
    make.grad(outer, lambda module, path, grad: 10 * grad if path == "output.0" else None)
    gradient = torch.func.grad(lambda x: sum(outer(x)))
    assert listed(torch.vmap(gradient)(torch.tensor([1.0, 2.0]))) == [210, 390]


@pytest.mark.slow
def test_a_dropped_graph_is_freed_at_once(make, no_gc):
    inner = feeding(make)
    outer = make(inner.__call__)
    make.backward(inner, nothing)
    make.grad(outer, Log().grad)
    sum(outer(leaf())).sum().backward()
    references = [weakref.ref(inner), weakref.ref(outer)]
    del type(outer).forward, inner, outer
    settle()
    assert [reference() for reference in references] == [None, None]


def test_captured_hidden_states_while_looking_for_nans():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3]])
    output = model(ids, labels=ids, output_hidden_states=True)
    expected = torch.autograd.grad(output.loss, output.hidden_states)
    capture = hk.capture(model, "", at="output.hidden_states", grads=True)
    with hk.find_nans(model), capture as acts:
        model(ids, labels=ids, output_hidden_states=True).loss.backward()
    torch.testing.assert_close(acts.grads[""], expected)
