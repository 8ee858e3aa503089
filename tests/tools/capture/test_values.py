"""What a capture holds is its own, in memory and on disk, whatever kind of value it is."""

import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hookkit as hk
from tests.helpers import ROOT, listed
from tests.tools.helpers import captured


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
