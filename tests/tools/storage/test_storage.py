import json
import math
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from hookkit.tools._storage import writer
from tests.helpers import ROOT, Out, State, leaf, listed, run_python
from tests.tools.helpers import captured

Point = namedtuple("Point", "x y")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "acts"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 40)


def test_same_as_in_memory(mlp, folder, small_shards):
    options = {"at": ["input", "output"], "grads": True}
    with hk.capture(mlp, **options) as memory, hk.capture(mlp, to=folder, **options) as disk:
        for _ in range(3):
            mlp(torch.randn(2, 3)).square().sum().backward()
        assert_close(disk.calls(""), memory.calls(""))
    for acts in disk, hk.load(folder):
        assert list(acts) == list(memory)
        for name in memory:
            assert_close(acts.calls(name), memory.calls(name), rtol=0, atol=0)
            assert_close(acts.grads.calls(name), memory.grads.calls(name), rtol=0, atol=0)
        assert acts.summary() == memory.summary()


def test_what_containers_come_back_as(folder):
    t = torch.ones(1)
    plain = [(t, t), {3: None, (1, "a"): -math.inf, "tensor": 2**70}, 1.5, True, "é", 1j, b"x"]
    captured([plain, Point(t, t.shape), Out(t), State([t], scale=7), torch.float32], to=folder)
    same, point, out, state, other = listed(hk.load(folder)["m"])
    assert repr(same) == repr(listed(plain))
    assert (point.x, point[1], type(point.y)) == ([1], (1,), torch.Size)
    assert (out, state) == ({"y": [1], "note": "note"}, [[1]])
    assert repr(other) == "<dtype, not captured>"


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
@pytest.mark.parametrize("shard_bytes", [1, 2**20])
def test_kinds_of_tensor(folder, monkeypatch, shard_bytes):
    monkeypatch.setattr(writer, "SHARD_BYTES", shard_bytes)
    t = torch.randn(3, 4)
    tensors = [
        *(t, t, t.T, t[1], t[0, 0], t[:0], t[:1].expand(5, 4), t.bfloat16(), t > 0, t.long()),
        *((t.double() * 1j).conj(), t.to_sparse(), t.to_sparse_csr()),
    ]
    captured([tensors, torch.nested.nested_tensor([t, t[:1]])], to=folder)
    loaded, ragged = hk.load(folder)["m"]
    assert_close(loaded, tensors, rtol=0, atol=0)
    assert_close(ragged.unbind(), (t, t[:1]))


def test_a_slice_is_saved_alone(folder):
    captured(torch.ones(1000, 100), keep=lambda t: t[0], to=folder)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1500


def test_names_are_not_paths(folder):
    captured(leaf(), name="/tmp/\\ x\0", to=folder)
    assert list(hk.load(folder)) == ["/tmp/\\ x\0"]
    assert sorted(f.name for f in folder.parent.rglob("*")) == [
        *("acts", "manifest.json", "shard-000000.safetensors"),
    ]


def test_an_existing_capture_is_refused(folder):
    captured(leaf(), to=folder)
    with pytest.raises(hk.HookError, match="already holds a capture"):
        captured(torch.zeros(1), to=folder)
    assert hk.load(folder)["m"].tolist() == [1, 2]


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file")
    model = nn.Identity()
    with pytest.raises(hk.HookError, match="Cannot start"), hk.capture(model, to=folder):
        pass
    assert not hk.list_hooks(model)


WRITER = """
import os, sys, torch, hookkit as hk
from hookkit.tools._storage import writer
writer.SHARD_BYTES = 4000
model = torch.nn.Identity()
with hk.capture(model, to=sys.argv[1]):
    for n in range(10):
        model(torch.full((400,), float(n)))
    {ending}
"""


def assert_is_a_prefix(folder):
    with pytest.warns(hk.HookWarning, match="incomplete"):
        values = [value[0].item() for value in hk.load(folder).calls("")]
    assert values == list(range(len(values)))
    assert len(values) >= 8


@pytest.mark.slow
def test_a_killed_writer(folder):
    program = WRITER.format(ending="os.kill(os.getpid(), 9)")
    assert subprocess.run([sys.executable, "-c", program, folder], cwd=ROOT).returncode
    assert_is_a_prefix(folder)


@pytest.mark.slow
def test_a_full_disk(folder):
    pytest.importorskip("resource")
    ending = """import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    try:
        model(torch.ones(5000))
    except hk.HookError as error:
        print(error)"""
    assert "3 finished shards still load" in run_python("-c", WRITER.format(ending=ending), folder)
    assert not list(folder.glob("*.partial"))
    assert_is_a_prefix(folder)


def test_an_exception_keeps_what_came_before(folder):
    model = nn.Identity()
    with pytest.raises(ZeroDivisionError), hk.capture(model, to=folder):
        [model(torch.tensor([n + 0 / (9 - n)])) for n in range(10)]
    assert_is_a_prefix(folder)


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def shard(folder):
    return folder / "shard-000000.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-1]), "shard-000000.*truncated"),
        (lambda f: shard(f).unlink(), "shard-000000.*missing"),
        (lambda f: edit_manifest(f, version=99), "format version 99.*Upgrade"),
        (lambda f: edit_manifest(f, format="other"), "acts is not a capture"),
        (lambda f: (f / "manifest.json").write_text("[1"), "acts is not a capture"),
        (shutil.rmtree, "acts is not a capture"),
    ],
)
def test_damage_is_named(folder, damage, message):
    captured(leaf(), to=folder)
    damage(folder)
    with pytest.raises(hk.HookError, match=message):
        hk.load(folder)


def test_version_1_still_opens():
    acts = hk.load(ROOT / "tests/fixtures/capture-v1")
    rest = {"pair": (1, math.inf), "none": None}
    assert listed(acts.calls("m")) == [{"y": [3, 6], **rest}, {"y": [9, 12], **rest}]
    assert listed([grads["y"] for grads in acts.grads.calls("m")]) == [[1, 1], [2, 2]]
