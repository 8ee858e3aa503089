"""One worker device, two, and a mix with the CPU. `test_on_workers.py` runs this file."""

import threading
import time
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import parallel_apply, replicate
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from hookkit._torch import versions
from tests.devices import backend
from tests.helpers import Log, grad_times_ten, listed, times_ten

FIRST, SECOND = backend.DEVICES
PLACES = {"one": (FIRST, FIRST), "two": (FIRST, SECOND), "mixed": ("cpu", SECOND)}
places = pytest.mark.parametrize("devices", PLACES.values(), ids=PLACES)


def same(a, b):
    assert_close(a, b, check_device=False)


def test_backward_runs_on_a_thread_for_each_device():
    threads = set()
    for device in "cpu", FIRST, SECOND:
        y = torch.ones(1, device=device, requires_grad=True) * 2
        y.register_hook(lambda grad: threads.add(threading.get_ident()))
        y.backward()
    assert len(threads) == 3


class Towers(nn.Module):
    def __init__(self, devices, run=lambda tower, x: tower(x)):
        super().__init__()
        torch.manual_seed(0)
        towers = [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in devices]
        self.towers = nn.ModuleList(t.to(d) for t, d in zip(towers, devices, strict=True))
        self.devices, self.run = devices, run

    def forward(self, x):
        pairs = zip(self.towers, self.devices, strict=True)
        return sum(self.run(tower, x.to(device)).cpu() for tower, device in pairs)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [weight.grad for weight in model.parameters()]


def slowly(y):
    time.sleep(0.001)  # lets the other device's thread in
    return 2 * y


@places
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_patch_is_repeated_on_both_towers_after_the_block(devices, reentrant):
    plain, x = Towers(["cpu"] * 2), torch.ones(3, requires_grad=True)
    for tower in plain.towers:
        tower[0].register_forward_hook(lambda m, args, y: 2 * y)
    expected = gradients(plain, plain(x).square().sum())
    model = Towers(devices, partial(checkpoint, use_reentrant=reentrant))
    for _ in range(20):
        with hk.patch(model, "towers.*.0", slowly):
            loss = model(x).square().sum()
        same(gradients(model, loss), expected)
        assert not hk.list_hooks(model)


@places
@pytest.mark.parametrize("reentrant", [False, True])
def test_local_covers_backward_and_recomputation(devices, reentrant):
    model, x = (
        Towers(devices, partial(checkpoint, use_reentrant=reentrant)),
        torch.ones(3, requires_grad=True),
    )
    plain = Towers(["cpu"] * 2)
    untouched, outside = gradients(plain, plain(x).square().sum()), model(x).square().sum()
    plain.towers[1][0].register_forward_hook(lambda m, args, y: 2 * y)
    plain.towers[1][1].register_full_backward_pre_hook(lambda m, grads: (10 * grads[0],))
    with hk.local():
        hk.register_forward_hook(model.towers[1][0], lambda m, args, y: 2 * y)
        hk.register_grad_hook(model.towers[1][1], grad_times_ten)
        same(gradients(model, model(x).square().sum()), gradients(plain, plain(x).square().sum()))
        same(gradients(model, outside), untouched)


@pytest.mark.parametrize("device", ["cpu", FIRST])
@pytest.mark.parametrize("with_loss", [False, True])
def test_an_edit_in_a_second_order_pass(make, device, with_loss):
    for _ in range(500):
        torch.ones(
            1, requires_grad=True
        ) * 1  # this thread's node numbers run ahead of the worker's
    module = make(lambda x, y: x * x * 2 + y)
    make.backward(module, lambda m, a, k, o: hk.map_leaves(lambda g: g.clamp(-0.5, 0.5), (a, k)))
    x, y = (torch.tensor(0.1, device=device, requires_grad=True) for _ in range(2))
    output = module(x, y)
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    (slope.square() + output if with_loss else slope.square()).backward()
    assert (x.grad.item(), y.grad if y.grad is None else y.grad.item()) == (
        0.5,
        0.5 if with_loss else None,
    )


@pytest.mark.parametrize("with_loss", [False, True])
def test_weights_are_ready_in_a_second_order_pass(make, with_loss):
    def run(device):
        for _ in range(2000):
            torch.ones(1, requires_grad=True) * 1
        torch.manual_seed(0)
        layers = make.like(nn.Linear, 3, 3), make.like(nn.Tanh), make.like(nn.Linear, 3, 1)
        model, seen = make.like(nn.Sequential, *layers).to(device), []
        for name, module in model.named_modules():
            note = lambda m, a, k, o, name=name: seen.append(  # noqa: E731
                (name, [p.grad is not None for p in m.parameters()])
            )
            make.backward(module, note)
        x = torch.ones(2, 3, device=device, requires_grad=True)
        y = model(x).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        seen.clear()
        (slope.square().sum() + y if with_loss else slope.square().sum()).backward()
        return seen

    assert run(FIRST) == run("cpu")


