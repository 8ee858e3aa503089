"""Plausible uses of the tools that could mislead: each is right, or the user is told."""

import dataclasses
import functools
import io
import linecache
import math
import os
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import ROOT, Out, leaf, listed, run_python, state_of, tiny_gpt2, total


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_that_writes_into_a_shared_argument(make, mode):
    model = nn.ModuleList(make(lambda x, mask: x * mask) for _ in range(2))
    with mode(), hk.patch(model, "0", torch.Tensor.zero_, at="input.mask"):
        mask = torch.ones(1)
        assert [block(torch.ones(1), mask).item() for block in model] == [0, 1]


@pytest.mark.parametrize("edit", [0, torch.zeros(2), lambda out: out.hidden])
def test_a_tensor_in_place_of_a_dataclass(make, edit):
    Result = dataclasses.make_dataclass("Result", ["hidden"])
    module = make(lambda x: Result(x))
    with pytest.raises(hk.HookError, match=r"where there was a Result.*at='output\.hidden'"):
        with hk.patch(module, "", edit):
            module(torch.ones(2))


def test_a_tensor_in_place_of_a_tuple(make):
    module = make(lambda x: (x, None))
    with pytest.raises(hk.HookError, match=r"where there was a tuple.*at='output\.0'"):
        with hk.patch(module, "", torch.zeros(2, 3)):
            module(torch.ones(2, 3))


def test_any_name_that_was_selected(make):
    act = make()
    model = nn.Sequential(act, nn.Identity(), act)
    with hk.capture(model, "0", "2") as acts:
        model(1)
    assert (list(acts), "2" in acts, acts.calls("2"), acts.calls("0")) == (
        ["0"],
        True,
        [3, 9],
        [3, 9],
    )


def test_what_is_said_of_a_module_without_a_value(make):
    model = nn.Sequential(make(lambda x: acts["0"]), make(), make())
    with (
        pytest.warns(hk.HookWarning, match="never ran: 1\\."),
        hk.capture(model, "0", "1", at="input") as acts,
    ):
        with pytest.raises(
            KeyError, match="its call began, but is still running or did not return"
        ):
            model(1)
    for name, message in (
        ("0", "did not return"),
        ("1", "selected, but no call"),
        ("2", "not selected"),
    ):
        with pytest.raises(hk.SelectionError, match=message):
            acts[name]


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


@pytest.mark.parametrize(
    "keys", [lambda a, b: {1: a, "1": b}, lambda a, b: {"a.b": a, "a": {"b": b}}]
)
def test_keys_that_print_alike(make, keys):
    module = make(lambda x: {"odd": keys(2 * x, 3 * x), "fine": 4 * x})
    with hk.capture(module, at=["output.odd", "output.fine"], grads=True) as acts:
        total(module(leaf(1.0))).backward()
    with pytest.raises(hk.HookError, match="print alike"):
        acts.grads[""]
    assert listed(acts[""]) == {"output.odd": keys([2], [3]), "output.fine": [4]}


@pytest.mark.parametrize("on_disk", [False, True])
def test_numbers_from_keep_have_rows(make, on_disk, tmp_path):
    module, to = make(lambda x: {"y": 3 * x, "n": 7}), tmp_path / "acts" if on_disk else None
    with hk.capture(module, keep=lambda t: t.max().item(), grads=True, to=to) as acts:
        module(leaf())["y"].sum().backward()
    acts = hk.load(to) if on_disk else acts
    assert [(row.path, row.mean) for row in acts.summary()] == [("output.y", 6), ("output.y", 1)]


def test_a_keep_that_fails_names_the_leaf(make):
    model = nn.Sequential(make(lambda x: (x, x.long())))
    with (
        pytest.raises(hk.HookError, match=r"'output\.1' of '0', a torch\.int64"),
        hk.capture(model, "0", keep=torch.norm),
    ):
        model(torch.ones(2))
    with pytest.raises(ZeroDivisionError) as caught, hk.capture(model, "0", keep=lambda t: 1 / 0):
        model(torch.ones(2))
    assert "'output.0' of '0'" in caught.value.__notes__[0]


