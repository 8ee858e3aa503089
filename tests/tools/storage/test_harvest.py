"""Captures on disk that are resumed, read by workers, or not what they seem."""

import json
import os
import pickle
import random
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader

import hookkit as hk
from hookkit.tools._storage import writer
from tests.helpers import ROOT, leaf, listed
from tests.tools.storage import harvester


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "acts"


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 64)


def write(folder, *numbers, **options):
    module = nn.Identity()
    with hk.capture(module, to=folder, **options) as acts:
        for number in numbers:
            module(torch.full((4,), float(number)))
    return acts


def firsts(acts):
    return [value[0].item() for value in acts.calls("")]


def shard(folder, number):
    return folder / f"shard-{number:06}.safetensors"


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def copy_of_version_1(folder):
    return shutil.copytree(ROOT / "tests/fixtures/capture-v1", folder)


def run_and_kill(folder, ranks, steps):
    """Start writers, and kill each from outside once it says that it has taken so many steps."""

    def one(rank, steps):
        command = [
            sys.executable,
            "-m",
            "tests.tools.storage.harvester",
            folder,
            str(rank),
            str(ranks),
            store,
        ]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
            for count, _ in enumerate(process.stdout):
                if count == steps:
                    process.kill()
        return process.returncode

    store = folder.with_name(f"store-{random.random()}")
    with ThreadPoolExecutor(ranks) as pool:
        return [*pool.map(one, range(ranks), steps)]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_writer_that_is_killed_and_resumed_gives_what_one_run_does(folder, ranks):
    moments = random.Random(ranks)
    for _ in range(3):
        assert all(run_and_kill(folder, ranks, [moments.randrange(10, 60) for _ in range(ranks)]))
    assert not any(run_and_kill(folder, ranks, [None] * ranks))
    for rank in range(ranks):
        model = harvester.build()
        with hk.capture(model, at=harvester.AT) as expected:
            for step in range(harvester.STEPS):
                model(harvester.batch(step, rank))
        acts = hk.load(folder, rank=rank if ranks > 1 else None)
        assert_close(
            {name: acts.calls(name) for name in acts},
            {name: expected.calls(name) for name in expected},
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("was_resumable", [False, True])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_resuming_drops_an_unfinished_call_of_the_model(make, folder, was_resumable, error):
    def fussy(x):
        if x == 6 and failing:
            raise error
        return x

    model, failing = nn.Sequential(make(), make(fussy)), True
    with pytest.raises(error), hk.capture(model, "*", to=folder, resume=was_resumable):
        [model(torch.tensor(n)) for n in range(4)]
    failing = False
    with hk.capture(
        model, "*", to=folder, resume=True, keep=lambda t, place: (place.call, t)[1]
    ) as acts:
        assert [len(acts.calls(name)) for name in "01"] == [2, 2]
        [model(torch.tensor(n)) for n in range(2, 4)]
    assert [listed(hk.load(folder).calls(name)) for name in "01"] == [[0, 3, 6, 9]] * 2


def test_a_call_without_its_backward_pass_is_unfinished(make, folder):
    module = make()
    with pytest.raises(ZeroDivisionError), hk.capture(module, to=folder, grads=True):
        module(leaf(1.0)).backward()
        module(leaf(2.0))
        1 / 0  # noqa: B018
    with hk.capture(module, to=folder, grads=True, resume=True) as acts:
        assert listed([acts.calls(""), acts.grads.calls("")]) == [[[3]], [[1]]]


def test_resuming_starts_a_capture_and_adds_to_a_complete_one(folder):
    module = nn.Identity()
    with hk.capture(module, to=folder, resume=True) as acts:
        assert acts.calls("") == []
        module(torch.ones(1))
    old = hk.load(folder)
    write(folder, 2, 3, resume=True)
    assert (firsts(hk.load(folder)), firsts(old)) == ([1, 2, 3], [1])


@pytest.mark.parametrize("options", [{"at": "input"}, {"at": ["output"]}, {"grads": True}])
def test_resuming_with_other_paths_is_refused(folder, options):
    write(folder, 1)
    with pytest.raises(hk.HookError, match="Cannot resume"):
        write(folder, 2, resume=True, **options)
    with pytest.raises(hk.HookError, match="Cannot resume"):
        hk.capture(nn.Sequential(nn.Identity()), "0", to=folder, resume=True)
    assert firsts(hk.load(folder)) == [1]


def test_version_1_is_not_resumed(folder):
    with pytest.raises(hk.HookError, match=r"version 1.*still loads"):
        write(copy_of_version_1(folder), 1, resume=True)


def test_a_second_writer_is_refused(folder):
    module = nn.Identity()
    with hk.capture(module, to=folder, resume=True):
        module(torch.ones(1))
        with pytest.raises(hk.HookError, match="is in use"):
            write(folder, 2, resume=True)
    assert firsts(hk.load(folder)) == [1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(DataLoader will create|use of fork)")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(folder, start):
    if start not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {start}")
    write(folder, *range(50))
    calls = hk.load(folder).calls("")
    assert len(pickle.dumps(calls)) < 400
    loader = DataLoader(
        calls, batch_size=8, shuffle=True, num_workers=2, multiprocessing_context=start
    )
    seen = [number for batch in loader for number in batch[:, 0].tolist()]
    assert sorted(seen) == [*range(50)] != seen


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_no_file_stays_open(folder):
    write(folder, *range(100))
    before = len(os.listdir("/proc/self/fd"))
    values = [*hk.load(folder).calls("")]
    assert (len(values), len(os.listdir("/proc/self/fd"))) == (100, before)


def test_the_calls_are_a_list(folder):
    module = nn.Identity()
    with hk.capture(module, to=folder) as acts:
        [module(n) for n in (3, 1, 2)]
    calls = acts.calls("")
    assert (calls, calls[-1], calls[1:], [0] + calls + [4], [*reversed(calls)]) == (  # noqa: RUF005
        [3, 1, 2],
        2,
        [1, 2],
        [0, 3, 1, 2, 4],
        [2, 1, 3],
    )
    assert (isinstance(calls, list), 1 in calls, calls.index(2), json.dumps(calls)) == (
        True,
        True,
        2,
        "[3, 1, 2]",
    )
    calls.sort()
    assert (calls.pop(), calls, acts.calls("")) == (3, [1, 2], [3, 1, 2])
    assert torch.stack(write(folder.with_name("more"), 1, 2).calls(""), dim=1)[0].tolist() == [1, 2]


@pytest.mark.parametrize("opened", ["loaded", "written", "pickled", "version 1"])
def test_a_folder_that_was_captured_again(folder, opened):
    if opened == "version 1":
        old = hk.load(copy_of_version_1(folder))
    else:
        written = write(folder, 0)
        old = written if opened == "written" else hk.load(folder)
    stored = pickle.dumps(old)
    shutil.rmtree(folder)
    write(folder, 100)
    with pytest.raises(hk.HookError, match="captured again"):
        [*(pickle.loads(stored) if opened == "pickled" else old).calls(next(iter(old)))]


def swap(folder):
    shard(folder, 0).rename(folder / "aside")
    shard(folder, 1).rename(shard(folder, 0))
    (folder / "aside").rename(shard(folder, 1))


def from_another(folder):
    write(folder.with_name("other"), *range(8))
    shutil.copy(shard(folder.with_name("other"), 1), shard(folder, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap, "shard-000000.* holds shard 1"),
        (lambda f: shutil.copy(shard(f, 0), shard(f, 1)), "shard-000001.* holds shard 0"),
        (from_another, "shard-000001.* another capture"),
        (lambda f: edit_manifest(f, shards=-1), "'shards' is -1"),
        (lambda f: edit_manifest(f, shards=1), "counts 1 shards"),
        (lambda f: edit_manifest(f, at="input"), "manifest was edited"),
        (lambda f: edit_manifest(f, at={}), "not a capture"),
    ],
)
def test_files_that_do_not_go_together(folder, damage, message):
    write(folder, *range(8))
    damage(folder)
    with pytest.raises(hk.HookError, match=message):
        hk.load(folder)


def test_an_edited_path_in_version_1(folder):
    edit_manifest(copy_of_version_1(folder), at="input")
    with pytest.raises(hk.HookError, match=r"at='input', but the shards hold \['output'\]"):
        hk.load(folder)


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.filterwarnings("ignore:.*is incomplete")
def test_what_editors_and_file_managers_do(folder, complete):
    write(folder, *range(8))
    edit_manifest(folder, complete=complete)
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig")
    shutil.copy(shard(folder, 0), folder / "shard-000000 (1).safetensors")
    assert firsts(hk.load(folder)) == [*range(8)]


def test_each_read_gives_the_stored_values(folder):
    write(folder, 5)
    acts = hk.load(folder)
    acts[""].zero_()
    assert firsts(acts) == [5]


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_file_modes_follow_the_umask(folder):
    before = os.umask(0o022)
    try:
        write(folder, 1)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o644}


