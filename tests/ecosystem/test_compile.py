"""torch.compile."""

import copy
import pickle
import shutil
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import Log, Out, grad_times_ten, leaf, listed, needs_torch_2_13, times_ten, total

# Dynamo reads `.grad` of each tensor that it is handed, and hides this warning only when shown.
pytestmark = [
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
    needs_torch_2_13("hooks do not compile"),
]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def define(base, forward=lambda x: 3 * x):
    class Net(base):
        def forward(self, x, shift=0):
            return forward(x + shift if shift else x)

    return Net()


class Parent(nn.Module):
    def __init__(self, child, after=lambda y: y):
        super().__init__()
        self.child, self.after = child, after

    def forward(self, x, **kwargs):
        return self.after(self.child(x * 1, **kwargs))


def by_method(module, **options):
    module.compile(**options)
    return module


WAYS = {
    "root": torch.compile,
    "method": by_method,
    "child": lambda module, **options: torch.compile(Parent(module), **options),
    "function": lambda module, **options: torch.compile(lambda x: module(x * 1), **options),
}


@pytest.fixture(params=WAYS)
def compiled(request):
    return lambda module, **options: WAYS[request.param](
        module, **{"backend": "aot_eager"} | options
    )


def shift_by_one(module, args, kwargs):
    return args, {"shift": 1}


def double(module, args, kwargs, output):
    return 2 * output


def negate(module, args, output):
    return -output


def test_forward_hooks_under_fullgraph(make, compiled):
    module = define(make.base)
    make.pre(module, shift_by_one)
    make.forward(module, double)
    make.forward(module, negate, always_call=True)
    assert listed(compiled(module, fullgraph=True)(leaf())) == [-12, -18]


@pytest.mark.slow
def test_late_hooks_on_the_mixin(compiled):
    module, x = define(hk.HookableModule), leaf(1.0)
    model = compiled(module, fullgraph=True)
    assert model(x) == 3
    with module.register_forward_hook(double):
        assert model(x) == 6
        with module.register_forward_pre_hook(shift_by_one):
            assert model(x) == 12
    with module.register_forward_hook(negate):
        assert model(x) == -3
    with module.register_grad_hook(grad_times_ten):
        assert torch.autograd.grad(model(x), x) == (30,)
    assert torch.autograd.grad(model(x), x) == (3,)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="inductor needs a C++ compiler")
def test_inductor():
    module, x = define(hk.HookableModule), leaf()
    module.register_forward_hook(double)
    module.register_grad_hook(grad_times_ten)
    y = torch.compile(Parent(module), fullgraph=True)(x)
    y.sum().backward()
    assert listed([y, x.grad]) == [[6, 12], [60, 60]]


@pytest.mark.slow
def test_twenty_subclasses(make):
    for n in range(20):
        scope = {"base": make.base}
        exec(f"class Net(base):\n def forward(self, x): return x * {n}", scope)
        exec("def hook(module, args, kwargs, output): return output + 1", scope)
        module = scope["Net"]()
        make.forward(module, scope["hook"])
        assert torch.compile(module, backend="eager", fullgraph=True)(torch.ones(())) == n + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "hook"),
    [("pre", shift_by_one), ("forward", double), ("grad", grad_times_ten), ("backward", times_ten)],
)
def test_registering_each_step_does_not_recompile(compiled, kind, hook):
    module, counter = define(hk.HookableModule), CompileCounterWithBackend("aot_eager")
    model, counts = compiled(module, backend=counter), []
    name = {"pre": "forward_pre"}.get(kind, kind)
    for _ in range(12):
        with getattr(module, f"register_{name}_hook")(hook):
            model(leaf()).sum().backward()
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1] <= 4


@pytest.mark.slow
def test_backward_and_grad_hooks_see_the_right_values(make, compiled):
    module, x, log = define(make.base, lambda x: {"y": 3 * x}), leaf(), Log()
    make.grad(module, log.grad)
    make.backward(module, log.backward)
    make.backward(module, times_ten)
    (2 * total(compiled(module)(x))).backward()
    assert log == [("output.y", [2, 2]), (([6, 6],), {}, {"y": [2, 2]})]
    assert listed(x.grad) == [60, 60]


def test_a_grad_hook_with_side_effects(make, compiled):
    module, seen = define(make.base), defaultdict(list)
    make.grad(module, lambda m, path, grad: seen[m, path].append(grad))
    model = compiled(module, fullgraph=True)
    for scale in 2, 5:
        (scale * model(leaf(1.0))).backward()
    assert listed(dict(seen)) == {(module, "output"): [[2], [5]]}


