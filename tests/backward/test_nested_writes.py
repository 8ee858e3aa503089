"""Writes under hooked parents, views that torch cannot renew, and reshapes in place."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.backward.programs import Reverse
from tests.helpers import Log, grad_times_ten, leaf, listed, settle, times_ten

ARGUMENTS = {"tensor": lambda x: 1 * x, "view": lambda x: x.repeat(2)[:2]}
arguments = pytest.mark.parametrize("argument", ARGUMENTS.values(), ids=ARGUMENTS)


def nothing(module, a, b):
    return None


def hooked_parents(make, child, kind, depth):
    for _ in range(depth):
        child = make.like(nn.Sequential, child)
        make.backward(child, nothing) if kind == "backward" else make.grad(
            child, nothing, inputs=True
        )
    return child


@arguments
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", ["backward", "inputs"])
@pytest.mark.parametrize("goes_on_with", ["result", "argument"])
def test_a_grad_hook_on_an_in_place_child(make, argument, depth, kind, goes_on_with):
    child, x, log = make.like(nn.ReLU, inplace=True), leaf(-1.0, 2.0), Log()
    make.grad(child, log.grad)
    make.grad(child, lambda m, path, grad: 0 * grad)
    y = hooked_parents(make, child, kind, depth)(h := argument(x))
    (y if goes_on_with == "result" else h).sum().backward()
    assert (log, listed(x.grad)) == ([("output", [1, 1])], [0, 0])


@arguments
@pytest.mark.parametrize("kind", ["backward", "inputs"])
def test_a_backward_hook_on_an_in_place_child(make, argument, kind):
    child, x, log = make.like(nn.ReLU, inplace=True), leaf(-1.0, 2.0), Log()
    make.backward(child, log.backward)
    (3 * hooked_parents(make, child, kind, 1)(argument(x))).sum().backward()
    assert (log, listed(x.grad)) == ([(([0, 3],), {}, [3, 3])], [0, 3])


def test_a_capture_of_everything_around_an_in_place_child(make):
    model = make.like(nn.Sequential, make.like(nn.ReLU, inplace=True))
    with hk.capture(model, "**", at=["input", "output"], grads=True) as acts:
        model(1 * leaf(-1.0, 2.0)).sum().backward()
    assert listed([*acts.grads.values()]) == [{"input": {"input": [0, 1]}, "output": [1, 1]}] * 2


def test_two_in_place_residual_blocks(make):
    blocks, log = [make(lambda x: x.add_(2 * x)) for _ in range(2)], Log()
    model, x = make.like(nn.Sequential, *blocks), leaf(1.0)
    for module in model.modules():
        make.backward(module, log.backward)
        make.grad(module, log.grad)
    model(1 * x).backward()
    first, last = (([9],), {}, [3]), (([3],), {}, [1])
    assert log == [
        ("output", [1]),
        ("output", [1]),
        last,
        ("output", [3]),
        first,
        (([9],), {}, [1]),
    ]


def test_a_written_argument_that_is_used_only_inside(make):
    child, log = make(lambda x: (x.mul_(2), 3 * x)), Log()
    parent = make(lambda x: child(x)[1])
    for module in child, parent:
        make.backward(module, nothing)
    make.grad(child, log.grad)
    parent(1 * leaf(1.0)).backward()
    assert log == [("output.1", [1]), ("output.0", [3])]


@pytest.mark.parametrize("kind", ["backward", "grad"])
@pytest.mark.parametrize("forward", ["returns chunks", "gets a chunk", "gets a stale chunk"])
def test_chunks_whose_base_is_written(make, kind, forward):
    x = leaf()
    h = 3 * x
    if forward == "returns chunks":
        module, args = make(lambda h: (h.chunk(2), h.mul_(2))), (h,)
    elif forward == "gets a chunk":
        module, args = make(lambda part, h: (part, h.mul_(2))), (h.chunk(2)[0], h)
    else:
        module, args = make(lambda part, h: (part, 1 * h)), (h.chunk(2)[0], h.mul_(2))
    getattr(make, kind)(module, nothing)
    if (kind, forward) == ("backward", "gets a chunk"):
        with pytest.raises(hk.HookError, match="shares memory with another argument"):
            module(*args)
    else:
        module(*args)[1].sum().backward()
        assert listed(x.grad) == [6, 6]


@pytest.mark.parametrize("passed_through", [False, True])
def test_a_write_in_a_checkpoint_with_a_gradient_penalty(make, passed_through):
    module = make.like(nn.Identity) if passed_through else make.like(nn.ReLU, inplace=True)

    def run():
        x = leaf(-1.0, 2.0)
        body = lambda x: module(x * x - 2).relu_() if passed_through else module(x * x - 2)  # noqa: E731
        y = checkpoint(lambda x: body(x).sin(), x, use_reentrant=False).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return torch.autograd.grad(y + slope.square().sum(), x)

    expected = run()
    make.backward(module, nothing)
    for _ in range(1000):  # so that this thread numbers its nodes above those of a device's
        leaf() + 1
    assert_close(run(), expected)


def test_a_write_does_not_pass_the_backward_of_a_custom_view_of_its_memory(make):
    module, x = make(lambda view, base: base.mul_(2)), leaf(1.0, 2.0)
    make.backward(module, nothing)
    h = 3 * x
    with pytest.raises(hk.HookError, match="shares memory with another argument"):
        module(Reverse.apply(h), h)


def test_a_reshape_of_a_passed_argument_is_refused_though_a_write_follows(make):
    module, h = make.like(nn.Identity), leaf(1.0, 2.0) * 2
    make.grad(module, Log().grad)
    with pytest.raises(hk.HookError, match="reshaped in place"):
        y = module(h).unsqueeze_(0)
        loss = h.mul_(2).sum() + y.sum()
        del y
        loss.backward()


@pytest.mark.parametrize("reshape", [lambda x: x.unsqueeze_(0), torch.Tensor.t_])
@pytest.mark.parametrize("depth", [0, 1])
def test_a_reshape_in_place_inside_forward(make, reshape, depth):
    module, x, seen = make(reshape), torch.ones(2, 3, requires_grad=True), []
    make.backward(module, lambda m, gi, go: seen.extend([gi[0], go[0]]))
    y = hooked_parents(make, module, "backward", depth)(h := 1 * x)
    weights = torch.arange(6.0).view(y.shape)
    (3 * weights * y).sum().backward()
    (expected,) = torch.autograd.grad((3 * weights * reshape(1 * x)).sum(), x)
    assert y is h
    assert_close([*seen, x.grad], [expected, 3 * weights, expected])


@pytest.mark.parametrize("which", ["the view, dropped", "the view", "the original"])
def test_a_reshape_in_place_of_what_was_passed_through_is_refused(make, which):
    module, h = make.like(nn.Identity), 3 * leaf()
    make.grad(module, nothing)
    with pytest.raises(hk.HookError, match="of Identity .* reshaped in place"):
        y = module(h)
        (h if which == "the original" else y).unsqueeze_(0)
        y = h if which == "the view, dropped" else y
        y.sum().backward()


@pytest.mark.parametrize("at", ["backward", "removal"])
def test_a_reshape_of_an_argument_that_forward_kept_is_refused(make, at):
    kept = []
    module, h = make(lambda x: kept.append(x) or 2 * x), 3 * leaf()
    handle = make.backward(module, nothing)
    y = module(h)
    h.unsqueeze_(0)
    with pytest.raises(hk.HookError, match=r"'input\.x' of Net .* reshaped in place"):
        y.sum().backward() if at == "backward" else handle.remove()


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, other: other + x.detach())
    backward = staticmethod(lambda ctx, grad: (None, grad))


def test_none_for_a_written_argument_stays_none(make):
    module, a, b, log = make(lambda a, b: NoGradient.apply(a.mul_(2), b)), leaf(), leaf(), Log()
    make.backward(module, log.backward)
    module(1 * a, b).sum().backward()
    assert (a.grad, log) == (None, [((None, [1, 1]), {}, [1, 1])])


@pytest.mark.parametrize(
    "forward", [lambda x: 3 * x, lambda x: x - 1, torch.tanh, lambda x: (3 * x)[:]]
)
def test_the_callers_tensor_hook_comes_after_the_grad_hook_whatever_the_operation(make, forward):
    module, seen = make(forward), []
    make.backward(module, lambda m, gi, go: seen.append(go[0].tolist()))
    make.grad(module, grad_times_ten)
    y = module(leaf())
    y.register_hook(lambda grad: seen.append(grad.tolist()))
    y.sum().backward()
    assert seen == [[10, 10]] * 2


def test_a_grad_hook_sees_second_order_gradients_below_a_backward_hook(make):
    inner, x, seen = make(torch.exp), leaf(0.0), []
    outer = make(inner.__call__)
    make.backward(inner, nothing)
    make.grad(outer, lambda m, path, grad: seen.append(grad.item()))
    y = outer(x)
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    (y + 5 * slope).backward()
    assert seen == [1, 6]


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["an object", "the module"])
def test_a_stored_output_is_freed_once_the_hooks_are_removed(make, holder):
    class Recorder:
        def keep(self, module, args, output):
            (self if holder == "an object" else module).output = output

        def on_grad(self, module, path, grad): ...

    module, recorder = make(), Recorder()
    with make.forward(module, recorder.keep), make.grad(module, recorder.on_grad):
        loss = module(leaf()).sum()
        loss.backward()
    references = [weakref.ref(module), weakref.ref(recorder)]
    del module, recorder, loss
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_a_failed_pass_frees_its_gradients_though_the_graph_is_kept(make, no_gc):
    def forward(x):
        h = 3 * x
        h.register_hook(lambda grad: 1 / 0)
        return 2 * h

    module, grads = make(forward), []
    make.backward(module, nothing)
    y = module(leaf())
    y.register_hook(lambda grad: grads.append(weakref.ref(grad)))
    with pytest.raises(ZeroDivisionError):
        (7 * y).sum().backward(retain_graph=True)
    settle()
    assert [reference() for reference in grads] == [None]


def test_the_gradient_of_a_PackedSequence_can_be_unpacked(make):
    module, seen = make(lambda packed: packed._replace(data=3 * packed.data)), []
    make.backward(module, lambda m, a, k, o: seen.extend([a[0], o]) or times_ten(m, a, k, o))
    x = leaf()
    with hk.capture(module, grads=True) as acts:
        module(pack_sequence([x[:1], x], enforce_sorted=False)).data.sum().backward()
    padded = [pad_packed_sequence(each, batch_first=True)[0] for each in (*seen, acts.grads[""])]
    assert listed(padded) == [[[3, 0], [3, 3]], [[1, 0], [1, 1]], [[1, 0], [1, 1]]]
    assert listed(x.grad) == [60, 30]


def test_the_work_for_nested_wrappers_grows_with_their_depth(make):
    def calls_at(depth):
        module, count = make(lambda x: (h := 3 * x, h + 1)), [0]
        for _ in range(depth):
            make.backward(module, nothing)
            make.grad(module, nothing)
            module = make(module.__call__)

        def counting(frame, event, _):
            count[0] += event == "call"

        sys.setprofile(counting)
        try:
            sum(module(leaf())).sum().backward()
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls_at(80) < 2.2 * calls_at(40)


@pytest.mark.parametrize("kind", ["pre", "around", "forward", "backward", "grad"])
def test_a_failing_hook_is_named_with_its_module(make, kind):
    def broken(module, a, kwargs=None, b=None):
        raise KeyError("mine")

    module = make.like(nn.Linear, 2, 7)
    getattr(make, kind)(module, broken)
    with pytest.raises(KeyError) as caught:
        module(leaf()).sum().backward()
    assert caught.value.__notes__ == [f"Raised in the hook broken on {module}."]


def test_a_bad_result_names_the_hook_and_the_module(make):
    module = make.like(nn.Linear, 2, 7)
    make.grad(module, lambda m, path, grad: 0)
    with pytest.raises(hk.HookError, match=r"<lambda> on Linear\(in_features=2, out_features=7"):
        module(leaf()).sum().backward()


@pytest.mark.parametrize("use_before", [0, 5])
def test_an_argument_written_under_no_grad_is_returned_and_written_again(make, use_before):
    def forward(x):
        with torch.no_grad():
            x.add_(1)
        return x

    module, x, log = make(forward), leaf(1.0, 2.0), Log()
    make.backward(module, log.backward)
    y = module(1 * x)
    (use_before * y + y.mul_(3)).sum().backward()
    total = [use_before + 3] * 2
    assert (log, listed(x.grad)) == ([((total,), {}, total)], total)


def test_a_reshaped_view_that_is_still_alive_is_refused_when_the_hook_is_removed(make):
    module, h = make(lambda x: x), 1 * leaf(1.0, 2.0)
    handle = make.grad(module, nothing)
    y = module(h).unsqueeze_(0)
    with pytest.raises(hk.HookError, match="reshaped in place"):
        handle.remove()
    assert (y.dim(), hk.list_hooks(module)[:]) == (2, [])


def test_forward_reshapes_its_argument_under_another_name(make):
    x, weights = torch.ones(2, 2, requires_grad=True), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    h = 1 * x
    module = make(lambda _: h.t_())
    make.backward(module, nothing)
    (module(h) * weights).sum().backward()
    assert_close(x.grad, weights.T)


def test_forward_reshapes_the_base_of_its_argument(make):
    h = 1 * torch.ones(2, 2, requires_grad=True)
    module = make(lambda _: h.t_())
    make.backward(module, nothing)
    with pytest.raises(hk.HookError, match="a tensor that was reshaped in place"):
        module(h[0])


def test_an_argument_that_was_reshaped_and_back_is_returned_and_written(make):
    module, x, log = make(lambda x: x.unsqueeze_(0).squeeze_(0)), leaf(1.0, 2.0), Log()
    make.grad(module, log.grad, inputs=True)
    module(1 * x).mul_(3).sum().backward()
    assert [grad for _, grad in log] == [[3, 3]]


def test_forward_reshapes_and_returns_an_expanded_argument(make):
    module = make(lambda x: x.t_())
    make.grad(module, nothing, inputs=True)
    with pytest.raises(hk.HookError, match="expanded"):
        module((1 * leaf()).expand(3, 2))


def test_a_write_through_a_view_of_a_freed_output_is_a_use_of_it(make):
    module, h, log = make(lambda x: x), 1 * leaf(1.0, 2.0), Log()
    make.grad(module, log.grad)
    module(h)[:].mul_(3).sum().backward()
    assert log == [("output", [3, 3])]


def test_an_in_place_residual_around_a_pass_through_whose_tensors_are_gone(make):
    def block(x):
        h = 1 * x
        h += 2 * module(h)
        return h.sum()

    module, x, log = make(lambda x: x), leaf(), Log()
    make.grad(module, log.grad)
    block(x).backward()
    assert (log, listed(x.grad)) == ([("output", [2, 2])], [3, 3])


def test_a_reshape_of_a_freed_original_is_refused_though_a_custom_write_is_defined(make):
    module, x = make(lambda x: x), leaf(1.0, 2.0)
    make.grad(module, nothing)

    def program():
        y = module(original := (1 * x)[:])
        original.mul_(2).unsqueeze_(0)
        return y

    with pytest.raises(hk.HookError, match="reshaped in place"):
        program().sum().backward()


def test_a_view_made_during_a_call_misses_the_reshape_of_its_argument_and_is_refused(make):
    h, child = 1 * leaf(1.0, 2.0), make(lambda x: x)
    parent = make(lambda x: (x.unsqueeze_(0), child(h))[1])
    make.grad(parent, nothing, inputs=True)
    with pytest.raises(hk.HookError, match="reshaped in place"), make.grad(child, nothing):
        parent(h)


@arguments
@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("then", [lambda x: x, torch.relu_], ids=["nothing", "write"])
def test_a_use_by_the_old_name_after_forward_has_reshaped_its_argument_is_refused(
    make, argument, depth, then
):
    h = argument(leaf(1.0, 2.0))
    module = make(lambda x: (then(x.unsqueeze_(0)), 2 * h)[1])
    make.backward(module, nothing)
    with pytest.raises(hk.HookError, match="still had the old shape"):
        hooked_parents(make, module, "backward", depth)(h)


@arguments
def test_a_reshape_and_a_write_under_one_name_are_quiet(make, argument):
    module, x = make(lambda x: 3 * x.unsqueeze_(0).relu_()), leaf(-1.0, 2.0)
    make.backward(module, nothing)
    module(h := argument(x)).sum().backward()
    assert listed([h, x.grad]) == [[[0, 2]], [0, 3]]


@pytest.mark.parametrize("is_freed", [False, True])
def test_a_write_into_other_memory_is_not_taken_for_one_into_the_output(make, is_freed):
    module, x, log = make(lambda h: h), leaf(1.0, 2.0), Log()
    make.grad(module, log.grad)
    views = [module(h := 1 * x)]
    other = 3 * h
    views[0].mul_(2).mul_(2)  # the loss does not depend on this
    other[:].mul_(5)
    del views[:is_freed], h
    if is_freed:  # nothing shows any more which nodes were the writes
        with pytest.raises(hk.HookError, match="of Net"):
            other.sum().backward()
    else:
        other.sum().backward()
        assert listed(x.grad) == [15, 15]
    assert log == []


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("forward", [lambda v: v, lambda v: v[:]], ids=["passed on", "view"])
def test_a_view_that_an_earlier_write_left_behind_is_not_taken_for_the_output(
    make, forward, is_used
):
    module, x, log = make(forward), leaf(1.0, 2.0), Log()
    make.grad(module, log.grad)
    whole = (h := 1 * x)[:]
    y = module(h[:1].mul_(2))
    loss = 10 * whole.sum() + (y.sum() if is_used else 0)
    h.mul_(3)  # the loss does not depend on this
    loss.backward()
    assert (log, listed(x.grad)) == ([("output", [1])] * is_used, [20 + 2 * is_used, 10])


@pytest.mark.parametrize("is_used", [False, True])
def test_an_older_view_of_the_same_elements_is_not_taken_for_ours(make, is_used):
    module, x, log = make(lambda v: v), leaf(1.0, 2.0), Log()
    make.grad(module, log.grad)
    older = (h := 1 * x)[:]
    y = module(h[:].mul_(2))
    loss = 10 * older.sum() + (y.sum() if is_used else 0)
    h.mul_(3)
    loss.backward()
    assert (log, listed(x.grad)) == ([("output", [1, 1])] * is_used, [20 + 2 * is_used] * 2)


def test_a_use_between_an_unrecorded_write_and_a_recorded_one_counts(make):
    module, x, log = make(lambda v: v), leaf(1.0, 2.0), Log()
    make.grad(module, log.grad)
    y = module(h := 1 * x)
    with torch.no_grad():
        h.add_(1)
    loss = 5 * y.sum()
    h.mul_(3)
    loss.backward()
    assert log == [("output", [5, 5])]


def test_a_write_into_a_result_of_the_base_is_not_taken_for_one_into_the_base(make):
    module, x, log = make(lambda v: v[:2]), leaf(1.0, 2.0, 3.0), Log()
    make.grad(module, log.grad)
    y = module(h := 1 * x)
    result = h + 1
    result[:1].mul_(2)
    loss = result.sum() + 5 * y.sum()
    h.mul_(3).add_(1)  # the loss does not depend on these
    loss.backward()
    assert (log, listed(x.grad)) == ([("output", [5, 5])], [7, 6, 1])


def test_a_reshape_of_one_of_two_views_that_stand_for_one_tensor_is_refused(make):
    def program(h):
        module(h).t_()
        return module(h).sum()

    module = make(lambda x: x)
    make.grad(module, nothing)
    loss = program(1 * torch.ones(2, 2, requires_grad=True))
    with pytest.raises(hk.HookError, match="reshaped in place"):
        loss.backward()
