"""In-place writes, views and aliases."""

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import Log, grad_times_ten, leaf, listed, times_ten


def test_in_place_relu(make):
    relu, x, log = make.like(nn.ReLU, inplace=True), leaf(-1.0, 2.0), Log()
    make.backward(relu, log.backward)
    h = 3 * x
    y = relu(h)
    y.sum().backward()
    assert y is h
    assert x.grad.tolist() == [0, 3]
    assert log == [(([0, 1],), {}, [1, 1])]


@pytest.mark.parametrize("write", [torch.relu_, lambda y: y.__iadd__(y.detach() * 0 + 1)])
@pytest.mark.parametrize("cls", [nn.Linear, nn.Identity, nn.Flatten])
@pytest.mark.parametrize("kind", ["backward", "grad", "inputs"])
def test_output_written_by_the_caller(make, cls, write, kind):
    module, seen = make.like(cls, *((3, 3) if cls is nn.Linear else ())), []
    x = torch.randn(2, 4, 3, requires_grad=True)
    h = 3 * x
    before = module(h).clone()
    expected = torch.autograd.grad(write(before.clone()).square().sum(), (before, h, x))

    def backward_hook(module, grad_input, grad_output):
        seen.extend([grad_output[0], grad_input[0]])
        return (grad_input[0] * 10,)

    if kind == "backward":
        make.backward(module, backward_hook)
    else:
        make.grad(
            module, lambda m, p, grad: seen.append(grad) or grad * 10, inputs=kind == "inputs"
        )
    write(module(3 * x)).square().sum().backward()
    right = {"backward": expected[:2], "grad": expected[:1], "inputs": expected[1:2]}[kind]
    torch.testing.assert_close(seen, list(right))
    torch.testing.assert_close(x.grad, 10 * expected[2])


@pytest.mark.parametrize("shape", [(4, 3), (2, 4, 3)])
def test_hooks_on_every_layer_of_an_in_place_stack(make, shape):
    layers = [make.like(nn.Linear, 3, 3), make.like(nn.Identity), make.like(nn.ReLU, inplace=True)]
    net, x, seen = make.like(nn.Sequential, *layers), torch.randn(shape, requires_grad=True), []
    h = layers[0](x)
    y = h.relu()
    dx, dh, dy = torch.autograd.grad(y.square().sum(), (x, h, y))
    for module in net.modules():
        make.backward(module, lambda m, gi, go: seen.append((m, gi[0], go[0])))
    net(x).square().sum().backward()
    assert [module for module, *_ in seen] == [*layers[::-1], net]
    torch.testing.assert_close([row[1:] for row in seen], [(dh, dy), (dh, dh), (dx, dh), (dx, dy)])


@pytest.mark.parametrize("result", [lambda x: None, lambda x: x, lambda x: x + 1])
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[:1]])
def test_caller_goes_on_with_a_written_argument(make, result, part):
    def run(hook):
        module, x = make(lambda x: result(x.mul_(2))), leaf()
        if hook:
            make.backward(module, hook)
        h = 3 * x
        skip = 5 * h
        module(part(h))
        (h + skip).sum().backward()
        return listed([h, x.grad])

    log, count = Log(), len(part(leaf()))
    assert run(log.backward) == run(None)
    assert [grad_args for grad_args, *_ in log] == [([2] * count,)]
    assert run(times_ten)[1] == [75, 75 if count == 2 else 18]


def test_parameters_are_ready_when_forward_writes_with_them(make):
    weight, seen, a, b = leaf(), [], leaf(), leaf()
    module = make(lambda a, b: a.add_(weight) * 2 + 5 * b)
    make.backward(module, lambda m, gi, go: seen.append(weight.grad.tolist()))
    make.backward(module, times_ten)
    module(3 * a, b).sum().backward()
    assert seen == [[2, 2]]
    assert listed([a.grad, b.grad]) == [[60, 60], [50, 50]]


