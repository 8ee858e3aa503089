import copy
import gc
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import leaf, state_of
from tests.tools.helpers import figures_of


def assert_matches(reading, acts):
    sources = {"forward": acts, "backward": acts.grads}
    expected = [(name, "output", "forward") for name in acts]
    assert [row[:3] for row in reading] == expected + [
        (n, p, "backward") for n, p, _ in expected[::-1]
    ]
    for row in reading:
        assert row[3:] == figures_of(sources[row.phase].calls(row.module))


RUNS = {
    "plain": lambda model, x: model(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "saved tensors": partial(checkpoint, use_reentrant=False),
    "autocast": lambda model, x: torch.autocast("cpu", torch.bfloat16)(model)(x),
}


@pytest.mark.parametrize("run", RUNS)
def test_the_figures_are_those_of_all_elements_together(mlp, run):
    with hk.monitor(mlp, "*", grads=True) as monitor, hk.capture(mlp, "*", grads=True) as acts:
        for step in range(70):  # gradients accumulate, over batches of several sizes
            x = torch.randn(1 + step % 3, 2, 3, requires_grad=True)
            RUNS[run](mlp, x + step).square().sum().backward()
        assert_matches(monitor.read(), acts)
        assert monitor.read() == []


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [
        (torch.float32, 1e4, 1e-2),
        (torch.bfloat16, 300, 4),
        (torch.float16, 6e4, 100),
        (torch.float32, 0, 1e30),
        (torch.float32, 0, 1e-30),
        (torch.float64, 1e6, 1e-1),
    ],
)
@pytest.mark.parametrize("bad", [[], [math.nan, math.inf, -math.inf]])
def test_accuracy(dtype, mean, spread, bad):
    module = nn.Identity()
    tensors = [
        torch.cat([mean + spread * torch.randn(5000), torch.tensor(bad)]).to(dtype)
        for _ in range(3)
    ]
    with hk.monitor(module) as monitor:
        for tensor in tensors:
            module(tensor)
    assert monitor.read()[0][3:] == figures_of(tensors)


def test_leaves_that_have_no_figures(make):
    module = make(lambda x: {"nan": x / 0 * 0, "empty": x[:0], "ids": x.long(), "n": 3})
    with hk.monitor(module) as monitor:
        module(torch.ones(2))
    reading = monitor.read()
    assert [(row.path, row.mean, row.nonfinite) for row in reading] == [
        ("output.nan", None, 2),
        ("output.empty", None, 0),
    ]
    assert reading.scalars()["(root)/output.nan/forward/nonfinite"] == 2


def test_scalars_printing_and_plotting(mlp):
    with hk.monitor(mlp, "act", at=["input.0", "output"]) as monitor:
        mlp.act(torch.tensor([-3.0, 4.0]))
    reading = monitor.read()
    assert reading.scalars()["act/input.0/forward/rms"] == pytest.approx(12.5**0.5)
    assert (len(reading.scalars()), reading.scalars()["act/output/forward/min"]) == (12, 0)
    assert str(reading).splitlines()[2].split()[:5] == ["act", "output", "forward", "1", "2"]
    assert [label.get_text() for label in reading.plot().axes[0].get_yticklabels()] == ["act"]


def test_it_is_a_handle(make):
    module = make()
    before, monitor = state_of(module), hk.monitor(module, grads=True)
    assert isinstance(monitor, hk.Handle)
    early = module(leaf(1.0))
    with monitor.paused():
        assert state_of(module) == before
        (early + module(leaf(100.0))).backward()
    module(leaf(2.0)).backward()
    monitor.remove()
    module(leaf(100.0)).backward()
    assert [(row.calls, row.max) for row in monitor.read()] == [(2, 6), (1, 1)]
    assert state_of(module) == before


def test_it_never_starts_a_graph(mlp):
    with hk.monitor(mlp.requires_grad_(False), "*", grads=True) as monitor:
        assert not mlp(torch.ones(3)).requires_grad
    assert {row.phase for row in monitor.read()} == {"forward"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_does_not_carry_it(duplicate):
    model = nn.Sequential(nn.Linear(1, 1))
    model.monitor = hk.monitor(model, "0", at=["output", "ops.linear.0"], grads=True)
    twin = duplicate(model)
    twin(torch.ones(1)).backward()
    assert (model.monitor.read(), twin.monitor.read(), hk.list_hooks(twin)) == ([], [], [])
    assert not twin[0]._forward_pre_hooks
    assert "forward" not in vars(twin[0])
    model.monitor.remove()


@pytest.mark.parametrize("run", ["plain", "reentrant", "saved tensors"])
def test_paths_inside_a_forward(make, run):
    module, x = make(lambda x: (3 * x).sin() * 2), leaf()
    with hk.monitor(module, at="ops.mul.0", grads=True) as monitor:
        RUNS[run](module, x).sum().backward()
    assert [row[3:] for row in monitor.read()] == [
        figures_of([3 * x.detach()]),
        figures_of([2 * (3 * x.detach()).cos()]),
    ]


@pytest.mark.slow
@pytest.mark.cpu
def test_memory_is_flat_over_10_000_steps(no_gc):
    module, x = nn.Tanh(), leaf()
    monitor = hk.monitor(module, grads=True)

    def objects_after(steps):
        for _ in range(steps):
            module(x).sum().backward()
        return len(gc.get_objects())

    warm = objects_after(100)
    assert objects_after(9900) - warm < 150
    assert [row.calls for row in monitor.read()] == [10_000] * 2


def test_all_ranks_needs_a_process_group(mlp):
    with pytest.raises(hk.UsageError, match="needs a process group"):
        hk.monitor(mlp).read(all_ranks=True)


def test_a_module_that_ran_only_in_a_pause_is_not_said_to_have_never_run():
    layer = nn.Identity()
    with hk.monitor(layer) as monitor, monitor.paused():  # a warning would be an error
        layer(torch.ones(1))
    assert len(monitor.read()) == 0
