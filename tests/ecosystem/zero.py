"""Run by `test_deepspeed.py`, once in each of two processes: RANK FOLDER."""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch import distributed
from torch.testing import assert_close

import hookkit as hk
from tests.ecosystem.ranks import build


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def engine_for(model, optimizer, stage):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,  # or weights as small as these stay whole
        },
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def check_training(stage, mixin, x, half):
    """Two steps give the gradients, weights and statistics of one plain process."""
    plain, model = build(mixin), build(mixin)
    optimizer, engine = adam(plain), engine_for(model, adam(model), stage)
    with (
        hk.monitor(plain, "0", "2", grads=True) as expected,
        hk.monitor(model, "0", "2", grads=True) as monitor,
    ):
        for _ in range(2):
            optimizer.zero_grad()
            plain(x).square().sum().backward()
            engine.backward(engine(half).square().sum())
            averaged = [safe_get_full_grad(weight) for weight in model.parameters()]
            assert_close(averaged, [p.grad / 2 for p in plain.parameters()], rtol=1e-4, atol=1e-4)
            optimizer.step()
            engine.step()
    weights = [safe_get_full_fp32_param(weight) for weight in model.parameters()]
    assert_close(weights, [p.detach() for p in plain.parameters()], rtol=1e-4, atol=1e-4)
    figures = monitor.read(all_ranks=True).scalars()
    assert len(figures) == 24
    assert_close(figures, expected.read().scalars(), rtol=1e-4, atol=1e-4)


def check_optimizer(stage, half):
    model = build(mixin=False)
    optimizer = adam(model)
    with hk.monitor(model, "0", optimizer=optimizer):
        engine = engine_for(model, optimizer, stage)
        engine.backward(engine(half).sum())
        with pytest.warns(hk.HookWarning, match="DeepSpeed"):
            engine.step()
    for given in optimizer, engine.optimizer, engine:
        with pytest.raises(hk.UsageError, match=r"DeepSpeed.*leave out optimizer="):
            hk.monitor(model, "0", optimizer=given)


def check_nans(stage, half):
    model = build(mixin=False)
    model[2].weight.data[0] = torch.nan
    engine = engine_for(model, adam(model), stage)
    fact = "could not be read at 'weight'" if stage == 3 else "already held one, at 'weight'"
    with pytest.raises(hk.NonFiniteError, match=f"of '2'.*weights {fact}"), hk.find_nans(model):
        engine(half)


if __name__ == "__main__":
    warnings.simplefilter("error", hk.HookWarning)
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    # DeepSpeed would otherwise compile its own all-reduce, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # With a group already there, DeepSpeed looks for no launcher and no address.
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    x = torch.arange(16.0).view(4, 4) / 16
    half = x.chunk(2)[rank]
    for stage in 1, 2, 3:
        for mixin in True, False:
            check_training(stage, mixin, x, half)
        check_optimizer(stage, half)
        check_nans(stage, half)
        print(f"ZeRO {stage} holds")
    distributed.barrier()
    distributed.destroy_process_group()
