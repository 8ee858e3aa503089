"""What `retain_grad()`, `autograd.grad` and a split backward give while hooks are on."""

import pickle
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import Log, grad_times_ten, leaf, listed, times_ten, tiny_gpt2


def nothing(module, first, second):
    return None


WATCHERS = {
    "grad hook": lambda m: hk.register_grad_hook(m, nothing),
    "on inputs": lambda m: hk.register_grad_hook(m, nothing, inputs=True),
    "capture": lambda m: hk.capture(m, at=["input", "output"], grads=True),
    "monitor": lambda m: hk.monitor(m, grads=True),
    "find_nans": hk.find_nans,
}
watchers = pytest.mark.parametrize("watch", WATCHERS.values(), ids=WATCHERS)
SOURCES = {"leaf": lambda x: x, "computed": lambda x: 1 * x, "view": lambda x: (1 * x).view(2)}
sources = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def retained(loss, tensor):
    tensor.retain_grad()
    loss.backward()
    return tensor.grad


asking = pytest.mark.parametrize("ask", [retained, lambda *both: torch.autograd.grad(*both)[0]])


@watchers
@asking
@pytest.mark.parametrize("finish", [lambda h: h, lambda h: h.view(2)], ids=["tensor", "view"])
def test_an_output_that_feeds_another(make, watch, ask, finish):
    module = make(lambda x: (h := finish(3 * x), 2 * h))
    with watch(module):
        h, y = module(leaf())
        assert listed(ask((y + h).sum(), h)) == [3, 3]


@asking
@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("forward", [lambda x: (h := 3 * x, 2 * h), lambda x: (x, 2 * x)])
def test_a_backward_hook_refuses_to_give_a_part_for_the_whole(make, ask, depth, forward):
    module = make(forward)
    make.backward(module, nothing)
    for _ in range(depth):
        module = make(module.__call__)
        make.backward(module, nothing)
    h, y = module(1 * leaf())
    with pytest.raises(hk.HookError, match="'output.0' of Net was asked for.*Use a grad hook"):
        ask((y + h).sum(), h)


@asking
def test_a_backward_hook_lets_outputs_that_are_apart_be_asked_for(make, ask):
    module = make(lambda x: (3 * x, 2 * x))
    make.backward(module, nothing)
    h, y = module(leaf())
    assert listed(ask((y + 5 * h).sum(), h)) == [5, 5]


def test_the_retained_gradients_of_a_language_model():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3]])

    def run():
        out = model(ids, labels=ids, output_hidden_states=True)
        tensors = out.logits, *out.hidden_states
        for tensor in tensors:
            tensor.retain_grad()
        out.loss.backward()
        return [tensor.grad for tensor in tensors]

    expected = run()
    with hk.find_nans(model):
        assert_close(run(), expected)
    with hk.register_backward_hook(model, nothing):
        with pytest.raises(hk.HookError, match="'output.logits'"):
            run()


def test_find_nans_blames_the_module_that_uses_its_own_output(make):
    module = make(lambda x: (h := 0 * x, 0 * h.sqrt()))
    with pytest.raises(hk.NonFiniteError, match="output's gradients held none"):
        with hk.find_nans(module):
            sum(module(leaf())).sum().backward()


@watchers
@sources
@asking
def test_an_argument_beside_other_tensors_is_itself(make, watch, source, ask):
    module, h = make(lambda h: (3 * h, h)), source(leaf())
    with watch(module):
        y, again = module(h)
        assert again is h
        assert listed(ask(y.sum(), again)) == [3, 3]


@sources
@pytest.mark.parametrize("on_parent", [None, *WATCHERS.values()], ids=["none", *WATCHERS])
def test_a_grad_hook_sees_and_edits_its_total(make, source, on_parent):
    child, x, log = make(lambda box: {"y": 3 * box[0], "h": box[0]}), leaf(), Log()
    parent = make(lambda h: child([h]))
    make.grad(child, lambda m, path, grad: log.grad(m, path, grad) or 2 * grad)
    with ExitStack() as stack:
        if on_parent:
            stack.enter_context(on_parent(parent))
        out = parent(h := source(x))
        (out["y"] + 10 * out["h"] + 100 * h).sum().backward()
    assert log == [("output.y", [1, 1]), ("output.h", [116, 116])]
    assert listed(x.grad) == [232, 232]


