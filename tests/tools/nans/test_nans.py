import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import leaf, python_calls, tiny_gpt2


class Around(nn.Module):
    """Its own code runs between its two children."""

    def __init__(self, function):
        super().__init__()
        self.before, self.function, self.after = nn.Linear(2, 2), function, nn.Linear(2, 2)

    def forward(self, *, x, mask=None):
        return {"y": self.after(self.function(self.before(x))), "mask": mask}


class Model(nn.Module):
    def __init__(self, function=torch.tanh):
        super().__init__()
        self.stem, self.block = nn.Linear(2, 2), Around(function)

    def forward(self, x, mask=None):
        return self.block(x=self.stem(x), mask=mask)["y"]


def failure(model, x=None, loss=torch.sum, **options):
    with pytest.raises(hk.NonFiniteError) as caught, hk.find_nans(model, **options):
        loss(model(torch.ones(2) if x is None else x)).backward()
    assert not hk.list_hooks(model)
    assert not any(p._backward_hooks for p in model.parameters())
    error = pickle.loads(pickle.dumps(caught.value))
    return (error.module, error.path, error.phase), str(error)


def test_born_in_forward():
    where, message = failure(Model(lambda h: (-h.abs()).log()))
    assert where == ("block", "output.y", "forward")
    assert "inputs held none. Its weights held none" in message


def test_already_in_the_weights():
    model = Model()
    model.block.before.weight.data[0] = math.nan
    where, message = failure(model)
    assert where == ("block.before", "output", "forward")
    assert "weights already held one, at 'weight'" in message


def test_already_in_the_input():
    where, message = failure(Model(), torch.tensor([math.nan, 1]))
    assert where == ("stem", "output", "forward")
    assert "inputs already held one, at 'input.input'" in message


def test_an_in_place_module_is_judged_by_its_input_before_the_write(make):
    model = nn.Sequential(nn.Identity(), make(torch.sqrt_))
    where, message = failure(model, -torch.ones(2))
    assert where == ("1", "output", "forward")
    assert "inputs held none" in message


def test_born_in_backward():
    where, message = failure(Model(lambda h: (0 * h).sqrt()))
    assert where == ("block", "input.x", "backward")
    assert "gradients held none" in message


def test_born_in_backward_where_only_a_weight_has_a_gradient():
    model = Model(lambda h: (0 * h).sqrt())
    model.stem.requires_grad_(False)
    where, _ = failure(model)
    assert (where[0], where[1].partition(".")[0], where[2]) == ("block", "before", "backward")


def test_born_in_the_loss():
    where, message = failure(Model(), loss=lambda y: (0 * y).sqrt().sum())
    assert where == ("block.after", "input.input", "backward")
    assert "output's gradients already held one" in message


def test_infinities_only_on_request():
    model = Model()
    model.block.after.bias.data[0] = math.inf
    with hk.find_nans(model):
        model(torch.ones(2))
    assert failure(model, inf=True)[0] == ("block.after", "output", "forward")


@pytest.mark.parametrize("inf", [False, True])
def test_a_mask_raises_no_alarm(inf):
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    layer, model = nn.TransformerEncoderLayer(4, 2, 8), Model()
    with hk.find_nans(layer, inf=inf), hk.find_nans(model, inf=inf):
        layer(torch.randn(3, 1, 4), mask).sum().backward()
        model(torch.ones(2), mask).sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


def test_a_model_that_never_ran():
    with pytest.warns(hk.HookWarning, match="never ran"), hk.find_nans(Model()):
        pass


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda x: SimpleNamespace(inner=[SimpleNamespace(x=x)]), "output.inner.0.x"),
        (lambda x: torch.distributions.Normal(x, 1, validate_args=False), "output.loc"),
    ],
)
def test_inside_an_object_that_is_no_container(make, wrap, path):
    model = nn.Sequential(
        make(lambda x: wrap(-x * leaf())),
        make(lambda box: wrap(leaf(-1.0).log())),
        make(lambda box: box),
    )
    assert failure(model)[0] == ("1", path, "forward")


def test_an_error_that_a_nan_causes_further_on(make):
    model = nn.Sequential(make(torch.log), make(lambda x: torch.distributions.Normal(x, 1, True)))
    with pytest.raises(hk.NonFiniteError, match="of '0'") as caught, hk.find_nans(model):
        model(-torch.ones(1))
    assert isinstance(caught.value.__context__, ValueError)


class FewOperators(torch.Tensor):
    def __new__(cls, numbers):
        new = torch.Tensor._make_wrapper_subclass(cls, numbers.shape)
        new.numbers = numbers
        return new

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].numbers)
        raise NotImplementedError(func)


def test_weights_that_support_few_operators(make):
    module = make(torch.log)
    module.weight = nn.Parameter(FewOperators(torch.tensor([math.nan])), requires_grad=False)
    assert "weights already held one, at 'weight'" in failure(module, -torch.ones(1))[1]


@pytest.mark.cpu
def test_fake_tensors():
    with FakeTensorMode():
        model = Model()
        with hk.find_nans(model):
            model(torch.ones(2)).sum().backward()
    assert model.stem.weight.grad.shape == (2, 2)


