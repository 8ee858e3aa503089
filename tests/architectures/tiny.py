"""A tiny random model of any type that transformers has, with inputs that it accepts.

The default configuration is shrunk by rules about the names of its fields. No rule names a model.
"""

import copy
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy
import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, HEADS, DEPTH_OF_A_HEAD = 128, 64, 4, 16
MOST_WEIGHTS = 20_000_000
HEADS_FIRST = [
    *("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "CTC"),
    *("IMAGE_TEXT_TO_TEXT", "IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "DEPTH_ESTIMATION"),
]

LAYERS = (
    r"(.+_)?(num|n)_(?!feat_extract|conv)(.+_)?layers?|(en|de)coder_layers|depth|layers|num_blocks"
)
KEY_HEADS = r"(num|n)_(.+_)?(key_value|kv)_heads|num_query_groups|n_head_kv"
# A field is capped by the first of these that matches its name.
CAPS = {
    r".*vocab_size.*": VOCABULARY,
    # Attention
    KEY_HEADS: 2,
    r"mamba_(n|num)_heads|ssm_num_heads": 8,
    r".*_heads|(.+_)?(num|n)_(.+_)?head": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": DEPTH_OF_A_HEAD // 2,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|.*(?<!dt)(?<!step)_rank": DEPTH_OF_A_HEAD,
    r"sliding_window": 4,
    # State spaces
    r".*(state_size|state_dim|d_state|chunk_size|_rank)": 8,
    r"mamba_d_ssm": 2 * WIDTH,
    # Experts, and which layers have them
    r".*(experts_per_tok.*|top_?k)|num_selected_experts|moe_k|.+_layer_period": 2,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers|.+_layer_offset": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|mtp_num.*": 0,
    r"(.+_)?(num|n)_(.+_)?experts": 4,
    # Widths and lengths
    r".*(intermediate|ffn|ff|mlp|inner|feed_?forward)_(hidden_)?(size|dim).*": 96,
    r"d_ff|dff|[dn]_inner|dim_ff": 96,
    r".*(hidden|embedding)_(size|dim).*|.*(embed|projection|proj)_dim.*": WIDTH,
    r"d_model|n_embd|d_embed|(emb_|output_|model_)?dim|(lru_)?width|.*initial_channel": WIDTH,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 512,
    r"max_source_positions": 32,
    r"num_queries": 10,
}
# For fields that a default configuration leaves open.
FILLERS = {
    "head_dim": DEPTH_OF_A_HEAD,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "attn_layer_indices": [1],
}


@dataclass
class Tiny:
    model: torch.nn.Module
    inputs: dict
    blocks: str | None = None
    """A pattern for the ends of the true blocks' names, where the library does not declare them."""

    def __call__(self, **options):
        torch.manual_seed(1)
        numpy.random.seed(1)  # speech models draw from it
        return self.model(**copy.deepcopy(self.inputs), **options)

    def written_out(self):
        """The same model with eager attention."""
        config = copy.deepcopy(self.model.config)
        twin = type(self.model)._from_config(config, attn_implementation="eager")
        twin.float().eval().load_state_dict(self.model.state_dict())
        return Tiny(twin, self.inputs)


def model_classes():
    """For each type of model, the names of its classes, with those that have a head first."""
    found = {}
    for table in *(f"MODEL_FOR_{head}" for head in HEADS_FIRST), "MODEL":
        for kind, names in getattr(modeling_auto, f"{table}_MAPPING_NAMES").items():
            found.setdefault(kind, []).append(names if isinstance(names, str) else names[0])
    return found


def build(kind):
    """Raises the first error that it met, if no attempt gives a model that runs."""
    configure = transformers.CONFIG_MAPPING[kind]
    classes = [getattr(transformers, name) for name in model_classes()[kind]]
    cls = next((each for each in classes if each.config_class is configure), classes[0])
    defaults, errors = configure().to_dict(), []
    for layers, is_narrow in (2, True), (4, True), (2, False):
        fields = Shrinker(layers, is_narrow).shrink(defaults)
        changes = {key: value for key, value in fields.items() if value != defaults[key]}
        try:
            model = _instance(cls, configure, changes)
        except Exception as error:
            errors.append(error)
            continue
        for inputs in _guesses_at_inputs(model):
            try:
                return _tried(Tiny(model, inputs))
            except Exception as error:
                errors.append(error)
        if not errors:
            raise ValueError("it takes no text, image or sound")
    raise errors[0]


def _instance(cls, configure, changes):
    with torch.device("meta"):
        empty = cls._from_config(configure(**copy.deepcopy(changes)))
    if sum(t.numel() for t in (*empty.parameters(), *empty.buffers())) > MOST_WEIGHTS:
        raise MemoryError("it stays too large")
    torch.manual_seed(0)
    return shake(cls._from_config(configure(**copy.deepcopy(changes))).float().eval())


def shake(model):
    """New models attend evenly and have gates at zero, and a wrong result would not show."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            scale = 0.7 / weight[0].numel() ** 0.5 if weight.dim() > 1 else 0.1
            weight.data += scale * torch.randn_like(weight)
    return model


def _tried(tiny):
    with torch.no_grad():
        results = [t for t in tensors_in(tiny()).values() if t.is_floating_point()]
    if not results or any(t.isnan().any() for t in results):
        raise ValueError("it gives no usable output")
    return tiny


def tensors_in(value, path=""):
    """By path. The oracle does not rely on hookkit's own walk."""
    if isinstance(value, torch.Tensor):
        return {path: value}
    items = enumerate(value) if isinstance(value, list | tuple) else ()
    items = value.items() if isinstance(value, dict) else items
    return {p: t for key, item in items for p, t in tensors_in(item, f"{path}.{key}").items()}


@dataclass
class Shrinker:
    layers: int
    is_narrow: bool
    """False leaves the widths alone, for models whose sizes depend on each other in other ways."""
    has_video: bool = False

    def shrink(self, fields):
        has_stages = "depths" in fields  # then a number of layers is one of stages, which stays
        layers = 99 if has_stages else self.layers
        has_video = self.has_video or any(
            f"{k}_start_token_id" in fields for k in ("vision", "video")
        )
        own = Shrinker(layers, self.is_narrow, has_video)
        rope = fields.get("rope_parameters")
        if has_video and "vocab_size" in fields and isinstance(rope, dict):
            fields = fields | {"rope_parameters": {"mrope_section": [1, 1, 1]} | rope}
        new = {key: own._field(key, fields) for key in fields if key != "per_layer_config"}
        for key in new:  # heads that were not grouped stay so
            is_ungrouped = fields[key] in (None, fields.get("num_attention_heads"))
            if re.fullmatch(KEY_HEADS, key) and is_ungrouped and "num_attention_heads" in new:
                new[key] = new["num_attention_heads"]
        return new | _dependent_sizes(fields, new) if self.is_narrow else new

    def _field(self, key, fields):
        value = fields[key]
        if value is None:
            return FILLERS.get(key) if self.is_narrow else None
        if type(value) is int:
            return self._number(key, value)
        if isinstance(value, list | tuple):
            return self._list(key, value, fields)
        is_nested = isinstance(value, dict) and all(isinstance(k, str) for k in value)
        return self.shrink(value) if is_nested and key != "label2id" else value

    def _number(self, key, value):
        cap = next((cap for pattern, cap in CAPS.items() if re.fullmatch(pattern, key)), None)
        if cap is not None and (self.is_narrow or "vocab" in key):
            return min(value, cap)
        if re.fullmatch(LAYERS, key):
            return min(value, self.layers)
        is_token = re.search(r"(token_id|token_index|_idx)$", key)
        return VOCABULARY - 1 - value % 20 if is_token and value >= VOCABULARY else value

    def _list(self, key, items, fields):
        counts = [v for k, v in fields.items() if re.fullmatch(LAYERS, k) and type(v) is int]
        if key == "depths":
            return [min(each, 2) if type(each) is int else each for each in items]
        if key == "mrope_section" and self.is_narrow and items:
            total = int(DEPTH_OF_A_HEAD // 2 * fields.get("partial_rotary_factor", 1))
            share, rest = divmod(total, len(items))
            return [share + rest] + [share] * (len(items) - 1)
        if len(items) > self.layers and len(items) in counts and "conv" not in key:
            kinds = [each for at, each in enumerate(items) if items.index(each) == at]
            return ([kinds[0]] * self.layers + kinds)[-self.layers :]  # a layer of each kind
        if self.is_narrow and key == "num_heads":
            return [HEADS for _ in items]
        if self.is_narrow and key in ("conv_dim", "hidden_sizes"):
            return [min(each, WIDTH) for each in items]
        return items


def _dependent_sizes(old, new):
    numbers, sizes = {key for key, value in new.items() if type(value) is int}, {}
    if "depths" in old and "embed_dim" in numbers:  # each stage doubles the width
        sizes["embed_dim"] = min(old["embed_dim"], 16)
        sizes |= {"hidden_size": 16 << len(old["depths"]) - 1, "window_size": 2}
    if "image_size" in numbers:
        patch = old["patch_size"] if "patch_size" in numbers else 0
        sizes["image_size"] = min(old["image_size"], 4 * patch if patch >= 8 else 64)
    if "qk_rope_head_dim" in numbers:
        sizes |= {"head_dim": DEPTH_OF_A_HEAD // 2, "qk_head_dim": DEPTH_OF_A_HEAD}
    if "expand" in new and {"num_heads", "head_dim"} <= numbers:
        sizes["num_heads"] = int(new["expand"] * WIDTH) // new["head_dim"]
    return {key: size for key, size in sizes.items() if key in numbers}


def _setting(config, names, default):
    parts = [
        getattr(config, f"{k}_config", None) for k in ("vision", "audio", "encoder", "backbone")
    ]
    for part in *parts, config:
        for name in names.split():
            with suppress(Exception):  # some are properties that raise
                if (value := getattr(part, name)) is not None:
                    return value
    return default


def _guesses_at_inputs(model):
    """Batches of two, the richest first. The second text is padded."""
    takes = inspect.signature(model.forward).parameters
    ids = torch.randint(5, 30, (2, 7))
    text = {"input_ids": ids, "attention_mask": torch.tensor([[1] * 7, [1] * 5 + [0] * 2])}
    text = {key: value for key, value in text.items() if key in takes and "input_ids" in takes}
    rest = {"decoder_input_ids": ids[:, :5].clone()} if "decoder_input_ids" in takes else {}
    for medium in _media(model.config, takes):
        slots = {}
        if text and "pixel_values" in medium:
            with suppress(Exception):  # not every model puts its images among the tokens
                slots = _with_image_tokens(model, medium, text, takes)
        yield text | rest | medium | slots
    if text:
        yield text | rest
        yield text | rest | {"use_cache": False}


def _media(config, takes):
    patch = _setting(config, "patch_size", None)
    if "image_grid_thw" in takes and isinstance(patch, int):  # images as rows of patches
        size = 3 * _setting(config, "temporal_patch_size", 1) * patch**2
        yield {
            "pixel_values": torch.randn(32, size),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        }
        return
    side = _setting(config, "image_size", 64) or 64
    image = _setting(config, "num_channels", 3), *([side] * 2 if type(side) is int else side[-2:])
    if "pixel_values" in takes and max(image[1:]) <= 256:
        yield {"pixel_values": torch.randn(2, *image)}
        if 0 < (frames := _setting(config, "num_frames", 0)) <= 32:
            yield {"pixel_values": torch.randn(2, frames, *image)}
    if "input_features" in takes:
        bins = _setting(
            config, "num_mel_bins input_feat_per_channel feature_projection_input_dim", 80
        )
        yield {"input_features": torch.randn(2, bins, 64)}
        yield {"input_features": torch.randn(2, 64, bins)}
    if "input_values" in takes:
        yield {"input_values": torch.randn(2, 4000)}
        yield {"input_values": torch.randn(2, 1, 4000)}


@torch.no_grad()
def _with_image_tokens(model, images, text, takes):
    features = model.get_image_features(**images)
    features = tensors_in(getattr(features, "pooler_output", features)).values()
    count = sum(each.shape[:-1].numel() for each in features) // 2
    if count > 128:
        return {}
    slots = torch.full((2, count), model.config.image_token_id)
    ids = torch.cat([slots, text["input_ids"]], 1)
    found = {"input_ids": ids, "mm_token_type_ids": (ids == slots[0, 0]).long()}
    found["attention_mask"] = torch.cat([torch.ones_like(slots), text["attention_mask"]], 1)
    return {key: value for key, value in found.items() if key in takes}
