import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk


@pytest.fixture
def model():
    block = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    model = nn.Sequential()
    model.blocks = nn.ModuleList([block, nn.Tanh()])
    model.head = nn.Linear(1, 1)
    model.tied = block[0]
    model.add_module("a[0]+", nn.Tanh())
    return model


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ([""], [""]),
        (["*"], ["head", "tied", "a[0]+"]),
        (["blocks"], ["blocks"]),
        (["blocks.*"], ["blocks.0", "blocks.1"]),
        (["blocks.0.**"], ["blocks.0", "blocks.0.0", "blocks.0.1"]),
        (["**.1"], ["blocks.0.1", "blocks.1"]),
        (["**.h*d"], ["head"]),
        (["a[*"], ["a[0]+"]),
        ([nn.Linear], ["blocks.0.0", "head"]),
        (["head", nn.ReLU, "head"], ["blocks.0.1", "head"]),
        ([["head", "tied"]], ["head", "tied"]),
        ([lambda name, module: name.endswith("+")], ["a[0]+"]),
        ([], ["", "blocks.0", "blocks.0.0", "blocks.0.1", "blocks.1", "head", "a[0]+"]),
    ],
)
def test_select(model, where, names):
    assert hk.select(model, *where) == {name: model.get_submodule(name) for name in names}
    assert list(hk.select(model, *where)) == names


def test_by_module(model):
    assert list(hk.select(model, model.blocks[0])) == ["blocks.0"]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("haed", r"nearest names are \['head'"),
        ("block.*", r"nearest names are \['blocks"),
        (nn.Conv1d, "class Conv1d. Its classes are Linear"),
        (nn.ReLU(), "another model"),
        (lambda name, module: False, "predicate"),
        (3, "Cannot select modules by 3"),
        ([], "Cannot select"),
    ],
)
def test_no_match(model, where, message):
    with pytest.raises(hk.SelectionError, match=message) as caught:
        hk.select(model, "head", where)
    assert isinstance(caught.value, LookupError)


@torch.no_grad()
def test_names_with_and_without_orig_mod():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*[nn.Sequential(nn.Linear(1, 1), nn.Tanh()) for _ in range(2)])

    plain, model = build(), build()
    model[1] = torch.compile(model[1], backend="eager")
    whole = torch.compile(plain, backend="eager")
    assert list(hk.select(model, "*.0")) == ["0.0", "1._orig_mod.0"]
    assert list(hk.select(model, "1.*")) == ["1._orig_mod.0", "1._orig_mod.1"]
    assert list(hk.select(model, "*")) == ["0", "1"]
    assert list(hk.select(whole, "1.0", "_orig_mod.0")) == ["_orig_mod.0", "_orig_mod.1.0"]
    assert list(hk.select(plain, "_orig_mod.1._orig_mod.*")) == ["1.0", "1.1"]
    with hk.capture(plain) as before, hk.capture(model) as after:
        plain(torch.ones(1)), model(torch.ones(1))
    assert_close([after["1.0"], before["_orig_mod.1.0"]], [before["1.0"]] * 2)
    assert [row.status for row in hk.compare(before, after)] == ["close"] * 7


def test_slices():
    model = nn.ModuleDict(
        {"h": nn.ModuleList(nn.Tanh() for _ in range(4)), "s": nn.Sequential(nn.ReLU(), nn.ReLU())}
    )
    assert list(hk.select(model, model.h[2:4], model.s[1:])) == ["h.2", "h.3", "s.1"]
    assert list(hk.select(model, model.s)) == ["s"]
    with pytest.raises(hk.SelectionError, match=r"empty\. Check the bounds"):
        hk.select(model, model.h[7:])
