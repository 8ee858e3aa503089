"""`optimizer` and `scaler`."""

import copy
import math

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.tools.helpers import figures_of
from tests.tools.monitor.helpers import rows_of, small_model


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


def test_remove_hooks_also_ends_the_rows_of_an_optimizer():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = hk.monitor(model, "", optimizer=optimizer)
    hk.remove_hooks(model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert (len(monitor.read()), len(optimizer._optimizer_step_pre_hooks)) == (0, 0)


def test_an_optimizer_that_steps_copies_of_the_weights():
    """ZeRO puts a flat copy in each group. `tests/ecosystem/zero.py` has the real thing."""
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hk.monitor(model, optimizer=optimizer):
        optimizer.param_groups[0]["params"] = [torch.zeros(6, requires_grad=True)]
        model(torch.ones(2)).sum().backward()
        with pytest.warns(hk.HookWarning, match="DeepSpeed"):
            optimizer.step()
        optimizer.step()
    with pytest.raises(hk.UsageError, match=r"DeepSpeed.*leave out optimizer="):
        hk.monitor(model, optimizer=optimizer)
