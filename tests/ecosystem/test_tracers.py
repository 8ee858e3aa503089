"""Tools that look into a module see a `HookableModule` as they see an `nn.Module`."""

import json

import pytest
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import hookkit as hk
from tests.helpers import grad_times_ten, needs_torch_2_13, times_ten, torchscript

X = torch.ones(2, 3)


def build(base, hooked):
    class Block(base):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 3)

        def forward(self, x):
            return self.linear(x).relu()

    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    if hooked:
        hk.register_forward_pre_hook(model[0], lambda m, args, kwargs: args[0] + 1)
        hk.register_forward_hook(model[1], lambda m, args, kwargs, output: output * 2)
    return model


def stacks(graph):
    return [
        (str(node.target), [path for path, _ in node.meta.get("nn_module_stack", {}).values()])
        for node in graph.nodes
    ]


def exported(model, strict):
    program = torch.export.export(model, (X,), strict=strict)
    return stacks(program.graph), program.module()(X).tolist()


def fx_traced(model):
    traced = torch.fx.symbolic_trace(model)
    return stacks(traced.graph), traced(X).tolist()


def jit_traced(model):
    traced = torchscript().trace(model, X)
    return [node.scopeName() for node in traced.inlined_graph.nodes()], traced(X).tolist()


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    return counter.get_flop_counts()


VIEWS = {
    "export": lambda model: exported(model, strict=False),
    "strict export": lambda model: exported(model, strict=True),
    "fx": fx_traced,
    "jit.trace": jit_traced,
    "FlopCounterMode": flops,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("hooked", [False, True])
def test_same_view(view, hooked):
    assert view(build(hk.HookableModule, hooked)) == view(build(nn.Module, hooked))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_profiler(tmp_path):
    model = build(hk.HookableModule, hooked=True)
    with torch.profiler.profile(with_stack=True) as profile:
        model(X)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"nn.Module: Block_0", "nn.Module: Block_1"} <= {event["name"] for event in events}


@pytest.mark.parametrize("view", ["export", "strict export", "fx", "jit.trace"])
def test_gradient_hooks_are_not_dropped_in_silence(make, view):
    if view == "jit.trace":
        torchscript()  # inside `pytest.warns`, a skip would be taken for a missing warning
    model = build(make.base, hooked=False)
    make.grad(model[0], grad_times_ten)
    if view == "strict export":
        with pytest.raises(Exception, match="not part of a traced or exported|needs torch 2.13"):
            VIEWS[view](model)
    else:
        with pytest.warns(hk.HookWarning, match="Block are not part of a traced"):
            VIEWS[view](model)


class Scriptable(hk.HookableModule):
    def forward(self, x: Tensor) -> Tensor:
        return 3 * x


def written_for_torchscript(module, input: tuple[Tensor], output: Tensor) -> Tensor:
    return output + 1


@needs_torch_2_13("once anything was compiled, an older torch needs a marker on the mixin")
def test_torchscript_takes_what_it_can_compile():
    module = Scriptable()
    assert torchscript().script(module)(torch.ones(())) == 3
    module.register_forward_hook(written_for_torchscript)
    assert torchscript().script(module)(torch.ones(())) == 4


@pytest.mark.parametrize("module", [Scriptable, nn.ReLU])
@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (hk.register_forward_pre_hook, lambda m, args, kwargs: None),
        (hk.register_forward_hook, lambda m, args, kwargs, output: None),
        (hk.register_backward_hook, times_ten),
        (hk.register_grad_hook, grad_times_ten),
    ],
)
def test_torchscript_refuses_the_rest(module, register, hook):
    model = nn.Sequential(module())
    register(model[0], hook)
    with pytest.raises(hk.HookError, match="TorchScript cannot compile"):
        torchscript().script(model)
    with pytest.raises(hk.HookError, match="is a TorchScript module"):
        register(torchscript().script(module()), hook)


def test_torchscript_gives_its_own_advice_for_a_lazy_module(make):
    with pytest.raises(RuntimeError, match=r"uninitialized parameters.*forward pass"):
        torchscript().script(make.like(nn.LazyLinear, 2))
