"""The tools inside compiled graphs: no graph break, and no lasting harm."""

import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.backward.programs import Double
from tests.compiling import Counting
from tests.helpers import (
    grad_times_ten,
    leaf,
    listed,
    needs_torch_2_13,
    state_of,
    tiny_gpt2,
    tiny_llama,
)

# Dynamo reads `.grad` of each tensor that it is handed, and hides this warning only when shown.
pytestmark = [
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
    needs_torch_2_13("hooks do not compile"),
]
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="inductor needs a C++ compiler")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def stack(base, count=4, checkpointed=False):
    class Block(base):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x, scale=1.0):
            return x + scale * self.linear(x).tanh()

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(count))

        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
            return x.sin()

    torch.manual_seed(0)
    return Stack()


def batch(rows=3):
    return torch.linspace(-1, 1, 4 * rows).view(rows, 4).requires_grad_()


def train(model, rows=3):
    x = batch(rows)
    (y := model(x)).square().sum().backward()
    return y.detach(), x.grad


def by_hand(model, rows=3):
    """Each block's output and its gradient."""
    values = [batch(rows)]
    for block in model.blocks:
        values.append(block(values[-1]))
    return values[1:], torch.autograd.grad(values[-1].sin().square().sum(), values[1:])


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_one_graph_at_every_step(make, checkpointed, backend):
    if make.mixin and backend == "inductor":
        backend = "eager"
    model, counter = stack(make.base, checkpointed=checkpointed), Counting(backend)
    values, grads = by_hand(model)
    fast = torch.compile(model, backend=counter, fullgraph=True)
    runs = [counter.runs_of(lambda: train(fast))]
    before = [state_of(module) for module in model.modules()]
    with hk.capture(model, "blocks.*", at=["input.0", "output"], grads=True) as acts:
        runs.append(counter.runs_of(lambda: train(fast)))
    runs += [counter.runs_of(lambda: train(fast)) for _ in range(3)]
    assert (runs, counter.compiled) == ([1] * 5, 2)
    assert_close([acts[name]["output"] for name in acts], values)
    assert_close([acts.grads[name]["output"] for name in acts], list(grads))
    assert_close(acts.grads["blocks.1"]["input.0"], grads[0])
    assert [state_of(m) for m in model.modules()] == before


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("tool", ["capture", "patch", "monitor"])
def test_a_block_at_every_tenth_step_compiles_once(make, first, tool):
    model, counter = stack(make.base, 2), Counting()
    fast = torch.compile(model, backend=counter, fullgraph=True)
    for step in range(200):
        if step % 10 != first:
            train(fast)
        elif tool == "patch":
            shift = torch.tensor(float(step))
            with hk.patch(model, "blocks.*", lambda y, shift=shift: y + shift):
                assert_close(train(fast), train(model))
        else:
            with getattr(hk, tool)(model, "blocks.*", grads=True):
                train(fast)
    assert counter.compiled == 2


@pytest.mark.slow
@pytest.mark.parametrize("where", ["blocks.*", "blocks.*.linear"])
@pytest.mark.parametrize("wrap", [False, True])
def test_blocks_that_are_compiled_one_by_one_share_their_code(make, where, wrap):
    model, counter = stack(make.base, 12), Counting()
    with hk.capture(model, where, grads=True) as expected:
        train(model)
    for at, block in enumerate(model.blocks):
        if wrap:
            model.blocks[at] = torch.compile(block, backend=counter, fullgraph=True)
        else:
            block.compile(backend=counter, fullgraph=True)
    with hk.monitor(model, where, grads=True) as monitor:
        assert counter.runs_of(lambda: train(nn.Sequential(nn.Tanhshrink(), model))) == 12
        monitor.read()
        x = batch() * 1
        model(x).square().sum().backward()
    assert counter.compiled == 1
    assert [row.rms for row in monitor.read()] == pytest.approx([r.rms for r in expected.summary()])


