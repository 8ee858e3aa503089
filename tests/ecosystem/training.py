"""Run by `test_distributed.py`, once in each of two processes: RANK FOLDER.

Each check trains a model that is spread over both, and compares with one plain process.
"""

import math
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, parallel
from torch.testing import assert_close

import hookkit as hk

X = torch.randn(4, 6, 4, generator=torch.Generator().manual_seed(0))
OPTIONS = [{}, {"by": -1}, {"by": 1}, {"keep": lambda t: t > 0, "by": -1}]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def mesh():
    return init_device_mesh("cpu", (2,))


def half(tensor, dim=0):
    return tensor.chunk(2, dim)[distributed.get_rank()]


def fully_sharded():
    model, both = build(), mesh()
    for module in model[1], model[3], model:
        fully_shard(module, mesh=both)
    return model


def split(*, local=True):
    plan = {"1": parallel.ColwiseParallel(use_local_output=local), "3": parallel.RowwiseParallel()}
    return parallel.parallelize_module(build(), mesh(), plan)


def split_by_token():
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "3": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallel.parallelize_module(build(), mesh(), plan)


def trained(model, x, *, run=None, weight=1, all_ranks=True, at=None, **options):
    """The monitor's table for two steps. `weight` makes up for a mean of the ranks' gradients."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * weight, foreach=False)
    at = at or {"0": "output", "1": ["input.0", "output"], "3": "output"}
    with hk.monitor(model, at=at, grads=True, optimizer=optimizer, **options) as monitor:
        for _ in range(2):
            optimizer.zero_grad()
            (run or model)(x).square().sum().backward()
            optimizer.step()
    return monitor.read(all_ranks=all_ranks)


def assert_same_figures(reading, expected, gradient_share=1):
    got, wanted = reading.scalars(), expected.scalars()
    for tag in wanted:
        wanted[tag] *= gradient_share if "/params." in tag and "/backward/" in tag else 1
    assert len(wanted) >= 20
    assert got == pytest.approx(wanted, rel=1e-4, abs=1e-5), [
        (tag, got.get(tag), value)
        for tag, value in wanted.items()
        if got.get(tag) != pytest.approx(value, rel=1e-4, abs=1e-5)
    ][:8]


def data_parallel(folder):
    for options in OPTIONS:
        expected, model = trained(build(), X, all_ranks=False, **options), build()
        ddp = nn.parallel.DistributedDataParallel(model)
        assert_same_figures(trained(model, half(X), run=ddp, weight=2, **options), expected, 0.5)
        assert_same_figures(trained(fully_sharded(), half(X), weight=2, **options), expected, 0.5)


def scaled_gradients(folder):
    def reading(model, x, scaler, **options):
        with hk.monitor(model, "1", "3", grads=True, scaler=scaler) as monitor:
            scaler.scale(model(x).square().sum()).backward()
        return monitor.read(**options)

    expected = reading(build(), X, torch.amp.GradScaler("cpu", enabled=False))
    for model, x in (fully_sharded(), half(X)), (split(local=False), X):
        assert_same_figures(
            reading(model, x, torch.amp.GradScaler("cpu"), all_ranks=True), expected
        )


def tensor_parallel(folder):
    for options in OPTIONS:
        at = {"1": ["input.0", "output"], "3": ["input.0", "output"]}
        expected = trained(build(), X, all_ranks=False, at=at, **options)
        for model in split(), split(local=False):
            reading = trained(model, X, at=at, **options)
            assert_same_figures(reading, expected)
            assert {row.calls for row in reading} == {2}
        expected = trained(build(), X, all_ranks=False, **options)
        assert_same_figures(trained(split_by_token(), half(X, 1), **options), expected)


def ranks_with_other_rows(folder):
    model, rank = build(), distributed.get_rank()
    with hk.monitor(model, "0", str(1 + rank)) as monitor:
        model(X)
        assert [(row.module, row.calls) for row in monitor.read(all_ranks=True)] == [
            *(("0", 2), ("1", 1), ("2", 1))
        ]
        if rank == 0:
            model(X)
        assert [row.module for row in monitor.read(all_ranks=True)] == ["0", "1"]
    with hk.monitor(
        model, at={"0": "output", "1": "output"}, keep=lambda t: t[..., : 4 + rank], by=-1
    ) as monitor:
        model(X)
        with pytest.warns(hk.HookWarning, match="'1'.*another size on another rank"):
            assert [row.module for row in monitor.read(all_ranks=True)] == ["0"]


def captured(model, x, **options):
    with hk.capture(model, "1", "3", grads=True, **options) as acts:
        output = model(x)
        output.square().sum().backward()
    return acts, output.detach() + 0


def captures_and_patches(folder):
    whole, expected = captured(build(), X, at=["input.0", "output"])
    hk.compare(captured(split(local=False), X, at=["input.0", "output"])[0], whole).assert_close()
    broken = split(local=False)
    with torch.no_grad():
        broken[1].bias.to_local().add_(distributed.get_rank())
    assert hk.compare(captured(broken, X)[0], captured(build(), X)[0]).first.module == "1"

    for model, x, output in [
        (split(), X, expected),
        (split(local=False), X, expected),
        (split_by_token(), half(X, 1), half(expected, 1)),
        (fully_sharded(), half(X), half(expected)),
    ]:
        for name, at in ("1", "input.0"), ("1", "output"), ("3", "input.0"), ("3", "output"):
            acts, _ = captured(model, x, at=at)
            with hk.patch(model, name, acts[name], at=at):
                assert_close(model(x.flip(-1)) + 0, output)

    captured(split(), X, to=folder / "acts", at=["input.0", "output"])
    stored = hk.load(folder / "acts")
    assert_close(stored["3"]["output"], expected)
    assert_close(stored.grads["1"]["input.0"], whole.grads["1"]["input.0"])


def nans(folder):
    for model, x in (split(), X), (split_by_token(), half(X, 1)), (fully_sharded(), half(X)):
        with hk.find_nans(model):
            model(x).sum().backward()
        with torch.no_grad():
            model[3].weight.to_local()[0, 0] = math.nan
        with pytest.raises(hk.NonFiniteError) as caught, hk.find_nans(model):
            model(x)
        assert caught.value.module == "3"


class LateSum(nn.Module):
    """It returns on the first rank before the second has added its term."""

    def forward(self, x):
        time.sleep(0.2 * distributed.get_rank())
        return all_reduce(x, "sum", distributed.group.WORLD)


def collectives_in_flight(folder):
    module, rank = LateSum(), distributed.get_rank()
    with hk.capture(module, to=folder / "sums") as acts:
        module(torch.tensor([1.0 + rank]))
    with hk.monitor(module) as monitor:
        module(torch.tensor([1.0 + rank]))
    assert acts[""].item() == monitor.read()[0].mean == 3
    with pytest.raises(hk.NonFiniteError), hk.find_nans(module):
        module(torch.tensor([math.nan if rank else 1.0]))


def pipeline(folder):
    """Four stages, with a backward pass that is split in two. The first step infers shapes."""

    def loss(output, target):
        return output.square().sum()

    def halve(module, path, grad):
        return grad / 2

    whole, model, rank = build(), build(), distributed.get_rank()
    stages = [
        pipelining.PipelineStage(model[index], index, 4, torch.device("cpu"))
        for index in (rank, rank + 2)
    ]
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 2, loss, scale_grads=False)
    own = [str(rank), str(rank + 2)]
    with hk.monitor(whole, "*", grads=True) as expected, hk.register_grad_hook(whole[3], halve):
        with hk.patch(whole, "1", lambda h: h + 1), hk.capture(whole, *own) as plain:
            for batch in X.chunk(2):
                loss(whole(batch), None).backward()
    with hk.monitor(model, *own, grads=True) as monitor, hk.register_grad_hook(model[3], halve):
        with hk.patch(model, own, lambda h, at: h + (at.module == "1")):
            with hk.capture(model, *own) as acts, hk.find_nans(model):
                schedule.step(X) if rank == 0 else schedule.step(target=X)
    reading = monitor.read(all_ranks=True)
    assert {row.calls for row in reading} == {2}
    assert_same_figures(reading, expected.read())
    hk.compare(acts, plain).assert_close()
    assert_close(model[rank].weight.grad, whole[rank].weight.grad)


CHECKS = [
    *(data_parallel, scaled_gradients, tensor_parallel, ranks_with_other_rows),
    *(captures_and_patches, nans, collectives_in_flight, pipeline),
]

if __name__ == "__main__":
    warnings.simplefilter("error", hk.HookWarning)
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    for check in CHECKS:
        if check.__name__ in sys.argv[3:] or len(sys.argv) == 3:
            check(folder)
            print(check.__name__, flush=True)
    distributed.barrier()
    distributed.destroy_process_group()