def test_weights_on_another_device_are_ready_or_the_user_is_told(make):
    class Offloaded(make.base):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))

        def forward(self, x):
            slow = self.weight * 1
            slow.register_hook(lambda grad: time.sleep(0.05))
            return x * slow.to(x.device)

    module, ready = Offloaded(), []
    make.backward(module, lambda m, gi, go: ready.append(m.weight.grad is not None))
    with pytest.warns(hk.HookWarning, match="Offloaded ran before its weights on another device"):
        module(torch.ones(3, device=FIRST, requires_grad=True)).sum().backward()
    assert ready == [False]


@places
def test_find_nans_blames_the_tower(devices):
    class Root(nn.Module):
        def forward(self, x):
            return (0 * x).sqrt()

    model = Towers(devices)
    model.towers[1][1] = Root()
    for _ in range(20):
        with pytest.raises(hk.NonFiniteError) as caught, hk.find_nans(model):
            model(torch.ones(3, requires_grad=True)).sum().backward()
        assert (caught.value.module, caught.value.phase) == ("towers.1.1", "backward")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.skip, self.relu = nn.Linear(3, 3), nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        identity = self.skip(x)
        out = self.linear(x)
        out += identity
        return self.relu(out)


@places
def test_a_residual_write_at_every_step(devices):
    """Each pass reads the graph's roots from the frames of the thread that started it."""
    model = nn.Sequential(Residual().to(devices[0]), Residual().to(devices[1]))
    model[1].register_forward_pre_hook(lambda m, args: args[0].to(devices[1]))
    seen = {}
    for name, module in model.named_modules():
        hk.register_grad_hook(module, lambda m, path, grad, name=name: seen.update({name: grad}))
    for step in range(10):
        x = torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(step)).to(devices[0])
        first = nn.functional.linear(x, *model[0].linear.parameters())
        middle = (first + x).relu().to(devices[1])
        second = nn.functional.linear(middle, *model[1].linear.parameters())
        expected = torch.autograd.grad(
            (second + middle).relu().square().sum(), (first, second, middle)
        )
        model(x).square().sum().backward()
        same([seen["0.linear"], seen["1.linear"], seen["0.relu"]], list(expected))


def test_a_refusal_on_a_worker_reaches_the_caller(make):
    module = make(lambda x: x)
    make.grad(module, Log().grad)
    h = 3 * torch.ones(2, device=FIRST, requires_grad=True)
    with pytest.raises(hk.HookError, match="shares memory"):
        (5 * h + module(h).mul_(2)).sum().backward()


def test_a_monitor_reads_nothing_back_before_it_is_asked():
    model, x = Towers([FIRST, SECOND]).towers[0], torch.ones(4, 3, device=FIRST)
    monitor, before = hk.monitor(model, "*", grads=True), backend.reads()
    for _ in range(100):
        model(x).square().sum().backward()
    assert backend.reads() == before
    rows = monitor.read()
    assert backend.reads() == before + 1
    assert (len(rows), rows[0].calls) == (6, 100)
    assert rows[0].mean == pytest.approx(model[0](x).mean().item())


def test_no_option_of_a_monitor_reads_back():
    model, x = nn.Linear(3, 2).to(FIRST), torch.ones(4, 3, device=FIRST)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("worker")
    options = {"keep": torch.abs, "by": -1, "optimizer": optimizer, "scaler": scaler}
    with hk.monitor(model, grads=True, **options) as monitor:
        before = backend.reads()
        for _ in range(70):
            optimizer.zero_grad()
            scaler.scale(model(x).sum()).backward()
            optimizer.step()  # the scaler's own `step` would read
        assert backend.reads() == before
    scalars = monitor.read().scalars()
    assert backend.reads() == before + 1
    assert scalars["(root)/output/backward/mean/1"] == 1
    assert scalars["(root)/params.bias/update/mean"] == pytest.approx(-2 * 2**16)


