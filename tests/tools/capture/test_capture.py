import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import Out, leaf, listed, tiny_gpt2, torchscript, total


def test_values_survive_later_writes(mlp):
    x = torch.randn(5, 3)
    with hk.capture(mlp, "**") as acts:
        y = mlp(x)
    assert list(acts) == ["first", "act", "last", ""]
    assert torch.equal(acts["first"], mlp.first(x))
    assert acts["first"].min() < 0
    assert torch.equal(acts[""], y)
    assert not acts[""].requires_grad
    assert not hk.list_hooks(mlp)


def test_inputs_are_copied_before_forward_writes(make):
    module = make(lambda x, items, scale=2: items.append(1) or x.mul_(scale))
    with hk.capture(module, "", at=["input.x", "input.scale", "input", "output"]) as acts:
        module(torch.ones(1), items=[])
    assert listed(acts[""]) == {
        "input.x": [1],
        "input.scale": 2,
        "input": {"x": [1], "items": []},
        "output": [2],
    }


def test_several_calls(make):
    module = make(lambda x, n: module(x, n - 1) + 1 if n else x)
    with hk.capture(module, "") as acts:
        module(torch.zeros(()), 2)
    assert listed(acts.calls("")) == [2, 1, 0]
    assert ("" in acts, "other" in acts, len(acts), list(acts)) == (True, False, 1, [""])
    with pytest.raises(hk.HookError, match=r"ran 3 times. Use \.calls"):
        acts[""]
    with pytest.raises(KeyError, match="'other' was not captured"):
        acts["other"]


def test_a_failed_call_is_not_recorded(make):
    module = make(lambda x: None if 1 / x else 0)
    with hk.capture(module, "") as acts:
        try:
            module(0)
        except ZeroDivisionError:
            module(1)
    assert acts.calls("") == [None]


def test_threads(make):
    module = make()
    with hk.capture(module, "", at=["input.x", "output"], grads=True, shared=True) as acts:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: (n * module(leaf(float(n)))).backward(), range(100)))
    rows = zip(listed(acts.calls("")), listed(acts.grads.calls("")), strict=True)
    assert sorted([*v["input.x"], *v["output"], *g["output"]] for v, g in rows) == [
        [n, 3 * n, n] for n in range(100)
    ]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_gradients(mlp, frozen, shape):
    x = torch.randn(shape, requires_grad=True)
    h = mlp.first(x)
    expected = torch.autograd.grad(mlp.last(h.relu()).square().sum(), (x, h))
    mlp.requires_grad_(not frozen)
    with hk.capture(mlp, "first", at=["input.input", "output"], grads=True) as acts:
        mlp(x.detach()).square().sum().backward()
    assert_close(tuple(acts.grads["first"].values()), expected)
    assert all((p.grad is None) == frozen for p in mlp.parameters())


def test_frozen_outputs_that_feed_one_another():
    def grads(model):
        with hk.capture(model, "", at="output.hidden_states", grads=True) as acts:
            model(
                torch.tensor([[1, 2]]), output_hidden_states=True
            ).logits.square().sum().backward()
        return acts.grads[""]

    model = tiny_gpt2()
    output = model(torch.tensor([[1, 2]]), output_hidden_states=True)
    expected = torch.autograd.grad(output.logits.square().sum(), output.hidden_states)
    assert_close(grads(model), expected)
    assert_close(grads(model.requires_grad_(False)), expected)


def test_gradients_have_the_structure_of_the_values(make):
    module = make(lambda x: {"box": Out(y := 3 * x), "again": y, "unused": 2 * x, "n": 1})
    with hk.capture(module, "", grads=True, keep=lambda t: t[0]) as acts:
        module(leaf())["again"].sum().backward()
    assert listed(acts[""]) == {"box": Out(3), "again": 3, "unused": 2, "n": 1}
    assert listed(acts.grads[""]) == {"box": Out(1, None), "again": 1, "unused": None, "n": None}


def test_gradients_line_up_with_calls(make):
    module = make()
    with hk.capture(module, "", grads=True) as acts:
        a, _, c = (module(leaf(1.0)) for _ in range(3))
        (2 * a + 7 * c).backward()
    grads = acts.grads.calls("")
    assert (len(grads), grads[0], grads[2]) == (3, 2, 7)
    with pytest.raises(hk.HookError, match="No gradient arrived for call 1"):
        grads[1]


def test_backward_after_the_block(mlp):
    with hk.capture(mlp, "first", grads=True) as acts:
        y = mlp(torch.ones(3))
    y.sum().backward()
    assert "first" not in acts.grads
    for read in acts.grads.__getitem__, acts.grads.calls:
        with pytest.raises(hk.HookError, match=r"'first'\. Run backward inside the with block"):
            read("first")


