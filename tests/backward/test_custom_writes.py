"""Custom autograd Functions that write, with `mark_dirty`, through the views that hooks need."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.backward.programs import Cut, Double
from tests.helpers import Log, leaf, listed


def nothing(module, a, b):
    return None


@pytest.mark.parametrize("first", ["reshape", "custom write"])
@pytest.mark.parametrize("through", ["view", "base"])
def test_a_custom_write_does_not_hide_a_reshape(make, first, through):
    module = make(lambda x: x)
    make.backward(module, nothing)

    def program():
        y = module(h := 1 * leaf(1.0, 2.0))
        steps = [lambda: y.unsqueeze_(0), lambda: Double.apply(y if through == "view" else h)]
        for step in steps if first == "reshape" else steps[::-1]:
            step()
        return h.sum() + y.sum()

    with pytest.raises(hk.HookError, match="reshaped in place|shares memory"):
        program().backward()


def test_torch_is_left_as_it_was(make):
    module = make(Double.apply)
    with make.backward(module, nothing):
        module(1 * leaf()).sum().backward()
    mark_dirty = torch.autograd.function.FunctionCtx.mark_dirty
    assert mark_dirty.__code__.co_filename == torch.autograd.function.__file__


class DoubleWithSetup(Double):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(output)


class Stop(Double):
    @staticmethod
    def backward(ctx, grad):
        return None


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


WRITES = {
    "alone": lambda h, w: Double.apply(h),
    "setup_context": lambda h, w: DoubleWithSetup.apply(h),
    "saves its result": lambda h, w: Exp.apply(h),
    "twice": lambda h, w: Double.apply(Double.apply(h)),
    "after another": lambda h, w: Double.apply(h.add_(w)),
    "before another": lambda h, w: Double.apply(h).add_(w),
    "then computed on": lambda h, w: Double.apply(h) * w,
    "through the model's view": lambda h, w: Double.apply(h[:]),
}
LOSSES = {
    "a gradient": lambda y: y.square().sum(),
    "None": lambda y: Cut.apply(leaf(1.0), y),
    "None from a checkpoint": lambda y: checkpoint(
        lambda a, b: 1 * a, leaf(1.0), y, use_reentrant=True, preserve_rng_state=False
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("place", ["inside", "after"])
def test_the_gradients_are_those_without_hooks(make, write, loss, place):
    def gradients(*, is_hooked):
        x, w = leaf(1.0, 2.0), leaf(3.0, 4.0)
        module = make(lambda h: write(h, w) if place == "inside" else h)
        if is_hooked:
            make.backward(module, nothing)
        y = module(1 * x)
        total = loss(y if place == "inside" else write(y, w))
        total.backward(retain_graph=True)
        total.backward()
        # A write through a view that gets no gradient gives None, where a `Function` gives zeros.
        return listed([torch.zeros(2) if t.grad is None else t.grad for t in (x, w)])

    assert gradients(is_hooked=True) == gradients(is_hooked=False)


def test_a_write_under_no_grad_adds_nothing_to_the_graph(make):
    module, x = make(lambda h: (torch.no_grad()(Double.apply)(h), h)[1]), leaf(1.0)
    make.grad(module, nothing, inputs=True)
    Cut.apply(leaf(1.0), module(1 * x)).backward()
    assert x.grad is None


@pytest.mark.parametrize("place", ["inside", "after"])
def test_hooks_see_and_edit_the_gradient(make, place):
    module, x, log = make(Double.apply if place == "inside" else lambda h: h), leaf(1.0), Log()
    make.grad(module, log.grad, inputs=True)
    make.grad(module, lambda m, path, grad: 10 * grad, inputs=True)
    y = module(3 * x)
    (y if place == "inside" else Double.apply(y)).backward()
    assert ([grad for _, grad in log], listed(x.grad)) == ([[2]], [60])


def test_a_none_that_the_function_returns_stays(make):
    module, x = make(Stop.apply), leaf(1.0)
    make.backward(module, nothing)
    module(1 * x).backward()
    assert x.grad is None


def test_what_the_function_saved_is_freed_by_the_pass(make):
    saved = []

    class Saves(Double):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(copy := x.clone())
            saved.append(weakref.ref(copy))
            ctx.mark_dirty(x)
            return x

    module = make(Saves.apply)
    make.backward(module, nothing)
    y = module(1 * leaf(1.0))
    assert saved[0]() is not None
    y.backward()
    assert saved[0]() is None


def test_forward_mode_and_torch_func(make):
    class Both(DoubleWithSetup):
        @staticmethod
        def jvp(ctx, tangent):
            return tangent.mul_(2)

    module, x = make(Both.apply), leaf(1.0)
    make.backward(module, nothing)
    with torch.autograd.forward_ad.dual_level():
        y = module(3 * torch.autograd.forward_ad.make_dual(x, torch.ones(1)))
        assert listed(torch.autograd.forward_ad.unpack_dual(y).tangent) == [6]
    assert listed(torch.func.grad(lambda x: module(3 * x).sum())(x)) == [6]


# Dynamo causes both of these by itself.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function_that_writes(make, backend):
    module, x = make(torch.compile(lambda h: Double.apply(h).sum(), backend=backend)), leaf(1.0)
    make.backward(module, nothing)
    module(h := 3 * x).backward()
    assert listed([h, x.grad]) == [[6], [6]]


def test_the_share_of_a_view_whose_memory_an_earlier_call_wrote(make):
    first, second = make(lambda h: (h[0], Double.apply(h))), make(lambda row: 3 * row.mul_(2))
    x, seen = torch.ones(2, 2, requires_grad=True), []
    make.backward(first, nothing)
    make.backward(second, lambda m, grad_input, grad_output: seen.append(listed(grad_input[0])))
    second(first(1 * x)[0]).sum().backward()
    assert (seen, listed(x.grad)) == ([[6, 6]], [[12, 12], [0, 0]])
