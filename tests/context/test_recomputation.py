"""A checkpoint recomputes with the hooks and tools that the call ran with, and no others."""

import copy
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from hookkit._torch import versions
from tests.context.checkpoints import WAYS, HomeMade, plain, reentrant
from tests.helpers import (
    elsewhere,
    grad_times_ten,
    leaf,
    needs_torch_2_13,
    python_calls,
    state_of,
    times_ten,
    tiny_llama,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:None of the inputs have requires_grad", "ignore:The .grad attribute of a Tensor"
)


@pytest.fixture(params=WAYS)
def run(request):
    return WAYS[request.param]


@pytest.fixture
def model(make):
    torch.compiler.reset()
    layers = make.like(nn.Linear, 3, 3), nn.Tanh(), make.like(nn.Linear, 3, 3), nn.Sigmoid()
    return nn.Sequential(*layers).double()


def batch():
    return torch.linspace(-1, 1, 6, dtype=torch.float64).view(2, 3).requires_grad_()


def gradients(model, loss):
    model.zero_grad()
    loss.sum().backward()
    return [weight.grad for weight in model.parameters()]


EDITS = {
    "pre": lambda m: hk.register_forward_pre_hook(m, lambda m, args: args[0].sin()),
    "long pre": lambda m: hk.register_forward_pre_hook(m, lambda m, a, kwargs: 2 * a[0]),
    "forward": lambda m: hk.register_forward_hook(m, lambda m, args, y: 2 * y),
    "long forward": lambda m: hk.register_forward_hook(m, lambda m, a, kwargs, y: y.square()),
    "around": lambda m: hk.register_around_hook(m, lambda m, forward, x: forward(x.cos()) + x),
    "patch": lambda m: hk.patch(m, "", lambda y: y.mul_(3).sin()),
    "skip": lambda m: hk.skip(m, ""),
}


@contextmanager
def in_local(add, module):
    with hk.local(), ExitStack() as stack:
        if not isinstance(block := add(module), hk.Handle):
            stack.enter_context(block)
        yield


@pytest.mark.parametrize("ending", ["removed", "local ends"])
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_that_ends_before_backward(model, run, kind, ending):
    before = state_of(model[0])
    with EDITS[kind](model[0]) if ending == "removed" else in_local(EDITS[kind], model[0]):
        expected, y = gradients(model, model(batch())), run(model, batch())
    assert_close(gradients(model, y), expected)
    assert state_of(model[0]) == before


@pytest.mark.filterwarnings("ignore:.*never ran")
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_that_begins_before_backward(model, run, kind):
    expected, y = gradients(model, model(batch())), run(model, batch())
    with EDITS[kind](model[0]):
        assert_close(gradients(model, y), expected)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_hooks_come_back_in_their_order(model, run, order):
    functions = [torch.sin, lambda y: y + 1, torch.square]
    handles = [hk.register_forward_hook(model[0], lambda m, a, y, f=f: f(y)) for f in functions]
    nn.Module.register_forward_hook(model[0], lambda m, args, y: y / 2)
    expected, y = gradients(model, model(batch())), run(model, batch())
    with handles[order[0]].paused():
        handles[order[1]].remove()
    with handles[order[2]].paused():
        assert_close(gradients(model, y), expected)


def test_a_hook_that_is_back_serves_nobody_else(model, run):
    seen = []

    def forward(x):
        seen.append(elsewhere(lambda: model[0](x.detach()).detach()))
        return model(x)

    with hk.local():
        EDITS["forward"](model[0])
        y = run(forward, batch())
    gradients(model, y)
    assert len(seen) > 1
    assert_close(seen, [model[0](batch())] * len(seen))


def test_a_hook_that_removes_itself(model, run):
    def twice(x):
        return model(model(x))

    def once(module, args, y):
        handle.remove()
        return 2 * y

    results = []
    for runner in (lambda f, x: f(x)), run:
        handle = hk.register_forward_hook(model[0], once)
        results.append(gradients(model, runner(twice, batch())))
    assert_close(*results)


@pytest.mark.parametrize("kind", ["forward", "around", "patch"])
def test_an_edit_that_the_checkpointed_function_makes(model, run, kind):
    def forward(x):
        with EDITS[kind](model[0]):
            h = model(x)
        return model(h)

    expected = gradients(model, forward(batch()))
    assert_close(gradients(model, run(forward, batch())), expected)


