"""`compare`."""

import copy
import math

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.tools.helpers import T, a_capture, captured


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


@pytest.mark.parametrize("tolerance", ["x", [1], -1, math.nan])
def test_a_tolerance_that_is_no_number(tolerance):
    with pytest.raises(hk.UsageError, match="Tolerances must be 0 or more"):
        hk.compare(a_capture(), a_capture(), rtol=tolerance)