def test_much_text(folder):
    module = nn.Identity()
    with hk.capture(module, to=folder):
        for number in range(9000):
            module(f"{number:12000}")
    assert int(hk.load(folder).calls("")[-1]) == 8999


@pytest.mark.parametrize("dtype", [torch.bits8, torch.uint4])
def test_a_dtype_that_cannot_be_stored(folder, dtype):
    module = nn.Identity()
    with hk.capture(module, to=folder):
        module(torch.ones(1))
        with pytest.raises(hk.HookError, match=rf"'output' of '\(root\)' has dtype {dtype}"):
            module(torch.empty(2, dtype=dtype))
        module(torch.zeros(1, dtype=torch.float8_e4m3fn))
    assert firsts(hk.load(folder)) == [1, 0]


def test_a_mistyped_path_leaves_the_folder_free(make, folder):
    model = nn.Sequential(make(), make())
    with pytest.raises(hk.HookError, match="has nothing at"):
        with hk.capture(model, at={"0": "output", "1": "output.0"}, to=folder):
            model(torch.ones(100))
    assert not folder.exists()
    assert firsts(write(folder, 1)) == [1]


def test_the_gradient_of_a_packed_sequence(make, folder):
    module = make(lambda x: pack_sequence([3 * x, x[:1]]))
    with hk.capture(module, grads=True, to=folder):
        module(leaf()).data.sum().backward()
    packed = nn.utils.rnn.PackedSequence(*hk.load(folder).grads[""])
    assert listed(pad_packed_sequence(packed)[0]) == [[1, 1], [1, 0]]


def test_version_2_still_opens():
    """It was interrupted in its second call of the model, and resumed."""
    acts = hk.load(ROOT / "tests/fixtures/capture-v2")
    assert listed(acts.calls("")) == [[1, 2], [5, 6]]
    assert listed(acts.calls("2")) == [
        {"output": [3, 6]},
        {"output": [9, 18]},
        {"output": [15, 18]},
        {"output": [45, 54]},
    ]
    assert listed(acts.grads.calls("")) == [[9, 9]] * 2