def test_a_write_can_have_its_nan_removed(make):
    module, x = make(torch.sqrt_), leaf(0.0, 4.0)
    make.backward(module, lambda m, gi, go: (gi[0].nan_to_num(0, 0, 0),))
    module(1 * x).sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_write_through_a_returned_view_reaches_the_argument(make):
    module, x, log = make(lambda x: x[:1]), leaf(), Log()
    make.backward(module, log.backward)
    make.backward(module, times_ten)
    h = 3 * x
    module(h).mul_(2)
    h.sum().backward()
    assert h.tolist() == [6, 6]
    assert log == [(([2, 0],), {}, [2])]
    assert x.grad.tolist() == [60, 3]


def test_pass_through_sees_only_its_own_uses(make):
    module, x, log = make(lambda x: x), leaf(), Log()
    make.grad(module, log.grad)
    make.backward(module, log.backward)
    h = 3 * x
    (2 * module(h) + 5 * h).sum().backward()
    assert log == [("output", [2, 2]), (([2, 2],), {}, [2, 2])]
    assert x.grad.tolist() == [21, 21]


def test_in_place_residual_around_a_pass_through(make):
    module, log = make(lambda x: x), Log()
    make.grad(module, log.grad)
    h = 3 * leaf()
    h += 2 * module(h)
    h.sum().backward()
    assert log == [("output", [2, 2])]


def test_gradients_that_autograd_has_summed_are_refused(make):
    module, h, log = make(lambda x: x), 3 * leaf(), Log()
    make.backward(module, log.backward)
    with pytest.raises(hk.HookError, match="'output' of Net shares memory .* out of place"):
        (5 * h + module(h).mul_(2)).sum().backward()
    assert log == []


class Watcher(Log):
    """A grad hook as the tools make them."""

    def __call__(self, module, path, grad):
        self.grad(module, path, grad)

    def withhold(self, reason):
        self.append(reason)

    def __bool__(self):
        return True


@pytest.mark.parametrize("inputs", [False, True])
def test_a_hook_that_only_watches_is_told_and_the_model_runs_on(make, inputs):
    module, x, watcher = make(lambda x: x), leaf(), Watcher()
    make.grad(module, watcher, inputs=inputs)
    h = 3 * x
    (5 * h + module(h).mul_(2)).sum().backward()
    assert (len(watcher), listed(x.grad)) == (1, [21, 21])
    assert "of Net shares memory" in watcher[0]


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.view(2)], ids=["tensor", "view"])
def test_a_write_through_a_child_into_the_parents_argument_is_refused(make, finish):
    child = make.like(nn.Identity)
    parent = make(lambda x: finish(3 * child(x).mul_(2)))
    make.backward(child, Log().backward)
    make.backward(parent, times_ten)
    with pytest.raises(hk.HookError, match="of Identity shares memory with an argument of an enc"):
        parent(1 * leaf()).sum().backward()


def test_a_write_into_an_output_that_another_output_views_is_refused(make):
    module = make(lambda x: (h := 3 * x, h.view(2)))
    make.backward(module, Log().backward)
    with pytest.raises(hk.HookError, match=r"'output\.1' of Net shares memory"):
        module(leaf())[0].mul_(2).sum().backward()


def write_into_both(a, b):
    view = a.view(2)
    b.mul_(2)
    return view.add_(3 * view).sum()


def test_two_written_arguments_and_an_unused_output(make):
    module, x, log = make(write_into_both), leaf(), Log()
    make.backward(module, log.backward)
    a, b = 1 * x, 3 * x
    module(a, b)
    (a + b).sum().backward()
    assert listed(x.grad) == [10, 10]
    assert log == [(([4, 4], [2, 2]), {}, None)]


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


def test_a_share_that_comes_too_late_is_refused(make, monkeypatch):
    from hookkit._backward.collect.gradients import PendingGradients

    monkeypatch.setattr(
        PendingGradients, "expect", lambda self, nodes: None
    )  # as if on another device
    module, x = make(write_into_both), leaf()
    make.backward(module, Log().backward)
    a, b = 1 * x, 3 * x
    module(a, b)
    with pytest.raises(hk.HookError, match="'input.a' of Net arrived after"):
        (a + b).sum().backward()


