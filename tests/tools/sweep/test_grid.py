"""Ranking, joining and drawing sweeps."""

import math
import pickle
import statistics

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk

X = torch.tensor([[1.0, -9, 3], [2, -5, 3], [6, -1, 3.5]])


def zeroing(x, name="a", metric=lambda y: y.flatten(1).sum(1), **options):
    """Each cell's effect is minus the sum of its part of `x`."""
    model = nn.Sequential()
    model.add_module(name, nn.Identity())
    return hk.sweep(model, model[0], 0, inputs=x, metric=metric, **{"over": 1} | options)


def test_top_ranks_by_the_size_of_the_effect():
    top = zeroing(X).top()
    assert [(row.module, row.index) for row in top] == [("a", (1,)), ("a", (2,)), ("a", (0,))]
    for row in top:
        effects = (-X[:, row.index[0]]).tolist()
        assert row.effect == pytest.approx(statistics.mean(effects))
        assert row.value == pytest.approx(X.sum(1).mean().item() + row.effect)
        assert row.error == pytest.approx(statistics.stdev(effects) / math.sqrt(3))
    assert (zeroing(X).top(1), zeroing(X).top(0), zeroing(X).top(9)) == (top[:1], [], top)
    assert repr(top).splitlines()[1].split() == ["a", "(1,)", "6.167", "5", "2.309"]
    assert top[0]._fields == ("module", "index", "value", "effect", "error")  # as pandas reads them
    assert pickle.loads(pickle.dumps(top)) == top


def test_top_of_one_number():
    assert zeroing(X, metric=torch.sum, over=()).top() == [("a", (), 0, -3.5, None)]
    assert zeroing(X[:1]).top(1) == [("a", (1,), 4, 9, None)]
    last = zeroing(X, metric=lambda y: y.sum() * y[0, 1] / y[0, 1]).top()[-1]
    assert last.index == (1,)
    assert math.isnan(last.effect)
    with pytest.raises(hk.UsageError, match="from 0 up"):
        zeroing(X).top(-1)


def test_cat():
    joined, whole = hk.Sweep.cat(zeroing(batch) for batch in X.split(2)), zeroing(X)
    assert_close((joined.values, joined.baseline), (whole.values, whole.baseline))
    assert repr(joined) == repr(whole)
    assert "means of 3 examples, baseline 1.167" in repr(joined)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: zeroing(X, "b"), r"sweep 1 has the modules \['b'\]"),
        (lambda: zeroing(X, at="input.0"), "the path 'input.0'"),
        (lambda: zeroing(X, over=0), r"the dimensions \(0,\)"),
        (lambda: zeroing(X[:, :2]), r"the sizes \(2,\)"),
        (lambda: X, "a list of sweeps"),
    ],
)
def test_what_cannot_be_joined(other, message):
    with pytest.raises(hk.UsageError, match=message):
        hk.Sweep.cat([zeroing(X), other()])


def test_labels_and_names_stay_text():
    pytest.importorskip("matplotlib")
    grid = zeroing(X, "<b>$\\no$")
    figure = grid.plot(["$\\no$", "\n", ""])
    figure.draw_without_rendering()
    assert [t.get_text() for t in figure.axes[0].get_xticklabels()] == ["$\\no$", "\\n", ""]
    assert "<b>" not in grid.top()._repr_html_()
    for labels, message in (["a", "b"], "2 names, and the sweep has 3"), ("abc", "a list"):
        with pytest.raises(hk.UsageError, match=message):
            grid.plot(labels)


@pytest.mark.parametrize("column", [0, 1234, 3071])
@pytest.mark.parametrize(("shape", "over"), [((1, 3072), 1), ((1, 400, 3072), (1, 2))])
def test_the_greatest_effect_shows_among_more_cells_than_pixels(shape, over, column):
    backend = pytest.importorskip("matplotlib.backends.backend_agg")
    x = torch.full(shape, -0.01)
    x.view(-1, 3072)[-1, column] = 1
    figure = zeroing(x.double(), over=over, estimate=True).plot()
    canvas = backend.FigureCanvasAgg(figure)
    canvas.draw()
    box = figure.axes[0].bbox
    pixels = np.asarray(canvas.buffer_rgba())[:, int(box.x0) : int(box.x1) + 1].astype(int)
    is_dark_red = abs(pixels[..., :3] - (103, 0, 31)).sum(-1) < 10
    assert is_dark_red.any(0).nonzero()[0].mean() == pytest.approx(box.width * column / 3072, abs=4)
