"""`skip`, against the model without the module."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import leaf, listed, tiny_gpt2, tiny_llama, tiny_t5

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("layer", [0, 1])
def test_generate_without_a_layer(layer, cache):
    model, ids = tiny_llama(initializer_range=0.2), torch.tensor([[1, 2, 3]])
    shorter = copy.deepcopy(model)
    del shorter.model.layers[layer]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with hk.skip(model, f"model.layers.{layer}"):
        result = model.generate(ids, cache_implementation=cache, **options)
    assert_close(result.logits, shorter.generate(ids, use_cache=False, **options).logits)


def test_later_t5_blocks_keep_the_position_bias_of_block_0():
    model, ids = tiny_t5(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    shorter = copy.deepcopy(model)
    first = shorter.encoder.block.pop(0).layer[0].SelfAttention
    second = shorter.encoder.block[0].layer[0].SelfAttention
    second.has_relative_attention_bias = True
    second.relative_attention_bias = first.relative_attention_bias
    mask = (ids != 6).long()
    with hk.skip(model, "encoder.block.0"):
        assert_close(model(ids, mask).last_hidden_state, shorter(ids, mask).last_hidden_state)


A, B, MASK = torch.rand(2, 3), torch.rand(2, 5), torch.rand(2, 3)
RESULTS = {
    "a tuple": (lambda a, b, mask: tuple(iter([2 * a, None])), (A, None)),
    "the second argument's stream": (lambda a, b, mask: b + a.sum(), B),
    "two streams": (lambda a, b, mask: (2 * b, 2 * a), (B, A)),
    "a dict": (lambda a, b, mask: {"h": 2 * a, "loss": a.sum()}, {"h": A, "loss": A.sum()}),
    "an argument of the stream's shape": (lambda a, b, mask: (mask, 2 * a), (MASK, A)),
    "a new shape": (lambda a, b, mask: a.sum(), A),
    "the stream itself": (lambda a, b, mask: (a, a.sum()), (A, A.sum())),
    "a written stream": (lambda a, b, mask: (a.add_(1), None), (A, None)),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("result", RESULTS)
def test_each_stream_leaves_as_it_came(make, runner, result, mode):
    forward, expected = RESULTS[result]
    module = make(forward)
    with hk.skip(module, ""), mode():
        arguments = A.clone(), B.clone(), MASK.clone()
        assert_close(runner(module)(*arguments), expected)
    assert_close(arguments, (A, B, MASK))


@pytest.mark.slow
def test_a_skip_gives_a_copy_with_a_gradient(make, runner):
    module, x = make(lambda x, scale: x.sin() * scale), leaf()
    with hk.skip(module, ""):
        runner(module)(x, 2).mul(5).sum().backward()
        assert module(scale=torch.ones(2), x=x).data_ptr() != x.data_ptr()
        assert_close(module(scale=torch.ones(2), x=x), x)
    assert listed(x.grad) == [5, 5]


def test_a_skipped_write_leaves_the_residual_alone():
    relu, x = nn.ReLU(inplace=True), leaf(-1.0, 2.0)
    with hk.skip(relu, ""):
        h = 3 * x
        y = relu(h) + h
    y.sum().backward()
    assert (listed(y), listed(x.grad)) == ([-6, 12], [6, 6])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, mask: (x + 1, x + 2), "two of its tensors"),
        (lambda x, mask: (x.sum(), None), "none of its tensors"),
        (lambda x, mask: (x.sum(), mask), "none of its tensors"),
        (lambda x, mask: None, "none of its tensors"),
    ],
)
def test_a_result_with_no_clear_stream_is_refused(make, forward, message):
    module = make(forward)
    with hk.skip(module, ""), pytest.raises(hk.HookError, match=f"{message}.*outputs=lambda"):
        module(torch.ones(2), torch.ones(3))


def test_what_else_a_skip_refuses(make):
    module, model = make(lambda *args: 0), tiny_gpt2()
    with pytest.raises(hk.UsageError, match="must be a Capture"):
        hk.skip(module, "", torch.ones(1))
    with hk.skip(module, ""), pytest.raises(hk.HookError, match="no argument"):
        module()
    with hk.skip(model, "transformer.h.0", lambda x, *args, **kwargs: x):
        with pytest.raises(hk.HookError, match=r"DynamicCache as '\w+'.*use_cache=False"):
            model(torch.tensor([[1, 2]]))


def test_an_error_of_the_module_says_that_skip_ran_it():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    with pytest.raises(RuntimeError, match="shapes") as raised, hk.skip(model, "*"):
        model(torch.ones(1, 2))
    assert "skip ran '1'" in raised.value.__notes__[0]
    assert "outputs=lambda" in raised.value.__notes__[0]


def test_a_module_that_fetches_weights_for_the_next_one_still_does():
    class Fetching(nn.Linear):
        def forward(self, x):
            nn.init.ones_(model[1].weight)
            return super().forward(x)

    model = nn.Sequential(Fetching(2, 2), nn.Linear(2, 1, bias=False))
    with hk.skip(model, "0"):
        assert listed(model(torch.tensor([1.0, 2.0]))) == [3]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_handed_on():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    shorter, x = copy.deepcopy(model), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    del shorter.layers[1]
    with hk.skip(model, "layers.1"), torch.no_grad():
        assert_close(*(each(x, src_key_padding_mask=padding) for each in (model, shorter)))


def test_only_the_rest_of_a_model_runs(runner):
    model, x = (
        nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2)),
        torch.randn(9, 2),
    )
    with hk.capture(model, "0") as acts:
        expected = model(x)
    model[0].weight = None
    with hk.skip(model, "0", acts):
        assert_close(runner(model)(-x), expected)
    assert acts["0"].min() < 0


def test_a_skips_function_gets_the_first_argument_by_position():
    model, ids = tiny_llama(), torch.tensor([[1, 2], [3, 4]])
    without = copy.deepcopy(model)
    nn.init.zeros_(without.model.layers[0].self_attn.o_proj.weight)
    with hk.skip(model, "model.layers.0.self_attn", lambda x, **kwargs: (0 * x, None)):
        assert_close(model(ids, use_cache=False).logits, without(ids).logits)
    with pytest.raises(TypeError) as raised, hk.skip(model, "model.layers.0", lambda x: x):
        model(ids, use_cache=False)
    assert "all arguments of 'model.layers.0'" in raised.value.__notes__[0]


def test_a_skips_function_writes_into_copies(make, runner):
    module, x = make(lambda x: 1 / 0), torch.ones(2)
    with hk.skip(module, "", lambda x: x.mul_(2)):
        assert listed(runner(module)(x)) == [2, 2]
    assert listed(x) == [1, 1]


def test_a_function_says_which_argument_a_skip_passes_on(make, runner):
    module, x = make(lambda positions, x: 1 / 0), leaf()
    with hk.skip(module, "", lambda positions, x: x):
        output = runner(module)(torch.zeros(2), x)
    output.mul(5).sum().backward()
    assert output.data_ptr() != x.data_ptr()
    assert listed(x.grad) == [5, 5]


def test_a_dataclass_stands_for_the_one_that_a_block_returns():
    @dataclasses.dataclass
    class State:
        hidden: torch.Tensor

    class Block(nn.Module):
        def forward(self, state):
            return State(2 * state.hidden)

    module = Block()
    with hk.skip(module, ""):
        assert listed(module(State(torch.ones(2))).hidden) == [1, 1]
