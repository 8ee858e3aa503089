"""`ops.*` paths, `list_paths` and `find_nans(ops=True)`."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack as mode_stack
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import Log, leaf, listed, state_of


def captured(module, at, *args, **options):
    with hk.capture(module, "", at=at, **options) as acts:
        module(*args)
    return listed(acts[""])


def paths_of(module, *args):
    with hk.list_paths(module, "") as rows:
        module(*args)
    return [row.path for row in rows]


def plus_one(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("add", lambda x: x + 1),
        ("add", lambda x: 1 + x),
        ("add", plus_one),
        ("add", lambda x: torch.add(x, 1)),
        ("add", lambda x: torch.ops.aten.add.Tensor(x, 1)),
        ("sub", lambda x: 1 - x),
        ("div", lambda x: 1 / x),
        ("pow", lambda x: x**2),
        ("matmul", lambda x: x @ x),
        ("relu", functional.relu),
        ("relu", torch.relu),
        ("relu", lambda x: x.relu_()),
        ("relu", partial(functional.relu, inplace=True)),
        ("getitem", lambda x: x[1:]),
        ("softmax", lambda x: functional.softmax(x, -1)),
        ("norm", torch.linalg.norm),
        ("cat", lambda x: torch.concat([x, x])),
    ],
)
def test_names(make, name, forward):
    module, expected = make(forward), listed(forward(torch.tensor([-1.0, 2.0])))
    assert captured(module, f"ops.{name}.0", torch.tensor([-1.0, 2.0])) == expected


def test_arguments_and_parts_of_a_result(make):
    module = make(lambda x: (x + 5).sort()[0].sum())
    at = [
        "ops.add.0.input.other",
        "ops.add.0.input.0",
        "ops.add.0.input.alpha",
        "ops.sort.0.output.indices",
        "output",
    ]
    assert [*captured(module, at, torch.tensor([2.0, 1.0])).values()] == [5, [2, 1], 1, [1, 0], 13]


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def test_only_the_forwards_own_operations_count(make):
    outsider = make(lambda x: x * 7)

    def helper(x):
        return outsider(x * 5)

    class Parent(make.base):
        def __init__(self):
            super().__init__()
            self.children_ = nn.ModuleList([make(lambda x: x * 3)])

        def forward(self, x):
            h = hk.on_grad(Doubling.apply(self.children_[0](x)), lambda path, grad: None)
            return helper(h) * 11

    parent = Parent()
    expected = ["input.x", "ops.mul.0", "ops.mul.1", "ops.mul.2", "output"]
    assert paths_of(parent, leaf(1.0)) == expected
    with hk.capture(parent, "", at=expected[1:4]) as acts, hk.list_paths(parent) as rows:
        for module in parent, parent.children_[0], outsider:
            make.pre(module, lambda m, args: args[0] * 1, prepend=True)
            make.around(module, lambda m, forward, x: forward(x * 1) * 1)
            make.forward(module, lambda m, args, y: y * 1)
            make.backward(module, Log().backward)
        parent(leaf(1.0))
    assert [row.path for row in rows if row.module == "children_.0"] == [
        "input.x",
        "ops.mul.0",
        "output",
    ]
    assert [*listed(acts[""]).values()] == [[30], [210], [2310]]


def test_recursion(make):
    module = make(lambda x, n: module(x, n - 1) * 2 if n else x * 3)
    with hk.capture(module, at="ops.mul.0") as acts:
        module(torch.ones(()), 2)
    assert listed(acts.calls("")) == [12, 6, 3]


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_are_those_of_all_later_uses(make, frozen):
    module, x = make(lambda x: 5 * (h := x + x.sin()).add_(2 * h.clone().cos()).relu_()), leaf()
    first = x + (sine := x.sin())
    second = first + 2 * first.cos()
    expected = torch.autograd.grad((5 * (last := second.relu())).sum(), (first, second, last, sine))
    at = ["ops.add.0", "ops.add.1", "ops.relu.0", "ops.add.0.input.other"]
    with hk.capture(module, at=at, grads=True) as acts:
        module(x.detach() if frozen else x).sum().backward()
    assert_close([*acts[""].values()], [first, second, last, sine])
    assert_close([*acts.grads[""].values()], list(expected))


def test_the_gradient_of_an_argument_that_is_written(make):
    module, x = make(lambda x: (h := 2 * x, 7 * h, h.mul_(3))[1:]), leaf(1.0)
    with hk.capture(module, at="ops.mul.2.input.input", grads=True) as acts:
        sum(module(x)).backward()
    assert listed([acts[""], acts.grads[""], x.grad]) == [[2], [3], [20]]


def assigning(x):
    h = 1 * x
    h[0] = 7
    return h


@pytest.mark.parametrize(
    ("forward", "at", "expected"),
    [
        (lambda x: x.exp() + 1, "ops.exp.0", lambda x: 2 * x.exp() + 1),
        (lambda x: x + 3 * x, "ops.add.0.input.other", lambda x: 7 * x),
        (lambda x: x + 3, "ops.add.0.input.alpha", lambda x: x + 6),
        (lambda x: [h := 1 * x, h.relu_()][0], "ops.relu.0", lambda x: 2 * x.relu()),
        (lambda x: [h := 1 * x, h.add_(1)][0], "ops.add.0.input.input", lambda x: 2 * x + 1),
        (lambda x: x.sort()[0], "ops.sort.0.output.values", lambda x: 2 * x),
        (assigning, "ops.setitem.0", lambda x: 2 * assigning(x)),
    ],
)
def test_an_edit_may_write_into_its_copy(make, forward, at, expected):
    module, x = make(forward), leaf(-1.0, 2.0)
    with hk.patch(module, "", lambda v: v.mul_(2) if torch.is_tensor(v) else 2 * v, at=at):
        y = module(x)
    assert_close(
        [y, *torch.autograd.grad(y.sum(), x)],
        [expected(x), *torch.autograd.grad(expected(x).sum(), x)],
    )


def test_an_edit_must_keep_the_shape(make):
    module = make()
    with pytest.raises(hk.HookError, match=r"gave \(1,\), but it must keep the shape, \(2,\)"):
        with hk.patch(module, "", lambda y: y[:1], at="ops.mul.0"):
            module(leaf())


def test_a_patched_view_that_is_written_is_refused(make):
    def forward(x, write):
        h = 1 * x
        part = h[:1]
        return part.mul_(2) + h if write else part + h

    module = make(forward)
    with hk.patch(module, "", torch.neg, at="ops.getitem.0"):
        assert listed(module(leaf(), False)) == [0, 1]
        with pytest.raises(hk.HookError, match=r"has a view at 'ops\.getitem\.0'"):
            module(leaf(), True)


def through_a_slice(x):
    out = x.new_zeros(4)
    out[:2].copy_(x)
    return out


@pytest.mark.parametrize("at", ["ops.getitem.0", "ops.getitem.0.input.input"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_of_a_slice_that_is_there_to_be_written(make, at, mode):
    module = make(through_a_slice)
    with mode():
        with hk.patch(module, "", lambda t: t, at=at):
            assert listed(module(leaf())) == [1, 2, 0, 0]
        with (
            pytest.raises(hk.HookError, match="has a view"),
            hk.patch(module, "", torch.exp, at=at),
        ):
            module(leaf())


def test_a_plain_tuple_may_replace_one_of_torchs(make):
    module = make(lambda x: (top := x.topk(1)).values + top.indices)
    with hk.patch(module, "", lambda top: (10 * top[0], top[1]), at="ops.topk.0"):
        assert listed(module(leaf())) == [21]


def test_an_around_hook_that_runs_forward_twice(make):
    module = make(lambda x: 3 * x)
    make.around(module, lambda m, forward, x: forward(x) + 10 * forward(2 * x))
    with hk.patch(module, "", torch.neg, at="ops.mul.0"):
        assert listed(module(leaf(1.0))) == [-63]
    with pytest.raises(hk.HookError, match="runs its forward more than once"):
        with hk.capture(module, at="ops.mul.0", grads=True) as acts:
            module(leaf()).sum().backward()
        acts[""]


def test_a_dropped_monitor_lets_the_model_go():
    model = nn.Sequential(nn.Linear(2, 2))
    hk.monitor(model, "0", at="ops.linear.0")
    model(leaf())
    reference = weakref.ref(model[0])
    del model
    gc.collect()
    assert reference() is None


def test_counts_of_a_router_with_gradients(make):
    def forward(x):
        counts = torch.histc(x.argsort().float(), 2)
        return x * counts * counts.cumsum(0, dtype=torch.int32)

    module, x = make(forward), leaf()
    with hk.capture(module, at=["ops.float.0", "ops.histc.0"], grads=True) as acts:
        module(x).sum().backward()
    assert listed([x.grad, acts.grads[""]["ops.histc.0"]]) == [[1, 2], [1, 4]]


def test_converting_a_childs_weights_is_no_operation():
    class Converting(nn.Sequential):
        def forward(self, x):
            return self[0].to(x.dtype)(x) * 2

    module = Converting(nn.Linear(2, 2))
    module(leaf()).sum().backward()
    assert paths_of(module, leaf()) == ["input.x", "ops.mul.0", "output"]


def test_a_wrapper_that_names_no_parameter_has_the_classs_names():
    module = nn.Linear(2, 2)
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    assert captured(module, "input.input", leaf()) == [1, 2]
    assert [*captured(module, ["input.input", "ops.linear.0"], leaf()).values()][:1] == [[1, 2]]


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own look at a tensor
@pytest.mark.parametrize("kind", ["cond", "fullgraph", "compiled"])
def test_compiled_code_inside_a_forward(kind):
    def by_cond(h):
        return torch.cond(h.sum() > 0, lambda h: h * 5, lambda h: h * 7, (h,))

    class Net(nn.Module):
        def forward(self, x):
            return helper(x * 2) * 3

    torch.compiler.reset()
    helper = torch.compile(lambda h: h * 5, backend="aot_eager", fullgraph=kind == "fullgraph")
    helper, module = by_cond if kind == "cond" else helper, Net()
    # What need not be one graph runs as plain Python, and so counts.
    last = "ops.mul.2" if kind == "compiled" else "ops.mul.1"
    for _ in range(2):
        x = leaf(1.0)
        with hk.patch(module, "", lambda h: h * 10, at="ops.mul.0"):
            with hk.capture(module, at=last) as acts:
                module(x).backward()
        assert listed([acts[""], x.grad]) == [[300], [300]]


@pytest.mark.parametrize("capture_first", [False, True])
def test_tools_nest_and_leave_nothing_behind(make, capture_first):
    model = nn.Sequential(make(), make())
    before, at = [state_of(module) for module in model.modules()], "ops.mul.0"
    capture = hk.capture(model, "*", at=at, keep=lambda t, place: (place, t.item()))
    patches = [
        hk.patch(model, "*", edit, at=at, calls=[0]) for edit in (lambda y: y + 1, lambda y: 10 * y)
    ]
    first, second, third = [capture, *patches] if capture_first else [*patches, capture]
    with hk.find_nans(model, ops=True), first as a, second, third as b:
        assert model(torch.ones(())) == 1210
    assert (a or b)["0"] == (("0", 0, at, "forward"), 40)
    assert [state_of(module) for module in model.modules()] == before


def test_detach_stop_and_disk(make, tmp_path):
    model, x = nn.Sequential(make(lambda x: (3 * x).sin()), make(lambda x: 1 / 0)), leaf()
    with hk.capture(model, "0", at="ops.mul.0", detach=False, stop=True) as acts:
        model(x)
    acts["0"].sum().backward()
    with hk.capture(model, "0", at=["ops.mul.0", "input.x"], stop="forward", to=tmp_path / "acts"):
        assert model(x) is None
    assert listed([x.grad, hk.load(tmp_path / "acts")["0"]]) == [
        [3, 3],
        {"ops.mul.0": [3, 6], "input.x": [1, 2]},
    ]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("begun_by", ["the caller", "the forward", "an around hook"])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing(make, reentrant, begun_by, inside):
    run, x = partial(checkpoint, use_reentrant=reentrant), leaf()

    def body(h):
        return (3 * h).sin().exp()

    module = make(lambda x: run(body, 2 * x) if begun_by == "the forward" else body(2 * x))
    if begun_by == "an around hook":
        make.around(module, lambda m, forward, x: run(forward, x))
    h = 6 * x + 1
    expected = torch.autograd.grad(h.sin().exp().sum(), (h, x))
    with hk.patch(module, "", lambda v: v + 1, at="ops.mul.1"):
        with hk.capture(module, at="ops.mul.1", grads=True) as acts:
            loss = (run(module, x) if begun_by == "the caller" else module(x)).sum()
            if inside:
                loss.backward()
                assert_close(acts.grads[""], expected[0])
    if not inside:
        loss.backward()
    assert_close([acts[""], x.grad], [h, expected[1]])
    assert len(hk.list_hooks(module)) == (begun_by == "an around hook")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "child", "edit"])
def test_the_mode_stack_after_an_exception(make, error, where):
    def fail(place, x):
        if place == where and failing:
            raise error
        return x

    class Parent(make.base):
        def __init__(self):
            super().__init__()
            self.child = make(partial(fail, "child"))

        def forward(self, x):
            with torch.device("cpu"):
                return fail("forward", self.child(x) * 2)

    parent, before, failing = Parent(), mode_stack(), [True]
    with hk.patch(parent, "", lambda y: -fail("edit", y), at="ops.mul.0"):
        with pytest.raises(error):
            parent(torch.ones(()))
        assert mode_stack() == before
        failing.clear()
        assert parent(torch.ones(())) == -2
    assert mode_stack() == before


def test_threads_and_local(make):
    module = make(lambda x: 3 * x + 1)

    def request(n):
        with hk.local(), hk.patch(module, "", lambda y: y * n, at="ops.mul.0"):
            return [module(torch.ones(())).item() for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(request, range(8))] == [[3 * n + 1] * 20 for n in range(8)]


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (
            "ops.add.2",
            r"at 'ops\.add\.2'\. Its paths are input, ops\.sin\.0, ops\.add\.0 to 1, output",
        ),
        ("ops.add.0.input.x", r"Its paths are ops\.add\.0\.input, .*ops\.add\.0\.input\.other"),
        ("attention.probs", r"cannot recognise it for certain.*ops\.sin\.0"),
        ("ops.add", "is not a path"),
        ("attention.pattern", "one of query, key"),
    ],
)
def test_paths_that_are_not_there(make, at, message):
    module = make(lambda x: x.sin() + 1 + 2)
    with pytest.raises(hk.HookError, match=message):
        captured(module, at, leaf())


def test_a_path_that_moves_warns_once(make):
    def forward(x, padded):
        if padded:
            x = x * 0
        return x * 3

    module = make(forward)
    with hk.capture(module, at="ops.mul.0"):
        module(leaf(), False)
        with pytest.warns(hk.HookWarning, match=r"'ops\.mul\.0' moved from .*x \* 3 to .*x \* 0"):
            module(leaf(), True)
        module(leaf(), True)


def test_list_paths(make):
    def forward(x, mask=None):
        values, _ = x.max(0)
        return {"y": values + 1}

    model = nn.Sequential(make(forward))
    with hk.list_paths(model, "0") as rows:
        model(torch.ones(2, 3)), model(torch.ones(4))
    assert [row[:3] for row in rows] == [
        ("0", "input.x", (2, 3)),
        ("0", "ops.max.0.output.values", (3,)),
        ("0", "ops.max.0.output.indices", (3,)),
        ("0", "ops.add.0", (3,)),
        ("0", "output.y", (3,)),
    ]
    assert rows[3].source.startswith(f"{__file__}:{forward.__code__.co_firstlineno + 2}: ")
    assert "values + 1" in str(rows).splitlines()[4]
    assert str(rows).split()[:5] == ["module", "path", "shape", "dtype", "source"]


def test_list_paths_shows_an_upcast(make):
    module = make(lambda x: (x.sin() * torch.ones(2)).argmax())
    with hk.list_paths(module) as rows:
        module(torch.ones(2, dtype=torch.bfloat16))
    assert {row.path: row.dtype for row in rows} == {
        "input.x": torch.bfloat16,
        "ops.sin.0": torch.bfloat16,
        "ops.ones.0": torch.float32,
        "ops.mul.0": torch.float32,
        "ops.argmax.0": torch.int64,
        "output": torch.int64,
    }
    assert str(rows).splitlines()[1].split()[3] == "bfloat16"


def test_find_nans_names_the_operation(make):
    def forward(x):
        harmless = torch.where(x > 0, x.sqrt(), 0)
        return (x.log() + harmless).sin()

    model = nn.Sequential(make(), make(forward))
    with pytest.raises(hk.NonFiniteError, match=r"test_operations\.py:\d+: .*x\.log\(\)") as caught:
        with hk.find_nans(model, ops=True):
            model(-torch.ones(2))
    assert (caught.value.module, caught.value.path, caught.value.phase) == (
        "1",
        "ops.log.0",
        "forward",
    )


def test_find_nans_names_the_operation_in_backward(make):
    model = nn.Sequential(make(lambda x: (0 * x).sqrt().sin()))
    with pytest.raises(hk.NonFiniteError) as caught, hk.find_nans(model, ops=True):
        model(leaf()).sum().backward()
    assert (caught.value.module, caught.value.path, caught.value.phase) == (
        "0",
        "ops.mul.0",
        "backward",
    )


def test_find_nans_passes_over_new_memory(make):
    module = make(lambda x: torch.full_like(x, math.nan).copy_(x) + torch.empty_like(x).zero_())
    with hk.find_nans(module, ops=True):
        assert listed(module(torch.ones(1))) == [1]
