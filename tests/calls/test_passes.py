"""All modules of a capture hold the same passes of the model."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.calls.test_recomputation import python_calls
from tests.helpers import leaf, listed, tiny_gpt2


class Body(nn.Module):
    def __init__(self, make, error):
        super().__init__()
        self.a, self.b, self.error, self.failing = make(lambda x: x), make(lambda x: x), error, {1}

    def forward(self, x):
        x = self.a(x)
        if x.item() in self.failing:
            raise self.error
        return self.b(x)


class Model(nn.Module):
    def __init__(self, make, error=ValueError):
        super().__init__()
        self.body = Body(make, error)

    def forward(self, x):
        return self.body(x)

    def encode(self, x):
        return self.body.forward(x)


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


@pytest.mark.parametrize("stop", [True, "forward"])
def test_a_stop_runs_always_call_hooks(make, stop):
    model, seen = Model(make), []
    hk.register_forward_hook(model.body, lambda m, args, y: seen.append(y), always_call=True)
    with hk.capture(model, "body.a", stop=stop):
        model(torch.tensor(0))
    assert seen == [None]


def test_a_stop_of_the_block_is_refused_for_a_harvest(tmp_path):
    with pytest.raises(hk.UsageError, match='stop="forward"'):
        hk.capture(nn.Tanh(), stop=True, to=tmp_path)


def test_a_value_and_its_gradient_are_of_one_tensor(make):
    module = make()
    with hk.capture(module, grads=True) as acts:
        nn.Module.register_forward_hook(module, lambda m, args, y: 10 * y)
        module(leaf(1.0)).square().backward()
    assert listed([acts[""], acts.grads[""]]) == [[30], [60]]


def test_any_name_and_the_module_itself_are_keys():
    model = nn.Sequential()
    model.add_module("embedding layer", layer := nn.Embedding(2, 1).requires_grad_(False))
    with hk.capture(model, "**", grads=True) as acts:
        model(torch.tensor([1])).sum().backward()
    assert acts["embedding layer"] == acts[layer] == acts.calls(layer)[0] == layer.weight[1]
    assert (acts.grads[layer], layer in acts, nn.Tanh() in acts) == (1, True, False)
    with pytest.raises(hk.SelectionError, match="This Tanh was not captured"):
        acts[nn.Tanh()]


def test_what_is_printed(make):
    model = nn.Sequential(make(lambda x: {"y": x}))
    with hk.capture(model, "0") as acts, make.forward(model[0], lambda m, args, y: y) as handle:
        model(torch.ones(2, 3)), model(torch.ones(4, 3))
        assert repr(handle) == "<Handle of the hook <lambda> on Net>"
    assert repr(acts) == "Capture of 1 module\n  0: y float32[4, 3] (the last of 2 calls)"
    assert repr(handle) == "<Handle of a removed hook>"


def test_remove_hooks_leaves_those_of_other_libraries():
    transformers = pytest.importorskip("transformers")
    model, ids = tiny_gpt2(), torch.tensor([[1, 2]])
    blocks = model.transformer.h
    blocks[0].__class__ = type("Block", (hk.HookMixin, type(blocks[0])), {})
    with hk.local():
        expected = model(ids, output_hidden_states=True).hidden_states
    theirs = [row.hook for row in hk.list_hooks(model)]
    blocks[0].register_forward_hook(lambda m, args, y: -y)
    hk.register_grad_hook(blocks[1], print)
    hk.monitor(model, "**.attn", at="attention.probs", grads=True)
    with hk.register_around_hook(model, lambda *args, **kwargs: None).paused():
        hk.remove_hooks(model)
    assert ([row.hook for row in hk.list_hooks(model)], len(theirs) > 0) == (theirs, True)
    torch.testing.assert_close(model(ids, output_hidden_states=True).hidden_states, expected)
    with hk.capture(model, "**.attn", at="attention.probs") as acts:
        model(ids)
    assert (len(acts), isinstance(model, transformers.GPT2LMHeadModel)) == (2, True)


def test_reading_at_each_step_does_not_read_all_again():
    def work(steps):
        def train():
            for _ in range(steps):
                module(leaf()).sum().backward()
                acts.calls("")[-1], acts.grads.calls("")[-1]

        with hk.capture(module := nn.Tanh(), grads=True) as acts:
            return python_calls(train)

    assert work(200) < 11 * work(20)


def test_the_work_of_find_nans_grows_with_the_modules():
    def work(count):
        def train():
            with pytest.raises(hk.NonFiniteError), hk.find_nans(model):
                model(leaf(1.0)).backward(torch.tensor([torch.nan]))

        model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(count)))
        return python_calls(train)

    assert work(200) < 11 * work(20)


@pytest.mark.parametrize("sign", [1, -1])
def test_find_nans_tells_of_infinite_weights(sign):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, torch.inf)
    with pytest.raises(hk.NonFiniteError, match=r"weights already held .*at 'weight'"):
        with hk.find_nans(layer, inf=True):
            layer(torch.tensor([float(sign)]))
