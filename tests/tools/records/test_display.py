"""Tables as text, HTML and plots."""

import sys

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.tools.helpers import T, captured


def test_names_stay_text():
    acts = captured({"<i>": T}, name="<b>$\\bad$\n")
    for table in acts.summary(), hk.compare(acts, acts):
        assert len(str(table).splitlines()) == 2
        assert "&lt;b&gt;" in table._repr_html_()
        assert "<i>" not in table._repr_html_()
        assert table.plot()._repr_png_().startswith(b"\x89PNG")


def test_plots_show_each_layer():
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(300)])
    with hk.capture(model, "*", grads=True) as acts:
        model(torch.ones(2)).sum().backward()
    values, grads = acts.summary().plot().axes
    expected = [acts[name].square().mean().sqrt().item() for name in acts]
    assert values.collections[0].get_offsets()[:, 0].tolist() == pytest.approx(expected)
    assert sum(len(dots.get_offsets()) for dots in grads.collections) == 300
    assert len(values.get_yticklabels()) == 50


def test_missing_extras(monkeypatch, tmp_path):
    for name in "matplotlib.figure", "safetensors.torch":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"pip install matplotlib.*\[plot\]"):
        captured(T).summary().plot()
    with pytest.raises(hk.HookError, match=r"pip install safetensors.*\[disk\]"):
        captured(T, to=tmp_path / "acts")
    assert not (tmp_path / "acts").exists()
