import pytest
from torch import nn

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
