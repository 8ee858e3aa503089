"""What a capture holds is its own, in memory and on disk, whatever kind of value it is."""

import errno
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close
from torch.utils.data import DataLoader

import hookkit as hk
from hookkit.tools._storage import writer
from tests.helpers import ROOT, listed
from tests.tools.test_tables import captured

needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "acts"


@pytest.fixture(params=["memory", "disk"])
def to(request, folder):
    return folder if request.param == "disk" else None


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


# --- Arrays, and what cannot be kept ----------------------------------------------------------


def test_an_array_from_keep_is_the_value_at_the_call(to):
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    with hk.capture(model, "0", keep=lambda t: t.numpy(), to=to) as acts:
        model(torch.tensor([-1.0, 2.0]))
    assert (type(acts["0"]), acts["0"].tolist()) == (np.ndarray, [-1, 2])
    assert acts.summary()[0].min == -1
    hk.compare(acts, captured(torch.tensor([-1.0, 2.0]), name="0")).assert_close()


def test_arrays_and_numbers_in_a_value(to):
    grid = np.arange(6.0).reshape(2, 3)
    values = [
        *(grid, grid.T, grid[::-1, ::2], grid[:0], np.array(3), np.broadcast_to(grid, (2, 2, 3))),
        *(grid > 1, grid.astype(">i2"), grid * 1j, np.array(["a", "bc"]), grid.astype("M8[s]")),
        *(np.float32(0.1), np.float64("inf"), np.uint8(7), np.True_, np.str_(""), np.complex64(1j)),
    ]
    expected = pickle.loads(pickle.dumps(values, protocol=5))
    acts = captured(values, to=to)
    grid += 100
    for got, want in zip((hk.load(to) if to else acts)["m"], expected, strict=True):
        assert type(got) is type(want)
        np.testing.assert_array_equal(got, want, strict=True)


def test_an_array_inside_another_object_is_copied():
    x = torch.ones(1)
    acts = captured(x, keep=lambda t: SimpleNamespace(data=t.numpy()))
    x += 1
    assert acts["m"].data.tolist() == [1]


def test_what_cannot_be_kept(to):
    with pytest.raises(hk.UsageError, match=r"a SimpleNamespace for 'output\.1' of 'm'"):
        captured(torch.ones(1), keep=lambda t: (t, SimpleNamespace(t=t)), to=to)
    acts = captured([SimpleNamespace(t=torch.ones(1))], keep=torch.neg, to=to)
    assert repr(acts["m"]) == "[<SimpleNamespace, not captured>]"


@pytest.mark.parametrize(
    "value", [object(), np.array([{}]), np.ma.masked_less([1, 2], 2), np.zeros(1, "i4,f4")]
)
def test_what_cannot_be_stored(folder, value):
    with pytest.raises(hk.UsageError, match="cannot be stored"):
        captured(torch.ones(1), keep=lambda t: value, to=folder)
    assert not folder.exists()
    assert repr(captured(value, to=folder)["m"]) == f"<{type(value).__name__}, not captured>"


def test_keep_may_keep_nothing(to):
    module = nn.Identity()
    with hk.capture(module, keep=lambda t, at: t if at.call else None, grads=True, to=to) as acts:
        for _ in range(2):
            module(torch.ones(1, requires_grad=True)).backward()
    assert listed(acts.calls("")) == listed(acts.grads.calls("")) == [None, [1]]
    assert [row.call for row in acts.summary()] == [1, 1]


@dataclass
class Halves:
    y: torch.Tensor

    def __post_init__(self):
        self.width, self.half, self.same = self.y.shape[-1], self.y / 2, self.y


@pytest.mark.parametrize("compiled", [False, True])
def test_attributes_from_post_init(make, compiled):
    inner = make(lambda x: Halves(2 * x))

    def step(x):
        return inner(x).half.add_(10)

    torch.compiler.reset()
    with hk.capture(inner) as acts:
        (torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step)(
            torch.ones(3)
        )
    assert listed(vars(acts[""])) == {"y": [2] * 3, "width": 3, "half": [1] * 3, "same": [2] * 3}


def test_version_3_still_opens():
    value = hk.load(ROOT / "tests/fixtures/capture-v3")[""]
    assert (value["array"].tolist(), value["tensor"].tolist()) == ([3, 6], [3, 6])
    assert (value["top"], value["top"].dtype, value["none"]) == (6, np.float32, None)


# --- torch.func and other modes ---------------------------------------------------------------


def test_values_under_vmap(to):
    layer, x = nn.Tanh(), torch.randn(2, 3, 4)
    with hk.capture(layer, to=to) as acts:
        outputs = [vmap(layer, in_dims=1)(x), vmap(vmap(layer, in_dims=1), in_dims=1)(x)]
    assert_close([*acts.calls("")], outputs)
    assert_close([*pickle.loads(pickle.dumps(acts)).calls("")], outputs)


def test_a_transformed_function_reads_its_own_capture():
    layer, x = nn.Tanh(), torch.randn(2, 3)

    def feature_loss(row):
        with hk.capture(layer, detach=False) as acts:
            layer(row)
        return acts[""].sum()

    assert_close(vmap(grad(feature_loss))(x), 1 - x.tanh() ** 2)


def test_gradients_under_torch_func(to):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(5, 3)
    weight = model[1].weight.detach()
    with hk.capture(model, "0", grads=True, to=to) as acts:
        grad(lambda row: model(row).sum())(x[0])
        jacrev(model)(x[0])
        vmap(grad(lambda row: model(row).sum()))(x)
    assert_close([*acts.calls("0")], [model[0](x[0]), model[0](x[0]), model[0](x)])
    assert_close([*acts.grads.calls("0")], [weight.sum(0), weight, weight.sum(0).expand(5, 4)])