UNTRACEABLE = {
    "stop": lambda m: hk.capture(m, "blocks.1", stop="forward"),
    "detach": lambda m: hk.capture(m, "blocks.1", detach=False),
    "calls": lambda m: hk.patch(m, "blocks.1", torch.neg, calls=[0]),
    "edit": lambda m: hk.patch(m, "blocks.1", lambda y: y * 2 if y.sum() > 0 else -y),
    "place": lambda m: hk.patch(m, "blocks.*", lambda y, place: y * int(place.module[-1])),
    "inside": lambda m: hk.patch(m, "blocks.1", torch.neg, at="ops.tanh.0"),
    "find_nans": hk.find_nans,
    "backward hook": lambda m: hk.register_backward_hook(m.blocks[1], lambda m, i, o: (2 * i[0],)),
    "forward hook": lambda m: hk.register_forward_hook(
        m.blocks[1], lambda m, args, y: y * 2 if y.sum() > 0 else -y
    ),
    "pre-hook": lambda m: hk.register_forward_pre_hook(
        m.blocks[1], lambda m, args: args[0] * 2 if args[0].sum() > 0 else -args[0]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("tool", UNTRACEABLE)
def test_what_cannot_be_traced_is_right_and_does_no_lasting_harm(make, tool, checkpointed):
    model, counter = stack(make.base, checkpointed=checkpointed), Counting()
    fast = torch.compile(model, backend=counter)
    plain = train(fast)
    run = (lambda m: m(batch())) if tool == "stop" else train
    with UNTRACEABLE[tool](model) as expected_acts:
        expected = run(model)
    counts = []
    for _ in range(3):
        with UNTRACEABLE[tool](model) as acts:
            assert_close(run(fast), expected)
        if isinstance(acts, hk.Capture):
            assert_close(acts["blocks.1"], expected_acts["blocks.1"])
        counts.append(counter.compiled)
        assert counter.runs_of(lambda: assert_close(train(fast), plain)) == 1
        assert counter.compiled == counts[-1]
    assert counts[0] == counts[-1]


@pytest.mark.slow
def test_a_graph_break_outside_any_loop_does_no_lasting_harm(make):
    model, counter = stack(make.base, 1), Counting()
    block = model.blocks[0]
    fast = torch.compile(lambda x: block(x.cos()).sin(), backend=counter)
    train(fast)
    with hk.find_nans(block):
        assert counter.runs_of(lambda: train(fast)) > 1
    compiled = counter.compiled
    assert (counter.runs_of(lambda: train(fast)), counter.compiled) == (1, compiled)


def test_a_backward_hook_from_before_the_first_call_does_no_lasting_harm(make):
    model, counter = stack(make.base), Counting()
    with hk.register_backward_hook(model.blocks[1], lambda m, i, o: None):
        fast = torch.compile(model, backend=counter)
        train(fast)
    assert counter.runs_of(lambda: train(fast)) == 1


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Softshrink(0)

    def forward(self, x):
        return 3 * self.child(x * 1)


def test_late_hooks_on_a_plain_child():
    model, x, counter = Parent(), leaf(1.0), Counting()
    fast, before = torch.compile(model, backend=counter, fullgraph=True), state_of(model.child)
    assert fast(x) == 3
    with hk.register_forward_hook(model.child, lambda m, args, y: 2 * y) as handle:
        assert fast(x) == 6
        with hk.register_forward_pre_hook(model.child, lambda m, args: args[0] + 1):
            assert fast(x) == 12
            with handle.paused():
                assert fast(x) == 6
        assert fast(x) == 6
    with hk.register_around_hook(model.child, lambda m, forward, x: -forward(x)):
        assert fast(x) == -3
    with hk.register_grad_hook(model.child, grad_times_ten):
        assert torch.autograd.grad(fast(x), x) == (30,)
    compiled = counter.compiled
    assert (fast(x), counter.compiled, state_of(model.child)) == (3, compiled, before)


def test_a_replica_of_a_module_with_a_late_hook_runs_its_own_weights():
    module = nn.Linear(1, 1, bias=False)
    torch.compile(module, backend="eager")
    hk.register_forward_hook(module, lambda m, args, y: y + 1)
    replica = module._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.full((1, 1), 5.0), None
    assert replica(torch.ones(1)) == 6


@pytest.mark.slow
def test_dynamic_shapes(make):
    model, counter = stack(make.base, 2), Counting()
    fast = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    with hk.capture(model, "blocks.*", at=["input", "output"], grads=True) as acts:
        for rows in 3, 5, 7:
            train(fast, rows)
    assert counter.compiled == 1
    for call, rows in enumerate([3, 5, 7]):
        values, grads = by_hand(model, rows)
        assert_close(acts.calls("blocks.1")[call]["output"], values[1])
        assert_close(acts.grads.calls("blocks.0")[call]["output"], grads[0])


@pytest.mark.slow
def test_gradients_find_their_calls_across_runs_and_within_one(make):
    module = stack(make.base, 1).blocks[0]
    fast = torch.compile(lambda x: (module(x), module(2 * x)), backend="aot_eager", fullgraph=True)
    with hk.capture(module, grads=True) as acts:
        outputs = [*fast(batch()), *fast(batch())]
        (outputs[0] + 2 * outputs[1]).sum().backward()
        (3 * outputs[2] + 4 * outputs[3]).sum().backward()
    assert [grad.unique().item() for grad in acts.grads.calls("")] == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_blocks(make, reentrant):
    model = stack(make.base, 2)
    with hk.patch(model, "blocks.*.linear", torch.neg):
        with hk.capture(model, "blocks.*.linear", grads=True) as expected:
            right = train(model)
        fast = torch.compile(model, backend="aot_eager", fullgraph=True)
        with hk.capture(model, "blocks.*.linear", grads=True) as acts:
            assert_close(train(lambda x: checkpoint(fast, x, use_reentrant=reentrant)), right)
    rows = hk.compare(acts, expected)
    assert (len(rows), rows.first) == (4, None)


@pytest.mark.slow
def test_patching_arguments_and_constants(make):
    model = stack(make.base, 2)
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    with hk.patch(model, "blocks.*", 0.0, at="input.scale"):
        assert_close(fast(batch()), batch().sin())
    with hk.patch(model, "blocks.1", torch.ones(3, 4)):
        assert_close(fast(batch()), torch.ones(3, 4).sin())


def test_options_that_run_inside_the_graph(make, tmp_path):
    model = stack(make.base, 2)
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    keep = lambda t, place: (place.module, t.sum().item())  # noqa: E731
    with hk.capture(model, "blocks.*", keep=keep, to=tmp_path / "acts"):
        fast(batch())
    total = by_hand(model)[0][1].sum().item()
    assert hk.load(tmp_path / "acts")["blocks.1"] == ("blocks.1", pytest.approx(total))
    with pytest.raises(hk.HookError, match=r"'blocks\.0' has nothing at 'output\.x'"):
        with hk.capture(model, "blocks.*", at="output.x"):
            fast(batch())


@pytest.mark.slow
def test_gradients_of_a_frozen_compiled_model(make):
    model = stack(make.base, 2)
    _, grads = by_hand(model)
    fast = torch.compile(model.requires_grad_(False), backend="aot_eager")
    with hk.capture(model, "blocks.*", grads=True) as acts:
        fast(batch().detach()).square().sum().backward()
    assert_close([*acts.grads.values()], list(grads))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "blocks", "checkpointed"),
    [
        (tiny_gpt2, "transformer.h.*", False),
        (tiny_gpt2, "transformer.h.*", True),
        (tiny_llama, "model.layers.*", False),  # checkpointed, it breaks the graph by itself
    ],
)
def test_transformers(build, blocks, checkpointed):
    model, ids, counter = build(), torch.tensor([[1, 2, 3, 4]]), Counting()
    if checkpointed:
        model.train().activation_checkpointing_enable()
        for module in model.modules():
            module.p = 0.0 if isinstance(module, nn.Dropout) else None
    at = {blocks: ["input.0", "output"], f"{blocks}.*attn": "output.0", "": "output"}

    def run(model, runner):
        with hk.capture(model, at=at, grads=True) as acts, hk.monitor(model, blocks) as monitor:
            with hk.patch(model, f"{blocks}.*attn", lambda y: y / 2, at="output.0"):
                runner(input_ids=ids, use_cache=False).logits.square().sum().backward()
        return acts, [row.rms for row in monitor.read()]

    expected, scales = run(model, model)
    fast = torch.compile(model, backend=counter, fullgraph=True)
    acts, fast_scales = run(fast, fast)
    rows = hk.compare(expected, acts, rtol=1e-4, atol=1e-5)
    assert (counter.runs, rows.first, fast_scales) == (1, None, pytest.approx(scales))
    assert {row.phase for row in rows} == {"forward", "backward"}
    assert_close(acts[""].logits, expected[""].logits)