def test_a_function_that_requires_it_is_given_its_place(make):
    model, places = nn.Sequential(make(lambda x: {"y": 3 * x})), []

    def note(tensor, place):
        places.append(place)
        return tensor

    with (
        hk.capture(model, "0", keep=note, grads=True),
        hk.patch(model, "0", note, at="input.0", calls=1),
    ):
        with hk.patch(model, "0", lambda y, scale=2: y * scale, at="output.y"):
            model(leaf())
            output = model(leaf())
            assert listed(output) == {"y": [6, 12]}
            output["y"].sum().backward()
    assert places == [
        hk.Place("0", 0, "output.y", "forward"),
        hk.Place("0", 1, "input.0", "forward"),
        hk.Place("0", 1, "output.y", "forward"),
        hk.Place("0", 1, "output.y", "backward"),
    ]


@pytest.mark.parametrize(
    "call", [lambda m: m(1, 2), lambda m: m(1, b=2), lambda m: m(b=2, a=1), lambda m: m(1)]
)
def test_arguments_by_number(make, call):
    module = make(lambda a, b=2, *, c=3: (a, b, c))
    with (
        hk.patch(module, "", lambda b: -b, at="input.1"),
        hk.capture(module, at=["input.0", "input.2"]) as acts,
    ):
        assert call(module) == (1, -2, 3)
    assert acts[""] == {"input.0": 1, "input.2": 3}


class Pair(nn.Module):
    def forward(self, x, y):
        return x, y


def wrapped_function(module):
    return functools.wraps(Pair.forward)(
        lambda *args, **kwargs: Pair.forward(module, *args, **kwargs)
    )


def wrapped_partial(module):
    def new_forward(module, *args, **kwargs):
        return Pair.forward(module, *args, **kwargs)

    return functools.update_wrapper(functools.partial(new_forward, module), new_forward)


@pytest.mark.parametrize("wrap", [wrapped_function, wrapped_partial])
@pytest.mark.parametrize("around", [False, True])
def test_a_forward_that_claims_an_unbound_signature(make, wrap, around):
    module = make.like(Pair)
    module.forward = wrap(module)
    if around:
        make.around(module, lambda m, forward, x, y: forward(x, y))
    with hk.patch(module, "", 0, at="input.x"):
        assert module(1, 2) == (0, 2)


def test_a_mapping_gives_each_module_its_paths():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2]])
    at = {"": "input.input_ids", "transformer.h.*": "output", model.transformer.h[1]: ["input.0"]}
    with hk.capture(model, at=at) as acts:
        states = model(ids, output_hidden_states=True).hidden_states
    assert_close([acts[""], acts["transformer.h.0"]], [ids, states[1]])
    assert_close(acts["transformer.h.1"]["input.0"], states[1])
    assert list(acts["transformer.h.1"]) == ["output", "input.0"]
    with pytest.raises(hk.UsageError, match="no other selection"):
        hk.capture(model, "", at=at)


def test_stop_forward(make):
    later, outer = [], make.like(nn.Sequential, make(), make(), make(lambda x: later.append(x)))
    model = make.like(nn.Sequential, outer)
    before = [state_of(module) for module in model.modules()]
    at = {"": "input.input", "0": "input.input", "0.1": "output"}
    with hk.find_nans(model), hk.capture(model, "0", "0.0") as unfinished:
        with hk.capture(model, at=at, stop="forward") as acts:
            assert [model(n) for n in (1, 2)] == [None, None]
            assert outer(3) is None
    assert {name: acts.calls(name) for name in acts} == {
        "0.1": [9, 18, 27],
        "0": [1, 2, 3],
        "": [1, 2],
    }
    assert (later, unfinished.calls("0")) == ([27], [None])
    assert [state_of(module) for module in model.modules()] == before