def test_a_written_argument_whose_other_use_gives_no_gradient(make):
    module, x = make(lambda x: (NoGradient.apply(x) + x.mul_(2)).view(2)), leaf()
    make.backward(module, times_ten)
    with pytest.raises(hk.HookError, match="'input.x' of Net"):
        module(3 * x).sum().backward()


def test_an_unused_view_of_a_written_argument_gets_no_gradient(make):
    child, x, log = make.like(nn.Identity), leaf(), Log()
    parent = make(lambda x: (x.mul_(2), child(x))[0])
    make.backward(child, log.backward)
    make.backward(parent, times_ten)
    parent(h := 1 * x).mul_(2)
    h.sum().backward()
    assert (log, listed(x.grad)) == ([], [40, 40])


@pytest.mark.parametrize("source", ["container", "attribute"])
def test_an_old_view_is_not_the_calls_own_after_a_write(make, source):
    base, log = leaf() if source == "attribute" else 3 * leaf(), Log()
    view = base.view(2)
    with torch.set_grad_enabled(not base.is_leaf):
        base.mul_(2)
    module = make(lambda views=(view,): (views[0], 5 * views[0]))
    make.grad(module, log.grad)
    sum(module([view]) if source == "container" else module()).sum().backward()
    first = [6, 6] if source == "container" else [1, 1]  # an argument's is its total
    assert sorted(log) == [("output.0", first), ("output.1", [1, 1])]


def test_aliased_arguments_with_a_write(make):
    module, x = make(lambda a, b: a.mul_(2)[:1] * b), leaf()
    make.backward(module, Log().backward)
    h = 3 * x
    with pytest.raises(hk.HookError, match="Net shares memory with another argument"):
        module(h, h[:1]).sum().backward()


def test_a_view_that_repeats_elements_and_is_then_written(make):
    module, x = make(lambda x: x.expand(3, 2)), leaf()
    make.grad(module, Log().grad)
    h = 3 * x
    y = module(h)
    h.mul_(2)
    with pytest.raises(hk.HookError, match="of Net is a view"):
        y.sum().backward()


def test_a_returned_parameter_that_is_updated_and_used_again(make):
    weight = leaf()
    module = make(lambda: weight)
    make.grad(module, grad_times_ten)
    y = module()
    before = y.sum()
    with torch.no_grad():
        weight += 1
    with pytest.raises(hk.HookError, match="of Net is a view"):
        (before + y.sum()).backward()


@pytest.mark.parametrize("source", [leaf, lambda: torch.ones(1, 2)[0].requires_grad_()])
def test_writes_under_no_grad_and_into_leaves(make, source):
    def clip(x):
        with torch.no_grad():
            x.clamp_(max=0.5)
        return 3 * x

    module, writer, x = make(clip), make(torch.relu_), source()
    make.backward(module, times_ten)
    make.backward(writer, times_ten)
    module(x).sum().backward()
    assert listed([x, x.grad]) == [[0.5, 0.5], [30, 30]]
    with pytest.raises(RuntimeError, match="leaf Variable"):
        writer(x)


def test_a_change_of_shape_reaches_the_caller(make):
    module, x = make(lambda x: 2 * x.unsqueeze_(0)), leaf()
    make.backward(module, times_ten)
    h = 3 * x
    (module(h) + h).sum().backward()
    assert h.shape == (1, 2)
    assert x.grad.tolist() == [63, 63]


def test_saved_tensors_are_still_checked(make):
    module = make(torch.exp)
    make.backward(module, Log().backward)
    module(leaf()).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        module(leaf()).mul_(2).sum().backward()


def test_activations_are_not_copied(make):
    inside = []
    module = make(lambda x: inside.extend([x, 3 * x]) or (inside[1], inside[1][0], x))
    make.backward(module, times_ten)
    make.grad(module, grad_times_ten)
    h = 2 * leaf()
    pointers = [tensor.data_ptr() for tensor in (*module(h), inside[0])]
    assert pointers == [inside[1].data_ptr()] * 2 + [h.data_ptr()] * 2
