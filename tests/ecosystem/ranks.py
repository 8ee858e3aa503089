"""Run by `test_distributed.py`, once in each of two processes: RANK FOLDER."""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import hookkit as hk


def build(mixin):
    """A model with all five hooks, each of which changes the result."""

    def like(cls):
        return type(cls.__name__, (hk.HookMixin, cls), {}) if mixin else cls

    torch.manual_seed(0)
    linear = like(nn.Linear)
    model = like(nn.Sequential)(linear(4, 8), like(nn.Tanh)(), linear(8, 4))
    for module in model.modules():
        hk.register_forward_pre_hook(module, lambda m, args, kwargs: args[0] * 0.9)
        hk.register_around_hook(module, lambda m, forward, input: forward(input + 0.1))
        hk.register_forward_hook(module, lambda m, args, kwargs, output: output * 1.1)
        hk.register_backward_hook(module, lambda m, gi, go: hk.map_leaves(lambda g: g * 2, gi))
        hk.register_grad_hook(module, lambda m, path, grad: grad * 3)
    return model


def gradients(model, x):
    model(x).square().mean().backward()
    grads = [p.grad for p in model.parameters()]
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def sharded(model, mesh):
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh):
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def statistics(model, x, **options):
    with hk.monitor(model, "0", "2", grads=True) as monitor:
        model(x).square().sum().backward()
        return monitor.read(**options).scalars()


def check_monitor(mesh, x, half):
    expected = statistics(build(mixin=False), x)
    ddp = build(mixin=False)
    wrapper = nn.parallel.DistributedDataParallel(ddp)
    with hk.monitor(ddp, "0", "2", grads=True) as monitor:
        wrapper(half).square().sum().backward()
        with_ddp = monitor.read(all_ranks=True).scalars()
    for joined in with_ddp, statistics(sharded(build(mixin=False), mesh), half, all_ranks=True):
        assert joined.keys() == expected.keys()
        keys = [key for key in expected if not key.endswith("calls")]
        assert len(keys) >= 20
        assert_close([joined[k] for k in keys], [expected[k] for k in keys], rtol=1e-4, atol=1e-4)


def check_fsdp1(mixin, half, expected):
    model = FullyShardedDataParallel(
        build(mixin), use_orig_params=True, device_id=torch.device("cpu")
    )
    assert [*hk.select(model, "*").values()] == [*model.module]
    model(half).square().mean().backward()
    shards = [None, None]
    mine = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    distributed.all_gather_object(shards, torch.cat(mine))
    whole = torch.cat([grad.flatten() for grad in expected])
    assert_close(torch.cat(shards), whole, rtol=1e-4, atol=1e-4)


def losses(mesh, x, stop):
    """Of three steps. With `stop`, a pass is cut short inside a block before each update."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(2)]
    model, seen = nn.Sequential(*blocks), []
    for module in *blocks, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        seen.append(model(x).square().mean())
        seen[-1].backward()
        if stop:
            with torch.no_grad(), hk.capture(model, "1.0", stop=stop) as acts:
                model(x)
            assert acts["1.0"].shape == x.shape
        optimizer.step()
    return seen


def main(rank, folder):
    mesh, x = init_device_mesh("cpu", (2,)), torch.arange(16.0).view(4, 4) / 16
    for mixin in True, False:
        expected, half = gradients(build(mixin), x), x.chunk(2)[rank]
        ddp = nn.parallel.DistributedDataParallel(build(mixin))
        assert_close(gradients(ddp, half), expected, rtol=1e-4, atol=1e-4)
        assert_close(gradients(sharded(build(mixin), mesh), half), expected, rtol=1e-4, atol=1e-4)
        assert_close(gradients(split(build(mixin), mesh), x), expected, rtol=1e-4, atol=1e-4)
        check_fsdp1(mixin, half, expected)
    check_monitor(mesh, x, half)
    for stop in True, "forward":
        assert_close(losses(mesh, half, stop), losses(mesh, half, stop=False), rtol=0, atol=0)

    model, kinds = sharded(build(mixin=True), mesh), []
    for prepend in True, False:
        model[0].register_forward_hook(lambda m, *_: kinds.append(type(m.weight)), prepend=prepend)
    model(x)
    assert kinds == [nn.Parameter, DTensor]

    whole, model = build(mixin=False), split(build(mixin=False), mesh)
    with hk.capture(whole, "0", grads=True) as plain:
        gradients(whole, x)
    with (
        hk.capture(model, "0", grads=True) as acts,
        hk.capture(model, "0", to=folder / "acts"),
        hk.capture(model, "0", keep=DTensor.full_tensor) as gathered,
        hk.find_nans(model),
    ):
        gradients(model, x)
    assert_close(acts["0"].full_tensor(), plain["0"])
    assert_close(acts.grads["0"].full_tensor(), plain.grads["0"])
    assert_close(gathered["0"], plain["0"])
    assert acts.summary()[0].shape == (4, 8)
    assert_close(hk.load(folder / "acts")["0"], plain["0"].chunk(2, dim=1)[rank])
    torch.save(plain["0"], folder / f"expected-{rank}.pt")


if __name__ == "__main__":
    warnings.simplefilter("error", hk.HookWarning)
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    main(rank, folder)
    distributed.barrier()
    distributed.destroy_process_group()