def test_a_grad_hook_is_paused_changed_and_removed_between_forward_and_backward(compiled):
    module, x, factors = define(nn.Module), leaf(1.0), [10]
    handle = hk.register_grad_hook(module, lambda m, path, grad: factors[0] * grad)
    model = compiled(module, fullgraph=True)
    first, second, third = (model(x) for _ in range(3))
    with handle.paused():
        assert torch.autograd.grad(first, x) == (3,)
    factors[0] = 20
    assert torch.autograd.grad(second, x) == (60,)
    handle.remove()
    assert torch.autograd.grad(third, x) == (3,)


def test_copies_of_a_block_with_a_grad_hook_share_a_graph_and_are_told_apart():
    counter, seen = CompileCounterWithBackend("aot_eager"), []
    block = define(hk.HookableModule)
    block.register_grad_hook(lambda m, path, grad: seen.append(m))
    blocks = [by_method(copy.deepcopy(block), backend=counter, fullgraph=True) for _ in range(12)]
    nn.Sequential(*blocks)(1 * leaf(1.0)).backward()
    assert (seen, counter.frame_count) == (blocks[::-1], 1)


def test_a_grad_hook_that_was_pickled_compiles():
    layer, x = nn.Linear(1, 1), leaf(1.0)
    hk.register_grad_hook(layer, grad_times_ten)
    model = torch.compile(Parent(pickle.loads(pickle.dumps(layer))), backend="aot_eager")
    assert_close(torch.autograd.grad(model(x), x)[0], 10 * layer.weight[0])


def project(x, scale):
    return nn.functional.linear(x, scale * torch.eye(2), torch.zeros(2))


FORWARDS = {
    "tensor": lambda x: 3 * x,
    "view": lambda x: (3 * x).view(2, 1),
    "slice": lambda x: (3 * x).repeat(2)[:2],
    "two linear maps": lambda x: [project(x[None, None], 1), project(x[None, None], 2)],
    "dict": lambda x: {"a": 3 * x, "b": 4},
    "dataclass": lambda x: Out(3 * x),
    "view in a dataclass": lambda x: Out((3 * x)[None]),
}


@pytest.mark.slow
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_a_pure_grad_hook_under_fullgraph(make, compiled, forward):
    module, x = define(make.base, forward), leaf()
    make.grad(module, grad_times_ten)
    total(compiled(module, fullgraph=True)(x)).backward()
    assert listed(x.grad) == [30, 30]


def test_a_pure_grad_hook_on_the_arguments_under_fullgraph(make, compiled):
    module, x = define(make.base), leaf()
    make.grad(module, grad_times_ten, inputs=True)
    (compiled(module, fullgraph=True)(x) + x).sum().backward()
    assert listed(x.grad) == [31, 31]


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward", [lambda x: (3 * x).view(2), lambda x: x, lambda x: x.mul_(3), lambda x: x.view(2)]
)
@pytest.mark.parametrize("inputs", [False, True])
def test_aliases_and_writes_are_as_without_compile(make, forward, inputs):
    module = define(make.base, forward)
    make.grad(module, grad_times_ten, inputs=inputs)

    def model(x):
        return module(x * 1).mul_(2)

    x = leaf()
    results = [f(x) for f in (model, torch.compile(model, backend="aot_eager"))]
    assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])


@pytest.mark.slow
def test_a_compiled_write_into_one_of_two_aliases_is_refused(make):
    module, x = define(make.base, lambda x: x), leaf()
    make.grad(module, lambda m, path, grad: None)

    def model(x):
        h = x * 1
        return module(h).mul_(2) + h

    with pytest.raises(hk.HookError, match="of Net shares memory"):
        torch.compile(model, backend="aot_eager")(x).sum().backward()


def test_uses_inside_the_call_count(make):
    module, x = define(make.base, lambda x: (h := 3 * x, 2 * h)), leaf(1.0)
    make.grad(module, grad_times_ten)
    total(torch.compile(Parent(module), backend="aot_eager", fullgraph=True)(x)).backward()
    assert x.grad == 3 * 10 * (1 + 2 * 10)


def test_after_a_graph_break_a_grad_hook_sees_what_autograd_gives(make):
    module, log = define(make.base, lambda x: (h := 3 * x, 2 * h)), Log()
    make.grad(module, log.grad)
    make.backward(module, lambda m, gi, go: None)
    outputs = torch.compile(module, backend="aot_eager")(leaf())
    loss = total(outputs)
    (expected,) = torch.autograd.grad(loss, outputs[0], retain_graph=True)
    loss.backward()
    assert dict(log)["output.0"] == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("warm", [False, True])
def test_tools_on_a_compiled_model(make, warm):
    model, x = Parent(define(make.base), torch.neg), leaf()
    fast = torch.compile(model, backend="aot_eager")
    if warm:
        fast(x)
    with hk.capture(model, "child", grads=True) as acts, hk.patch(model, "child", torch.square):
        fast(x).sum().backward()
    assert listed([acts["child"], acts.grads["child"]]) == [[9, 36], [-1, -1]]
    assert listed(fast(x)) == [-3, -6]
