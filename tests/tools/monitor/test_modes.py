"""A monitor under torch.func, selective checkpointing and torch.compile."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as contexts

import hookkit as hk
from tests.helpers import needs_torch_2_13
from tests.tools.monitor.helpers import small_model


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


@pytest.mark.slow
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