def test_a_call_under_no_grad_inside_a_region(model, run):
    def forward(x):
        with torch.no_grad():
            scale = model[0](x)
        return model[2](x * scale).sin()

    with EDITS["forward"](model[0]):
        expected, y = gradients(model, forward(batch())), run(forward, batch())
    assert_close(gradients(model, y), expected)


SHIFT = 0


@pytest.mark.parametrize("kind", ["patch", "hook", "global"])
def test_a_loop_variable_that_an_edit_reads(model, run, kind):
    def total(runner):
        global SHIFT
        losses = []
        for k in 1, 3:
            SHIFT = k
            edit = (lambda h: h + SHIFT) if kind == "global" else lambda h: h + k  # noqa: B023
            hook = lambda m, args, h: h + k  # noqa: B023, E731
            with (
                hk.register_forward_hook(model[0], hook)
                if kind == "hook"
                else hk.patch(model, "0", edit)
            ):
                losses.append(runner(model, batch()))
        return gradients(model, sum(losses)), k, SHIFT

    assert_close(total(run), total(lambda f, x: f(x)))


@pytest.mark.parametrize("is_function", [False, True])
def test_an_edit_whose_tensor_has_changed_is_refused(model, run, is_function):
    if run is WAYS["plain in reentrant"] and versions.RUNNING < (2, 13):
        pytest.skip("an error leaves an older checkpoint open")
    shift = torch.ones(3, dtype=torch.float64)
    with hk.patch(model, "2", (lambda h: h + shift) if is_function else shift, at="input.0"):
        y = run(model, batch())
    shift += 1
    with pytest.raises(hk.HookError, match="gave another value when a checkpoint"):
        y.sum().backward()


def test_a_skips_function_whose_tensor_has_changed_is_refused(model, run):
    if run is WAYS["plain in reentrant"] and versions.RUNNING < (2, 13):
        pytest.skip("an error leaves an older checkpoint open")
    shift = torch.ones(3, dtype=torch.float64)
    with hk.skip(model, "1", lambda h: h + shift):
        y = run(model, batch())
    shift += 1
    with pytest.raises(hk.HookError, match=r"skip: .* gave another value when a checkpoint"):
        y.sum().backward()


def test_a_skips_function_is_repeated_after_the_block(model, run):
    x = batch()
    [expected] = torch.autograd.grad(model[2:](3 * model[0](x)).sum(), model[0].weight)
    with hk.skip(model, "1", lambda h: h.mul_(3)):
        y = run(model, x)
    y.sum().backward()
    assert_close(model[0].weight.grad, expected)


@pytest.mark.parametrize("kind", ["pre", "forward", "around"])
def test_unknown_code_that_would_recompute_without_a_hook_is_refused(model, kind):
    with EDITS[kind](model[0]):
        HomeMade.apply(model, batch()).sum().backward()
        y = HomeMade.apply(model, batch())
    with pytest.raises(hk.HookError, match="the hook <lambda> has ended"):
        y.sum().backward()


@pytest.mark.parametrize("kind", ["grad", "backward"])
def test_gradient_hooks(make, run, kind):
    module, hook = make(torch.exp), grad_times_ten if kind == "grad" else times_ten
    inside, outside, early = leaf(0.0), leaf(0.0), leaf(0.0)
    y = run(module, early)
    with hk.local():
        getattr(make, kind)(module, hook)
        (y + run(module, inside) + elsewhere(lambda: run(module, outside))).backward()
    assert (inside.grad, outside.grad, early.grad) == (10, 1, 1)


WATCHERS = {
    "capture": lambda m: hk.capture(m, "0"),
    "capture with gradients": lambda m: hk.capture(m, "0", at=["input.0", "output"], grads=True),
    "a feature loss": lambda m: hk.capture(m, "0", detach=False, keep=torch.square),
    "monitor": lambda m: hk.monitor(m, "0"),
    "monitor with gradients": lambda m: hk.monitor(m, "*", grads=True),
    "inside": lambda m: hk.capture(m, "0", at="ops.linear.0"),
    "find_nans": hk.find_nans,
    "grad hook": lambda m: hk.register_grad_hook(m[0], lambda m, path, grad: None),
}


