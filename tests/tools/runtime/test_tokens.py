"""`tokens`, against each prompt alone: unpadded, with no cache, and with torch's own hooks."""

import copy
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import tiny_llama

transformers = pytest.importorskip("transformers")

PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [10, 11], [12, 13, 14, 15]]
N = torch.tensor([*map(len, PROMPTS)])
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0}
DIRECTION = torch.linspace(-2, 2, 32)
KEYS = {
    "all": lambda n: slice(None),
    "one": lambda n: 1,
    "a range": lambda n: slice(2, 5),
    "every other": lambda n: slice(1, None, 2),
    "the prompt's last": lambda n: n - 1,
    "the prompt": lambda n: slice(n),
    "from the prompt's last": lambda n: slice(n - 1, None),
}
FROM_THE_END = {"last": lambda n: -1, "last two": lambda n: slice(-2, None)}


def built(kind, auto="AutoModelForCausalLM", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return getattr(transformers, auto).from_config(config).eval().requires_grad_(False)


def llama(**options):
    return built("llama", eos_token_id=None, **options)


def padded(side="left", prompts=PROMPTS):
    ids = nn.utils.rnn.pad_sequence([*map(torch.tensor, prompts)], True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def at_positions(key, count):
    mask = torch.zeros(count, dtype=torch.bool)
    mask[key if isinstance(key, slice) or key < count else []] = True
    return mask


def steering_by_hand(module, key):
    def hook(module, args, output):
        h = output[0] if isinstance(output, tuple) else output
        h = h + at_positions(key, h.shape[-2])[:, None] * DIRECTION
        return (h, *output[1:]) if isinstance(output, tuple) else h

    return module.register_forward_hook(hook)


def steering(model, where, key, **options):
    return hk.patch(model, where, lambda h: h + DIRECTION, index=hk.tokens[key], **options)


def outputs_alone(model, where, prompts=PROMPTS):
    seen = []
    with model.get_submodule(where).register_forward_hook(lambda m, a, y: seen.append(y)):
        for prompt in prompts:
            model(torch.tensor([prompt]))
    return [(y[0] if isinstance(y, tuple) else y)[0] for y in seen]


@pytest.mark.parametrize("key", KEYS | FROM_THE_END)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch(side, key):
    model, where, inputs, key = llama(), "model.layers.0", padded(side), (KEYS | FROM_THE_END)[key]
    with hk.capture(model, where, index=hk.tokens[key(N)]) as acts:
        model(**inputs)
    with hk.monitor(model, where, index=hk.tokens[key(N)]) as monitor:
        model(**inputs)
    expected = torch.cat(
        [h[at_positions(key(len(h)), len(h))] for h in outputs_alone(model, where)]
    )
    assert_close(acts[where], expected, atol=1e-4, rtol=0)
    assert monitor.read()[0].mean == pytest.approx(expected.mean().item(), abs=1e-4)

    with steering(model, where, key(N)):
        logits = model(**inputs).logits
    for prompt, row, mask in zip(PROMPTS, logits, inputs["attention_mask"], strict=True):
        with steering_by_hand(model.model.layers[0], key(len(prompt))):
            assert_close(row[mask > 0], model(torch.tensor([prompt])).logits[0], atol=1e-4, rtol=0)


WAYS = {
    "the default cache": (llama, {}),
    "no cache": (llama, {"use_cache": False}),
    "a static cache": (llama, {"cache_implementation": "static"}),
    "a static cache, eager": (
        lambda: llama(attn_implementation="eager"),
        {"cache_implementation": "static"},
    ),
    "a sliding cache": (lambda: built("mistral", sliding_window=3, num_key_value_heads=2), {}),
    "a static sliding cache": (
        lambda: built("gemma2", sliding_window=3, num_key_value_heads=2, head_dim=8),
        {"cache_implementation": "static"},
    ),
    "chunks": (llama, {"prefill_chunk_size": 2}),
    "static chunks": (llama, {"prefill_chunk_size": 2, "cache_implementation": "static"}),
    "beams": (llama, {"num_beams": 2}),
    "samples": (llama, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}),
}


def generated(model, inputs, **options):
    """The scores of each step, as (rows, steps, vocabulary)."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    return torch.stack(model.generate(**inputs, max_new_tokens=3, **options).logits, 1)


def generated_alone(model, module, key, prompts=PROMPTS, **options):
    found = []
    for prompt in prompts:
        with steering_by_hand(module, key(len(prompt))):
            found += [generated(model, padded(prompts=[prompt]), use_cache=False, **options)]
    return torch.cat(found)


@pytest.mark.parametrize("key", ["one", "the prompt", "from the prompt's last"])
@pytest.mark.parametrize("way", WAYS)
def test_generate(way, key):
    model, options, key = WAYS[way][0](), WAYS[way][1], KEYS[key]
    alone = {name: each for name, each in options.items() if "cache" not in name}
    alone.pop("prefill_chunk_size", None)
    expected = generated_alone(model, model.model.layers[0], key, **alone)
    with steering(model, "model.layers.0", key(N)):
        for _ in range(2):
            assert_close(generated(model, padded(), **options), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_capture_in_generate_has_no_rows_where_a_call_has_none(cache):
    model, where = llama(), "model.layers.0"
    with hk.capture(model, where, index=hk.tokens[N - 1]) as acts:
        generated(model, padded(), cache_implementation=cache)
    assert [len(rows) for rows in acts.calls(where)] == [3, 0, 0]
    expected = torch.stack([h[-1] for h in outputs_alone(model, where)])
    assert_close(acts.calls(where)[0], expected, atol=1e-4, rtol=0)


def test_an_assistant_model():
    model, assistant, key = llama(), llama(num_hidden_layers=1), KEYS["the prompt's last"]
    expected = generated_alone(model, model.model.layers[0], key, PROMPTS[:1])
    with steering(model, "model.layers.0", key(7)):
        found = generated(model, padded(prompts=PROMPTS[:1]), assistant_model=assistant)
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_lora_wrapper():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, key = peft.get_peft_model(llama(), config).eval(), KEYS["from the prompt's last"]
    layer = model.base_model.model.model.layers[0]
    with steering(model, layer, key(N)):
        found = generated(model, padded())
    assert_close(found, generated_alone(model, layer, key), atol=1e-3, rtol=0)


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["padded", "with only a cache"])
def test_a_model_with_no_position_ids(prompts):
    model, key = built("bloom"), KEYS["from the prompt's last"]
    with steering(model, "transformer.h.0", key(N[: len(prompts)]), at="output.0"):
        found = generated(model, padded(prompts=prompts))
    expected = generated_alone(model, model.transformer.h[0], key, prompts)
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_mixture_of_experts_has_its_tokens_in_one_dimension():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = built("qwen2_moe", num_key_value_heads=2, shared_expert_intermediate_size=8, **sizes)
    where, key = "model.layers.0.mlp.shared_expert", KEYS["from the prompt's last"]
    with steering(model, where, key(N)):
        found = generated(model, padded())
    assert_close(found, generated_alone(model, model.get_submodule(where), key), atol=1e-3, rtol=0)


def test_a_vision_language_model():
    vision = {**SIZES, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama().config, image_token_index=1
    )
    torch.manual_seed(0)
    model, key = transformers.LlavaForConditionalGeneration(config).eval(), lambda n: slice(n, None)
    prompts, images = [[1] * 4 + prompt for prompt in PROMPTS], torch.randn(3, 3, 8, 8)
    layer = model.model.language_model.layers[0]
    with steering(model, layer, key(N + 4)):
        found = generated(model, padded(prompts=prompts), pixel_values=images, suppress_tokens=[1])
    for row, prompt, image in zip(found, prompts, images, strict=True):
        expected = generated_alone(
            model, layer, key, [prompt], pixel_values=image[None], suppress_tokens=[1]
        )
        assert_close(row, expected[0], atol=1e-3, rtol=0)


def test_an_encoder_and_a_decoder_each_have_their_own():
    sizes = {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    model = built("t5", "AutoModelForSeq2SeqLM", **sizes)
    names = "encoder.block.0.layer.1", "decoder.block.0.layer.1.EncDecAttention.o"
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(steering_by_hand(model.get_submodule(name), 1))
        expected = [generated(model, padded(prompts=[p]), use_cache=False) for p in PROMPTS]
    with steering(model, names, 1):
        assert_close(generated(model, padded("right")), torch.cat(expected), atol=1e-3, rtol=0)
    with pytest.raises(hk.HookError, match="an encoder's and a decoder's"):
        with hk.capture(model, "lm_head", index=hk.tokens[:]):
            model(**padded(), labels=padded()["input_ids"])


def test_berts_embeddings():
    model = built("bert", "AutoModel")
    with hk.capture(model, "embeddings", index=hk.tokens[1:-1]) as acts:
        model(**padded("right"))
    assert_close(
        acts["embeddings"], torch.cat([h[1:-1] for h in outputs_alone(model, "embeddings")])
    )


@pytest.mark.parametrize("has_mask", [False, True])
def test_packed_sequences(has_mask):
    model, where = llama(), "model.layers.0"
    inputs = {"input_ids": torch.tensor([[id for prompt in PROMPTS for id in prompt]])}
    inputs["position_ids"] = torch.cat([torch.arange(n) for n in N])[None]
    if has_mask:
        blocks = [torch.ones(n, n).tril().bool() for n in N]
        inputs["attention_mask"] = torch.block_diag(*blocks)[None, None]
    with hk.capture(model, where, index=hk.tokens[1:]) as acts:
        model(**inputs, use_cache=False)
    expected = torch.cat([h[1:] for h in outputs_alone(model, where)])
    assert_close(acts[where], expected, atol=1e-4, rtol=0)
    with pytest.raises(hk.HookError, match="packs several"), steering(model, where, -1):
        model(**inputs, use_cache=False)


class GPT(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.run = nn.Embedding(50, 32), run
        self.block = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))

    def forward(self, idx, kv_cache=None):
        return self.run(self.block, self.embed(idx)).cumsum(1)


IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "compiled"])
def test_gradients_of_a_hand_written_model(way):
    model = GPT()
    twin, fast = copy.deepcopy(model), model
    with steering_by_hand(twin.block[0], slice(1, None)):
        h = twin.block[:2](twin.embed(IDS))
    h.retain_grad()
    twin.block[2](h).cumsum(1).square().sum().backward()
    if way == "compiled":
        fast = torch.compile(model, backend="aot_eager")
    elif way != "plain":
        model.run = lambda block, x: checkpoint(block, x, use_reentrant=way == "reentrant")
    with hk.capture(model, "block.1", index=hk.tokens[-1], grads=True) as acts:
        with steering(model, "block.0", slice(1, None)):
            loss = fast(IDS).square().sum()
        loss.backward()
    assert_close((acts["block.1"], acts.grads["block.1"]), (h[:, -1], h.grad[:, -1]))
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, twin)))


def test_a_feature_loss_on_tokens_in_a_checkpoint():
    model = GPT(lambda block, x: checkpoint(block, x, use_reentrant=False))
    h = model.block[0](model.embed(IDS))
    loss = h[:, 1].square().sum() + model.block[1:](h).cumsum(1).sum()
    expected = torch.autograd.grad(loss, model.block[0].weight)
    with hk.capture(model, "block.0", index=hk.tokens[1], detach=False) as acts:
        loss = model(IDS).sum() + acts["block.0"].square().sum()
    assert_close(torch.autograd.grad(loss, model.block[0].weight), expected)


@pytest.mark.parametrize("heads", [2, [0, 3], slice(1, 3)])
def test_further_indices_apply_to_the_rest(heads):
    model, where, index = llama(), "model.layers.0.self_attn", (hk.tokens[-1], heads)
    with hk.capture(model, f"{where}.o_proj", at="input.0") as merged:
        with hk.capture(model, where, at="attention.heads", index=index) as acts:
            model(**padded("right"))
        with hk.patch(model, where, 0, at="attention.heads", index=index):
            model(**padded("right"))
    plain, edited = (h.unflatten(-1, (4, 8)) for h in merged.calls(f"{where}.o_proj"))
    assert_close(acts[where], plain[range(3), N - 1][:, heads])
    for row, last in enumerate(N - 1):
        plain[row, last, heads] = 0
    assert_close(edited, plain)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_capture_carries_a_state_between_prompts_of_other_lengths(on_disk, tmp_path):
    model, where, others = llama(), "model.layers.0", [[20], [21, 22, 23], [24, 25]]
    with hk.capture(model, where, index=hk.tokens[-1], to=tmp_path if on_disk else None) as acts:
        model(**padded("right"))
    source = hk.load(tmp_path) if on_disk else copy.deepcopy(acts)
    with hk.patch(model, where, source, index=hk.tokens[-1]), hk.capture(model, where) as after:
        model(**padded("left", others))
    expected = torch.stack([h[-1] for h in outputs_alone(model, where)])
    assert_close(after[where][:, -1], expected, atol=1e-4, rtol=0)
    with pytest.raises(hk.HookError, match="Give patch an index"), hk.patch(model, where, source):
        model(**padded())
    with pytest.raises(hk.HookError, match="made with index="):
        hk.skip(model, where, source)
    with pytest.raises(hk.HookError, match="made with index="):
        hk.sweep(model, where, source, inputs=padded(), metric=lambda out: out.logits.sum())


def test_a_whole_capture_is_indexed_alike():
    model = GPT()
    with hk.capture(model, "embed") as whole:
        model(IDS + 1)
    with hk.patch(model, "embed", whole, index=hk.tokens[1]):
        found = model(IDS)
        with pytest.raises(hk.HookError, match="make the capture with an index= too"):
            model(IDS[:, :2])
    assert_close(found, model(IDS + torch.tensor([0, 1, 0])))


def test_a_plain_index_comes_before_keep():
    model = GPT()
    with hk.capture(model, "embed", index=np.s_[:, -1], keep=lambda h: h.sum(0)) as acts:
        model(IDS)
    assert_close(acts["embed"], model.embed(IDS[:, -1]).sum(0))
    with pytest.raises(hk.HookError, match="picks nothing.*tokens"):
        with hk.capture(model, "embed", index=np.s_[:, 3:]):
            model(IDS)


@pytest.mark.parametrize(
    "key",
    [1.5, True, None, "a", [1, 2], (slice(None), -1), slice(None, None, -1), slice(0.5), N > 2],
    ids=str,
)
def test_a_key_that_is_no_position(key):
    with pytest.raises(hk.UsageError, match=r"tokens\[...\]"):
        hk.tokens[key]


def test_how_tokens_print():
    shown = [hk.tokens[-1], hk.tokens[:], hk.tokens[np.int64(1) :: 2], hk.tokens[:N]]
    assert str(shown) == "[tokens[-1], tokens[:], tokens[1::2], tokens[:tensor([7, 2, 4])]]"


def square_mask(side):
    return padded(side)["attention_mask"].bool()[:, None, None] & torch.ones(7, 7).tril().bool()


def test_left_padding_under_a_square_mask():
    model = llama()
    with hk.capture(model, "model.embed_tokens", at="input.0", index=hk.tokens[0]) as acts:
        model(padded()["input_ids"], square_mask("left"))
    assert acts["model.embed_tokens"].tolist() == [3, 10, 12]


BAD = {
    "no place for": ("model.rotary_emb", {"at": "output.0"}, lambda m: m(**padded())),
    "a cached key": (
        "model.layers.0.self_attn",
        {"at": "attention.key"},
        lambda m: generated(m, padded()),
    ),
    "3 rows, and tokens.* 2 numbers": (
        "model.norm",
        {"index": hk.tokens[N[:2]]},
        lambda m: m(**padded()),
    ),
    "not all on the left": (
        "model.norm",
        {},
        lambda m: m(padded("right")["input_ids"], square_mask("right")),
    ),
    "or pad on the left": (
        "model.norm",
        {},
        lambda m: generated(m, padded("right"), cache_implementation="static"),
    ),
    "no call that was given them": ("model.norm", {}, lambda m: m.model.norm(torch.ones(1, 1, 32))),
    "comes first": ("model.norm", {"index": (0, hk.tokens[0])}, None),
    "cannot index": ("model.norm", {"index": hk.tokens}, None),
}


@pytest.mark.parametrize("tool", [hk.capture, lambda *args, **rest: hk.patch(*args, 0, **rest)])
@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_known_is_refused(message, tool):
    model, (where, options, run) = tiny_llama(), BAD[message]
    with pytest.raises(hk.HookError, match=message):
        with tool(model, where, **{"index": hk.tokens[:]} | options):
            run(model)
    assert not [row for row in hk.list_hooks(model) if "hookkit" in type(row.hook).__module__]


def test_a_hand_written_model_whose_positions_cannot_be_known():
    model = GPT()
    with pytest.raises(hk.HookError, match="cache of unknown length"), steering(model, "embed", 0):
        model(IDS, kv_cache=[torch.ones(1)])
    with pytest.raises(hk.HookError, match="2-D integers"), steering(model.block, "0", 0):
        model.block(torch.ones(2, 3, 32))
    with pytest.raises(hk.HookError, match="No call had a token"), steering(model, "embed", 3):
        model(IDS)


def test_only_a_cache_after_a_padded_call_is_refused():
    model, key = built("mamba", state_size=4), KEYS["from the prompt's last"]
    with steering(model, "backbone.layers.0", key(7)):
        found = generated(model, padded(prompts=PROMPTS[:1]))
        with pytest.raises(hk.HookError, match="only a cache, which holds padding"):
            generated(model, padded())
    expected = generated_alone(model, model.backbone.layers[0], key, PROMPTS[:1])
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_mask_that_is_as_long_as_a_static_cache():
    model = built("bloom", eos_token_id=None)
    with hk.capture(
        model, "transformer.word_embeddings", at="input.0", index=hk.tokens[N - 1 :]
    ) as acts:
        result = model.generate(
            **padded(), max_new_tokens=4, cache_implementation="static", disable_compile=True
        )
    assert torch.equal(torch.stack(acts.calls("transformer.word_embeddings"), 1), result[:, 6:-1])


def test_as_many_heads_as_tokens_is_refused():
    """Gemma 3 normalizes its queries with the heads first."""
    model = built("gemma3_text", head_dim=8, num_key_value_heads=4)
    with pytest.raises(hk.HookError, match="heads cannot be told from this call's 4 tokens"):
        with hk.capture(model, "model.layers.0.self_attn.q_norm", index=hk.tokens[-1]):
            model(torch.tensor([[7, 8, 9, 10]]))
