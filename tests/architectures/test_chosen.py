"""The checks on models that differ as much as can be. `nox -s architectures` runs all the rest."""

import pytest

pytest.importorskip("transformers")

import hookkit as hk
from tests.architectures import checks, tiny, vision

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore", "error::hookkit.HookWarning"),  # but not the models' own
]

CHOSEN = {
    "decoders": ["gpt2", "llama", "gemma2", "gpt_neox", "opt"],
    "one key head": ["falcon", "gpt_bigcode"],
    "experts": ["mixtral", "deepseek_v3", "qwen3_moe"],
    "state spaces, alone and mixed": ["mamba", "jamba", "qwen3_next"],
    "sinks": ["gpt_oss"],
    "folded heads": ["bloom", "xglm", "deberta-v2", "fsmt"],
    "several attentions": ["diffllama", "qwen2_vl"],
    "encoders": ["bert", "modernbert"],
    "encoder and decoder": ["t5", "bart"],
    "vision": ["vit", "swin"],
    "convolutions, some in place": ["convnext", "resnet", "mobilenet_v2"],
    "audio": ["whisper", "wav2vec2"],
    "multimodal": ["llava", "clip"],
}
KINDS = [kind for kinds in CHOSEN.values() for kind in kinds]
WITHOUT_ATTENTION = "mamba", "convnext", "resnet", "mobilenet_v2"
# The classes of the blocks, for models that do not declare them.
UNDECLARED = {"fsmt": "coderLayer", "resnet": "BottleNeckLayer", "mobilenet_v2": "InvertedResidual"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_check(kind):
    model, found = tiny.build(kind), {}
    for check in checks.CHECKS:
        found |= check(model)
    assert found["attention"] == ("has none" if kind in WITHOUT_ATTENTION else "all recognised")
    if kind in UNDECLARED:
        blocks = checks.Spy(model).classed(UNDECLARED[kind])
        assert [*hk.anatomy(model.model, **model.inputs).stream] == blocks != []
    else:
        assert found["anatomy"] == "all found"
        assert not found["mlps"].startswith("wrong")
    assert found["every path"] == "right"


# For each model, the number of its blocks and of their MLPs.
VISION = {
    "timm/sam_unfused": (3, 3),  # the batch times the heads is the number of tokens
    "timm/convit": (3, 3),  # it mixes two softmaxes
    "timm/hiera": (8, 8),  # windows in five dimensions
    "timm/caformer": (8, 8),  # MLPs behind a channels-first norm
    "timm/botnet": (8, 0),  # heads from a convolution's map
    "diffusers/sd15": (22 + 16, None),  # resnets and transformers
    "diffusers/vae": (14 + 2, 0),  # one head
    "diffusers/sd3": (3, 5),  # two streams, of which the last block ends one
    "diffusers/flux": (6, 6),  # two streams, and then blocks whose MLP is no one module
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", VISION)
def test_vision_and_diffusion(kind):
    library = kind.partition("/")[0]
    try:
        vision.library(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        pytest.skip(f"{library} is not installed")
    model, (blocks, mlps) = vision.build(kind), VISION[kind]
    found = checks.anatomy(model) | checks.attention(model)
    assert found["attention"] == ("refused: GPSA" if kind == "timm/convit" else "all recognised")
    assert (found["blocks"], found["stream"]) == ("right", "right")
    assert found["attentions"] == "right" or kind == "timm/convit"
    assert not found["mlps"].startswith("wrong")
    parts = hk.anatomy(model.model, **model.inputs)
    assert len(parts.blocks) == blocks
    assert mlps in (None, len(parts.mlps))
