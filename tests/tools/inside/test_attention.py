"""`attention.*` paths, against transformers' own `output_attentions` and plain arithmetic."""

import copy
import math
from contextlib import ExitStack
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import hookkit as hk
from tests.helpers import require_model

PARTS = [f"attention.{part}" for part in ("query", "key", "value", "scores", "probs", "heads")]
IDS = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 8, 7, 6, 5, 0]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 50}
WHISPER = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 32)]
}

# The type of model, its configuration, its attention modules, and its inputs.
MODELS = {
    "gpt2": ({"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50}, "**.attn", TEXT),
    "llama": (GROUPED, "**.self_attn", TEXT),
    "qwen3": (GROUPED, "**.self_attn", {"input_ids": IDS}),
    "mistral": ({**GROUPED, "sliding_window": 3}, "**.self_attn", TEXT),
    "gemma2": ({**GROUPED, "attn_logit_softcapping": 0.01}, "**.self_attn", TEXT),
    "bert": ({**SIZES, "vocab_size": 50}, "**.attention.self", TEXT),
    "gpt_neox": ({**SIZES, "vocab_size": 50}, "**.attention", TEXT),
    "vit": (
        {**SIZES, "image_size": 8, "patch_size": 4},
        "**.attention",
        {"pixel_values": torch.linspace(-9, 9, 384).sin().view(2, 3, 8, 8)},
    ),
    "t5": (
        {"num_layers": 1, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4, "vocab_size": 50},
        "**.*Attention",
        {**TEXT, "decoder_input_ids": IDS[:, :4]},
    ),
    "whisper": (
        {
            **WHISPER,
            "d_model": 32,
            "vocab_size": 50,
            "num_mel_bins": 4,
            "max_source_positions": 5,
            "decoder_start_token_id": 1,
        },
        "**.*_attn",
        {
            "input_features": torch.linspace(-9, 9, 80).sin().view(2, 4, 10),
            "decoder_input_ids": IDS[:, :4],
        },
    ),
}
RUNS = [
    (kind, kernel)
    for kind in MODELS
    for kernel in ("eager", "sdpa")
    if (kind, kernel) != ("gemma2", "sdpa")
]


@cache
def build(kind, kernel, head="AutoModel"):
    transformers = pytest.importorskip("transformers")
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, **MODELS[kind][0], **tokens, initializer_range=0.3
    )
    torch.manual_seed(0)
    return getattr(transformers, head).from_config(config, attn_implementation=kernel).eval()


def loss_of(output):
    hidden = output.last_hidden_state
    return (hidden * torch.linspace(-1, 1, hidden.numel()).view(hidden.shape).sin()).sum()


def reported_by_transformers(kind):
    output = build(kind, "eager")(**MODELS[kind][2], output_attentions=True)
    names = "attentions", "encoder_attentions", "decoder_attentions", "cross_attentions"
    probs = [each for name in names for each in output.get(name) or ()]
    return probs, torch.autograd.grad(loss_of(output), probs)


@pytest.mark.parametrize(("kind", "kernel"), RUNS)
@pytest.mark.parametrize("frozen", [False, True])
def test_all_six_parts(kind, kernel, frozen):
    model, (_, where, inputs) = copy.deepcopy(build(kind, kernel)), MODELS[kind]
    plain = model.requires_grad_(not frozen)(**inputs)
    with hk.capture(model, where, at=PARTS) as watched:
        assert torch.equal(model(**inputs).last_hidden_state, plain.last_hidden_state)
    with hk.capture(model, where, at=PARTS, grads=True) as acts:
        output = model(**inputs)
        loss_of(output).backward()
    assert torch.equal(output.last_hidden_state, plain.last_hidden_state)
    assert hk.compare(acts, watched).first is None

    probs, grads = reported_by_transformers(kind)
    assert_close([acts[name]["attention.probs"] for name in acts], probs, rtol=1e-4, atol=1e-5)
    assert_close(
        [acts.grads[name]["attention.probs"] for name in acts], list(grads), rtol=1e-3, atol=1e-4
    )
    for parts, gradients in zip(acts.values(), acts.grads.values(), strict=True):
        query, key, value, scores, probs, heads = parts.values()
        assert query.shape[1] == key.shape[1] == value.shape[1] == 4
        assert_close([scores.softmax(-1), probs @ value], [probs, heads], rtol=1e-4, atol=1e-5)
        assert_close(
            probs.mT @ gradients["attention.heads"],
            gradients["attention.value"],
            rtol=1e-3,
            atol=1e-4,
        )
        if kind not in ("gemma2", "t5"):  # which cap the product, and add a bias to it
            scale, is_seen = 1 if kind == "whisper" else 8**-0.5, scores > -1e30
            assert_close((query @ key.mT * scale)[is_seen], scores[is_seen], rtol=1e-4, atol=1e-4)


def halve_a_head(part):
    part[:, 1, -1] *= 0.5
    return part


@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "gemma2"])
@pytest.mark.parametrize("at", PARTS)
def test_an_edit_gives_the_same_under_both_kernels(kind, at):
    (_, where, inputs), results = MODELS[kind], []
    for kernel in "eager", "sdpa":
        model = build(kind, kernel)
        plain = model(**inputs).last_hidden_state
        with hk.patch(model, where, lambda part: part, at=at):
            assert torch.equal(model(**inputs).last_hidden_state, plain)
        with hk.patch(model, where, halve_a_head, at=at):
            output = model(**inputs)
        assert not torch.allclose(output.last_hidden_state, plain, rtol=0, atol=1e-6)
        results.append(
            [
                output.last_hidden_state,
                torch.autograd.grad(loss_of(output), [*model.parameters()][:1]),
            ]
        )
    assert_close(*results, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("edited", [None, *PARTS])
def test_generate_with_a_cache_and_padding(kind, beams, edited):
    ids, results = IDS.flip(1), []
    options = {
        "attention_mask": (ids > 0).long(),
        "num_beams": beams,
        "min_new_tokens": 3,
        "max_new_tokens": 3,
    }
    for kernel in "eager", "sdpa":
        model, where = build(kind, kernel, "AutoModelForCausalLM"), MODELS[kind][1]
        edit = halve_a_head if edited else lambda part: part
        with (
            hk.patch(model, where, edit, at=edited or "attention.key"),
            hk.capture(model, where, at=PARTS) as acts,
        ):
            tokens = model.generate(ids, **options)
        assert edited or torch.equal(tokens, model.generate(ids, **options))
        steps = acts.calls(next(iter(acts)))[1:]
        assert [step["attention.probs"].shape for step in steps] == [
            (2 * beams, 4, 1, n) for n in (7, 8)
        ]
        results.append(
            [tokens, [[step[at] for at in PARTS if at != "attention.scores"] for step in steps]]
        )
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kernel, reentrant):
    def run(wrap):
        model = copy.deepcopy(build("llama", kernel))
        embedded = model.embed_tokens(IDS)
        with hk.patch(model, "**.self_attn", halve_a_head, at="attention.probs"):
            with hk.capture(model, "**.self_attn", at=PARTS, grads=True) as acts:
                hidden = wrap(
                    lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state, embedded
                )
                hidden.sin().sum().backward()
        return acts, model.embed_tokens.weight.grad

    (expected, gradient), (acts, ours) = (
        run(lambda f, x: f(x)),
        run(partial(checkpoint, use_reentrant=reentrant)),
    )
    rows = hk.compare(acts, expected, rtol=1e-4, atol=1e-5)
    assert (len(rows), rows.first) == (24, None)
    assert_close(ours, gradient)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_autocast(kernel):
    model, (expected, _) = build("llama", kernel), reported_by_transformers("llama")
    with torch.autocast("cpu", torch.bfloat16):
        plain = model(**TEXT).last_hidden_state
        with hk.capture(model, "**.self_attn", at=PARTS, grads=True) as acts:
            assert torch.equal(model(**TEXT).last_hidden_state, plain)
    assert_close(
        acts["layers.0.self_attn"]["attention.probs"].float(), expected[0], rtol=0, atol=0.03
    )


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_torchs_multihead_attention(make, need_weights, masked):
    module, x = make.like(nn.MultiheadAttention, 8, 2), torch.randn(5, 3, 8)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1) if masked else None
    _, expected = module(x, x, x, attn_mask=mask, average_attn_weights=False)
    plain, _ = module(x, x, x, attn_mask=mask, need_weights=need_weights)
    with hk.capture(module, "", at=PARTS, grads=True) as acts:
        assert torch.equal(module(x, x, x, attn_mask=mask, need_weights=need_weights)[0], plain)
    assert_close(acts[""]["attention.probs"], expected)
    assert_close(module.out_proj(acts[""]["attention.heads"].permute(2, 0, 1, 3).flatten(2)), plain)
    with hk.patch(module, "", torch.zeros_like, at="attention.value"):
        assert_close(module(x, x, x, need_weights=need_weights)[0], torch.zeros_like(x))


