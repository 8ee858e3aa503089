"""What each release could pickle opens, and what is pickled today has names that will last."""

import io
import pickle
import pickletools
import shutil
import zipfile

import pytest
import torch

import hookkit as hk
from hookkit import _stored
from tests.fixtures import write_pickles
from tests.fixtures.write_pickles import dumped, read
from tests.helpers import ROOT, run_python

FOLDERS = sorted((ROOT / "tests/fixtures").glob("pickles-*"))
PICKLES = {folder.name: torch.load(folder / "pickles.pt", weights_only=False) for folder in FOLDERS}


def opened(data, harvest=None):
    """`torch.load`, with `harvest` in place of the folder that a capture on disk was written to."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            return (lambda _, *rest: found(str(harvest), *rest)) if name == "reopen" else found

    module = type("module", (), {"Unpickler": Unpickler, "__name__": "pickle"})
    return torch.load(io.BytesIO(data), weights_only=False, pickle_module=module)


def names_in(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    [program] = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    names = [argument for op, argument, _ in pickletools.genops(program) if op.name == "GLOBAL"]
    return {tuple(name.split()) for name in names if name.startswith("hookkit")}


def holds(value, expected):
    """Whether all of `expected` is in `value`. A row may have gained a field since."""
    if isinstance(expected, dict):
        return all(holds(value[key], each) for key, each in expected.items())
    if isinstance(expected, list):
        return len(value) == len(expected) and all(map(holds, value, expected))
    return value == expected


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in PICKLES for name in PICKLES[release]]
)
def test_what_a_release_pickled_opens_whole(release, name, tmp_path):
    data, expected = PICKLES[release][name]
    if name == "harvest":
        shutil.copytree(ROOT / "tests/fixtures" / release / "harvest", tmp_path / "harvest")
    value = opened(data, tmp_path / "harvest")
    again = opened(dumped(value), tmp_path / "harvest")
    assert repr(value)
    assert holds(read(value), expected)
    assert holds(read(again), expected)


def test_every_former_name_opens_before_hookkit_is_imported():
    names = {
        name for each in PICKLES.values() for data, _ in each.values() for name in names_in(data)
    }
    names |= {("hookkit.tools._patch", "patch"), ("hookkit._callers", "local")}
    programs = [f"c{module}\n{name}\n.".encode() for module, name in sorted(names, reverse=True)]
    run_python("-c", f"import pickle; assert all(callable(pickle.loads(p)) for p in {programs})")
    assert len(names) > 40


@pytest.mark.filterwarnings("ignore")
def test_new_pickles_have_only_public_names_and_those_of_one_module(monkeypatch, tmp_path):
    monkeypatch.setattr(write_pickles, "HARVEST", tmp_path / "harvest")
    values = [recipe() for recipe in write_pickles.recipes().values()] + [hk.patch, hk.on_grad]
    names = {n for v in values for n in names_in(v if isinstance(v, bytes) else dumped(v))}
    allowed = {("hookkit", name) for name in hk.__all__}
    assert {("hookkit", "Capture"), ("hookkit._stored", "Watch")} < names
    assert names - allowed - {("hookkit._stored", name) for name in _stored.HOMES} == set()


def test_every_stored_name_and_every_error_has_a_lasting_name():
    things = [getattr(_stored, name) for name in _stored.HOMES] + [hk.HookError]
    for thing in things:
        things += thing.__subclasses__() if thing is hk.HookError else []
        assert thing.__module__ in ("hookkit", "hookkit._stored")
        assert pickle.loads(pickle.dumps(thing)) is thing


@pytest.mark.parametrize(
    "name",
    [
        "BlockRow",
        "ComparisonRow",
        "HookList",
        "HookRow",
        "PathList",
        "PathRow",
        "ReadingRow",
        "SummaryRow",
    ],
)
def test_a_class_that_became_public_opens_by_its_stored_name(name):
    assert pickle.loads(f"chookkit._stored\n{name}\n.".encode()) is getattr(hk, name)
    assert getattr(hk, name).__module__ == "hookkit"
