"""Summaries and comparisons."""

import copy
import math
import sys

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf


def captured(*values, name="m", **options):
    model = nn.ModuleDict({name: nn.Identity()})
    with hk.capture(model, "*", **options) as acts:
        for value in values:
            model[name](value)
    return acts


def test_summary(make):
    module = make(lambda x: {"y": 3 * x, "bad": torch.tensor([math.nan, 2]), "none": torch.ones(0)})
    with hk.capture(module, "", grads=True) as acts:
        (2 * module(leaf(-1.0, 1.0, 3.0))["y"]).sum().backward()
    assert str(acts.summary()).splitlines() == [
        "module  call  path         phase     shape  dtype    mean  std  min  max    rms  nonfinite",
        "(root)     0  output.y     forward   (3,)   float32     3    6   -3    9  5.745          0",
        "(root)     0  output.bad   forward   (2,)   float32     2    0    2    2      2          1",
        "(root)     0  output.none  forward   (0,)   float32     -    -    -    -      -          0",
        "(root)     0  output.y     backward  (3,)   float32     2    0    2    2      2          0",
    ]
    assert acts.grads.summary() == acts.summary()[3:]


def test_first_difference(mlp):
    other, x = copy.deepcopy(mlp), torch.ones(3)
    other.last.bias.data[0] += 0.5
    with hk.capture(mlp, grads=True) as a, hk.capture(other, grads=True) as b:
        (mlp(x) + other(x)).sum().backward()
    first = hk.compare(a, b).first
    assert (first.module, first.call, first.path) == ("last", 0, "output")
    assert first.max_error == pytest.approx(0.5)
    assert first.rel_error == pytest.approx(0.5 / mlp(x).norm().item())
    assert hk.compare(a, b, atol=0.6).first is None
    assert [row.module for row in hk.compare(a, b)][4:] == ["", "last", "act", "first"]


T = torch.tensor([1.001, math.inf, math.nan])


@pytest.mark.parametrize(
    ("a", "b", "statuses"),
    [
        ([T], [T], ["close"]),
        ([T], [T.bfloat16()], ["close"]),
        ([T], [T + 1e-3], ["differs"]),
        ([T], [T.nan_to_num(0, math.inf)], ["differs"]),
        ([T], [T[None]], ["shapes differ"]),
        ([T, T], [T], ["close", "only in a"]),
        ([{"a": T}], [{"b": T, "a": T}], ["close", "only in b"]),
        ([torch.tensor(2**60)], [torch.tensor(2**60 + 1)], ["differs"]),
        ([torch.tensor([True])], [torch.tensor([1j])], ["differs"]),
        ([torch.eye(2).to_sparse()], [torch.eye(2).double()], ["close"]),
    ],
)
def test_statuses(a, b, statuses):
    assert [row.status for row in hk.compare(captured(*a), captured(*b))] == statuses


def test_bad_comparisons():
    with pytest.raises(hk.HookError, match="two Captures, but got a dict"):
        hk.compare(captured(T), {})
    with pytest.raises(hk.HookError, match="0 or more"):
        hk.compare(captured(T), captured(T), rtol=-1)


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


def test_asserting_a_comparison():
    good, broken = captured(T, T), captured(T, T + 1)
    hk.compare(good, good).assert_close()
    with pytest.raises(AssertionError, match=r"(?s)1 of 2 .* 'output' of 'm'.*m +1 .*differs"):
        hk.compare(good, broken).assert_close()
    with pytest.raises(AssertionError, match="Nothing was compared"):
        hk.compare(captured("text"), captured("text")).assert_close()
    with pytest.raises(hk.UsageError, match="assert_close"):
        bool(hk.compare(good, broken))


def named(values):
    """A capture of modules with these names, each of which gave its number."""
    model = nn.Module()
    for name in values:
        module = model
        for part in name.split("."):
            if not hasattr(module, part):
                module.add_module(part, nn.Identity())
            module = getattr(module, part)
    with hk.capture(model, *values) as acts:
        for name, value in values.items():
            model.get_submodule(name)(torch.tensor(float(value)))
    return acts


@pytest.mark.parametrize(
    ("a", "b", "names", "statuses"),
    [
        ({"h.0.act": 1, "h.1.act": 2, "ln": 3}, {"b_1": 2, "b_0": 9, "ln": 3}, {"h.*.act": "b_*"}, "differs, close, close"),
        ({"h": 1, "h.x.y": 2}, {"m.g": 1, "m.g.x.y": 2}, {"h.**": "m.g.**"}, "close, close"),
        ({"x": 1, "y": 2}, {"x": 2, "y": 1}, {"x": "y", "y": "x"}, "close, close"),
        ({"x": 1, "y": 2}, {"y": 1, "z": 2}, {"x": "y"}, "close, only in a, only in b"),
        ({"h.0": 1, "h.1": 2}, {"top": 1, "g.1": 2}, {"h.0": "top", "h.*": "g.*"}, "close, close"),
    ],
)  # fmt: skip
def test_modules_of_other_names(a, b, names, statuses):
    rows = hk.compare(named(a), named(b), names=names)
    assert ", ".join(row.status for row in rows) == statuses
    assert [row.module for row in rows][: len(a)] == [*a]


@pytest.mark.parametrize(
    ("names", "message"),
    [({"m*": "m"}, "as many wildcards"), ({"z": "m"}, "matches 'z'"), (["m"], "must map")],
)
def test_bad_names(names, message):
    with pytest.raises(hk.HookError, match=message):
        hk.compare(captured(T), captured(T), names=names)
