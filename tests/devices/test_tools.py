"""Each tool on each worker device. `test_on_workers.py` runs this file.

The right values come from plain torch on the CPU, or from the same tool there.
"""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.devices import backend

FIRST, LIKE_APPLE = backend.DEVICES
same = partial(assert_close, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=backend.DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["memory", "cpu", "disk"])
def store(request, tmp_path):
    return {"memory": {}, "cpu": {"device": "cpu"}, "disk": {"to": tmp_path / "a"}}[request.param]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


def built(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()).to(device), torch.randn(2, 5, 8).to(device)


def loss_of(output):
    return output.square().mean()


def same_rows(rows, expected):
    assert len(rows) == len(expected) > 0
    for row, other in zip(rows, expected, strict=True):
        for cell, right in zip(row, other, strict=True):
            if isinstance(right, float | torch.Tensor):
                same(cell, right)
            else:
                assert cell == right


def test_the_devices_are_strict(device):
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=LIKE_APPLE).double()
    with pytest.raises(RuntimeError, match="synchronizing streams"):
        torch.accelerator.current_stream(LIKE_APPLE).synchronize()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2)[torch.tensor([0], device=device)]


@pytest.mark.parametrize("keep", [None, lambda h: h.cpu()])
def test_capture_summary_and_compare(device, store, keep):
    (model, x), (plain, plain_x) = built(device), built()
    with hk.capture(model, "0", grads=True, keep=keep, **store) as acts:
        loss_of(model(x)).backward()
    middle = plain[0](plain_x)
    (grad,) = torch.autograd.grad(loss_of(plain[1](middle)), middle)
    same([acts["0"], acts.grads["0"]], [middle, grad])
    same([row.std for row in acts.summary()], [middle.std().item(), grad.std().item()])
    with hk.capture(plain, "0", keep=lambda h: h.double() + 1) as shifted:
        plain(plain_x)
    same([row.max_error for row in hk.compare(acts, shifted)], [1.0])


@pytest.mark.parametrize("on", ["cpu", *backend.DEVICES])
@pytest.mark.parametrize("picks", [[1, 3], [False, True, False, True, False]])
def test_an_index_and_a_capture_may_be_anywhere(device, store, on, picks):
    model, x = nn.Sequential(nn.Identity()), torch.arange(1.0, 11, device=device).view(2, 5)
    with hk.capture(model, "0", **store) as acts:
        model(x)
    with hk.patch(model, "0", acts, index=np.s_[1:, torch.tensor(picks, device=on)]):
        assert model(0 * x).tolist() == [[0] * 5, [0, 7, 0, 9, 0]]


@pytest.mark.parametrize("edit", [np.full(8, 2.0), torch.full((8,), 2.0).double(), 2.0])
def test_a_constant_in_double_precision(device, edit):
    model, x = built(device)
    with torch.device(device), hk.patch(model, "1", edit):
        assert model(x).unique().tolist() == [2]


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: (t,)])
def test_a_constant_of_another_length_goes_to_the_device(device, wrap):
    model = nn.Sequential(nn.Identity())
    with hk.patch(model, "0", wrap(torch.ones(3))):
        assert_close(model(wrap(torch.zeros(2, device=device))), wrap(torch.ones(3, device=device)))


def test_skip(device, store):
    (model, x), (plain, plain_x) = built(device), built()
    with hk.skip(model, "0"):
        same(model(x), plain[1](plain_x))
    with hk.capture(model, "0", **store) as acts:
        model(x)
    with hk.skip(model, "0", acts):
        same(model(0 * x), plain(plain_x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_edit_under_a_checkpoint(device, reentrant):
    (model, x), (plain, plain_x) = built(device), built()
    with hk.patch(model, "0.mlp", lambda h: 2 * h):
        loss = loss_of(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))
    loss.backward()
    plain[0].mlp.register_forward_hook(lambda m, args, y: 2 * y)
    same(x.grad, *torch.autograd.grad(loss_of(plain(plain_x.requires_grad_())), plain_x))


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("metric", [loss_of, lambda y: loss_of(y.cpu().double())])
@pytest.mark.parametrize("edit", [0, torch.neg, np.ones((1, 5, 8)), "capture"])
def test_sweep(device, estimate, metric, edit):
    def run(model, x):
        with hk.capture(model, "*.mlp", device="cpu") as acts:
            model(x.flip(1))
        new = acts if isinstance(edit, str) else edit
        return hk.sweep(model, "*.mlp", new, inputs=x, metric=metric, over=1, estimate=estimate)

    same(run(*built(device)).values, run(*built()).values)


def test_a_sweep_notices_that_an_offloaded_model_draws_on_its_device(device, monkeypatch):
    class Noisy(nn.Module):
        def forward(self, x):
            draws[x.device.index] += 1
            return x * draws[x.device.index]

    accelerate, draws = pytest.importorskip("accelerate"), [0, 0]
    monkeypatch.setattr(torch.worker, "get_rng_state", lambda d: torch.tensor([draws[d.index]]))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None, raising=False)
    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(2, 2), Noisy()), torch.device(device))
    with pytest.raises(hk.HookError, match="two results for one input"):
        hk.sweep(model, "0", 0, inputs=torch.ones(1, 2), metric=loss_of, estimate=True)


