"""`on_grad`: a grad hook on one value."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import Out, leaf, listed, total


class Seen(list):
    def __call__(self, path, grad):
        self.append((path, grad.tolist()))


def test_only_the_uses_of_the_returned_value():
    x, seen = leaf(), Seen()
    h = 3 * x
    early = 7 * h
    (2 * hk.on_grad(h, seen) + 5 * h + early).sum().backward()
    assert (seen, listed(x.grad)) == ([("", [2, 2])], [42, 42])


def test_paths_and_leaves_that_need_no_gradient():
    x, frozen, seen = leaf(), torch.ones(2), Seen()
    value = hk.on_grad({"a": Out(h := 3 * x), "again": h, "b": [x, frozen, 4]}, seen)
    total(value).backward()
    assert (value["b"][1] is frozen, value["again"] is value["a"].y) == (True, True)
    assert sorted(seen) == [("a.y", [2, 2]), ("b.0", [1, 1])]
    with torch.no_grad():
        assert hk.on_grad(x, seen) is x


@pytest.mark.parametrize("shape", [(2,), (1, 1, 2)])
def test_later_writes_and_edits(shape):
    x, seen = leaf(-1.0, 2.0), Seen()
    h = (3 * x).view(shape)
    y = hk.on_grad(hk.on_grad(h, seen), lambda path, grad: 10 * grad)
    y.relu_().sum().backward()
    assert (h.flatten().tolist(), listed(x.grad)) == ([0, 6], [0, 30])
    assert seen == [("", torch.tensor([0, 10]).view(shape).tolist())]


def test_a_weight_is_hooked_for_one_graph_only():
    weight = leaf(1.0)
    hk.on_grad(weight, lambda path, grad: 10 * grad).backward()
    weight.backward()
    assert weight.grad == 11


def test_mistakes():
    with pytest.raises(hk.HookSignatureError, match=r"Write \(path, grad\)"):
        hk.on_grad(leaf(), lambda grad: None)
    with pytest.raises(hk.HookError, match=r"<lambda> on the value given to on_grad .*'y'.*shape"):
        hk.on_grad({"y": leaf()}, lambda path, grad: grad[:1])["y"].sum().backward()
    with pytest.warns(hk.HookWarning, match="register_container"):
        hk.on_grad(SimpleNamespace(y=leaf()), Seen())


def test_under_torch_func():
    def loss(x):
        return hk.on_grad(x.sin(), lambda path, grad: 10 * grad).sum()

    x = torch.ones(3, 2)
    assert_close(torch.vmap(torch.func.grad(loss))(x), 10 * x.cos())


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_pairs_each_calls_input_with_its_gradient(make, reentrant):
    layer, x, products = make.like(nn.Linear, 2, 2), leaf(), []

    def pair(module, forward, x):
        return hk.on_grad(forward(x), lambda path, grad: products.append(grad.outer(x.detach())))

    make.around(layer, pair)
    checkpoint(
        lambda x: layer(layer(x).tanh()), x, use_reentrant=reentrant
    ).square().sum().backward()
    assert len(products) == 2
    assert_close(sum(products), layer.weight.grad)


@pytest.mark.slow
def test_the_graph_is_freed_at_once(no_gc):
    seen = Seen()
    reference, y = weakref.ref(seen), hk.on_grad(3 * leaf(), seen)
    y.sum().backward(retain_graph=True)
    del seen, y
    leaf().sum().backward()  # a device's thread may hold its last task a moment longer
    assert reference() is None