@pytest.mark.filterwarnings("ignore:.*prototype stage")
def test_a_lost_fast_path_is_told():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(2, 3, 8)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    with torch.no_grad():
        plain = encoder(x)
        with (
            pytest.warns(hk.HookWarning, match="fused fast path"),
            hk.capture(encoder, "**.self_attn", at=PARTS),
        ):
            assert_close(encoder(x), plain)
        with (
            pytest.raises(hk.HookError, match=r"nested tensor.*set_fastpath_enabled"),
            hk.capture(encoder, "**.self_attn", at=PARTS),
        ):
            encoder(x, src_key_padding_mask=torch.tensor([[False] * 3, [False, False, True]]))


def test_dropout_inside_the_kernel(make):
    module, x = (
        make(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
        torch.randn(1, 2, 3, 4),
    )
    torch.manual_seed(0)
    plain = module(x)
    torch.manual_seed(0)
    with hk.capture(module, at="attention.probs") as acts:
        assert torch.equal(module(x), plain)
    assert_close(acts[""], (x @ x.mT / 2).softmax(-1))


@pytest.mark.cpu
@pytest.mark.parametrize("key_heads", [1, 2])
def test_the_kernels_dropout_mask_is_drawn_again(make, key_heads):
    kernel = partial(functional.scaled_dot_product_attention, dropout_p=0.5, enable_gqa=True)
    module = make(lambda q, k: kernel(q, k, k) + torch.rand(()))
    q, k = torch.randn(1, 2, 5, 4, requires_grad=True), torch.randn(1, key_heads, 5, 4)
    torch.manual_seed(0)
    probs = halve_a_head((q @ k.mT / 2).softmax(-1).clone())
    expected = functional.dropout(probs, 0.5) @ k + torch.rand(())
    torch.manual_seed(0)
    with hk.patch(module, "", halve_a_head, at="attention.probs"):
        with hk.capture(module, at=PARTS, grads=True) as acts:
            (output := module(q, k)).sum().backward()
    assert_close(output, expected)
    wanted = torch.autograd.grad(expected.sum(), (q, probs))
    assert_close((q.grad, acts.grads[""]["attention.probs"]), wanted)

    with pytest.raises(hk.HookError, match="has dropout inside"), FlopCounterMode(display=False):
        with hk.patch(module, "", halve_a_head, at="attention.probs"):
            module(q, k)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
@pytest.mark.parametrize("tool", ["watch", "grads", "identity", "edit"])
@pytest.mark.parametrize("saves_products", [True, False])
def test_selective_checkpointing(kernel, tool, saves_products):
    def policy(context, op, *args, **kwargs):
        name = op.overloadpacket.__name__
        return name in ("mm", "addmm", "bmm") if saves_products else not name.endswith("_")

    def gradients(wrap, at):
        model = copy.deepcopy(build("llama", kernel))
        edit = halve_a_head if tool == "edit" else lambda part: part
        with ExitStack() as stack:
            for path in at if tool in ("identity", "edit") else ():
                stack.enter_context(hk.patch(model, "**.self_attn", edit, at=path))
            if at and tool in ("watch", "grads"):
                stack.enter_context(hk.capture(model, "**.self_attn", at=at, grads=tool == "grads"))
            loss = loss_of(wrap(partial(model, use_cache=False), IDS))
        return torch.autograd.grad(loss, [*model.parameters()])

    contexts = partial(create_selective_checkpoint_contexts, policy)
    selective = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    expected = gradients(lambda f, x: f(x), PARTS if tool == "edit" else [])
    assert_close(gradients(selective, PARTS), expected, rtol=1e-3, atol=1e-4)


class WithChildren(nn.Module):
    def __init__(self):
        super().__init__()
        self.softmax, self.dropout = nn.Softmax(-1), nn.Dropout(1e-9)

    def forward(self, q, k, v):
        return self.dropout(self.softmax(q @ k.mT)) @ v


def by_einsum(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.transpose(1, 2), k.transpose(1, 2))
    return torch.einsum("bkhd,bhqk->bqhd", v.transpose(1, 2), scores.softmax(-1)).transpose(1, 2)


def with_a_router(q, k, v):
    return (q @ k.mT).softmax(-1) @ v + 0 * q.softmax(-1)


@pytest.mark.parametrize("forward", [by_einsum, with_a_router, WithChildren])
@pytest.mark.parametrize("key_heads", [1, 3])
def test_other_ways_to_write_it_out(make, forward, key_heads):
    module = forward() if forward is WithChildren else make(forward)
    q, k, v = torch.randn(2, 3, 3, 3), *torch.randn(2, 2, key_heads, 3, 3)
    probs = (q @ k.mT).softmax(-1)
    with hk.list_paths(module) as rows, hk.capture(module, "", at=PARTS) as acts:
        module(q, k, v)
    assert_close(
        [*acts[""].values()], [q, k.expand_as(q), v.expand_as(q), q @ k.mT, probs, probs @ v]
    )
    assert [row.path for row in rows if not row.module and "attention" in row.path] == PARTS
    with hk.patch(module, "", halve_a_head, at="attention.key"):
        assert_close(module(q, k, v), (q @ halve_a_head(k.expand_as(q).clone()).mT).softmax(-1) @ v)


@pytest.mark.parametrize(
    ("forward", "at", "reason"),
    [
        (lambda x: (x[0] @ x[0].mT).softmax(-1) @ x[0], "probs", r"shape \(2, 3, 3\)"),
        (lambda x: [(x @ x.mT).softmax(-1) @ x for _ in "ab"], "probs", "more than once"),
        (lambda x: (x @ x.mT + x @ x).softmax(-1) @ x, "query", "one product"),
        (lambda x: (x @ x, (x @ x.mT).softmax(-1) @ x), "key", "one product"),
        (lambda x: (x @ x.mT).softmax(-2) @ x, "probs", "no softmax"),
        (lambda x: (x @ x.mT).mT.softmax(-1) @ x, "scores", "no softmax"),
        (lambda x: (x @ x.mT, x.softmax(-1) @ x), "probs", "no softmax"),
        (lambda x: (x @ x.mT).softmax(-1).mT @ x, "heads", "not multiplied with values"),
    ],
)
def test_what_is_not_certain_is_refused(make, forward, at, reason):
    module = make(forward)
    with (
        pytest.raises(hk.HookError, match=rf"{reason}.*ops\.matmul\.0"),
        hk.capture(module, at=f"attention.{at}"),
    ):
        module(torch.randn(2, 2, 3, 3))


def test_a_pattern_of_none_points_to_the_path():
    model = build("gpt2", "sdpa")
    with pytest.warns(hk.HookWarning, match=r"attention\.probs") as caught:
        with hk.capture(model, "**.attn", at="output.1") as acts:
            model(IDS)
    assert (len(caught), [*acts.values()]) == (1, [None, None])


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def gpt2(request):
    transformers = pytest.importorskip("transformers")
    name = require_model("openai-community/gpt2")
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=request.param
    )


