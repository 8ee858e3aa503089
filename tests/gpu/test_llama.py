"""What could go wrong only on a GPU: `pytest -m gpu`. Nothing is downloaded.

Each test also runs on the CPU where it can, on a narrow model, so that it is known to work. Those
that compile come first.
"""

import gc
import weakref
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import hookkit as hk

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
GPU = pytest.param("cuda", marks=ON_GPU)
LAYERS, ATTENTION = "model.layers.*", "model.layers.0.self_attn"

only_on_gpu = pytest.mark.parametrize("device", [GPU])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return request.param


def llama(device, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    width = 1024 if device == "cuda" else 64
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=128,
        use_cache=False,
        **options,
    )
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)


def tokens(device, length=16, seed=0):
    return torch.randint(128, (2, length), generator=torch.Generator().manual_seed(seed)).to(device)


def step(model, ids, run=None):
    """The weights' gradients."""
    model.zero_grad()
    (model if run is None else run)(ids).logits.float().square().mean().backward()
    return [weight.grad for weight in model.parameters()]


def assert_same_in_bfloat16(a, b):
    assert [row for row in hk.compare(a, b) if row.rel_error is None or row.rel_error > 0.05] == []
    assert len(hk.compare(a, b)) > 0


def stall(device):
    """Keep the stream busy for a moment, so that the host runs ahead of it."""
    if device == "cuda":
        torch.cuda._sleep(100_000_000)


@pytest.mark.slow
def test_cuda_graphs(device):
    model = llama(device)
    torch.compiler.reset()
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model, **options)
    for seed in range(5):
        results, shift = [], torch.full((), seed / 100, device=device, dtype=torch.bfloat16)
        for run in model, compiled:
            torch.compiler.cudagraph_mark_step_begin()
            with (
                hk.patch(model, "model.layers.0.mlp", lambda h, shift=shift: h + shift),
                hk.capture(model, LAYERS, grads=True) as acts,
                hk.monitor(model, LAYERS, grads=True) as monitor,
            ):
                step(model, tokens(device, seed=seed), run)
            results.append((acts, {row[:4]: row.rms for row in monitor.read()}))
        (eager, eager_rms), (graphed, graphed_rms) = results
        assert_same_in_bfloat16(eager, graphed)
        assert graphed_rms == pytest.approx(eager_rms, rel=0.05)


@pytest.mark.slow
def test_a_compiled_model_that_saves_on_the_cpu(device):
    model = llama(device)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="inductor" if device == "cuda" else "aot_eager")
    with hk.monitor(model, LAYERS, grads=True) as monitor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            step(model, tokens(device), compiled)
    assert [row.phase for row in monitor.read()] == ["forward"] * 2 + ["backward"] * 2


@only_on_gpu  # `tests/tools/inside` has it on the CPU, where compiling it is slow
def test_flex_attention(device):
    at = ["attention.probs", "attention.heads"]
    captures = []
    for kind in "eager", "flex_attention":
        model = llama(device, attn_implementation=kind).eval()
        with torch.no_grad(), hk.capture(model, ATTENTION, at=at) as acts:
            model(tokens(device, 128))
        captures.append(acts)
    assert_same_in_bfloat16(*captures)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradient_hooks_on_every_module(device, checkpointing):
    model, ids, called = llama(device).train(), tokens(device), set()
    if checkpointing:
        model.activation_checkpointing_enable()
    with sdpa_kernel(SDPBackend.MATH):  # whose backward pass gives the same bits each time
        expected = step(model, ids)
        with ExitStack() as stack:
            for module in hk.select(model).values():
                stack.enter_context(
                    hk.register_backward_hook(module, lambda m, i, o: called.add(m))
                )
                stack.enter_context(hk.register_grad_hook(module, lambda m, path, grad: None))
            assert_close(step(model, ids), expected)
    assert called >= {*hk.select(model, nn.Linear).values()}


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_copy_that_does_not_block(device, on_disk, tmp_path):
    def keep(tensor):
        stall(device)
        return tensor.to("cpu", non_blocking=True)

    model, to = llama(device), tmp_path / "acts" if on_disk else None
    with hk.capture(model, LAYERS, keep=keep, to=to) as acts:
        with hk.capture(model, LAYERS, device="cpu") as expected:
            model(tokens(device))
    hk.compare(acts, expected, rtol=0, atol=0).assert_close()