def test_a_sweep_keeps_its_copies_of_buffers_off_the_device(device):
    class Sizes(TorchDispatchMode):
        greatest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            made = [t.numel() for _, t in hk.leaves(result) if not (t.is_cpu or func.is_view)]
            self.greatest = max([self.greatest, *made])
            return result

    def count(module, args):
        module.steps.add_(1)
        module.grown.data = module.grown.repeat(2)[:4]

    model, x = nn.Sequential(nn.Linear(2, 2)).to(device), torch.ones(1, 2, device=device)
    model.register_buffer("packed", torch.ones(10_000, dtype=torch.int8, device=device))
    for name in "steps", "grown":
        model.register_buffer(name, torch.zeros(1, device=device))
    model.register_forward_pre_hook(count)
    with Sizes() as sizes:
        hk.sweep(model, "0", 0, inputs=x, metric=loss_of, over=1)
    assert 0 < sizes.greatest < 10_000
    assert_close([model.steps, model.grown], [torch.zeros(1, device=device)] * 2)


@pytest.mark.parametrize("options", [{}, {"keep": lambda h: h > 0}, {"keep": torch.abs, "by": -1}])
def test_monitor(device, options):
    def run(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(x.device.type)
        with hk.monitor(
            model, "0.mlp.*", grads=True, optimizer=optimizer, scaler=scaler, **options
        ) as monitor:
            for _ in range(2):
                optimizer.zero_grad()
                scaler.scale(loss_of(model(x))).backward()
                for weight in model.parameters():  # torch's own unscaling needs float64
                    weight.grad /= scaler.get_scale()
                optimizer.step()
        return monitor.read()

    same_rows(run(*built(device)), run(*built()))


def test_a_monitor_counts_past_what_float32_holds():
    module, x = nn.Identity(), torch.ones(300_001, device=LIKE_APPLE)
    with hk.monitor(module) as monitor:
        module(x.index_fill(0, torch.tensor(7), math.nan))
        for _ in range(69):
            module(x)
    [row] = monitor.read()
    assert (row.calls, row.nonfinite, row.mean) == (70, 1, pytest.approx(1))


def test_a_monitor_waits_for_a_copy_that_does_not_block(device):
    module = nn.Identity()
    with hk.monitor(module, keep=lambda h: h.to("cpu", non_blocking=True)) as monitor:
        module(torch.tensor([1.0, 3.0], device=device))
    assert monitor.read()[0].mean == 2


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_find_nans(device, ops, phase):
    class Root(nn.Module):
        def forward(self, x):
            return (0 * x - (phase == "forward") * 1).sqrt()

    model, x = built(device)
    model[1].mlp[1] = Root()
    with pytest.raises(hk.NonFiniteError) as caught, hk.find_nans(model, ops=ops):
        loss_of(model(x)).backward()
    assert (caught.value.module, caught.value.phase) == ("1.mlp.1", phase)


def test_anatomy(device):
    found = str(hk.anatomy(*built(device)))
    assert found == str(hk.anatomy(*built()))
    assert "attention" in found


def test_list_paths(device):
    def run(model, x):
        with hk.list_paths(model, "0.attention") as paths:
            model(x)
        return [(row.path, row.shape) for row in paths]

    assert run(*built(device)) == run(*built())
    assert ("attention.probs", (2, 2, 5, 5)) in run(*built(device))


class Fused(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def test_probs_in_steps(device):
    module, x = Fused(), torch.randn(1, 2, 500, 4)
    with hk.capture(module, at="attention.probs") as acts:
        module(x.to(device))
    same(acts[""], (x @ x.mT / 2 + torch.full((500, 500), -math.inf).triu(1)).softmax(-1))


def test_large_probs_take_few_products():
    module, x = Fused(), torch.empty(8, 32, 1024, 128, device="meta")
    with torch.profiler.profile() as profile, hk.capture(module, at="attention.probs") as acts:
        module(x)
    assert acts[""].shape == (8, 32, 1024, 1024)
    assert 2 < sum(event.name == "aten::matmul" for event in profile.events()) <= 64