def test_batched_gradients_are_withheld(to):
    layer, x = nn.Tanh(), torch.ones(2, requires_grad=True)
    with hk.capture(layer, grads=True, to=to) as acts:
        [rows] = torch.autograd.grad(layer(x), x, torch.eye(2), is_grads_batched=True)
    assert_close(rows, torch.diag(1 - x.tanh() ** 2))
    with pytest.raises(hk.HookError, match="jacrev"):
        acts.grads[""]


def test_inference_mode_and_then_no_grad(folder):
    module = nn.Identity()
    with hk.capture(module, to=folder):
        for number, mode in enumerate([torch.inference_mode, torch.no_grad, torch.enable_grad]):
            with mode():
                module(torch.tensor(number))
    assert listed(hk.load(folder).calls("")) == [0, 1, 2]


def test_a_wrapper_is_seen_through():
    blocks = [nn.ModuleDict({"up": nn.Identity()}) for _ in range(2)]
    model = nn.Sequential(checkpoint_wrapper(blocks[0]), blocks[1])
    assert [*hk.select(model, "*.up").values()] == [block["up"] for block in blocks]
    assert [*hk.select(model, "0.*").values()] == [blocks[0]["up"]]
    with hk.capture(model, "0.up") as acts:
        blocks[0]["up"](7)
    assert acts["0.up"] == 7


# --- Resuming ---------------------------------------------------------------------------------


def harvest(folder, x, width=2, **options):
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh()).to(x.dtype)
    with hk.capture(model, "*", to=folder, resume=True, **options):
        model(x)


@pytest.mark.parametrize("shard_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 3}, r"parameter 0 is \[2, 2\], and not \[3, 2\]"),
        ({"x": torch.ones(1, 2).double()}, "float32 .* now gives a float64"),
        ({"x": torch.ones(1, 1, 2)}, "rank 2 at 'output', and now gives .* rank 3"),
        ({"keep": lambda t, at: t.numpy() if at.module == "1" else t}, "'1' gave .* array"),
    ],
)
def test_resuming_with_something_else(folder, monkeypatch, shard_bytes, options, message):
    monkeypatch.setattr(writer, "SHARD_BYTES", shard_bytes)
    harvest(folder, torch.ones(1, 2))
    before = contents(folder)
    with pytest.raises(hk.HookError, match=message):
        harvest(folder, **{"x": torch.ones(1, 2)} | options)
    assert contents(folder) == before
    harvest(folder, torch.ones(5, 2))
    assert [len(value) for value in hk.load(folder).calls("1")] == [1, 5]


def test_version_2_is_resumed(folder):
    shutil.copytree(ROOT / "tests/fixtures/capture-v2", folder)
    model = nn.Sequential(nn.Identity())
    at = {"": "input.input", "0": ["output"]}
    with hk.capture(model, at=at, grads=True, to=folder, resume=True):
        model(torch.tensor([7.0, 8.0], requires_grad=True)).sum().backward()
    assert listed(hk.load(folder).calls("")) == [[1, 2], [5, 6], [7, 8]]


# --- File systems and processes ---------------------------------------------------------------


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, "not here")

    return fail


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("os.chmod", errno.EPERM),
        ("os.fsync", errno.EINVAL),
        *[("fcntl.flock", number) for number in (errno.ENOSYS, errno.ENOLCK, 524)],
    ],
)
def test_a_file_system_that_cannot_do_everything(folder, monkeypatch, name, number):
    monkeypatch.setattr(name, failing(number))
    captured(torch.ones(1), to=folder)
    assert hk.load(folder)["m"].tolist() == [1]
    assert sorted(contents(folder)) == ["manifest.json", "shard-000000.safetensors"]


def test_a_file_is_synced_before_it_is_renamed(folder, monkeypatch):
    synced, renamed, replace = set(), [], Path.replace

    def rename(source, target):
        renamed.append((target.name, (source.stat().st_ino, source.stat().st_size) in synced))
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd)[1:7:5]))
    monkeypatch.setattr(Path, "replace", rename)
    captured(torch.ones(1), to=folder)
    assert {*renamed} == {("manifest.json", True), ("shard-000000.safetensors", True)}


@needs_fork
@pytest.mark.filterwarnings("ignore:.*(DataLoader will create|use of fork)")
def test_a_forked_worker_calls_the_model(folder, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    module = nn.Identity()
    loader = DataLoader(
        range(6),
        collate_fn=lambda batch: module(torch.tensor(batch) + 100) - 100,
        num_workers=1,
        multiprocessing_context="fork",
    )
    with hk.capture(module, to=folder):
        for batch in loader:
            module(batch)
        with pytest.raises(hk.HookError, match="is in use"):
            hk.capture(module, to=folder, resume=True).__enter__()
    assert listed(hk.load(folder).calls("")) == [[n] for n in range(6)]


FORKS_AND_DIES = """
import os, sys, torch, hookkit as hk
with hk.capture(torch.nn.Identity(), to=sys.argv[1]):
    if os.fork() == 0:
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""


@needs_fork
def test_a_forked_worker_does_not_keep_the_lock(folder):
    command, pipe = [sys.executable, "-c", FORKS_AND_DIES, folder], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as parent:
        parent.stdout.readline()
        parent.wait()  # its child lives until the pipe is closed
        module = nn.Identity()
        with hk.capture(module, to=folder, resume=True):
            module(3)
    assert hk.load(folder)[""] == 3
