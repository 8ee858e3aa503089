"""Captures under torch.func and torch's other modes."""

import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import listed


def test_values_under_vmap(to):
    layer, x = nn.Tanh(), torch.randn(2, 3, 4)
    with hk.capture(layer, to=to) as acts:
        outputs = [vmap(layer, in_dims=1)(x), vmap(vmap(layer, in_dims=1), in_dims=1)(x)]
    assert_close([*acts.calls("")], outputs)
    assert_close([*pickle.loads(pickle.dumps(acts)).calls("")], outputs)


def test_a_transformed_function_reads_its_own_capture():
    layer, x = nn.Tanh(), torch.randn(2, 3)

    def feature_loss(row):
        with hk.capture(layer, detach=False) as acts:
            layer(row)
        return acts[""].sum()

    assert_close(vmap(grad(feature_loss))(x), 1 - x.tanh() ** 2)


def test_gradients_under_torch_func(to):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(5, 3)
    weight = model[1].weight.detach()
    with hk.capture(model, "0", grads=True, to=to) as acts:
        grad(lambda row: model(row).sum())(x[0])
        jacrev(model)(x[0])
        vmap(grad(lambda row: model(row).sum()))(x)
    assert_close([*acts.calls("0")], [model[0](x[0]), model[0](x[0]), model[0](x)])
    assert_close([*acts.grads.calls("0")], [weight.sum(0), weight, weight.sum(0).expand(5, 4)])


def test_batched_gradients_are_withheld(to):
    layer, x = nn.Tanh(), torch.ones(2, requires_grad=True)
    with hk.capture(layer, grads=True, to=to) as acts:
        [rows] = torch.autograd.grad(layer(x), x, torch.eye(2), is_grads_batched=True)
    assert_close(rows, torch.diag(1 - x.tanh() ** 2))
    with pytest.raises(hk.HookError, match="jacrev"):
        acts.grads[""]


def test_inference_mode_and_then_no_grad(folder):
    module = nn.Identity()
    with hk.capture(module, to=folder):
        for number, mode in enumerate([torch.inference_mode, torch.no_grad, torch.enable_grad]):
            with mode():
                module(torch.tensor(number))
    assert listed(hk.load(folder).calls("")) == [0, 1, 2]


def test_a_wrapper_is_seen_through():
    blocks = [nn.ModuleDict({"up": nn.Identity()}) for _ in range(2)]
    model = nn.Sequential(checkpoint_wrapper(blocks[0]), blocks[1])
    assert [*hk.select(model, "*.up").values()] == [block["up"] for block in blocks]
    assert [*hk.select(model, "0.*").values()] == [blocks[0]["up"]]
    with hk.capture(model, "0.up") as acts:
        blocks[0]["up"](7)
    assert acts["0.up"] == 7