@needs_compiler
def test_compare_shows_what_the_compiler_changed():
    class Rounds(nn.Module):
        def forward(self, x):
            return (x + 100) - 100  # inductor keeps the sum in float32

    model, x = nn.Sequential(nn.Identity(), Rounds()), torch.full((8,), 0.1, dtype=torch.bfloat16)
    fast = torch.compile(model, fullgraph=True)
    plain = fast(x)
    with hk.capture(model, "*") as eager:
        model(x)
    with hk.capture(fast, "*") as compiled:
        fast(x)
    assert torch.equal(compiled["1"], plain)
    assert [row.status for row in hk.compare(eager, compiled)] == ["close", "differs"]


@needs_compiler
def test_the_gradient_of_a_view_with_inductor():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(1, 3, 2)
    h = model[0](x)
    (expected,) = torch.autograd.grad(h.tanh().sum(), h)
    with hk.capture(model, "0", grads=True) as acts:
        torch.compile(lambda x: model(x), fullgraph=True)(x).sum().backward()
    assert_close(acts.grads["0"], expected)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_on_grad(fullgraph):
    def model(x):
        return hk.on_grad({"y": 3 * x}, lambda path, grad: 10 * grad)["y"] + x

    x = leaf()
    torch.compile(model, backend="aot_eager", fullgraph=fullgraph)(x).sum().backward()
    assert listed(x.grad) == [31, 31]


