"""At run time `hk.ModuleList` does what torch's does. Its types are tested in `typing/`."""

import copy
import io
import pickle

import pytest
import torch
from torch import Tensor, nn

import hookkit as hk
from tests.helpers import torchscript


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(x)


class Stack(hk.ModuleList[Block]):
    pass


class Model(nn.Module):
    def __init__(self, cls):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = cls(Block() for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class Indexing(Model):
    def forward(self, x: Tensor) -> Tensor:
        for i, block in enumerate(self.blocks[1:]):
            x = block(x) + i
        return self.blocks[-1](x) * len(self.blocks)


X = torch.linspace(-1, 1, 12).reshape(2, 2, 3)
CLASSES = pytest.mark.parametrize("cls", [hk.ModuleList[Block], Stack])


def test_it_changes_as_a_list_does():
    a, b, c, d = (Block() for _ in range(4))
    blocks = hk.ModuleList[Block]().append(a).extend([b])
    blocks += [c]
    blocks.insert(0, d)
    blocks[1] = c
    assert blocks.pop(2) is b
    for made, items in (
        (blocks, [d, c, c]),
        (blocks[1:], [c, c]),
        (blocks + iter([a]), [d, c, c, a]),
    ):
        assert type(made) is hk.ModuleList
        assert list(made) == items


def test_it_prints_and_saves_as_torchs_does():
    ours, torchs = Model(hk.ModuleList[Block]), Model(nn.ModuleList)
    assert repr(ours) == repr(torchs)
    assert vars(ours.blocks).keys() == vars(torchs.blocks).keys()
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())
    assert b"chookkit\nModuleList\n" in pickle.dumps(ours, protocol=2)


@pytest.mark.parametrize("cls", [hk.ModuleList["Block"], Stack])
def test_copies(cls):
    model = Model(cls)
    for again in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(again.blocks) is type(model.blocks)
        assert again.blocks[0] is not model.blocks[0]
        assert torch.equal(again(X), model(X))


def scripted(model):
    file = io.BytesIO()
    torchscript().save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "compile": lambda model: torch.compile(model, fullgraph=True, backend="eager"),
    "export": lambda model: torch.export.export(model, (X,), strict=False).module(),
    "strict export": lambda model: torch.export.export(model, (X,), strict=True).module(),
    "fx": torch.fx.symbolic_trace,
    "script": scripted,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
@CLASSES
def test_tracers(cls, tracer):
    make = Model if tracer == "script" else Indexing  # TorchScript cannot call a slice's items
    torch.testing.assert_close(TRACERS[tracer](make(cls))(X), make(nn.ModuleList)(X))


@CLASSES
def test_the_tools_take_it_as_a_container(cls):
    model = Model(cls)
    names = ["blocks.0", "blocks.1", "blocks.2"]
    assert list(hk.select(model, "blocks.*")) == hk.anatomy(model, X).blocks == names
    assert list(hk.select(model, model.blocks[1:])) == names[1:]
    with hk.capture(model) as ours, hk.capture(plain := Model(nn.ModuleList)) as torchs:
        model(X), plain(X)
    torch.testing.assert_close(dict(ours), dict(torchs))
