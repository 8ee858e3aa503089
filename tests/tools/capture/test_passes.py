"""All modules of a capture hold the same passes of the model."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf, listed
from tests.tools.helpers import Model

WAYS = {"call": lambda m: m, "part": lambda m: m.body, "method": lambda m: m.encode}


def rows(acts):
    return [*zip(*(listed([*acts.calls(name)]) for name in ("body.a", "body.b")), strict=True)]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_loop_that_goes_on_after_an_error(make, way, on_disk, error, tmp_path):
    model, folder = Model(make, error), tmp_path / "acts" if on_disk else None
    with hk.capture(model, "body.*", to=folder) as acts:
        for number in range(4):
            with suppress(error):
                WAYS[way](model)(torch.tensor(number))
            assert acts.calls("body.a")[-1] == number
    for each in acts, hk.load(folder) if on_disk else pickle.loads(pickle.dumps(acts)):
        assert (rows(each), each.passes) == ([(0, 0), (2, 2), (3, 3)], 4)


def test_a_method_that_a_waiting_worker_has_run(make):
    model = Model(make)
    with ThreadPoolExecutor(1) as pool, hk.capture(model, "body.*", shared=True) as acts:
        [*pool.map(model.encode, torch.tensor([0, 2]))]
    assert (rows(acts), acts.passes) == ([(0, 0), (2, 2)], 2)


def test_a_compiled_model_that_raises(make):
    torch.compiler.reset()
    model = nn.Sequential(make(lambda x: x + 0), nn.Embedding(3, 1))
    fast = torch.compile(model, backend="eager", fullgraph=True)
    with hk.capture(model, "*") as acts:
        for number in 0, 9, 2:
            with suppress(IndexError):
                fast(torch.tensor([number]))
    assert (listed(acts.calls("0")), len(acts.calls("1")), acts.passes) == ([[0], [2]], 2, 3)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("way", WAYS)
def test_a_harvest_that_is_interrupted_and_resumed(make, way, error, tmp_path):
    model, options = Model(make, error), {"to": tmp_path / "acts", "resume": True}
    model.body.failing = {2}
    with pytest.raises(error), hk.capture(model, "body.*", **options):
        [WAYS[way](model)(torch.tensor(number)) for number in range(4)]
    model.body.failing = set()
    with hk.capture(model, "body.*", **options) as acts:
        assert acts.passes == 2
        [WAYS[way](model)(torch.tensor(number)) for number in range(2, 4)]
    assert rows(hk.load(options["to"])) == [(n, n) for n in range(4)]


def test_a_resumed_harvest_is_past_a_caught_error(make, tmp_path):
    model = Model(make)
    for end in 2, 4:
        with hk.capture(model, "body.*", to=tmp_path / "acts", resume=True) as acts:
            for number in range(acts.passes, end):
                with suppress(ValueError):
                    model(torch.tensor(number))
    assert (rows(acts), acts.passes) == ([(0, 0), (2, 2), (3, 3)], 4)


def cut_short(model, how):
    if how == "stop":
        with hk.capture(model, "body.a", stop=True):
            model(torch.tensor(0.0))
    else:
        with suppress(KeyboardInterrupt):
            model(torch.tensor(1.0))


@pytest.mark.parametrize("how", ["stop", "Ctrl-C"])
def test_outer_tools_go_on_after_a_call_is_cut_short(make, how, tmp_path):
    model = Model(make, KeyboardInterrupt)
    with hk.find_nans(model), hk.capture(model, "body.*", to=tmp_path / "acts", resume=True):
        cut_short(model, how)
        model(torch.tensor(2.0))
        with pytest.raises(hk.NonFiniteError):
            model(torch.tensor(torch.nan))
    assert rows(hk.load(tmp_path / "acts"))[0] == (2, 2)


def test_a_value_and_its_gradient_are_of_one_tensor(make):
    module = make()
    with hk.capture(module, grads=True) as acts:
        nn.Module.register_forward_hook(module, lambda m, args, y: 10 * y)
        module(leaf(1.0)).square().backward()
    assert listed([acts[""], acts.grads[""]]) == [[30], [60]]