def test_feature_loss(mlp):
    x = torch.randn(5, 3)
    (expected,) = torch.autograd.grad(mlp.first(x).square().sum(), mlp.first.weight)
    with hk.capture(mlp, "first", detach=False) as acts:
        mlp(x)
    acts["first"].square().sum().backward()
    assert_close(mlp.first.weight.grad, expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"grads": True, "detach": False}, {"stop": True}])
def test_a_dropped_capture_is_freed_at_once(mlp, no_gc, options):
    with hk.capture(mlp, "first", **options) as acts:
        mlp(torch.ones(3))
    reference = weakref.ref(acts["first"])
    del acts
    assert reference() is None


def test_a_slice_does_not_keep_its_storage(mlp):
    with hk.capture(mlp, "first", keep=lambda t: t[0], device="cpu") as acts:
        mlp(torch.ones(1000, 3))
    assert acts["first"].untyped_storage().nbytes() == 4 * 4


def test_stop(mlp):
    reached = []
    mlp.last.register_forward_pre_hook(lambda *_: reached.append("last"))
    with hk.capture(mlp, "first", "act", stop=True) as acts:
        try:
            mlp(torch.ones(3))
        except Exception:
            reached.append("except")
        reached.append("rest of the block")
    assert (list(acts), reached) == (["first", "act"], [])


def test_stop_ends_its_own_block(mlp):
    with hk.capture(mlp, "first", stop=True) as outer:
        with hk.capture(mlp, "last", stop=True) as inner:
            mlp(torch.ones(3))
        pytest.fail("the outer block went on")
    assert (list(outer), list(inner)) == (["first"], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": True, "grads": True}, "excludes grads"),
        ({"to": "unused", "detach": False}, "excludes detach"),
        ({"at": "outputs"}, "must begin with 'input' or 'output'"),
        ({"at": []}, "not a path"),
        ({"keep": 3}, "keep must be a function"),
        (
            {"at": "output.logits"},
            r"'first' has nothing at 'output\.logits'\. Its paths are output",
        ),
        ({"at": "input.x"}, r"Its paths are input, input\.input"),
    ],
)
def test_bad_options(mlp, options, message):
    with pytest.raises(hk.HookError, match=message), hk.capture(mlp, "first", **options):
        mlp(torch.ones(3))
    assert not hk.list_hooks(mlp)


def test_all_or_nothing(mlp):
    with pytest.raises(hk.SelectionError), hk.capture(mlp, "first", "lsat"):
        pass
    mlp.append(torchscript().script(nn.ReLU()))
    with pytest.raises(hk.HookError, match="TorchScript"), hk.capture(mlp, "*"):
        pass
    assert not hk.list_hooks(mlp)


def test_modules_that_never_ran(mlp):
    with pytest.warns(hk.HookWarning, match="never ran: act, last") as caught:
        with hk.capture(mlp, "first", "act", mlp.last):
            mlp.first(torch.ones(3))
    assert [warning.filename for warning in caught] == [__file__]
    with hk.capture(mlp, "*", nn.Linear):
        mlp.first(torch.ones(3))
    with pytest.warns(hk.HookWarning, match=r"never ran: act\."), hk.capture(mlp, "*", nn.ReLU):
        mlp.first(torch.ones(3))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_made_inside_a_block_has_no_live_hooks(duplicate):
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.ones(3)
    plain = model(x)
    with (
        hk.capture(model, "0", grads=True) as acts,
        hk.patch(model, "0", lambda y: 0 * y),
        hk.find_nans(model),
    ):
        twin = duplicate(model)
        assert torch.equal(twin(x), plain)
        model(x)
    assert len(acts.calls("0")) == 1
    assert not hk.list_hooks(twin)
    twin(x).sum().backward()
    assert not twin[0]._forward_hooks
    assert not twin[0]._forward_pre_hooks


def test_every_step_of_generate_and_no_live_cache():
    model = tiny_gpt2()
    with hk.capture(model, "transformer.h.1", "") as acts:
        model.generate(
            torch.tensor([[1, 2, 3]]), min_new_tokens=4, max_new_tokens=4, pad_token_id=0
        )
    assert [step.shape[1] for step in acts.calls("transformer.h.1")] == [3, 1, 1, 1]
    assert repr(acts.calls("")[0].past_key_values) == "<DynamicCache, not captured>"


def test_a_value_that_cannot_be_copied_warns(make):
    module = make(lambda x: SimpleNamespace(y=x))
    with pytest.warns(hk.HookWarning, match="register_container"), hk.capture(module, ""):
        module(leaf())


def test_keys_with_dots(make):
    module = make(lambda x: {"a": {"c": 0}, "a.b": x})
    with hk.capture(module, "", at="output.a.b", grads=True) as acts:
        total(module(leaf())).backward()
    assert listed([acts[""], acts.grads[""]]) == [[1, 2], [1, 1]]


def test_a_capture_can_be_deep_copied(make):
    module = make()
    with hk.capture(module) as acts:
        module(torch.ones(2))
    assert copy.deepcopy(acts)[""].tolist() == [3, 3]
