"""A sweep gives what a loop of patches gives."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import require_model, state_of, tiny_gpt2, tiny_llama
from tests.tools.sweep.models import Stack, after, batch_norm, ids


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


@torch.no_grad()
def by_loop(model, where, edit, inputs, metric, at, over):
    over, rows = [over] if isinstance(over, int) else over, []
    for name in hk.select(model, where):
        with hk.capture(model, name, at=at) as acts:
            call(model, inputs)
        shape, values = hk.leaves(acts.calls(name))[0][1].shape, []
        for cell in itertools.product(*(range(shape[dim]) for dim in over)):
            index = [slice(None)] * len(shape)
            for dim, number in zip(over, cell, strict=True):
                index[dim] = number
            with hk.patch(model, name, edit, at=at, index=tuple(index) if over else None):
                values.append(float(metric(call(model, copy.deepcopy(inputs)))))
        rows.append(torch.tensor(values).view([shape[dim] for dim in over]))
    return torch.stack(rows)


def check(model, where, edit, inputs, metric, at="output", over=1, **options):
    expected = by_loop(model, where, edit, inputs, metric, at, over)
    grid = hk.sweep(model, where, edit, inputs=inputs, metric=metric, at=at, over=over, **options)
    assert expected.unique().numel() > 1
    assert_close(grid.values.float(), expected, rtol=1e-4, atol=1e-6)
    assert grid.modules == [*hk.select(model, where)]
    assert not hk.list_hooks(model)
    return grid


def built(model, config, **sizes):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, model)(getattr(transformers, config)(**sizes)).eval()


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": (tiny_gpt2, lambda: {"input_ids": ids(2, 4)}, "transformer.h.*", ".attn"),
    "llama": (tiny_llama, lambda: {"input_ids": ids(1, 4)}, "model.layers.*", ".self_attn"),
    "bert": (
        lambda: built("BertModel", "BertConfig", vocab_size=50, intermediate_size=8, **SIZES),
        lambda: {"input_ids": ids(2, 4), "attention_mask": torch.tensor([[1] * 4, [1, 1, 1, 0]])},
        "encoder.layer.*",
        ".attention.self",
    ),
    "t5": (
        lambda: built(
            *("T5ForConditionalGeneration", "T5Config"),
            vocab_size=50,
            d_model=16,
            d_kv=8,
            d_ff=8,
            num_layers=2,
            num_heads=2,
        ),
        lambda: {"input_ids": ids(2, 4), "decoder_input_ids": ids(2, 4)},
        "*.block.*.layer.0",
        ".SelfAttention",
    ),
    "vit": (
        lambda: built(
            "ViTModel", "ViTConfig", image_size=4, patch_size=2, intermediate_size=8, **SIZES
        ),
        lambda: {"pixel_values": torch.randn(2, 3, 4, 4)},
        lambda name, module: type(module).__name__ == "ViTLayer",
        lambda name, module: (
            type(module).__name__ in ("ViTAttention", "ViTSelfAttention")
            and any(isinstance(child, nn.Linear) for child in module.children())
        ),
    ),
}


def first_tensor(output):
    tensor = hk.leaves(output)[0][1]
    return (tensor * torch.linspace(0, 1, tensor.shape[-1])).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("by", ["head", "position", "channel", "head and position"])
@pytest.mark.parametrize("name", MODELS)
def test_transformers(name, by):
    build, new_inputs, blocks, attention = MODELS[name]
    model, where, at = build(), blocks, "input.0"
    if "head" in by:
        where, at = blocks + attention if isinstance(blocks, str) else attention, "attention.heads"
    with hk.capture(model, where, at=at) as clean:
        model(**new_inputs())
    over = {"channel": -1, "head and position": (1, 2)}.get(by, 1)
    check(model, where, clean, new_inputs(), first_tensor, at, over)


@pytest.mark.parametrize("over", [1, (2, 3), (-1, 1), ()])
def test_a_resnet(over):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [3], "layer_type": "basic"}
    model, x = built("ResNetModel", "ResNetConfig", **sizes), torch.randn(2, 3, 12, 12)
    check(model, "encoder.stages.0.layers.*", 0.5, x, first_tensor, over=over)


class Noting(nn.Linear):
    def forward(self, x, notes):
        notes.append(x.sin())
        return super().forward(x)


def noting():
    model = Stack(lambda self, layer, x: layer(x, self.notes).tanh() + sum(self.notes))
    model.layers = nn.ModuleList(Noting(4, 4) for _ in range(3))
    return model


def writing_into_its_argument():
    model = Stack(lambda self, layer, x: layer(h := x + 1) + h)
    model.layers = nn.ModuleList(
        nn.Sequential(nn.ReLU(inplace=True), each) for each in model.layers
    )
    return model


DEFEATING = {
    "batch second inside": lambda: Stack(
        lambda s, f, x: f(x.transpose(0, 1)).transpose(0, 1).tanh()
    ),
    "batch norm": batch_norm,
    "mean over rows": after(lambda y: y - y.mean(0)),
    "greatest row": after(lambda y: y + y.amax(0)),
    "rows rolled": after(lambda y: y + y.roll(1, 0)),
    "rows flipped": after(lambda y: y + y.flip(0)),
    "row numbers": after(lambda y: y + torch.arange(len(y)).view(-1, 1, 1)),
    "batch size": after(lambda y: y / len(y)),
    "a fixed batch size": after(lambda y: y.view(2, 5, 4)),
    "state that a skipped module fills": noting,
    "a write into an argument": writing_into_its_argument,
    "each layer twice": lambda: Stack(lambda self, layer, x: layer(layer(x).tanh())),
    "a scalar output": lambda: Stack(finish=lambda x: x.square().mean()[None]),
    "an opaque output": lambda: Stack(finish=lambda x: SimpleNamespace(y=x)),
    "a number for an output": lambda: Stack(finish=lambda x: SimpleNamespace(y=x.sum().item())),
}


def anything(output):
    return torch.as_tensor(getattr(output, "y", output)).sin().sum()


@pytest.mark.parametrize("over", [-1, 1])
@pytest.mark.parametrize("name", DEFEATING)
def test_models_that_defeat_a_shortcut(name, over):
    model, x = DEFEATING[name](), torch.randn(2, 5, 4)
    expected = by_loop(copy.deepcopy(model), "layers.*", 2.0, x, anything, "output", over)
    before = copy.deepcopy(model.state_dict())
    grid = hk.sweep(model, "layers.*", 2.0, inputs=x, metric=anything, over=over)
    assert_close(grid.values.float(), expected)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_metric_that_reads_the_cache_or_the_loss():
    model, tokens = tiny_gpt2(), ids(2, 4)
    inputs = {"input_ids": tokens, "labels": tokens}
    check(model, "transformer.h.*", 0, inputs, lambda output: output.loss)

    def cached(output):
        return sum(layer.values.square().sum() for layer in output.past_key_values.layers)

    check(model, "transformer.h.*", 1, inputs, cached, at="input.0")


def test_rows_that_cells_share():
    model = Stack(lambda self, layer, x: layer(x).tanh().cumsum(1), width=256)
    check(model, "layers.*", torch.neg, torch.randn(2, 6, 256), lambda y: y.mean())


@pytest.mark.parametrize("batch_size", [1, 2, 3, 16])
def test_the_shortcuts_are_taken_within_the_batch_size(batch_size):
    model, rows = Stack(), {0: [], 2: []}
    for number, seen in rows.items():
        forward = model.layers[number].forward
        model.layers[number].forward = lambda x, f=forward, seen=seen: seen.append(len(x)) or f(x)
    hk.sweep(
        model,
        "layers.1",
        0,
        inputs=torch.randn(2, 30, 4),
        metric=torch.sum,
        over=1,
        batch_size=batch_size,
    )
    assert 4 <= len(rows[0]) <= 5  # three calls for the survey, and one or two to check cells
    assert max(rows[2]) == (2 * batch_size if batch_size > 2 else 2)


def test_an_edit_sees_one_cell_and_the_plain_inputs():
    model, x = Stack(), torch.randn(2, 5, 4)
    check(model, "layers.*", lambda h, at: h - h.mean() + at.inputs["x"][:, 0], x, torch.sum)


def test_hooks_and_outer_patches_hold():
    model, x = Stack(), torch.randn(2, 5, 4)
    with (
        hk.register_forward_hook(model.layers[0], lambda m, args, y: y + 1),
        hk.patch(model, "layers.0", torch.neg),
    ):
        expected = by_loop(model, "layers.*", 0, x, torch.sum, "output", 1)
        grid = hk.sweep(model, "layers.*", 0, inputs=x, metric=torch.sum, over=1)
    assert_close(grid.values, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("over", [1, (2, 1), ()])
@pytest.mark.parametrize("edit", [0.0, lambda h: h - h.mean()])
def test_the_estimate_is_exact_for_a_linear_model(edit, over, mode):
    model, x = Stack(lambda self, layer, x: layer(x) + x.flip(1)), torch.randn(2, 5, 4)
    expected, calls = by_loop(model, "layers.*", edit, x, torch.sum, "output", over), []
    with mode(), hk.register_forward_hook(model, lambda *_: calls.append(1)):
        grid = hk.sweep(
            model, "layers.*", edit, inputs=x, metric=torch.sum, over=over, estimate=True
        )
    assert_close(grid.values, expected, rtol=1e-4, atol=1e-4)
    assert (calls, [weight.grad for weight in model.parameters()]) == ([1], [None] * 6)


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (after(nn.Dropout()), {}, "two results for one input"),
        (Stack, {"metric": lambda y: y[0]}, r"one number.*shape \(5, 4\)"),
        (Stack, {"metric": lambda y: None}, "one number"),
        (Stack, {"metric": 3}, "must be a function"),
        (Stack, {"over": 3}, r"dimension that 'output' of 'layers\.0' lacks"),
        (Stack, {"over": (1, -2)}, "twice"),
        (Stack, {"over": "a"}, "must be a dimension"),
        (Stack, {"edit": torch.ones(7)}, r"shape \(7,\), which does not fit"),
        (Stack, {"inputs": [1]}, "inputs must be"),
        (Stack, {"batch_size": 0}, "from 1 up"),
        (lambda: Stack(lambda s, f, x: f(x)[:, 1:]), {}, "make no grid"),
        (lambda: Stack(lambda s, f, x: x if f is s.layers[1] else f(x)), {}, r"layers\.1 never"),
    ],
)
def test_bad_input(model, options, message, estimate):
    model = model()
    usual = {"edit": 0, "inputs": torch.randn(2, 5, 4), "metric": torch.sum, "over": 1}
    with pytest.raises(hk.HookError, match=message):
        hk.sweep(model, "layers.*", **usual | options, estimate=estimate)
    assert not hk.list_hooks(model)


@pytest.mark.parametrize("moment", [0, 4, 7, 11])
def test_ctrl_c_leaves_nothing_behind(moment):
    def step(self, layer, x):
        if next(count) == moment:
            raise KeyboardInterrupt
        return self.norm(layer(x))

    model, count = Stack(step), itertools.count()
    model.norm = nn.BatchNorm1d(5)
    model.notes, before = [], copy.deepcopy(model.state_dict())
    states = [state_of(layer) for layer in model.layers]
    with pytest.raises(KeyboardInterrupt):
        hk.sweep(model, "layers.*", 0, inputs=torch.randn(2, 5, 4), metric=torch.sum, over=1)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert ([state_of(layer) for layer in model.layers], torch.is_grad_enabled()) == (states, True)


@pytest.mark.parametrize("over", [(), 1, (1, 2), (0, 1, 2)])
def test_tables_and_plots_keep_names_as_text(over):
    model = nn.Sequential()
    model.add_module("<b>$x^$", nn.Tanh())
    grid = hk.sweep(model, "*", 0, inputs=torch.ones(2, 3, 4), metric=torch.sum, over=over)
    assert_close(grid.baseline, torch.ones(24).tanh().sum())
    assert "baseline 18.28" in str(grid)
    assert "&lt;b&gt;$x^$" in grid._repr_html_()
    assert grid.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.hub
def test_the_heads_of_gpt2_that_find_the_indirect_object():
    transformers = pytest.importorskip("transformers")
    name = require_model("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def inputs(first, second):
        prompts = [
            f"<|endoftext|>When John and Mary went to the shops, {first} gave the bag to",
            f"<|endoftext|>When Tom and James went to the park, {second} gave the ball to",
        ]
        return {**tokenizer(prompts, return_tensors="pt"), "logits_to_keep": 1}

    def metric(output):
        last = output.logits[:, -1]
        return (last[[0, 1], [5335, 4186]] - last[[0, 1], [1757, 3700]]).mean()

    heads = {"where": "transformer.h.*.attn", "at": "attention.heads"}
    with hk.capture(model, heads["where"], at=heads["at"]) as clean:
        assert metric(model(**inputs("John", "James"))).item() == pytest.approx(3.0231, abs=1e-3)
    exact, estimate = (
        hk.sweep(model, edit=clean, inputs=inputs("Mary", "Tom"), metric=metric, over=1, **options)
        for options in (heads, heads | {"estimate": True})
    )
    # TransformerLens gives these.
    most = {(10, 7): -6.425, (8, 6): -1.616, (5, 5): -1.630, (9, 9): -1.661, (8, 10): -1.939}
    top = (exact.values - exact.baseline).abs().flatten().topk(5).indices.tolist()
    assert exact.baseline.item() == pytest.approx(-3.4996, abs=1e-3)
    assert {divmod(at, 12): exact.values.flatten()[at].item() for at in top} == pytest.approx(
        most, abs=2e-3
    )
    assert (
        torch.corrcoef(torch.stack([exact.values.flatten(), estimate.values.flatten()]))[0, 1]
        > 0.97
    )


def test_an_estimate_of_masked_scores():
    model, ids, where = tiny_gpt2().eval(), torch.tensor([[1, 2, 3, 4]]), "transformer.h.0.attn"
    options = {"at": "attention.scores", "over": 1, "inputs": ids, "estimate": True}
    options["metric"] = metric = lambda output: output.logits[0, -1, 5]
    with hk.capture(model, where, at="attention.scores", grads=True) as acts:
        (baseline := metric(model(ids))).backward()
    steps = ((3 - acts[where]) * acts.grads[where]).tril().sum((0, 2, 3))
    assert_close(hk.sweep(model, where, 3, **options).values[0], baseline.detach() + steps)
    with pytest.raises(hk.UsageError, match="no estimate"):
        hk.sweep(model, where, -torch.inf, **options)


def test_a_cache_among_the_inputs_stays_as_it_was():
    model, ids = tiny_llama().eval(), torch.tensor([[5, 6, 7, 8, 9]])
    cache = model(ids[:, :3], use_cache=True).past_key_values
    options = {"over": 1, "metric": lambda output: output.logits[0, -1, 5]}
    grid = hk.sweep(
        model, "**.layers.*", 0, inputs={"input_ids": ids[:, 3:], "cache": cache}, **options
    )
    assert cache.get_seq_length() == 3
    assert_close(grid.values, by_loop(model, "**.layers.*", 0, ids, at="output", **options)[:, 3:])


class Experts(nn.Module):
    """Each takes at most `share` of the batch's tokens, and drops the rest."""

    def __init__(self, share):
        super().__init__()
        self.share, self.gate, self.sizes = share, nn.Linear(8, 4), set()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        self.sizes.add(len(x))
        tokens = x.flatten(0, 1)
        result, chosen = tokens.clone(), self.gate(tokens).argmax(-1)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[: int(self.share * len(tokens)), 0]
            result[rows] += expert(tokens[rows])
        return result.view_as(x)


@pytest.mark.parametrize("seed", range(12))
def test_experts_whose_capacity_only_some_cells_reach(seed):
    torch.manual_seed(seed)
    model, (clean, x) = nn.Sequential(*map(Experts, [0.5] * 4)), torch.randn(2, 1, 8, 8)
    with hk.capture(model, "*") as acts:
        model(clean)
    check(model, "*", acts, x, torch.sum)


def test_experts_that_drop_nothing_share_a_call():
    model = nn.Sequential(Experts(1), Experts(1))
    check(model, "0", 0, torch.randn(1, 8, 8), torch.sum)
    assert max(model[1].sizes) == 9  # its cells and one with no edit, though 16 are allowed


def test_a_large_result_that_is_still_in_use_is_not_overwritten(monkeypatch):
    monkeypatch.setattr("hookkit.tools._sweep.shortcuts._LARGE", 0)
    model, kept = Stack(lambda self, layer, x: layer(x).detach().add_(x), width=256), []

    def metric(output):
        kept.append((output, output.clone()))
        return output.square().sum()

    check(model, "layers.*", torch.neg, torch.randn(2, 8, 256), metric)
    assert all(torch.equal(*pair) for pair in kept)