class Attend(nn.Module):
    def forward(self, query, key, value, **options):
        return scaled_dot_product_attention(query, key, value, **options)


@pytest.mark.parametrize("case", ["causal", "masked row", "shared keys"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "kernel", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
)
def test_attention_under_each_kernel(device, kernel, dtype, case):
    module, key_heads = Attend(), 2 if case == "shared keys" else 8
    inputs = [
        torch.randn(2, heads, 32, 64).to(device, dtype) for heads in (8, key_heads, key_heads)
    ]
    mask = torch.ones(32, 32, dtype=torch.bool, device=device).tril(-1)
    options = {
        "causal": {"is_causal": True},
        "masked row": {"attn_mask": mask},
        "shared keys": {"enable_gqa": True},
    }[case]
    random_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        try:
            expected, before = module(*inputs, **options), random_state()
        except RuntimeError:
            pytest.skip("torch has no such kernel for this case")
        with hk.capture(module, at="attention.probs") as acts:
            assert_close(module(*inputs, **options), expected, rtol=0, atol=0, equal_nan=True)
        for part in "query", "key", "value", "scores", "probs", "heads":
            with hk.patch(module, "", lambda t: t, at=f"attention.{part}"):
                assert_close(module(*inputs, **options), expected, rtol=0, atol=0, equal_nan=True)
    values = inputs[2].repeat_interleave(8 // key_heads, 1)
    assert_close(acts[""].float() @ values.float(), expected.float(), rtol=0.03, atol=0.03)
    assert torch.equal(random_state(), before)


@contextmanager
def waits_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_nothing_waits_for_the_device(device):
    # The MLP alone, since transformers itself looks at its masks and positions.
    model = llama(device).model.layers[0].mlp
    x = torch.randn(4, model.hidden_size).to(device, torch.bfloat16).requires_grad_()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-9), torch.amp.GradScaler(device)
    scaler.scale(x)  # which makes its scale
    with (
        hk.monitor(model, nn.Linear, grads=True, optimizer=optimizer, scaler=scaler) as monitor,
        hk.monitor(model, "act_fn", keep=lambda t: t > 0, by=-1) as units,
        hk.capture(model, "*", grads=True),
        hk.patch(model, "up_proj", torch.neg),
        hk.register_backward_hook(model.down_proj, lambda module, into, out: None),
        waits_are_errors() if device == "cuda" else nullcontext(),
    ):
        for _ in range(70):  # past the first joining of rows
            scaler.scale(model(x).float().mean()).backward()
            optimizer.step()
    assert {row.calls for row in (*monitor.read(), *units.read())} == {70}


def test_a_forward_on_a_side_stream(device):
    model, ids = llama(device), tokens(device)
    with hk.monitor(model, LAYERS) as monitor:
        model(ids)
        expected = monitor.read().scalars()
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            stall(device)
            model(ids)
        assert monitor.read().scalars() == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tool",
    [
        lambda model: hk.capture(model, LAYERS, grads=True),
        lambda model: hk.capture(model, ATTENTION, at="attention.probs", grads=True),
        lambda model: hk.monitor(model, nn.Linear, grads=True),
        lambda model: hk.patch(model, LAYERS, torch.neg),
        hk.find_nans,
    ],
)
def test_memory_comes_back_without_the_collector(device, tool, no_gc):
    model, ids, outputs = llama(device), tokens(device), []
    step(model, ids)
    model.zero_grad()
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    with tool(model) as result:
        with model.model.layers[1].register_forward_hook(
            lambda m, a, y: outputs.append(weakref.ref(y))
        ):
            step(model, ids)
    del result
    model.zero_grad()
    assert [output() for output in outputs] == [None]
    if device == "cuda":
        torch.cuda.synchronize()
        assert torch.cuda.memory_allocated() == before


@only_on_gpu
def test_the_peak_of_attention_probs(device):
    model, ids = llama(device, max_position_embeddings=8192).eval(), tokens(device, 8192)[:1]

    def peak():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad():
            model(ids)
        return torch.cuda.max_memory_allocated()

    plain = peak()
    with hk.capture(model, ATTENTION, at="attention.probs", keep=lambda probs: probs[:, :, -1]):
        assert (peak() - plain) / (8 * 8192**2) <= 6.1  # bytes for each score
