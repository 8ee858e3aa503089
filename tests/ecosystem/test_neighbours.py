"""torch's own users of hooks, and classes with their own `__call__`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import Log, grad_times_ten, leaf, listed, times_ten


def double(module, args, kwargs, output):
    return 2 * output


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(make, reentrant):
    module, x, log = make(lambda x: x.mul_(3).square()), leaf(1.0), Log()
    make.forward(module, double)
    make.backward(module, log.backward)
    make.grad(module, grad_times_ten)
    checkpoint(lambda x: module(1 * x).square(), x, use_reentrant=reentrant).backward()
    assert log == [(([360 * 36],), {}, [360])]
    assert x.grad == 360 * 36


def test_lazy_modules(make):
    module, x, seen = make.like(nn.LazyLinear, 2), torch.ones(3), []
    make.pre(module, lambda m, args, kwargs: seen.append(m.weight.shape))
    make.forward(module, double)
    assert torch.equal(module(x), 2 * module.forward(x))
    make.grad(module, grad_times_ten)
    module(x).sum().backward()
    assert seen == [(2, 3)] * 2
    assert module.bias.grad.tolist() == [20, 20]


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda m: prune.l1_unstructured(m, "weight", 2),
    ],
)
def test_reparametrized_weights(make, change):
    def train(module, scale):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (scale * module(torch.ones(3))).square().sum().backward()
            optimizer.step()
        return module.state_dict()

    hooked, plain = make.like(nn.Linear, 3, 2), nn.Linear(3, 2)
    plain.load_state_dict(hooked.state_dict())
    make.forward(hooked, double)
    make.backward(hooked, lambda m, gi, go: None)
    assert_close(train(change(hooked), 1), train(change(plain), 2))


def test_prune_finds_and_removes_its_own_hook(make):
    module = prune.l1_unstructured(make.like(nn.Linear, 3, 2), "weight", 2)
    assert prune.is_pruned(module)
    prune.remove(module, "weight")
    assert not hk.list_hooks(module)


quantization_notices = pytest.mark.filterwarnings("ignore:(?s).*quantiz.*deprecated")


@quantization_notices
def test_quantization_keeps_long_hooks_whole():
    model, x, seen = nn.Sequential(nn.LSTM(2, 2)), torch.ones(1, 1, 2), []
    state = x, x
    expected = 2 * torch.ao.quantization.quantize_dynamic(model)[0](x, hx=state)[0]
    hk.register_forward_pre_hook(model[0], lambda m, args, kwargs: (args, {"hx": state}))
    hk.register_forward_hook(model[0], lambda m, a, kwargs, y: seen.extend(kwargs) or 2 * y[0])
    assert torch.equal(torch.ao.quantization.quantize_dynamic(model)(x), expected)
    assert seen == ["hx"]


@quantization_notices
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_static_quantization_carries_hooks_over():
    quantization = torch.ao.quantization

    def converted(hook):
        torch.manual_seed(0)
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(2, 2), quantization.DeQuantStub())
        model.eval().qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        if hook is not None:
            hk.register_forward_hook(model[1], hook)
        prepared = quantization.prepare(model)
        prepared(torch.randn(8, 2))
        return quantization.convert(prepared)

    seen, x = [], torch.ones(1, 2)
    model = converted(lambda module, args, kwargs, output: seen.append(output.is_quantized))
    expected = converted(None)(x)
    with hk.capture(model, "1") as acts:
        assert torch.equal(model(x), expected)
    assert torch.equal(acts["1"].dequantize(), expected)
    assert seen == [False, True]


@quantization_notices
def test_quantization_passes_over_a_subclass_with_the_mixin():
    class Linear(hk.HookMixin, nn.Linear): ...

    model = nn.Sequential(Linear(2, 2), nn.Linear(2, 2))
    kinds = [type(layer) for layer in torch.ao.quantization.quantize_dynamic(model)]
    assert kinds == [Linear, torch.ao.nn.quantized.dynamic.Linear]

    x = torch.ones(1, 2)
    model[0].register_forward_hook(double)
    model[0].__class__ = nn.Linear  # as the manual says
    quantized = torch.ao.quantization.quantize_dynamic(model)[0]
    assert type(quantized) is torch.ao.nn.quantized.dynamic.Linear
    assert torch.equal(quantized(x), 2 * quantized.forward(x))


@quantization_notices
def test_fusing_keeps_forward_hooks_and_reports_gradient_hooks():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()).eval(), leaf()
    expected = 2 * model(x)
    hk.register_forward_hook(model[1], double)
    hk.register_grad_hook(model[1], grad_times_ten)
    fused = torch.ao.quantization.fuse_modules(model, ["0", "1"])
    with pytest.warns(hk.HookWarning, match="Register them again"):
        assert torch.equal(fused(x), expected)


def test_global_hooks(make):
    module, order, x = make(), [], leaf()
    make.pre(module, lambda m, args, kwargs: order.append("pre"))
    make.forward(module, lambda m, args, kwargs, output: order.append("forward"))
    make.backward(module, times_ten)
    with (
        global_hooks.register_module_forward_pre_hook(lambda *_: order.append("global pre")),
        global_hooks.register_module_forward_hook(lambda *_: order.append("global forward")),
        global_hooks.register_module_full_backward_hook(lambda m, gi, go: (2 * gi[0],)),
    ):
        module(x).sum().backward()
    assert order == ["global pre", "pre", "global forward", "forward"]
    assert listed(x.grad) == [60, 60]


def test_the_fused_encoder_path_gives_way_to_hooks(make):
    layer, seen = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), []
    layer.linear1 = make.like(nn.Linear, 4, 8)
    x = torch.randn(1, 3, 4)
    with torch.no_grad():
        expected = layer(x)
        make.forward(layer.linear1, lambda m, args, kwargs, output: seen.append(output.shape))
        assert_close(layer(x), expected)
    assert seen == [(1, 3, 8)]


class Base(nn.Module):
    def __call__(self, x):
        return ["base", super().__call__(x)]


class Body(hk.HookableModule):
    def forward(self, x):
        return 3 * x


class Overrides(Body):
    def __call__(self, x):
        return ["override", super().__call__(x)]


class Sibling(Body):
    pass


@pytest.mark.parametrize(
    ("bases", "expected"),
    [
        ((Body, Base), ["base", 6]),
        ((Base, Body), ["base", 6]),
        ((Overrides,), ["override", 6]),
        ((Sibling, Overrides, Base), ["override", ["base", 6]]),
    ],
)
def test_other_calls_in_the_class_hierarchy(bases, expected):
    module = type("Mixed", bases, {})()
    module.register_forward_hook(double)
    assert module(1) == expected


def test_a_table_that_is_saved_and_put_back(make):
    module, x = make(), leaf(1.0)
    make.grad(module, grad_times_ten)
    saved = copy.copy(module._forward_hooks)
    make.forward(module, double)
    module._forward_hooks = saved
    assert torch.autograd.grad(module(x), x) == (30,)


def test_tables_that_other_code_edits():
    module = Body()
    module.register_forward_hook(double)
    module._forward_hooks = type(module._forward_hooks)({5: lambda m, args, output: output + 1})
    assert module(1) == 4
    module.forward = lambda x: x
    assert module(1) == 2