@pytest.mark.parametrize("ends_first", [False, True])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_watching_changes_no_gradient(model, run, watcher, ends_first):
    expected = gradients(model, model(batch()))
    with WATCHERS[watcher](model):
        y = run(model, batch())
        found = None if ends_first else gradients(model, y)
    assert_close(found or gradients(model, y), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*never ran")
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("what", [*WATCHERS, "pre", "forward", "around", "patch"])
@needs_torch_2_13("hooks do not compile, and an error leaves the checkpoint open")
def test_a_compiled_block(model, what, when):
    block = partial(WATCHERS[what], model) if what in WATCHERS else partial(EDITS[what], model[0])
    fast = torch.compile(lambda x: model(x), backend="aot_eager")
    with block() if when == "forward" else ExitStack():
        expected, y = gradients(model, model(batch())), plain(fast, batch())
    with block() if when == "backward" else ExitStack():
        assert_close(gradients(model, y), expected)


@pytest.mark.slow
@needs_torch_2_13("hooks do not compile, and an error leaves the checkpoint open")
def test_a_clean_and_a_patched_pass_of_a_compiled_block_in_one_loss(make):
    torch.compiler.reset()
    model, x = nn.Sequential(make.like(nn.Linear, 3, 3), nn.Tanh()), torch.randn(3, 3)
    x.requires_grad_()  # square, so that torch cannot tell the saved tensors apart
    fast, results = torch.compile(lambda x: model(x), backend="aot_eager"), []
    for run in model, partial(plain, fast):
        clean = run(x)
        with hk.patch(model, "0", torch.sin):
            results.append(gradients(model, clean + run(x)))
    assert_close(*results)
    clean = plain(fast, x)
    with hk.capture(model, "0", shared=True), pytest.raises(hk.HookError, match="Another thread"):
        model(x)
        elsewhere(clean.sum().backward)


@pytest.mark.parametrize("way", ["saving products", "saving the rest"])
@pytest.mark.parametrize(
    "tool",
    [
        lambda m: hk.capture(m, "**.self_attn", at="attention.probs"),
        lambda m: hk.capture(m, "**.self_attn", at="attention.probs", grads=True),
        lambda m: hk.patch(m, "**.self_attn", lambda probs: probs, at="attention.probs"),
        lambda m: hk.monitor(m, grads=True),
    ],
)
def test_selective_checkpointing_of_a_llama(way, tool):
    model, ids = tiny_llama().double(), torch.tensor([[1, 2, 3, 4]])
    expected = gradients(model, model(ids, use_cache=False).logits.square())
    with tool(model):
        logits = WAYS[way](lambda ids: model(ids, use_cache=False).logits, ids)
        assert_close(gradients(model, logits.square()), expected)


@pytest.mark.slow
def test_compiled_gradients_with_saved_tensors_copied(model):
    fast = torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)
    h = model[0](batch())
    (expected,) = torch.autograd.grad(model[1:](h).sum(), h)
    with hk.capture(model, "0", grads=True) as acts:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            y = fast(batch())
        y.sum().backward()
    assert_close(acts.grads["0"], expected)


@pytest.mark.slow
def test_a_removed_hook_is_let_go_after_backward(model, run, no_gc):
    class Hook:
        def __call__(self, module, args, y):
            self.output = y

    hook = Hook()
    with hk.register_forward_hook(model[2], hook):
        y = model[2](run(model, batch()))
    reference = weakref.ref(hook)
    y.sum().backward()
    del hook, y
    assert reference() is None


def test_the_work_of_backward_grows_with_the_checkpoints():
    def work(count):
        model, x = nn.Sequential(*(nn.Tanh() for _ in range(count))), leaf()
        with hk.patch(model, "*", torch.neg):
            for layer in model:
                x = plain(layer, x)
        return python_calls(x.sum().backward)

    assert work(100) < 11 * work(10)


def test_a_flag_keeps_a_hook_from_recording_twice(model, run):
    def record(module, args, output):
        if phase == "forward":
            seen.append(output.detach())

    seen, phase = [], "forward"
    hk.register_forward_hook(model[0], record)
    loss = run(model, batch())
    phase = "backward"
    gradients(model, loss)
    assert len(seen) == 1


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("kind", ["pre", "forward", "around", "patch"])
def test_a_hook_that_watches_counts_as_torchs_does(model, kind, has_ended):
    def count_one():
        nonlocal count
        count += 1

    def around(module, forward, x):
        count_one()
        return forward(input=x)

    add = {
        "pre": lambda: hk.register_forward_pre_hook(model[0], lambda m, a: count_one()),
        "forward": lambda: hk.register_forward_hook(model[0], lambda m, a, y: count_one() or y),
        "around": lambda: hk.register_around_hook(model[0], around),
        "patch": lambda: hk.patch(model, "0", lambda y: count_one() or y),
    }
    count, x = 0, batch()
    with ExitStack() as stack:
        stack.enter_context(add[kind]())
        for _ in range(4):
            x = plain(model, x)
        if has_ended:
            stack.close()
        x.sum().backward()
    assert count == 8


