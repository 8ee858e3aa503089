"""`Capture.batches`, and harvests with an index."""

import pickle
import shutil
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hookkit as hk
from hookkit.tools._records import batches
from hookkit.tools._storage.reader import FolderRecords
from tests.helpers import ROOT


class Numbered(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = nn.Identity()

    def forward(self, input_ids, attention_mask=None):
        return self.twice(2.0 * input_ids[..., None].expand(-1, -1, 4))


def harvest(folder=None, calls=20, index=hk.tokens[:], **options):
    """Tokens are numbered from 1, and every third call is all padding."""
    model, count = Numbered(), 0
    at = {"": "input.input_ids", "twice": "output"}
    with hk.capture(model, at=at, index=index, to=folder, **options) as acts:
        for call in range(calls):
            mask = torch.arange(12).view(2, 6) < (7 + call % 4) * (call % 3 > 0)
            model(count + mask.flatten().cumsum(0).view(2, 6), mask)
            count += int(mask.sum())
    return acts, count


@pytest.fixture(params=["memory", "disk"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BUFFER_BYTES", 600)
    return harvest(tmp_path if request.param == "disk" else None)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [1, 5, 40, 1000])
def test_each_row_comes_once_with_its_partner(source, size, shuffle):
    acts, count = source
    found = [*acts.batches(["", "twice"], size, shuffle=shuffle)]
    assert [len(batch[""]) for batch in found] == [*map(len, torch.ones(count).split(size))]
    ids = torch.cat([batch[""] for batch in found]).tolist()
    assert sorted(ids) == [*range(1, count + 1)]
    assert (ids != sorted(ids)) == shuffle
    assert all(torch.equal(batch["twice"][:, 0], 2.0 * batch[""]) for batch in found)


def test_a_generator_decides_the_order_of_each_epoch(source):
    first, second = (
        source[0].batches("", 7, shuffle=True, generator=torch.Generator().manual_seed(0))
        for _ in range(2)
    )
    state = torch.get_rng_state()
    orders = [torch.cat([*each]).tolist() for each in (first, second, first)]
    assert orders[0] == orders[1] != orders[2]
    assert torch.equal(state, torch.get_rng_state())
    assert len(next(first)) == 7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|This DataLoader will create)")
def test_workers_share_the_rows(source):
    acts, count = source
    rows = pickle.loads(pickle.dumps(acts.batches("", 7, shuffle=True, generator=None)))
    ids = torch.cat([*DataLoader(rows, batch_size=None, num_workers=2)]).tolist()
    assert sorted(ids) == [*range(1, count + 1)]


def test_the_buffer_does_not_grow_with_the_harvest(tmp_path, monkeypatch):
    def most_rows_held(calls):
        acts, _ = harvest(tmp_path / str(calls), calls)
        read.clear()
        given = most = 0
        for batch in acts.batches("twice", 4, shuffle=True):
            most, given = max(most, sum(rows for rows, _ in read) - given), given + len(batch)
            assert sum(tensor() is not None for _, tensor in read) <= 3
        return most

    def tensor(self, place):
        found = original(self, place)
        read.append((len(found), weakref.ref(found)))
        return found

    read, original = [], FolderRecords.tensor
    monkeypatch.setattr(FolderRecords, "tensor", tensor)
    monkeypatch.setattr(batches, "BUFFER_BYTES", 40 * 16)
    assert 40 <= most_rows_held(30) <= 50
    assert 40 <= most_rows_held(300) <= 50


def test_rows_that_do_not_line_up():
    model = nn.Sequential(nn.Identity(), nn.Flatten(0, 1))
    with hk.capture(model, "*") as acts:
        model(torch.ones(2, 3, 4)), model(torch.ones(2, 5, 4))
        model[1](torch.ones(1, 1, 4))
    with pytest.raises(hk.HookError, match="as many calls each"):
        acts.batches(["0", "1"], 2)
    with pytest.raises(hk.HookError, match="For a row for each token"):
        [*acts.batches("0", 2)]
    with hk.capture(model, "*") as acts:
        model(torch.ones(2, 3, 4))
    with pytest.raises(hk.HookError, match="rows do not line up"):
        [*acts.batches([model[0], "1"], 2)]
    with pytest.raises(hk.UsageError, match="size must be"):
        acts.batches("0", 0)


def test_a_harvest_of_format_4_resumes_with_its_own_index_only(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/capture-v4", tmp_path / "harvest")
    for other in None, hk.tokens[1:], 0:
        with pytest.raises(hk.HookError, match=r"made with index=tokens\[:\]"):
            harvest(folder, index=other, resume=True)
    harvest(folder, 2, resume=True)
    expected = [[], [*range(1, 9)], [*range(9, 18)], [], [*range(1, 9)]]
    assert [ids.tolist() for ids in hk.load(folder).calls("")] == expected


def test_a_pickled_capture_of_format_3_knows_that_it_holds_parts():
    acts = torch.load(ROOT / "tests/fixtures/pickled-capture-v3.pt", weights_only=False)
    assert acts.calls("")[1].tolist() == [*range(1, 9)]
    with pytest.raises(hk.UsageError, match="made with index="):
        hk.skip(Numbered(), "twice", acts)
