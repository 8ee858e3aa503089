"""`capture(grads=True)` where nothing needs a gradient."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.backward.programs import Reverse
from tests.helpers import leaf, listed


@pytest.mark.parametrize("at", ["input", ["input", "output"]])
@pytest.mark.parametrize("result", [torch.sum, lambda buffer: buffer])
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:2]])
def test_a_trainable_write_into_a_frozen_argument(make, at, result, part):
    module, w = make(lambda buffer, w: result(buffer.copy_(2 * w))), leaf()
    buffer = torch.zeros(2)
    with hk.capture(module, at=at, grads=True):
        (module(part(buffer), w).sum() + 10 * buffer.sum()).backward()
    assert listed(w.grad) == [22, 22]


def test_a_frozen_write_leaves_the_callers_tensor_without_a_graph(make):
    module, x = make.like(nn.ReLU, inplace=True), torch.tensor([-1.0, 2.0])
    with hk.capture(module, at="input.input", grads=True) as acts:
        module(x).sum().backward()
    assert (listed([x, acts.grads[""]]), x.requires_grad) == ([[0, 2], [0, 1]], False)


def test_a_list_argument_still_gets_what_forward_adds(make):
    module, items = make(lambda items: items.append(1) or 2 * items[0]), [torch.ones(1)]
    with hk.capture(module, grads=True):
        module(items).backward()
    assert (len(items), items[0].requires_grad) == (2, False)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_parametrization_is_run(make, frozen):
    model = make.like(nn.Sequential, spectral_norm(nn.Embedding(30, 30))).requires_grad_(not frozen)
    twin, ids = nn.Sequential(spectral_norm(nn.Embedding(30, 30))), torch.tensor([1, 2])
    twin.load_state_dict(copy.deepcopy({k: v.cpu() for k, v in model.state_dict().items()}))
    with hk.capture(model, "", grads=True):
        y = model(ids)
    assert torch.equal(y, twin(ids))
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "after",
    [nn.Dropout(inplace=True), lambda y: y.cpu().numpy(), lambda y: y.chunk(2)[0].mul_(2)],
    ids=["dropout", "numpy", "chunk"],
)
def test_an_error_that_the_graph_causes_says_so(make, after):
    model = make.like(nn.Sequential, nn.Linear(2, 2), nn.ReLU()).requires_grad_(False)
    after(model(torch.ones(2)))
    with pytest.raises(RuntimeError) as caught, hk.capture(model, "0", grads=True):
        after(model(torch.ones(2))).sum().backward()
    assert "capture started a graph at 'input.input' of '0'" in caught.value.__notes__[0]


@pytest.mark.parametrize("written", ["alias", "original"])
def test_a_trainable_write_into_a_frozen_output_with_two_names_is_refused(make, written):
    module, buffer = make(lambda: buffer), torch.zeros(2)
    with pytest.raises(hk.HookError, match="started a graph at 'output'.*written in place"):
        with hk.capture(module, grads=True):
            y = module()
            (y if written == "alias" else buffer).add_(leaf())


def test_a_trainable_write_into_a_frozen_result_is_right_and_quiet(make):
    module, w = make(), leaf()
    with hk.capture(module, grads=True) as acts:
        y = module(torch.ones(2))
        y += w
        (5 * y).sum().backward()
    assert listed([w.grad, acts.grads[""]]) == [[5, 5], [5, 5]]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("trained", [False, True])
def test_a_frozen_layer_that_feeds_a_reentrant_checkpoint(make, trained):
    first, second, head = (make.like(nn.Linear, 2, 2) for _ in range(3))
    model = nn.ModuleList([first.requires_grad_(False), second.requires_grad_(trained), head])
    told = partial(pytest.raises, hk.HookError, match="started a graph at .* reentrant checkpoint")
    with told() if trained else torch.enable_grad(), hk.capture(model, "0", grads=True) as acts:
        head(checkpoint(second, first(torch.ones(2)), use_reentrant=True)).sum().backward()
    assert_close(acts.grads["0"], head.weight.sum(0) @ second.weight)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("start_inside", [False, True])
def test_a_start_that_feeds_a_nested_reentrant_checkpoint_is_refused(make, depth, start_inside):
    first, inner = make.like(nn.Linear, 2, 2).requires_grad_(False), make.like(nn.Linear, 2, 2)
    reentrant = partial(checkpoint, use_reentrant=True)

    def region(left, trainable, frozen):
        if start_inside and left == depth:
            frozen = first(frozen)
        if left > 1:
            return reentrant(region, left - 1, trainable, frozen)
        return reentrant(inner, frozen) + trainable * frozen

    model = make(lambda w, x: reentrant(region, depth, w, x if start_inside else first(x)))
    model.first, model.inner = first, inner
    model(leaf(), torch.ones(2)).sum().backward()
    assert inner.weight.grad is None
    with pytest.raises(hk.HookError, match="started a graph at .* reentrant checkpoint"):
        with hk.capture(model, "first", grads=True):
            model(leaf(), torch.ones(2)).sum().backward()


def test_attribution_on_a_frozen_model_with_in_place_layers_is_quiet(make):
    layers = nn.Linear(2, 2), nn.Identity(), nn.ReLU(inplace=True), nn.Linear(2, 1)
    model, x = make.like(nn.Sequential, *layers), torch.ones(3, 2)
    h = layers[0](x)
    (expected,) = torch.autograd.grad(layers[3](h.relu()).sum(), h)
    with hk.capture(model.requires_grad_(False), "**", at=["input", "output"], grads=True) as acts:
        model(x).sum().backward()
    assert_close(acts.grads["1"]["output"], expected)


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:2]])
def test_a_buffer_that_joins_the_started_graph_leaves_it_with_the_block(make, part):
    module = make(lambda x: 2 * module.total.add_(x))
    module.register_buffer("total", part(torch.zeros(2)))
    with hk.capture(module, grads=True):
        module(torch.ones(2)).sum().backward()
    assert (listed(module.total), module.total.requires_grad) == ([1, 1], False)


def test_a_write_that_misses_a_stored_argument_is_refused(make):
    weight, stored = leaf(1.0, 2.0), []
    module = make(lambda x: stored.append(x.add_(weight)) or x)
    with pytest.raises(hk.HookError, match="started a graph.*written in place"):
        with hk.capture(module, grads=True):
            (module(torch.ones(2)).mul_(2) + stored[0]).sum().backward()


def test_writes_into_a_frozen_argument_that_nobody_stores_are_quiet(make):
    weight = leaf(1.0, 2.0)
    module = make(lambda x: x.add_(weight))
    with hk.capture(module, grads=True):
        module(torch.ones(2)).mul_(2).sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_stored_frozen_argument_that_later_becomes_trainable_is_refused():
    class Stores(nn.Module):
        def forward(self, x):
            self.stored = x
            return 2 * x

    model, buffer, weight = Stores(), torch.ones(2), torch.ones(2, requires_grad=True)
    with (
        pytest.raises(hk.HookError, match="started a graph.*written in place"),
        hk.capture(model, "", at="input", grads=True),
    ):
        model(buffer)
        buffer.add_(weight)


def test_a_trainable_write_into_one_of_two_frozen_views_is_refused():
    class TwoNames(nn.Module):
        def forward(self, x):
            return (y := 2 * x.detach()), y.view(-1)

    model, weight = TwoNames(), torch.ones(2, requires_grad=True)
    with (
        pytest.raises(hk.HookError, match="started a graph.*written in place"),
        hk.capture(model, "", grads=True),
    ):
        first, second = model(torch.ones(2))
        (first.add_(weight) + second).sum().backward()


def test_the_output_of_a_model_that_is_not_selected_may_contain_itself():
    class Cyclic(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def forward(self, x):
            output = [self.layer(x)]
            output.append(output)
            return output

    model = Cyclic()
    with hk.capture(model, "layer", at="input.0", grads=True) as acts:
        model(torch.ones(2))[0].sum().backward()
    assert torch.equal(acts.grads["layer"], model.layer.weight[0])


def test_a_custom_view_of_a_written_frozen_argument_keeps_its_backward(make):
    module, w = make(lambda buffer, w: Reverse.apply(buffer.copy_(2 * w))), leaf()
    with hk.capture(module, at="input", grads=True):
        module(torch.zeros(2), w).sum().backward()
    assert listed(w.grad) == [-2, -2]


def test_a_trainable_input_that_is_written_into_a_frozen_original_is_refused(make):
    def forward(x):
        h = torch.ones(2)
        y = model.passes(h)
        h.add_(x)
        return y

    model = make(forward)
    model.passes = make(lambda h: h)
    with pytest.raises(hk.HookError, match="may differ"), hk.capture(model, "passes", grads=True):
        model(leaf())


@pytest.mark.parametrize(
    ("reshape", "undo"),
    [
        (torch.Tensor.t_, torch.Tensor.t_),
        (lambda t: t.unsqueeze_(0), lambda t: t.squeeze_(0)),
    ],
)
@pytest.mark.parametrize("at", ["input", "output"])
def test_a_reshape_that_the_original_misses_is_refused_though_it_is_undone(make, at, reshape, undo):
    module, buffer = make(reshape if at == "input" else lambda: buffer), torch.ones(2, 2)
    with pytest.raises(hk.HookError, match="started a graph.*may differ"):
        with hk.capture(module, at=at, grads=True):
            y = module(buffer) if at == "input" else reshape(module())
            buffer[0].sum()
            undo(y)


def test_a_frozen_argument_that_forward_reshapes_and_restores_is_quiet(make):
    def forward(x):
        y = 3 * x.unsqueeze_(0)
        x.squeeze_(0)
        return y

    module, x = make(forward), torch.ones(2)
    with hk.capture(module, at="input.x", grads=True) as acts:
        module(x).sum().backward()
    assert listed([x, acts.grads[""]]) == [[1, 1], [3, 3]]


@pytest.mark.parametrize("register", [hk.register_grad_hook, hk.register_backward_hook])
def test_a_hook_on_a_frozen_output_is_not_taken_for_a_reshape(make, register):
    buffer = torch.ones(2)
    inner = make(lambda: buffer)
    model = make(lambda: (y := model.inner(), 3 * y))
    model.inner = inner
    register(model, lambda module, first, second: None)
    with hk.capture(model, "inner", grads=True) as acts:
        sum(model()).sum().backward()
    assert listed(acts.grads["inner"]) == [4, 4]


@pytest.mark.parametrize("at", ["output", "input"])
def test_no_graph_starts_at_the_position_bias_of_a_trainable_t5(at):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 4}
    model = transformers.T5Model(transformers.T5Config(vocab_size=50, **sizes)).eval().bfloat16()
    ids = torch.randint(50, (2, 24))

    def run():
        y = model(ids, decoder_input_ids=ids).last_hidden_state
        grads = torch.autograd.grad(y.square().sum(), [*model.parameters()])
        return (y, grads) if at == "output" else y  # a share is summed in another order

    plain = run()
    with hk.capture(model, "*.block.*", at=at, grads=True) as acts:
        assert_close(run(), plain, rtol=0, atol=0)
    bias = -1 if at == "output" else "encoder_decoder_position_bias"
    assert acts["decoder.block.1"][bias].shape == (1, 4, 24, 24)
    assert acts.grads["decoder.block.1"][bias] is None


@pytest.mark.slow
def test_a_loop_without_backward_keeps_only_its_latest_tensors(make, no_gc):
    module = make()
    with hk.capture(module, grads=True, keep=torch.sum):
        inputs = [weakref.ref(x) for x in (torch.ones(2) for _ in range(200)) if module(x).any()]
        assert sum(each() is not None for each in inputs) < 100
    assert not any(each() is not None for each in inputs)


def test_a_recomputation_that_now_goes_past_a_write_is_refused(make):
    weight = leaf()
    # With no graph at x, the recomputation ends before the write.
    module = make(lambda x: (x * weight, x.mul_(2).sin()))
    with pytest.raises(hk.HookError, match="started a graph.*recomputed more"):
        with hk.capture(module, at="input", grads=True):
            y, _ = checkpoint(lambda x: module(1 * x), torch.ones(2), use_reentrant=False)
            y.sum().backward()


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_reshape_of_the_view_that_a_grad_hook_gives_a_frozen_argument_is_refused(make, is_inside):
    module = make((lambda x: 2 * x.t_()) if is_inside else (lambda x: x))
    with pytest.raises(hk.HookError, match="in place"), hk.capture(module, at="input", grads=True):
        y = module(torch.ones(2, 3))
        y = y.sum() if is_inside else y.t_().sum()


@pytest.mark.parametrize("is_first_frozen", [False, True])
def test_under_expanded_weights(is_first_frozen):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(4, 2)
    model[0].requires_grad_(not is_first_frozen)
    hidden = model[0](x).detach().requires_grad_()
    [expected] = torch.autograd.grad(model[1:](hidden).sum(), hidden)
    with hk.capture(model, "**", grads=True) as acts, hk.find_nans(model, ops=True):
        with hk.monitor(model, "0", grads=True) as monitor:
            call_for_per_sample_grads(model)(x).sum().backward()
    assert_close(acts.grads["0"], expected)
    assert_close(model[2].weight.grad_sample[:, 0], hidden.tanh())
    assert monitor.read()[0].mean == pytest.approx(hidden.mean().item(), abs=1e-6)
