"""`keep`, `by`, `optimizer` and `scaler`, and the way of computing that devices take."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as contexts

import hookkit as hk
from hookkit.tools._numbers import moments
from tests.helpers import leaf, needs_torch_2_13
from tests.tools.test_monitor import figures_of
from tests.tools.test_tables import captured


def read_after(*values, **options):
    module = nn.Identity()
    with hk.monitor(module, **options) as monitor:
        for value in values:
            module(value)
    return monitor.read()


def rows_of(reading):
    return {row[:3]: row[3:] for row in reading}


# --- keep and by ------------------------------------------------------------------------------


def test_keep():
    x = torch.tensor([-1.0, 0.0, 2.0, 3.0])

    def keep(tensor):
        return {"on": tensor > 0, "top": tensor.max().item(), "at": tensor.argmax(), "no": None}

    assert [(row.path, row.mean) for row in read_after(x, keep=keep)] == [
        ("output.on", 0.5),
        ("output.top", 3),
        ("output.at", 3),
    ]
    assert read_after(x, 2 * x, keep=lambda t, at: t if at.call else None)[0][3:5] == (1, 2)
    with pytest.raises(hk.UsageError, match="keep returned a str for 'output'"):
        read_after(x, keep=lambda t: "text")


@pytest.mark.parametrize("by", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_by(by, dtype, monkeypatch):
    monkeypatch.setattr(moments, "_CHUNK", 50)
    tensors = [(1e3 + torch.randn(3, 4, 5) * 20).to(dtype) for _ in range(40)]
    tensors[0][0, 0, 0], tensors[1][:, 1], tensors[2][:] = math.inf, math.nan, -math.inf
    [row] = read_after(*tensors, by=by)
    assert {(figure.shape, figure.device.type) for figure in row[4:]} == {
        ((tensors[0].shape[by],), "cpu")
    }
    for index in range(tensors[0].shape[by]):
        expected = figures_of([tensor.select(by, index) for tensor in tensors])
        assert (row.calls, *(figure[index].item() for figure in row[4:])) == expected


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 1e-2), (0, 1e30), (0, 1e-30), (0.1, 0)])
@pytest.mark.parametrize("bad", [0, 3, 4990])
def test_accuracy_without_looking(mean, spread, bad):
    x = mean + spread * torch.randn(1, 5000)
    x[0, :bad] = math.nan
    [row] = read_after(x, x, by=0)
    expected = figures_of([x, x], rel=1e-7 if bad > 100 else 1e-9)
    assert (row.calls, *(figure.item() for figure in row[4:])) == expected


def test_by_in_scalars_and_in_print():
    reading = read_after(torch.tensor([1.0, math.nan]), torch.tensor([3.0, math.nan]), by=0)
    assert {tag: value for tag, value in reading.scalars().items() if "/m" in tag} == {
        "(root)/output/forward/mean/0": 2,
        "(root)/output/forward/min/0": 1,
        "(root)/output/forward/max/0": 3,
    }
    assert reading.scalars()["(root)/output/forward/nonfinite/1"] == 2
    assert "[2, nan]" in str(reading)
    assert "0 to 99" in str(read_after(torch.arange(100.0), by=0))
    assert sum(len(dots.get_offsets()) for dots in reading.plot().axes[0].collections) == 2


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 4), "had size 3, and now has 4"), ((2,), "by=1 is no dimension")]
)
def test_a_dimension_that_is_missing_or_changes(shape, message):
    module = nn.Identity()
    with hk.monitor(module, by=1) as monitor:
        module(torch.ones(2, 3))
        with pytest.raises(hk.UsageError, match=message):
            module(torch.zeros(shape))
        module(torch.ones(5, 3))
    assert [(row.calls, row.mean.tolist()) for row in monitor.read()] == [(2, [1, 1, 1])]


@pytest.mark.parametrize(
    "options", [{"by": "heads"}, {"by": True}, {"keep": 3}, {"scaler": 2.0}, {"optimizer": "adam"}]
)
def test_bad_options(options):
    module = nn.Linear(1, 1)
    with pytest.raises(hk.UsageError, match=next(iter(options))):
        hk.monitor(module, **options)
    assert not module._forward_hooks


def test_under_torch_func():
    layer, x = nn.Tanh(), torch.randn(5, 3)
    with hk.monitor(layer, grads=True, by=0) as monitor:
        torch.vmap(torch.func.grad(lambda row: layer(row).square().sum()))(x)
    assert_close(
        [row.mean.float() for row in monitor.read()], [x.tanh().mean(0).cpu() * n for n in (1, 2)]
    )


@pytest.mark.parametrize("options", [{}, {"by": 0}, {"keep": lambda t: t @ t}])
def test_selective_checkpointing_does_not_see_it(options):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(3, 3)
    expected = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])

    def context():
        return contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    with hk.monitor(model, "*", grads=True, **options) as monitor:
        loss = checkpoint(model, x, use_reentrant=False, context_fn=context).square().sum()
        assert_close(torch.autograd.grad(loss, [*model.parameters()]), expected)
    assert [row.calls for row in monitor.read()] == [1] * 6


# --- optimizer and scaler ---------------------------------------------------------------------


def small_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda weights: torch.optim.AdamW(weights, fused=True),
        lambda weights: torch.optim.AdamW(weights, foreach=False),
        # This one adds its momentum into the gradients.
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True, foreach=True),
    ],
)
def test_steps_with_accumulation_and_clipping(build, with_closure):
    model, seen = small_model(), {"forward": [], "backward": [], "update": []}
    optimizer, weight = build(model.parameters()), model[0].weight

    def backward():
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.randn(5, 3)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        seen["backward"].append(weight.grad.clone())

    with hk.monitor(model, optimizer=optimizer) as monitor:
        for _ in range(3):
            seen["forward"].append(weight.detach().clone())
            optimizer.step(backward) if with_closure else (backward(), optimizer.step())
            seen["update"].append(weight.detach() - seen["forward"][-1])
    rows = rows_of(monitor.read())
    for phase, tensors in seen.items():
        assert rows["0", "params.weight", phase] == figures_of(tensors)
    assert [key[:2] for key in rows if key[2] == "update"] == [
        ("0", "params.weight"),
        ("0", "params.bias"),
        ("2", "params.weight"),
    ]
    assert optimizer._optimizer_step_pre_hooks == optimizer._optimizer_step_post_hooks == {}


def test_steps_that_do_not_count():
    model = small_model()
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hk.monitor(model, "0", optimizer=optimizer) as monitor:
        model(torch.ones(3)).backward()
        with monitor.paused():
            optimizer.step()
        with pytest.raises(ZeroDivisionError):
            optimizer.step(closure=lambda: 1 / 0)
        optimizer.step()
    reading = monitor.read()
    assert [(row.path, row.calls) for row in reading][1:] == [("params.weight", 1)] * 3
    assert len(reading.plot().axes) == 3
    with pytest.raises(hk.UsageError, match="holds no parameter of the model"):
        hk.monitor(copy.deepcopy(model), optimizer=optimizer)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("options", [{}, {"by": -1}, {"keep": lambda t: t.abs() > 0.1}])
def test_a_scaler_changes_no_figure(fused, unscales, options):
    def train(scaler):
        torch.manual_seed(0)
        model = small_model()
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        with hk.monitor(model, "0", grads=True, optimizer=optimizer, scaler=scaler, **options) as m:
            for step in range(4):
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(5, 3)).square().sum()).backward()
                if step == 1:  # the scaler skips this one, and halves its scale
                    model[2].weight.grad[0, 0] = math.inf
                if unscales:
                    scaler.unscale_(optimizer)
                if step != 1 or scaler.is_enabled():
                    scaler.step(optimizer)
                scaler.update()
        return m.read()

    scaled, plain = (train(torch.amp.GradScaler("cpu", enabled=on)) for on in (True, False))
    assert [row.calls for row in scaled] == [row.calls for row in plain] == [4, 3, 3, 4, *[3] * 4]
    assert scaled.scalars() == pytest.approx(plain.scalars(), rel=1e-6)


@needs_torch_2_13("tools do not compile")
def test_every_option_in_one_compiled_graph():
    def train(wrap):
        torch.manual_seed(0)
        model, scaler = small_model(), torch.amp.GradScaler("cpu")
        optimizer, run = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
        options = {"keep": torch.abs, "by": -1, "optimizer": optimizer, "scaler": scaler}
        with hk.monitor(model, "*", grads=True, **options) as monitor:
            for _ in range(3):
                scaler.scale(run(torch.randn(5, 3)).square().sum()).backward()
                scaler.step(optimizer)
                scaler.update()
        return monitor.read().scalars()

    torch.compiler.reset()
    with torch.compiler.config.patch(recompile_limit=1):
        compiled = train(lambda model: torch.compile(model, fullgraph=True))
    assert compiled == pytest.approx(train(lambda model: model), rel=1e-3, abs=1e-6)


# --- Devices and dtypes -----------------------------------------------------------------------


def test_counts_on_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    x = torch.ones(300_001)  # so that the count passes 2**24
    bad = x.clone().index_fill_(0, torch.tensor(7), math.nan)
    [row] = read_after(bad, *[x] * 69)
    assert (row.calls, row.nonfinite, row.mean) == (70, 1, pytest.approx(1))


class Traffic(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.moved += sum(tensor.nbytes for _, tensor in hk.leaves((args, result)))
        return result


def test_bytes_moved_on_a_device():
    x = torch.empty(1000, 1000, dtype=torch.bfloat16, device="meta")
    with Traffic() as traffic:
        moments.rows_of(x)
    assert 2 <= traffic.moved / x.numel() <= 40


@needs_torch_2_13("float4 cannot be copied")
def test_float4_is_passed_over(make):
    packed, other = (
        torch.full((2,), n, dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for n in (1, 2)
    )
    module = make(lambda x: (packed, x.log()))
    module.register_buffer("packed", packed)
    with hk.monitor(module) as monitor, pytest.raises(hk.NonFiniteError, match=r"output\.1"):
        with hk.find_nans(module):
            module(leaf(-1.0))
    assert [row.path for row in monitor.read()] == ["output.1"]
    assert captured(packed).summary()[0].mean is None
    rows = hk.compare(captured(packed, packed), captured(packed, other))
    assert [row.status for row in rows] == ["close", "differs"]


# --- What it says -----------------------------------------------------------------------------


def test_a_monitor_prints_what_it_holds():
    module = nn.Identity()
    with hk.monitor(module) as monitor:
        module(torch.ones(1)), module(torch.ones(1))
        assert repr(monitor).splitlines() == [
            "Monitor of 1 module, running. Unread calls:",
            "  'output' of '(root)' (forward): 2",
        ]
    monitor.read()
    assert repr(monitor) == "Monitor of 1 module, removed. Unread calls: none"


def test_a_withheld_row_is_left_out(make):
    module = make(lambda x: {1: 2 * x, "1": 3 * x})
    with hk.monitor(module, grads=True) as monitor:
        sum(module(leaf()).values()).sum().backward()
    with pytest.warns(hk.HookWarning, match="left out 'output' .*backward.*print alike"):
        reading = monitor.read()
    assert [row.phase for row in reading] == ["forward"]
    assert "left out" in str(reading)
    assert "left out &#x27;output" in reading._repr_html_()


def test_remove_hooks_also_ends_the_rows_of_an_optimizer():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = hk.monitor(model, "", optimizer=optimizer)
    hk.remove_hooks(model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert (len(monitor.read()), len(optimizer._optimizer_step_pre_hooks)) == (0, 0)
