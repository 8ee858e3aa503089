"""A module returns a tensor that its hooked child wrote into, and then used under its own name."""

from itertools import product

import pytest
import torch

import hookkit as hk
from tests.helpers import Log, leaf, listed

SOURCES = {
    "argument": lambda x: x,
    "view of the argument": lambda x: x[:],
    "made": lambda x: 1 * x,
    "view": lambda x: (1 * x).view(2),
    "slice": lambda x: x.repeat(2)[:2],
}


def nothing(module, grad_args, grad_kwargs, grad_output):
    pass


def model_for(make, source, is_passed_on, name, inside):
    """h = 2x, t = (3 + inside) h. `name` is the one under which the parent goes on with h."""
    first = make(lambda h: h)
    child = make(lambda h: (h.mul_(2), 3 * h) if name != "not returned" else (None, 3 * h.mul_(2)))

    def forward(x):
        h = first(source(x)) if is_passed_on else source(x)
        written, t = child(h)
        h = written if name == "the child's" else h
        return h, t + inside * h if inside else t

    return make(forward), first, child


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("on_child", ["backward", "inputs"])
@pytest.mark.parametrize("on_parent", ["grad", "both", "nested"])
@pytest.mark.parametrize("factor", [None, 2], ids=["watch", "edit"])
def test_a_grad_hook_gets_all_uses(make, source, on_child, on_parent, factor):
    names = "the child's", "its own", "not returned"
    # The manual refuses a child that passes on what its parent then writes into.
    is_refused = "argument" in source and on_child == "inputs" and on_parent != "grad"
    for case in product([False] if is_refused else [False, True], names, [0, 7]):
        parent, *children = model_for(make, SOURCES[source], *case)
        for child in children:
            if on_child == "backward":
                make.backward(child, nothing)
            else:
                make.grad(child, lambda module, path, grad: None, inputs=True)
        outside, totals = [], []
        if on_parent != "grad":
            make.backward(parent, lambda m, args, kwargs, out, to=outside: to.append(out[0]))
        if on_parent == "nested":
            parent = make(lambda x, inner=parent: inner(x))
            make.backward(parent, nothing)

        def watch(module, path, grad, to=totals):
            if path != "output.0":
                return None
            to.append(grad)
            return factor and factor * grad

        make.grad(parent, watch)
        h, t = parent(1 * (x := leaf(1.0, 2.0)))
        torch.sum(h + 10 * t).backward()
        total = 1 + 10 * (3 + case[2])
        assert listed(totals) == [[total] * 2], case
        assert listed(x.grad) == [2 * total * (factor or 1)] * 2, case
        assert listed(outside) == [[1, 1]] * (on_parent != "grad"), case


def slice_and_base(make, then):
    """The parent returns a slice that its child wrote into, the slice's base, and `then(slice)`."""
    child = make(lambda v: then(v.mul_(2)))
    make.backward(child, nothing)

    def forward(x):
        v = (h := 1 * x)[:1]
        return v, h, child(v)

    make.grad(parent := make(forward), (log := Log()).grad)
    return parent, log


@pytest.mark.parametrize("then", [torch.ones_like, torch.detach])
def test_the_uses_of_the_base_are_not_those_of_the_slice(make, then):
    parent, log = slice_and_base(make, then)
    v, h, _ = parent(x := leaf(1.0, 2.0))
    (v.sum() + 100 * h.sum()).backward()
    assert (dict(log), listed(x.grad)) == ({"output.0": [1], "output.1": [101, 100]}, [202, 100])


def test_a_use_by_the_child_that_is_not_in_the_pass_changes_nothing(make):
    parent, log = slice_and_base(make, lambda v: 3 * v)
    v, h, _ = parent(leaf(1.0, 2.0))
    (v.sum() + 100 * h.sum()).backward()
    assert dict(log)["output.0"] == [1]


@pytest.mark.parametrize("is_root", [False, True])
def test_uses_by_the_child_and_of_the_base_are_summed_so_it_is_refused(make, is_root):
    parent, log = slice_and_base(make, lambda v: 3 * v)
    outputs = parent(leaf(1.0, 2.0))
    roots = outputs if is_root else [1 * each for each in outputs]
    with pytest.raises(hk.HookError, match="adds their gradients together"):
        torch.autograd.backward(roots, [*map(torch.ones_like, roots)])
    assert "output.0" not in dict(log)


def test_a_write_by_the_caller_afterwards_is_one_more_use(make):
    parent, log = slice_and_base(make, lambda v: 3 * v)
    v, _, t = parent(x := leaf(1.0, 2.0))
    (v.mul_(5) + 10 * t).sum().backward()
    assert (dict(log)["output.0"], listed(x.grad)) == ([35], [70, 0])