def test_on_grad_and_a_write_that_the_original_must_see():
    def model(x):
        h = 3 * x
        hk.on_grad(h, lambda path, grad: None).mul_(2)
        return h + 1

    assert listed(torch.compile(model, backend="aot_eager")(leaf())) == [7, 13]
    torch.compiler.reset()
    with pytest.raises(Exception, match="on_grad gives a copy"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(leaf())


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("root", [False, True])
def test_a_backward_hook_under_compiled_autograd(make, root, traced):
    model, seen = make.like(nn.Sequential, make.like(nn.Embedding, 3, 2), nn.Tanh()), []
    make.backward(model if root else model[0], lambda m, gi, go: seen.append(go[0].tolist()))
    ids = torch.tensor([1])
    model(ids).sum().backward()
    compiler = lambda graph: torch.compile(graph, backend="aot_eager")  # noqa: E731
    with torch._dynamo.compiled_autograd._enable(compiler if traced else lambda graph: graph):
        model(ids).sum().backward()
    assert seen == [seen[0]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("is_custom", [False, True])
def test_a_write_into_an_argument_under_compiled_autograd(make, is_custom, traced):
    def times_ten(module, grad_input, grad_output):
        seen.append(listed([*grad_input, *grad_output]))
        return (10 * grad_input[0],)

    earlier = make(lambda x: (3 * x)[:1])
    module = make(lambda h: 5 * (Double.apply(h) if is_custom else h.mul_(2)))
    x, seen = leaf(), []
    make.grad(earlier, lambda m, path, grad: seen.append(listed(grad)))
    make.backward(module, times_ten)
    y = module(earlier(x))
    compiler = lambda graph: torch.compile(graph, backend="aot_eager")  # noqa: E731
    with torch._dynamo.compiled_autograd._enable(compiler if traced else lambda graph: graph):
        y.sum().backward()
    assert (seen, listed(x.grad)) == ([[[10], [1]], [100]], [300, 0])


def test_a_grad_hook_in_a_graph_reads_its_flag_in_backward(make):
    module, options, x = stack(make.base, 1).blocks[0].linear, {"scale": 0.0}, batch()
    hk.register_grad_hook(module, lambda m, path, grad: grad * options["scale"])
    y = torch.compile(lambda x: module(x), backend="aot_eager", fullgraph=True)(x)
    options["scale"] = 2.0
    y.sum().backward()
    assert listed(module.bias.grad) == [6] * 4


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["report", "check_repeat"])
def test_our_operators_stay_out_of_cuda_graphs(operator):
    """Inductor does not see their tag. It gives up CUDA graphs for their argument on the CPU."""
    from torch._inductor.cudagraph_utils import check_multiple_devices_or_any_cpu_nodes

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, graphs = nn.Sequential(nn.Linear(2, 2, device="meta")), []
    fast = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    with hk.patch(model, "0", torch.neg), torch.device("meta"):
        checkpoint(fast, torch.ones(2), use_reentrant=False)
    calls = [node for node in graphs[0].graph.nodes if operator in str(node.target)]
    [device] = {node.args[0].meta["example_value"].device for node in calls}
    assert device == torch.device("cpu")
    with torch._inductor.config.patch(graph_partition=False):
        devices = {torch.device("cuda:0"): calls[0], device: calls[0].args[0]}
        options = {"cpu_nodes_partitioned_out": False} if torch.__version__ >= "2.16" else {}
        assert "cpu device" in check_multiple_devices_or_any_cpu_nodes(devices, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tool",
    [
        lambda m: hk.patch(m, "model.layers.0", 0, calls=[1]),
        lambda m: hk.capture(m, "model.layers.0.self_attn", at="attention.probs"),
        lambda m: hk.patch(m, "model.layers.0", lambda h, at: h),
    ],
)
def test_generate_that_compiles_by_itself_names_the_remedy(tool):
    model, ids = tiny_llama(), torch.tensor([[1, 2]])
    config = pytest.importorskip("transformers").CompileConfig(True, backend="eager", mode=None)
    config._compile_all_devices = True  # as on a GPU
    options = {"cache_implementation": "static", "max_new_tokens": 3, "compile_config": config}
    with pytest.raises(Exception, match="disable_compile=True"), tool(model):
        model.generate(ids, **options)
    with tool(model):
        assert model.generate(ids, disable_compile=True, **options).shape == (1, 5)