@pytest.mark.hub
def test_gpt2s_induction_heads(gpt2):
    with hk.capture(gpt2, "**.attn", at="attention.probs") as acts, torch.no_grad():
        gpt2(torch.tensor([[50256] + 2 * [1000 + 137 * i for i in range(20)]]), logits_to_keep=1)
    scores = torch.cat([probs.diagonal(-19, -2, -1)[..., 2:].mean(-1) for probs in acts.values()])
    best = scores.flatten().topk(5)
    assert [divmod(at, 12) for at in best.indices.tolist()] == [
        (7, 10),
        (5, 5),
        (6, 9),
        (5, 1),
        (7, 2),
    ]
    assert best.values.tolist() == pytest.approx([0.8989, 0.8722, 0.8661, 0.8205, 0.7871], abs=2e-4)


@pytest.mark.hub
def test_gpt2s_name_mover(gpt2):
    # "When Mary and John went to the store, John gave a drink to"
    ids = torch.tensor(
        [[2215, 5335, 290, 1757, 1816, 284, 262, 3650, 11, 1757, 2921, 257, 4144, 284]]
    )
    layer = "transformer.h.9.attn"

    def logits():
        return gpt2(ids, logits_to_keep=1).logits[0, -1, [5335, 1757]]

    def setting(index, number):
        return lambda part: [part.__setitem__(index, number), part][1]

    with hk.patch(gpt2, layer, setting((slice(None), 9), 0), at="attention.heads"):
        assert logits().tolist() == pytest.approx([-81.0882, -83.2793], abs=2e-3)
    with hk.patch(gpt2, layer, setting((..., -1, 1), -math.inf), at="attention.scores"):
        assert logits().tolist() == pytest.approx([-81.6071, -83.6566], abs=2e-3)
    with hk.capture(gpt2.requires_grad_(False), layer, at="attention.probs", grads=True) as acts:
        mary, john = logits()
        (mary - john).backward()
    assert [mary.item(), john.item()] == pytest.approx([-80.6043, -82.6107], abs=2e-3)
    assert [each[layer][0, 9, -1, 1].item() for each in (acts, acts.grads)] == pytest.approx(
        [0.36249, 0.59990], abs=2e-4
    )