def test_a_vector_that_a_hook_builds_on_first_use_is_built_once(model, run):
    def build():
        nonlocal vector
        vector = torch.ones(3, dtype=torch.float64, requires_grad=True)

    def steer(module, args, y):
        if vector is None:
            build()
        return y + vector

    vector = None
    with hk.register_forward_hook(model[0], steer):
        y = run(model, batch())
    first, plain_one = vector, torch.ones(3, dtype=torch.float64, requires_grad=True)
    y.sum().backward()
    model[1:](model[0](batch()) + plain_one).sum().backward()
    assert vector is first
    assert_close(vector.grad, plain_one.grad)


def test_a_watching_hook_leaves_a_global_that_forward_reads(model, run):
    def result():
        global SHIFT
        SHIFT = 1
        y = run(lambda x: model(x + SHIFT), batch())
        SHIFT = 2
        return gradients(model, y)

    expected, seen = result(), []
    with hk.register_forward_hook(model[0], lambda m, args, y: seen.append(SHIFT)):
        assert_close(result(), expected)


def zeroed(y, columns):
    return y.index_fill(1, torch.tensor(columns), 0)


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("kind", ["pre", "forward", "write", "around", "skip", "one patch"])
def test_a_list_as_the_loop_variable(model, run, kind, is_local):
    def write(module, args, y):
        y[:, heads] = 0

    def by_hand(heads):
        h = zeroed(model[0](batch()), heads)
        return model[2:](h if kind == "skip" else h.tanh())

    if kind == "write" and run in (WAYS["saving products"], WAYS["saving the rest"]):
        pytest.skip("a selective checkpoint refuses a write into what it has saved")
    patch = hk.patch(model, "0", lambda y: zeroed(y, heads)) if kind == "one patch" else None
    add = {
        "pre": lambda m: hk.register_forward_pre_hook(m[1], lambda m, a: zeroed(a[0], heads)),
        "forward": lambda m: hk.register_forward_hook(m[0], lambda m, a, y: zeroed(y, heads)),
        "write": lambda m: hk.register_forward_hook(m[0], write),
        "around": lambda m: hk.register_around_hook(m[1], lambda m, f, x: f(zeroed(x, heads))),
        "skip": lambda m: hk.skip(m, "1", lambda y: zeroed(y, heads)),
        "one patch": lambda m: patch,
    }[kind]
    losses = []
    for heads in [0], [1]:  # noqa: B007
        with in_local(add, model) if is_local else add(model):
            losses.append(run(model, batch()))
    assert_close(gradients(model, sum(losses)), gradients(model, by_hand([0]) + by_hand([1])))


def refused(run):
    if run is WAYS["plain in reentrant"] and versions.RUNNING < (2, 13):
        pytest.skip("an error leaves an older checkpoint open")
    return pytest.raises(hk.HookError, match="gave another value when a checkpoint")


@pytest.mark.parametrize("modes", [("ablated", "clean"), ("clean", "ablated")])
@pytest.mark.parametrize("kind", ["pre", "keyword", "forward", "write", "around"])
@pytest.mark.parametrize("way", ["plain", "reentrant"])
def test_a_hook_that_stays_on_and_edits_by_a_mode_is_refused(make, way, kind, modes):
    def edit(x):
        return x * mask if mode == "ablated" else x

    def write(module, args, y):
        if mode == "ablated":
            y.mul_(2)

    def keyword(module, args, kwargs):
        kwargs["scale"] = 1 + (mode == "ablated")

    module, mask = make(lambda x, scale=1: scale * x), torch.tensor([0.0, 1.0])
    register, hook = {
        "pre": (make.pre, lambda m, args: edit(args[0])),
        "keyword": (make.pre, keyword),
        "forward": (make.forward, lambda m, args, y: edit(y)),
        "write": (make.forward, write),
        "around": (make.around, lambda m, forward, x: forward(edit(x))),
    }[kind]
    register(module, hook)
    losses = []
    for mode in modes:  # noqa: B007
        losses.append(WAYS[way](lambda x: module(x).sin(), leaf()))
    with refused(WAYS[way]):
        sum(losses).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("where", ["0", "3"])
