"""An output that is a reshape of a new tensor, as that of a 3-D `Linear` is."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from hookkit._backward.attach import simple
from tests.helpers import Log, grad_times_ten, leaf, listed

LATER_USES = {
    "no write": lambda y: 2 * y,
    "a write": lambda y: y.mul_(2),
    "a use and a write": lambda y: 5 * y + y.mul_(-3),
    "a write into a part": lambda y: (y[0].mul_(2), y[1].add_(y[1]), y)[-1],
    "a reshape in place": lambda y: 2 * y.t_(),
}
later_uses = pytest.mark.parametrize("use", LATER_USES.values(), ids=LATER_USES)
TWOS = [[2], [2]]


def column(x):
    return (3 * x).view(2, 1)


def test_a_base_counts_as_hidden_only_without_other_names():
    def is_hidden(view):
        return simple.hidden_base(view, view.grad_fn, 0) is not None

    y = nn.Linear(2, 2)(torch.ones(1, 1, 2))
    is_view = y._base is not None  # not in later versions of torch
    assert is_hidden(y) == is_view
    base = 3 * leaf(1.0, 2.0)
    view = base.view(2, 1)
    assert not is_hidden(view)
    other = base[0]
    del base
    assert not is_hidden(view)
    del other
    assert is_hidden(view)


@later_uses
def test_hooks_see_the_gradient_in_the_shape_of_the_output(make, use):
    module, x, backward, grad = make(column), leaf(1.0, 2.0), Log(), Log()
    make.backward(module, backward.backward)
    make.grad(module, grad.grad)
    use(module(x)).sum().backward()
    assert (backward, grad) == ([(([6, 6],), {}, TWOS)], [("output", TWOS)])


@later_uses
def test_an_edit_is_made_once(make, use):
    module, x = make(column), leaf(1.0, 2.0)
    make.grad(module, grad_times_ten)
    use(module(x)).sum().backward()
    assert listed(x.grad) == [60, 60]


def test_a_pass_that_stops_at_the_output_runs_only_the_grad_hook(make):
    module, log = make(column), Log()
    make.backward(module, log.backward)
    make.grad(module, grad_times_ten)
    y = module(leaf(1.0, 2.0))
    assert (listed(torch.autograd.grad(y.sum(), y)[0]), log) == ([[10], [10]], [])


def test_later_uses_of_a_stored_base_are_not_uses_of_the_output(make):
    stored, log = [], Log()
    module = make(lambda x: stored.append(3 * x) or stored[0].view(2, 1))
    make.backward(module, log.backward)
    y = module(leaf(1.0, 2.0))
    (2 * y.sum() + 100 * stored[0].sum()).backward()
    assert log == [(([306, 306],), {}, TWOS)]


def test_a_second_order_gradient_at_the_saved_base_is_not_from_outside(make):
    module, x, seen = make(lambda x: x.tanh().view(2, 1)), leaf(1.0, 2.0), []
    make.backward(module, lambda m, args, kwargs, output: seen.append(output))
    y = module(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (2 * y.sum() + slope.sum()).backward()
    assert listed(seen[-1]) == TWOS


def test_a_parent_does_not_see_the_edit_of_a_child_whose_output_it_reshapes(make):
    child, log = make(lambda x: 3 * x), Log()
    parent = make(lambda x: child(x).view(2, 1))
    make.grad(child, grad_times_ten)
    make.backward(parent, log.backward)
    (2 * parent(leaf(1.0, 2.0))).sum().backward()
    assert log == [(([60, 60],), {}, TWOS)]


@pytest.mark.parametrize("norm", [nn.LayerNorm(2), nn.BatchNorm1d(2), nn.GroupNorm(1, 2)])
def test_no_second_order_gradient_enters_at_the_output_of_a_normalization(norm):
    x, seen = torch.tensor([[1.0, 2.0], [4.0, 3.5], [0.0, 9.0]], requires_grad=True), []
    weights = torch.arange(6.0).view(3, 2)
    with hk.register_backward_hook(norm, lambda m, args, kwargs, output: seen.append(output)):
        loss = (norm(x) * weights).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
    assert_close(seen, [weights, weights])
