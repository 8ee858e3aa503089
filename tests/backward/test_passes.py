"""Which passes run a hook, in which order, and what they leave behind."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import Log, grad_times_ten, leaf, listed, settle, times_ten, total


def watch_all_ways(make, module):
    make.backward(module, lambda m, a, k, o: None)
    make.grad(module, lambda m, p, g: None)
    make.grad(module, lambda m, p, g: None, inputs=True)
    return module


def test_an_unused_output_gets_no_gradient(make):
    weight, x, log = leaf(0.0, 0.0), leaf(), Log()
    module = make(lambda x: (3 * x, (weight * x).sqrt()))
    make.backward(module, log.backward)
    module(x)[0].sum().backward()
    assert weight.grad is None
    assert x.grad.tolist() == [3, 3]
    assert log == [(([3, 3],), {}, ([1, 1], None))]


def test_independent_branches_stay_independent(make):
    module, a, b = watch_all_ways(make, make(lambda a, b: (a.sin(), b.sin()))), leaf(), leaf()
    first, second = module(
        a.exp(), torch.utils.checkpoint.checkpoint(torch.exp, b, use_reentrant=True)
    )
    first.sum().backward()
    assert b.grad is None
    second.sum().backward()
    assert torch.equal(a.grad, b.grad)


def test_uses_inside_count_for_grad_hooks_only(make):
    module, log = make(lambda x: (h := 3 * x, 2 * h)), Log()
    make.grad(module, log.grad)
    make.backward(module, log.backward)
    total(module(leaf())).backward()
    assert log == [("output.1", [1, 1]), ("output.0", [3, 3]), (([9, 9],), {}, ([1, 1], [1, 1]))]


def test_a_parameter_as_output(make):
    weight, grads = nn.Parameter(torch.ones(())), []
    module = make(lambda: weight)
    handle = make.grad(module, lambda m, path, grad: 2 * grad)
    for step in range(4):
        if step == 3:
            handle.remove()
        weight.grad = None
        module().backward()
        grads.append(weight.grad.item())
    assert grads == [2, 2, 2, 1]


def test_order_when_no_input_requires_a_gradient(make):
    a, b, seen = make.like(nn.Linear, 2, 2), make.like(nn.Linear, 2, 2), []
    net = make.like(nn.Sequential, a, b)

    def hook(module, grad_input, grad_output):
        seen.append((module, all(p.grad is not None for p in module.parameters())))

    for module in net.modules():
        make.backward(module, hook)
    net(torch.ones(2)).sum().backward()
    assert seen == [(b, True), (a, True), (net, True)]


def test_a_child_without_input_gradients_comes_before_its_parent(make):
    table, seen = make.like(nn.Embedding, 3, 2), []
    parent = make(lambda x: x + table(torch.tensor(1)))
    for module in table, parent:
        make.backward(module, lambda m, gi, go: seen.append(m))
    parent(leaf()).sum().backward()
    assert seen == [table, parent]


def test_partial_pass_then_full_pass(make):
    weight, log = leaf(3.0, 3.0), Log()
    module = make(lambda x: weight * x)
    make.backward(module, log.backward)
    y = module(leaf())
    y.sum().backward(inputs=[weight], retain_graph=True)
    (2 * y).sum().backward()
    assert log == [((None,), {}, [1, 1]), (([6, 6],), {}, [2, 2])]


@pytest.mark.parametrize("forward", [lambda x: 3 * x, lambda x: (3 * x).view(2), lambda x: x])
def test_a_pass_that_stops_at_the_output(make, forward):
    module, log = make(forward), Log()
    make.backward(module, log.backward)
    make.grad(module, log.grad)
    y = module(leaf())
    assert torch.autograd.grad(y.sum(), y)[0].tolist() == [1, 1]
    assert log == [("output", [1, 1])]


def test_gradient_of_an_argument_is_still_its_total(make):
    module = watch_all_ways(make, make())
    h = 2 * leaf()
    assert torch.autograd.grad((5 * h + module(h)).sum(), h)[0].tolist() == [8, 8]


@pytest.mark.parametrize("shape", [lambda y: y, lambda y: y.view(2, 1)])
@pytest.mark.parametrize("kind", ["backward", "grad"])
def test_loss_from_what_a_forward_hook_kept(make, kind, shape):
    module, x, kept = make(lambda x: shape(3 * x)), leaf(), []
    make.forward(module, lambda m, args, output: kept.append(output))
    getattr(make, kind)(module, times_ten if kind == "backward" else grad_times_ten)
    module(x)
    kept[0].sum().backward()
    assert x.grad.tolist() == [30, 30]


def test_a_loss_that_forward_sets_aside(make):
    aside, log = [], Log()
    module = make(lambda x: aside.append(5 * x) or 3 * x)
    make.backward(module, log.backward)
    (module(leaf()) + aside.pop()).sum().backward()
    module(leaf())
    aside.pop().sum().backward()
    assert log == [(([8, 8],), {}, [1, 1]), (([5, 5],), {}, None)]


@pytest.mark.parametrize("kind", ["backward", "grad"])
def test_hook_removed_between_forward_and_backward(make, kind):
    module, x = make(), leaf()
    with getattr(make, kind)(module, times_ten if kind == "backward" else grad_times_ten):
        y = module(x)
    y.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_one_run_per_use_and_pass(make):
    module, log = make(), Log()
    make.backward(module, log.backward)
    loss = module(module(leaf(1.0))).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert log == [(([3],), {}, [1]), (([9],), {}, [3])] * 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda a, b: (a * b).tanh(),
        lambda a, b: {"y": (h := a.exp()), "z": h * b, "same": a},
        lambda a, b: a.mul_(b).sin(),
    ],
)
def test_gradcheck_and_gradgradcheck(make, forward):
    module = watch_all_ways(make, make(forward))
    inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]

    def function(a, b):
        return total(module(a * 1, b)).sin()

    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)


def test_several_hooks_share_nodes_and_see_each_others_edits(make):
    def count_nodes(y):
        return 1 + sum(count_nodes(n) for n, _ in y.next_functions if n is not None)

    module, x, log = make(), leaf(), Log()
    make.backward(module, times_ten)
    nodes = count_nodes(module(x).grad_fn)
    make.grad(module, grad_times_ten)
    make.grad(module, log.grad)
    make.grad(module, lambda m, path, grad: grad * 2, inputs=True)
    make.backward(module, log.backward)
    make.backward(module, log.backward, prepend=True)
    y = module(x)
    y.sum().backward()
    assert count_nodes(y.grad_fn) == nodes
    assert log == [("output", [10, 10]), (([30, 30],), {}, [10, 10]), (([600, 600],), {}, [10, 10])]


@pytest.mark.parametrize("when", ["before", "after", "after, by torch"])
def test_hooks_see_the_call_as_a_whole(make, when):
    module, x, log = make(), leaf(), Log()
    if when != "before":
        make.backward(module, log.backward)
    library = nn.Module if when == "after, by torch" else hk
    library.register_forward_pre_hook(module, lambda m, args: 5 * args[0])
    library.register_forward_hook(module, lambda m, args, output: [2 * output])
    if when == "before":
        make.backward(module, log.backward)
    module(x)[0].sum().backward()
    assert log == [(([6, 6],), {}, [[1, 1]])]
    assert x.grad.tolist() == [30, 30]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["forward", "hook", "middle"])
def test_an_exception_leaves_no_state(make, no_gc, place):
    failing, log, grads = [True], Log(), []

    def fail_in(where):
        if failing and where == place:
            raise KeyError(where)

    def forward(x):
        fail_in("forward")
        h = 3 * x
        h.register_hook(lambda grad: grads.append(weakref.ref(grad)) or fail_in("middle"))
        return h

    module = make(forward)
    make.backward(module, lambda m, gi, go: fail_in("hook"))
    make.backward(module, log.backward)
    with pytest.raises(KeyError, match=place):
        (7 * module(leaf())).sum().backward()
    failing.clear()
    module(leaf()).sum().backward()
    assert log == [(([3, 3],), {}, [1, 1])]
    assert not any(reference() is not None for reference in grads)


def test_recursive_calls(make):
    module, log = make(lambda x, n: 3 * module(x, n - 1) if n else 2 * x), Log()
    make.backward(module, log.backward)
    module(leaf(1.0), 2).sum().backward()
    assert log == [(([18], None), {}, [grad]) for grad in (9, 3, 1)]


def test_a_backward_pass_inside_forward(make):
    def force(x):
        return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]

    module, log = make(force), Log()
    make.backward(module, log.backward)
    module(leaf()).sum().backward()
    assert log == [(([6, 12],), {}, [1, 1])]


def test_threads_have_their_own_state(make):
    module, shared, seen = make(lambda box, n: n * box["x"]), {"x": leaf(1.0)}, []
    make.backward(module, lambda m, gi, go: seen.append((gi[0]["x"].item(), go[0].item())))

    def work(n):
        return torch.autograd.grad(n * module(shared, n), shared["x"])[0].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(200))) == [n * n for n in range(200)]
    assert sorted(seen) == [(n * n, n) for n in range(200)]


def test_forward_in_one_thread_and_loss_in_another(make):
    module, a, b, log = make(lambda a, b: (3 * a, 2 * b)), leaf(), leaf(), Log()
    make.backward(module, log.backward)
    for _ in range(50):
        a * 1  # this thread's node numbers run ahead of the new thread's
    first, second = module(a, b)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (second.sum() + first.sum()).backward()).result()
    assert log == [(([3, 3], [2, 2]), {}, ([1, 1], [1, 1]))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward", [torch.tanh, torch.relu_, lambda x: x, lambda x: x.sin()[0], lambda x: [x.exp(), x]]
)
@pytest.mark.parametrize("backward", [False, True])
def test_a_dropped_graph_is_freed_at_once(make, no_gc, forward, backward):
    module = watch_all_ways(make, make(lambda box: forward(box[0])))
    saved = torch.ones(2)
    h = leaf() * saved
    output = module([h])
    references = [weakref.ref(each) for each in (saved, h, hk.leaves(output)[0][1])]
    if backward:
        total(output).backward(retain_graph=True)
    del saved, h, output
    settle()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("create_graph", [False, True])
def test_memory_is_flat_over_many_steps(make, no_gc, create_graph):
    layers = [make.like(nn.Linear, 3, 3), make.like(nn.ReLU, inplace=True), make.like(nn.Identity)]
    net = make.like(nn.Sequential, *layers)
    for module in net.modules():
        watch_all_ways(make, module)

    def objects_after(steps):
        for _ in range(steps):
            loss = net(torch.ones(2, 2, 3)).square().sum()
            torch.autograd.grad(loss, [*net.parameters()], create_graph=create_graph)
        settle()
        return len(gc.get_objects())

    warm = objects_after(10)
    assert objects_after(100 if create_graph else 1000) - warm < 20


def test_calls_without_a_graph(make):
    module, x = watch_all_ways(make, make(lambda x: x)), leaf()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert module(x) is x
    frozen = torch.ones(2)
    assert module(frozen) is frozen


def test_a_graph_built_under_no_grad_is_refused(make):
    module = make(torch.enable_grad()(lambda x: 3 * x))
    make.grad(module, grad_times_ten)
    with torch.no_grad(), pytest.warns(hk.HookWarning, match="Net miss a call"):
        module(leaf())


@pytest.mark.parametrize("table", ["_forward_hooks", "_forward_pre_hooks"])
def test_clearing_half_of_the_tables_is_refused(make, table):
    module = make()
    make.backward(module, times_ten)
    getattr(module, table).clear()
    with pytest.warns(hk.HookWarning, match="Net do not run"):
        assert listed(module(leaf())) == [3, 6]


class DoublesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_write_into_a_waiting_grad_output_is_foreseen_or_refused_once(make, outputs, is_last):
    finish = (lambda y: y) if is_last else (lambda y: y + 1)
    module, seen = make(lambda x: (finish(DoublesInPlace.apply(x)), 1 * x)[:outputs]), []
    make.backward(module, lambda m, grad_input, grad_output: seen.append(listed(grad_output[0])))
    if not is_last:
        with pytest.raises(hk.HookError, match="written in place while it waited"):
            (3 * module(leaf())[0]).sum().backward()
    (3 * module(leaf())[0]).sum().backward()
    assert seen == [[3, 3]]


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_grad_output_whose_memory_a_weight_takes_and_a_checkpoint_adds_to(make, outputs):
    def forward(x):
        y = checkpoint(lambda x: x * w, x, use_reentrant=True, preserve_rng_state=False)
        return (2 * y + w.view(2), 1 * x)[:outputs]

    module, w, seen = make(forward), leaf(1.0, 1.0), []
    make.backward(module, lambda m, grad_input, grad_output: seen.append(listed(grad_output[0])))
    (3 * module(leaf(1.0, 1.0))[0]).sum().backward()
    assert (seen, listed(w.grad)) == ([[3, 3]], [9, 9])


def test_the_same_with_the_checkpoint_before_a_call_that_only_returns_the_weight(make):
    module, w, seen = make(lambda: w.view(2)), leaf(1.0, 1.0), []
    make.backward(module, lambda m, grad_input, grad_output: seen.append(listed(grad_output[0])))
    y = checkpoint(lambda x: x * w, leaf(1.0, 1.0), use_reentrant=True, preserve_rng_state=False)
    (2 * y + 3 * module()).sum().backward()
    assert (seen, listed(w.grad)) == ([[3, 3]], [5, 5])


def test_a_pass_in_inference_mode(make):
    module, seen = make(lambda x: 2 * x), []
    make.backward(module, lambda m, grad_input, grad_output: seen.append(listed(grad_output)))
    loss = (3 * module(leaf())).sum()
    with torch.inference_mode():
        loss.backward()
    assert seen == [([3, 3],)]