def test_an_edit_that_shuffles_rows_in_another_order_is_refused(model, run, where, dtype):
    if run is WAYS["saving the rest"] and where == "0":
        pytest.skip("the selective checkpoint keeps what follows")
    order, x = [0, 1, 2], torch.randn(3, 3, dtype=dtype, requires_grad=True)
    with hk.patch(model.to(dtype), where, lambda h: h[torch.tensor(order)]):
        y = run(model, x)
    order.reverse()
    with refused(run):
        y.sum().backward()


def test_an_open_capture_that_gains_a_call_is_refused(model, run):
    source = copy.deepcopy(model)
    with hk.capture(source, "0") as acts:
        source(2 * batch())
        with hk.patch(model, "0", acts, index=0):
            y = run(model, batch()) + run(model, batch())
        source(3 * batch())
        with refused(run):
            y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_rounding_is_let_through_and_one_changed_token_is_not(dtype):
    def edit(h):
        h = torch.nextafter(h.detach(), h.detach() + 1) + (h - h.detach()) if is_rounded else h + 0
        h[0, 7] += shift
        return h.masked_fill(torch.arange(256) == 3, -torch.inf)

    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(4, 64, 256, dtype=dtype)
    is_rounded, shift = False, 0
    with hk.patch(model, "0", edit):
        first, second = (reentrant(model, x.requires_grad_()) for _ in range(2))
        is_rounded = True
        first.sum().backward()
        shift = 0.2
        with refused(reentrant):
            second.sum().backward()


def test_a_view_that_only_the_recomputation_makes_is_no_change(make):
    module, x = make(torch.sin), leaf()
    make.forward(module, lambda m, args, y: y.view_as(y) if y.requires_grad else None)
    reentrant(module, x).sum().backward()
    assert_close(x.grad, x.detach().cos())


def test_an_observer_is_refused_unless_torch_registers_it(model):
    def observe(module, args, y):
        peaks.append(2 * peaks[-1])
        return y / peaks[-1]

    peaks = [1]
    with hk.register_forward_hook(model[0], observe), refused(plain):
        plain(model, batch()).sum().backward()
    with nn.Module.register_forward_hook(model[0], observe):
        plain(model, batch()).sum().backward()
    assert len(peaks) == 5


def test_nothing_is_computed_for_hooks_that_watch(make):
    def operations():
        with torch.profiler.profile() as profile:
            plain(module, leaf()).sum().backward()
        return [event.name for event in profile.events() if event.name.startswith("aten::")]

    module = make(lambda x, scale=1: x.sin())
    operations()
    expected = operations()
    make.pre(module, lambda m, args: args)
    make.around(module, lambda m, forward, x, scale=1: forward(x=x, scale=scale))
    make.forward(module, lambda m, args, y: y)
    assert {*operations()} == {*expected}


@pytest.mark.slow
@needs_torch_2_13("hooks do not compile, and an error leaves the checkpoint open")
@pytest.mark.parametrize("kind", ["pre", "forward", "write", "around", "patch"])
def test_a_compiled_block_repeats_a_loop_variable_and_is_checked(model, kind):
    def write(module, args, y):
        y += shift

    add = {
        "pre": lambda: hk.register_forward_pre_hook(model[1], lambda m, a: a[0] + shift),
        "forward": lambda: hk.register_forward_hook(model[0], lambda m, a, y: y + shift),
        "write": lambda: hk.register_forward_hook(model[0], write),
        "around": lambda: hk.register_around_hook(model[0], lambda m, f, x: f(x) + shift),
        "patch": lambda: hk.patch(model, "0", lambda y: y + shift),
    }[kind]
    fast = torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)
    losses, by_hand = [], []
    for shift in torch.randn(2, 3, dtype=torch.float64):
        by_hand.append(model[1:](model[0](batch()) + shift))
        with add():
            losses.append(plain(fast, batch()))
    assert_close(gradients(model, sum(losses)), gradients(model, sum(by_hand)))
    with add(), refused(plain):
        y = plain(fast, batch())
        shift = shift + 1
        y.sum().backward()
