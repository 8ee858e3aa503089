"""A program that is exported inside a tool's block has torch's operations only."""

import io
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import needs_torch_2_13, run_python, tiny_llama

pytestmark = needs_torch_2_13("hooks do not compile")
X = torch.linspace(-1, 1, 6).view(2, 3)
STRICT = pytest.mark.parametrize("strict", [False, True])


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 3))


def recorded(model):
    with hk.capture(model, "0") as acts:
        model(-X)
    return acts


WATCHERS = {
    "capture": lambda m: hk.capture(m, "**", at=["input", "output"]),
    "capture with gradients": lambda m: hk.capture(m, "0", at=["input.0", "output"], grads=True),
    "capture that stops": lambda m: hk.capture(m, "0", stop="forward"),
    "capture inside": lambda m: hk.capture(m, "0.1", at="ops.tanh.0"),
    "capture with a place": lambda m: hk.capture(m, "0", keep=lambda t, at: t),
    "monitor": lambda m: hk.monitor(m, "**", grads=True),
    "find_nans": lambda m: hk.find_nans(m, ops=True),
    "list_paths": lambda m: hk.list_paths(m, "0"),
}
EDITS = {
    "patch": (lambda m: hk.patch(m, "0", torch.neg), lambda m: m[1](-m[0](X))),
    "patch of an input": (lambda m: hk.patch(m, "1", 1, at="input.0"), lambda m: m[1](X**0)),
    "patch at an index": (
        lambda m: hk.patch(m, "0", recorded(m), index=0),
        lambda m: m(torch.stack([-X[0], X[1]])),
    ),
    "skip": (lambda m: hk.skip(m, "0"), lambda m: m[1](X)),
    "skip with outputs": (lambda m: hk.skip(m, "0", torch.sin), lambda m: m[1](X.sin())),
}


@pytest.mark.slow
@STRICT
def test_a_program_loads_and_runs_without_hookkit(make, strict, tmp_path):
    cases = {name: (tool, lambda m: m(X)) for name, tool in WATCHERS.items()} | EDITS
    for name, (tool, by_hand) in cases.items():
        model = make.like(nn.Sequential, *build())
        torch.save((X, by_hand(model)), tmp_path / f"{name}.pt")
        with tool(model):
            program = torch.export.export(model, (X,), strict=strict)
        assert "hookkit" not in str([node.target for node in program.graph.nodes]), name
        torch.export.save(program, tmp_path / f"{name}.pt2")
    script = """
import pathlib, sys, torch
sys.modules["hookkit"] = None  # so that an import of it fails
files = [*pathlib.Path(sys.argv[1]).glob("*.pt2")]
for file in files:
    x, expected = torch.load(file.with_suffix(".pt"))
    torch.testing.assert_close(torch.export.load(file).module()(x), expected, msg=file.name)
print(len(files))
"""
    assert int(run_python("-c", script, tmp_path)) == len(cases)


@STRICT
def test_an_export_is_no_call(strict):
    model = build()
    with hk.capture(model, "0") as acts, hk.monitor(model, "0") as monitor:
        torch.export.export(model, (X,), strict=strict)
        model(-X)
    assert_close(acts.calls("0"), [model[0](-X)])
    assert (acts.passes, monitor.read()[0].calls) == (1, 1)


def test_another_threads_call_counts_during_an_export():
    class Waiting(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=served, args=[X])
            thread.start()
            thread.join()
            return x + 1

    served = nn.Identity()
    with hk.monitor(served) as monitor:
        torch.export.export(Waiting(), (X,), strict=False)
    assert monitor.read()[0].calls == 1


@pytest.mark.slow
@pytest.mark.parametrize("part", ["query", "value", "probs", "heads"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_edited_head_is_exported_for_any_size_and_loads(attention, part):
    class Logits(nn.Sequential):
        def forward(self, ids):
            return self[0](ids, use_cache=False).logits

    model, ids = Logits(tiny_llama(attn_implementation=attention)), torch.randint(50, (3, 5))
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    with hk.patch(model, "**.0.self_attn", 0, at=f"attention.{part}", index=(slice(None), 1)):
        program = torch.export.export(model, (ids,), dynamic_shapes=sizes, strict=False)
        expected = model(ids[1:, 1:])
    torch.export.save(program, file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(ids[1:, 1:]), expected)
    assert not torch.allclose(expected, model(ids[1:, 1:]))


def test_an_edit_of_chosen_calls_is_refused():
    model = build()
    with pytest.raises(hk.HookError, match="cannot count the calls of '0'"):
        with hk.patch(model, "0", 0, calls=[0]):
            torch.export.export(model, (X,), strict=False)