def test_find_nans_reads_twice_a_step():
    layers = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU()) for _ in range(12)]
    model = nn.Sequential(*layers).to(FIRST)
    with hk.find_nans(model):
        before = backend.reads()
        model(torch.ones(2, 4, device=FIRST)).sum().backward()
        assert backend.reads() == before + 2


# --- torch's real replicate and parallel_apply ------------------------------------------------


class Replicated(nn.Module):
    """The first half of a batch is the slower."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Identity(), nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.last.weight, 2)

    def forward(self, x=None):
        if x is None:
            return self.last.weight * 1
        time.sleep(0.02 * (x.device.index == 0))
        return self.last(self.first(self.first(x)))


def by_hookkit(net, x):
    return hk.DataParallel(net, [0, 1])(x)


def by_torch(net, x):
    pieces = [
        (piece.to(device),) for piece, device in zip(x.chunk(2), backend.DEVICES, strict=True)
    ]
    return torch.cat([y.to(FIRST) for y in parallel_apply(replicate(net, [0, 1]), pieces)])


either = pytest.mark.parametrize("run", [by_hookkit, by_torch])


@pytest.fixture
def net():
    if versions.RUNNING < (2, 13):
        pytest.skip("an older parallel_apply works only on CUDA")
    return Replicated().to(FIRST)


def column(*values):
    return torch.tensor(values)[:, None].requires_grad_()


@either
def test_replicas_are_numbered_in_the_order_of_the_batch(net, run):
    with (
        hk.capture(net, "first", "last", grads=True) as acts,
        hk.patch(net, "last", torch.neg, calls=[0]),
    ):
        y = run(net, column(1.0, 3.0))
        (y * torch.tensor([[5.0], [7.0]], device=FIRST)).sum().backward()
    assert listed(y) == [[-2], [6]]
    assert [value.item() for value in acts.calls("first")] == [1, 3, 1, 3]
    assert [grad.item() for grad in acts.grads.calls("last")] == [5, 7]


@either
def test_hooks_of_every_kind_on_replicas(net, run):
    x = column(1.0, 3.0)
    hk.register_backward_hook(net.last, times_ten)
    hk.register_around_hook(net.last, lambda module, forward, x: forward(x + 1))
    y = run(net, x)
    y.sum().backward()
    assert listed([y, x.grad, net.last.weight.grad]) == [[[4], [8]], [[20], [20]], [[6]]]


@either
def test_stop_in_replicas(net, run):
    with hk.capture(net, "first", stop=True) as acts:
        run(net, column(1.0, 3.0))
        pytest.fail("the block went on")
    assert [value.item() for value in acts.calls("first")] == [1, 3]


def test_stop_forward_around_replicas(net, tmp_path):
    model = hk.DataParallel(net, [0, 1])
    with hk.capture(model, "module.first", stop="forward", to=tmp_path / "acts", resume=True):
        assert [model(column(n, n + 1)) for n in (1.0, 3.0)] == [None, None]
    assert [value.item() for value in hk.load(tmp_path / "acts").calls("module.first")] == [
        1,
        2,
        3,
        4,
    ]


@either
def test_find_nans_in_a_replica(net, run):
    with (
        pytest.raises(hk.NonFiniteError) as caught,
        hk.find_nans(net),
        hk.patch(net, "last", torch.log),
    ):
        run(net, column(1.0, -3.0))
    assert (caught.value.module, caught.value.path) == ("last", "output")


def test_a_call_with_no_arguments_runs_one_replica(net):
    assert (
        listed(hk.DataParallel(net, [0, 1])())
        == listed(nn.DataParallel(net, [0, 1]).module())
        == [[2]]
    )


def test_local_reaches_the_replicas_of_its_own_calls(net):
    model, others = hk.DataParallel(net, [0, 1]), []
    with warnings.catch_warnings(), hk.local():
        hk.register_forward_hook(net.last, lambda m, args, y: -y)
        thread = threading.Thread(target=lambda: others.append(model(column(1.0, 3.0))))
        thread.start()
        assert listed(model(column(1.0, 3.0))) == [[-2], [-6]]
        thread.join()
    assert listed(others) == [[[2], [6]]]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: {"in": t.numpy()}])
def test_a_copy_that_does_not_block_is_waited_for(on_disk, wrap, tmp_path):
    module, to = nn.Identity(), tmp_path / "acts" if on_disk else None
    with hk.capture(module, keep=lambda t: wrap(t.to("cpu", non_blocking=True)), to=to) as acts:
        module(torch.tensor([1.0, 2.0], device=SECOND))
    assert_close(acts[""], wrap(torch.tensor([1.0, 2.0])))