def test_a_nan_gradient_from_an_infinite_one(make):
    where, message = failure(nn.Sequential(make(lambda x: 0 * x), make(torch.sqrt)), leaf())
    assert where == ("0", "input.x", "backward")
    assert "An inf came in with its output's gradients" in message


def test_a_tied_weight_is_blamed_on_the_use_that_made_the_nan(make):
    class Tied(nn.Module):
        def __init__(self, weight, function):
            super().__init__()
            self.weight, self.function = weight, function

        def forward(self, x):
            return x + self.function(self.weight)

    weight = nn.Parameter(torch.zeros(2))
    model = nn.Sequential(Tied(weight, lambda w: (0 * w).sqrt()), Tied(weight, torch.sin))
    assert failure(model, leaf())[0] == ("0", "weight", "backward")


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint(reentrant):
    model = Model(lambda h: (0 * h).sqrt())
    with pytest.raises(hk.NonFiniteError, match="of 'block'"), hk.find_nans(model):
        checkpoint(model, leaf(), use_reentrant=reentrant).sum().backward()


def test_values_only():
    model = Model(lambda h: (0 * h).sqrt())
    with hk.find_nans(model, backward=False):
        model(torch.ones(2)).sum().backward()
    assert model.stem.weight.grad.isnan().all()
    assert failure(Model(lambda h: (-h.abs()).log()), backward=False)[0][0] == "block"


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


@pytest.mark.cpu
def test_an_offloaded_weight_is_not_said_to_hold_none():
    accelerate, model = pytest.importorskip("accelerate"), Model()
    model.stem.weight.data[0] = math.nan
    with pytest.raises(hk.NonFiniteError, match=r"'stem'.*weights could not be read at 'weight'"):
        with hk.find_nans(accelerate.cpu_offload(model, "cpu")):
            model(torch.ones(2))


def test_a_sharded_weight_is_not_said_to_hold_none():
    """ZeRO-3 leaves a weight empty between calls. `tests/ecosystem/zero.py` has the real thing."""
    layer = nn.Linear(2, 2)
    whole = torch.full((2, 2), math.nan)
    layer.register_forward_pre_hook(lambda *_: setattr(layer.weight, "data", whole))
    layer.register_forward_hook(lambda *_: setattr(layer.weight, "data", torch.empty(0)))
    with pytest.raises(hk.NonFiniteError, match=r"weights could not be read at 'weight', "):
        with hk.find_nans(layer):
            layer(torch.ones(2))


def test_an_expanded_weight_is_read():
    layer = nn.Linear(2, 2)
    layer.weight.data[0] = math.nan
    with pytest.raises(hk.NonFiniteError, match="weights already held one"), hk.find_nans(layer):
        call_for_per_sample_grads(layer)(torch.ones(3, 2))


@pytest.mark.cpu
def test_a_cache_is_not_said_to_hold_none():
    pytest.importorskip("transformers")
    model, ids = tiny_gpt2(), torch.tensor([[1]])
    cache = model(ids, use_cache=True).cache
    cache.layers[0].values.data.fill_(math.nan)
    with pytest.raises(hk.NonFiniteError, match=r"inputs could not be read at 'input.cache'"):
        with hk.find_nans(model):
            model(ids, cache=cache)


def test_nothing_is_said_of_gradients_that_were_not_seen():
    layer = nn.Linear(2, 2)
    with pytest.raises(hk.NonFiniteError, match="gradient of 'bias'") as caught:
        with hk.find_nans(layer):
            layer(torch.ones(2))
            (0 * layer.bias).sqrt().sum().backward()
    assert "output's gradients" not in str(caught.value)


@pytest.mark.parametrize(
    ("forward", "phase", "made_nan", "made_inf"),
    [
        (lambda x: x.square().mean().sqrt(), "backward", "square.0", "sqrt.0"),
        (lambda x: (-x.square()).neg().sqrt(), "backward", "square.0", "sqrt.0"),
        # The first infinity of the pass is dropped by `where`.
        (lambda x: x.square().sqrt() + x.where(x > 0, 0).sqrt(), "backward", "square.0", "sqrt.0"),
        (lambda x: x.log().exp() + (x + 100).exp().neg().sin(), "forward", "sin.0", "exp.1"),
    ],
)
def test_the_infinity_behind_a_nan_is_traced(make, forward, phase, made_nan, made_inf):
    where, message = failure(make(forward), leaf(0.0, 0.0), ops=True, inf=True)
    assert where == ("", f"ops.{made_inf}", phase)
    assert f"first appeared in 'ops.{made_nan}'" in message
    assert f"an infinity from 'ops.{made_inf}'" in message
    assert failure(make(forward), leaf(0.0, 0.0), ops=True)[0] == ("", f"ops.{made_nan}", phase)


def test_an_infinity_is_traced_through_a_child(make):
    module = make(lambda x: module.child(x.square()).sqrt())
    module.child = nn.AvgPool1d(2)
    x = torch.zeros(1, 2, requires_grad=True)
    assert failure(module, x, ops=True, inf=True)[0] == ("", "ops.sqrt.0", "backward")
