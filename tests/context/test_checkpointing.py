"""Recomputation is not a call."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from hookkit._torch import versions
from tests.context.checkpoints import HomeMade

WAYS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "saved tensors": partial(checkpoint, use_reentrant=False),
}


@pytest.fixture(params=[*WAYS, "nested reentrant", "nested saved tensors"])
def run(request):
    way = WAYS[request.param.removeprefix("nested ")]
    is_on_device = torch.get_default_device().type != "cpu"
    if request.param == "nested saved tensors" and is_on_device and versions.RUNNING < (2, 13):
        pytest.skip("an older checkpoint makes a tensor of its own on the default device")
    if request.param.startswith("nested"):
        return lambda f, x: way(lambda x: way(f, x).sin(), x).asin()
    return way


# torch says this of the inner region while the outer one runs without a graph.
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def loss_of(layer, x, run):
    """Five calls: two in each of two regions, and one between them."""

    def twice(x):
        return layer(layer(x).tanh()).tanh()

    return run(twice, layer(run(twice, x))).square().sum()


def directly(f, x):
    return f(x)


def gradients(layer, x):
    result = x.grad, layer.weight.grad
    x.grad = layer.weight.grad = None
    return result


@pytest.fixture
def layer(make):
    return make.like(nn.Linear, 3, 3).double()


@pytest.fixture
def x():
    return torch.randn(3, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("calls", [None, [1], [0, 2, 3]])
@pytest.mark.parametrize("inside", [True, False])
def test_a_patch_is_repeated(layer, x, run, calls, inside):
    count = iter(range(5))

    def by_hand(x):
        number = next(count)
        return 2 * layer(x) if calls is None or number in calls else layer(x)

    loss_of(by_hand, x, directly).backward()
    expected = gradients(layer, x)
    with hk.patch(layer, "", lambda y: 2 * y, calls=calls):
        loss = loss_of(layer, x, run)
        if inside:
            loss.backward()
    if not inside:
        loss.backward()
    assert_close(gradients(layer, x), expected)
    assert not hk.list_hooks(layer)


def test_a_call_from_before_the_block_is_not_patched(layer, x, run):
    loss_of(layer, x, directly).backward()
    expected = gradients(layer, x)
    loss = loss_of(layer, x, run)
    with hk.patch(layer, "", lambda y: 2 * y):
        layer(x)
        loss.backward()
    assert_close(gradients(layer, x), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_capture(layer, x, run, frozen):
    outputs = []
    loss = loss_of(lambda x: outputs.append(layer(x)) or outputs[-1], x, directly)
    expected = torch.autograd.grad(loss, outputs)
    layer.requires_grad_(not frozen)
    with hk.capture(layer, "", grads=True) as acts, hk.capture(layer, "") as values:
        with hk.find_nans(layer):
            loss_of(layer, x, run).backward()
    assert_close(acts.calls(""), outputs)
    assert_close(values.calls(""), outputs)
    assert_close(acts.grads.calls(""), list(expected))


def test_a_feature_loss_under_reentrant_checkpointing_is_withheld(layer, x):
    with hk.capture(layer, "", detach=False) as acts:
        WAYS["reentrant"](layer, x)
    with pytest.raises(hk.HookError, match="use_reentrant=False"):
        acts[""]


def test_the_composable_checkpoint(layer, x):
    from torch.distributed._composable import checkpoint as checkpoint_module

    model = checkpoint_module(nn.Sequential(layer, nn.Tanh()))
    (expected,) = torch.autograd.grad((2 * layer(x)).tanh().sum(), x)
    with hk.patch(model, "0", lambda y: 2 * y):
        y = model(x)
    y.sum().backward()
    assert_close(x.grad, expected)


def test_recomputation_by_unknown_code(layer, x):
    with hk.patch(layer, "", lambda y: 2 * y):
        HomeMade.apply(layer, x).sum().backward()
        late = HomeMade.apply(layer, x).sum()
    assert_close(x.grad, 2 * layer.weight.sum(0))
    with pytest.raises(hk.HookError, match="the patch has ended"):
        late.backward()
    with pytest.raises(hk.HookError, match="which call"), hk.patch(layer, "", torch.neg, calls=0):
        HomeMade.apply(layer, x).sum().backward()