def test_a_leaf_that_is_returned_at_each_step_is_left_clean(make):
    module, weight, log = make(lambda w: (3 * w, w)), nn.Parameter(torch.ones(1)), Log()
    make.grad(module, log.grad)
    for _ in range(3):
        y, _ = module(weight)
        pickle.dumps(weight)
        y.backward(retain_graph=True)
        y.backward()
    (5 * weight).backward()
    assert log == [("output.0", [1]), ("output.1", [3])] * 6


def test_an_argument_beside_others_under_torch_func(make):
    module = make(lambda x: (3 * x, x))
    make.grad(module, grad_times_ten)
    make.grad(module, nothing, inputs=True)
    assert listed(torch.func.grad(lambda x: sum(module(x)).sum())(torch.ones(1))) == [310]


@pytest.mark.parametrize("shape", [(3, 2), (1, 3, 2)])
def test_a_backward_pass_that_is_split_in_two(make, shape):
    split = pytest.importorskip("torch.distributed.pipelining._backward")
    layers = [make.like(nn.Linear, 2, 2), nn.Tanh(), make.like(nn.Linear, 2, 2)]
    model, x, calls = nn.Sequential(*layers), torch.randn(shape, requires_grad=True), []
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    make.grad(layers[2], lambda m, path, grad: calls.append("grad") or grad / 2)
    make.backward(layers[0], lambda m, grad_input, grad_output: calls.append("backward"))
    y = model(x)
    _, groups = split.stage_backward_input([1 * y], [torch.ones_like(y)], [x], model.parameters())
    split.stage_backward_weight(model.parameters(), groups)
    assert_close([2 * weight.grad for weight in model.parameters()], [*expected])
    assert calls == ["grad", "backward"]


def test_passes_that_begin_at_an_edge_run_the_hooks(make):
    module, x = make(), leaf(1.0)
    make.grad(module, grad_times_ten)
    edge = get_gradient_edge(module(x))
    assert isinstance(edge, GradientEdge)
    for _ in range(2):
        assert torch.autograd.grad([edge], x, [torch.ones(1)], retain_graph=True) == (30,)


@pytest.mark.parametrize("arguments", [1, 2])
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_a_backward_hook_edits_under_torch_func_on_trainable_layers(
    make, arguments, input_needs_grad
):
    first = nn.Linear(2, 2)
    second = make.like(nn.Linear, 2, 2) if arguments == 1 else make.like(nn.Bilinear, 2, 2, 2)
    x = torch.randn(3, 2, requires_grad=input_needs_grad)

    def loss(x):
        return second(*[first(x) for _ in range(arguments)]).square().sum()

    expected = torch.func.grad(loss)(x)
    make.backward(second, times_ten)
    assert_close(torch.func.grad(loss)(x), 10 * expected)


@pytest.mark.parametrize("at", [["ops.tanh.0", "output"], ["ops.tanh.0", "ops.tanh.1", "input.x"]])
def test_a_capture_keeps_the_gradients_from_inside_and_outside_a_reentrant_checkpoint(make, at):
    region = partial(checkpoint, lambda x: x.tanh(), use_reentrant=True, preserve_rng_state=False)
    module = make(lambda x: 2 * region(3 * region(x)))
    with hk.capture(module, at=at, grads=True) as acts:
        module(leaf(0.0)).backward()
    expected = {"output": [1], "ops.tanh.1": [2], "ops.tanh.0": [6], "input.x": [6]}
    assert listed(acts.grads[""]) == {path: expected[path] for path in at}


def test_the_total_of_an_argument_that_a_hooked_parent_wrote_into_is_refused(make):
    child = make(lambda h: (3 * h, h))
    parent = make(lambda h: child(h.mul_(2))[1])
    make.grad(child, nothing)
    make.grad(parent, nothing, inputs=True)
    with pytest.raises(hk.HookError, match="'output.1' of Net is an argument that an enclosing"):
        parent(1 * leaf())