def saved_and_loaded(acts):
    file = io.BytesIO()
    torch.save(acts, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def a_capture():
    module = type(
        "Net", (nn.Module,), {"forward": lambda self, x: [Out(3 * x), SimpleNamespace(x=x)]}
    )()
    with hk.capture(module, at=["input.x", "output"], grads=True) as acts:
        module(leaf(5.0))
        module(leaf())[0].y.sum().backward()
    return acts


@pytest.mark.parametrize(
    "stored",
    [
        lambda: pickle.loads(pickle.dumps(a_capture())),
        lambda: saved_and_loaded(a_capture()),
        lambda: torch.load(ROOT / "tests/fixtures/pickled-capture-v1.pt", weights_only=False),
    ],
)
def test_a_pickled_capture(stored):
    acts = stored()
    assert listed(acts.calls("")[1]["output"][0]) == Out([3, 6])
    assert repr(acts.calls("")[0]["output"][1]) == "<SimpleNamespace, not captured>"
    assert listed(acts.grads.calls("")[1]) == {
        "input.x": [3, 3],
        "output": [Out([1, 1], None), None],
    }
    assert acts.summary() == a_capture().summary()
    with pytest.raises(hk.HookError, match="No gradient arrived for call 0"):
        acts.grads.calls("")[0]


def a_capture_with_a_withheld_value():
    model = nn.Sequential(nn.ReLU(), nn.Identity())
    with hk.capture(model, "*", detach=False) as acts:
        checkpoint(model[0], leaf(5.0), use_reentrant=True)
        model(torch.tensor([-1.0, 2.0]))
    return acts


@pytest.mark.parametrize(
    "stored",
    [
        lambda: saved_and_loaded(a_capture_with_a_withheld_value()),
        lambda: torch.load(ROOT / "tests/fixtures/pickled-capture-v2.pt", weights_only=False),
    ],
)
def test_a_pickled_capture_keeps_its_passes_and_what_was_withheld(stored):
    acts = stored()
    assert (acts.passes, listed(acts["1"])) == (2, [0, 2])
    with pytest.raises(hk.HookError, match="use_reentrant=False"):
        acts.calls("0")


@pytest.mark.parametrize("tolerance", ["x", [1], -1, math.nan])
def test_a_tolerance_that_is_no_number(tolerance):
    with pytest.raises(hk.UsageError, match="Tolerances must be 0 or more"):
        hk.compare(a_capture(), a_capture(), rtol=tolerance)


TOOLS = {
    "capture": lambda model: hk.capture(model, at=["input", "output"], grads=True),
    "inside": lambda model: hk.capture(model, "0", at="ops.linear.0", stop="forward"),
    "patch": lambda model: hk.patch(model, "*", torch.neg, at="input.0"),
    "find_nans": hk.find_nans,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_ctrl_c_at_any_line_of_entering_leaves_nothing(make, tool):
    model, x = make.like(nn.Sequential, make.like(nn.Linear, 1, 1)), torch.ones(1)
    before, plain = [state_of(module) for module in model.modules()], model(x)
    with TOOLS[tool](model):  # so that nothing is imported later
        model(x)

    def interrupt(frame, event, _):
        nonlocal lines
        is_ours = frame.f_code.co_filename.startswith(str(ROOT / "hookkit"))
        # Python itself delivers no signal between the end of a `with` and its `__exit__`.
        if (
            event == "line"
            and is_ours
            and not linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            .strip()
            .startswith(("with ", "try:"))
        ):
            lines -= 1
            if lines < 0:
                raise KeyboardInterrupt
        return interrupt

    for limit in range(10_000):
        block, lines = TOOLS[tool](model), limit
        sys.settrace(interrupt)
        try:
            block.__enter__()
        except KeyboardInterrupt:
            assert [state_of(module) for module in model.modules()] == before, limit
            assert not model[0].weight._backward_hooks
            assert torch.equal(model(x), plain)
        else:
            sys.settrace(None)
            model(x)
            block.__exit__(None, None, None)
            break
    assert limit > 50


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_enters_a_tool():
    program = """
import os, signal, threading, torch, hookkit as hk
inside, go_on = threading.Event(), threading.Event()
class Slow(torch.nn.Identity):
    def named_modules(self, *args, **kwargs):
        inside.set(), go_on.wait()
        return super().named_modules(*args, **kwargs)
thread = threading.Thread(target=hk.capture(Slow(), grads=True).__enter__)
thread.start(), inside.wait()
if os.fork() == 0:
    signal.alarm(20)
    with hk.capture(module := torch.nn.Identity()) as acts:
        module(7)
    os._exit(acts[""])
print(os.waitstatus_to_exitcode(os.wait()[1]))
go_on.set(), thread.join()
"""
    assert run_python("-c", program) == "7\n"
