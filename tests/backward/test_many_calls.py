"""However many calls or views there are, none is forgotten."""

import gc

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf, needs_torch_2_13


def test_calls_that_return_one_leaf_beside_other_tensors(make):
    module, x, seen = make(lambda x: (3 * x, x)), leaf(1.0), []
    make.grad(module, lambda m, path, grad: seen.append(path))
    sum(module(x)[0] for _ in range(1100)).backward()
    assert (seen.count("output.0"), seen.count("output.1"), x.grad) == (1100, 1100, 3300)


def test_a_hook_that_is_paused_while_others_use_its_leaf(make):
    first, second = (make(lambda x: (3 * x, x)) for _ in range(2))
    x, seen = leaf(1.0), []
    handle = make.grad(first, lambda m, path, grad: seen.append(path))
    make.grad(second, lambda m, path, grad: None)
    y = first(x)[0]
    with handle.paused():
        y = y + sum(second(x)[0] for _ in range(40))
    y.backward()
    assert seen == ["output.0", "output.1"]


@pytest.mark.slow
def test_removed_hooks_do_not_pile_up_on_a_leaf(make):
    module, x = make(lambda x: (3 * x, x)), leaf(1.0)

    def count(rounds):
        for _ in range(rounds):
            with make.grad(module, lambda m, path, grad: None):
                module(x)
        gc.collect()
        return len(gc.get_objects())

    assert count(20) + 300 > count(500)


def test_a_reshape_of_an_early_view_is_found_at_removal(make):
    module, originals = make(lambda x: x), [3 * leaf() for _ in range(40)]
    handle = make.grad(module, lambda m, path, grad: None)
    views = [*map(module, originals)]
    views[0].unsqueeze_(0)
    with pytest.raises(hk.HookError, match="reshaped in place"):
        handle.remove()


@pytest.mark.parametrize("count", [1, 100])
def test_a_write_into_a_base_that_was_returned_after_its_views(make, count):
    def forward(x):
        kept.append(h := 3 * x)
        return h[0], *x.cos().unbind(), h.sin(), h

    module, kept = make(forward), []
    make.backward(module, lambda m, grad_args, grad_output: None)
    *_, h = module(torch.ones(count, 2, requires_grad=True))
    with pytest.raises(hk.HookError, match="shares memory"):
        h.mul_(2).sum().backward()


@needs_torch_2_13("hooks do not compile")
@pytest.mark.parametrize("calls", [4, 5])
def test_offloaded_compiled_calls_get_their_gradients_or_are_refused(calls, monkeypatch):
    monkeypatch.setattr("hookkit.tools._runtime.traced._MOST_OFFLOADED", 4)
    torch.compiler.reset()
    model = nn.Sequential(nn.Tanh())
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    with hk.monitor(model, "0", grads=True) as monitor:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            loss = sum(fast(leaf(1.0)) for _ in range(calls))
        if calls == 5 and torch.__version__ < "2.16":  # which needs no refusal
            with pytest.raises(hk.HookError, match=r"'0'.*save_on_cpu"):
                loss.backward()
        else:
            loss.backward()
            assert [row.calls for row in monitor.read()] == [calls, calls]
