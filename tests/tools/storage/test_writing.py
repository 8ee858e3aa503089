"""Writing on file systems that lack features, and beside forked processes."""

import errno
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hookkit as hk
from hookkit.tools._storage import writer
from tests.helpers import ROOT, listed
from tests.tools.helpers import captured, contents

needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)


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


@pytest.mark.slow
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
