"""The checks on models that differ as much as can be. `nox -s architectures` runs all the rest."""

import pytest

pytest.importorskip("transformers")

import hookkit as hk
from tests.architectures import checks, tiny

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
