"""Libraries give the same numbers with the mixin as without it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import require_model, tiny_gpt2

transformers = pytest.importorskip("transformers")
IDS = torch.tensor([[1, 2, 3]])


class Mixed(hk.HookMixin, transformers.GPT2LMHeadModel):
    pass


def with_mixin():
    """The mixin on the root, and on each block, which has a `__call__` of its own."""
    model = tiny_gpt2(Mixed)
    block = type("Block", (hk.HookMixin, type(model.transformer.h[0])), {})
    for module in model.transformer.h:
        module.__class__ = block
    return model


def generated(model, folder):
    return model.generate(IDS, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)


def hidden_states(model, folder):
    return model(IDS, output_hidden_states=True).hidden_states


def checkpointed(model, folder):
    model.activation_checkpointing_enable()
    return torch.autograd.grad(model.train()(IDS, labels=IDS).loss, [*model.parameters()])


def saved(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)(IDS).logits


def offloaded(model, folder):
    return pytest.importorskip("accelerate").disk_offload(model, folder, "cpu")(IDS).logits


def lora(model, folder):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    model = peft.get_peft_model(model, config).eval()
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(model(IDS, labels=IDS).loss, weights)


@pytest.mark.parametrize("job", [generated, hidden_states, checkpointed, saved, offloaded, lora])
def test_same_numbers(job, tmp_path):
    expected, model, runs = job(tiny_gpt2(), tmp_path / "plain"), with_mixin(), []
    for block in model.transformer.h:
        block.register_forward_hook(lambda m, args, kwargs, output: runs.append(m))
        block.register_backward_hook(lambda m, a, k, o: None)
    assert_close(job(model, tmp_path / "mixin"), expected)
    assert runs or job is saved


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:captum")
@pytest.mark.parametrize("method", ["DeepLift", "LayerIntegratedGradients", "LayerGradCam"])
def test_captum(method):
    attr = pytest.importorskip("captum.attr")

    def attribute(*mixin):
        torch.manual_seed(0)
        linear, sequential = (type("Part", (*mixin, cls), {}) for cls in (nn.Linear, nn.Sequential))
        model = sequential(linear(3, 4), nn.ReLU(), linear(4, 2))
        layer = [model[0]] if method.startswith("Layer") else []
        return getattr(attr, method)(model, *layer).attribute(torch.randn(2, 3), target=1)

    assert torch.equal(attribute(hk.HookMixin), attribute())


@pytest.mark.hub
def test_a_pretrained_model_with_the_mixin():
    name, norms = require_model("distilbert/distilgpt2"), []
    model = Mixed.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The Eiffel Tower is in the city of", return_tensors="pt").input_ids
    with model.register_forward_hook(lambda m, args, kwargs, output: norms.append(set(kwargs))):
        tokens = model.generate(ids, max_new_tokens=5, do_sample=False, pad_token_id=50256)
    assert tokens[0, -5:].tolist() == [3576, 13, 198, 198, 198]
    assert ["input_ids" in names for names in norms] == [True] * 5

    norms.clear()
    model.register_backward_hook(lambda m, a, k, o: norms.append(k["inputs_embeds"].norm().item()))
    model(inputs_embeds=model.transformer.wte(ids)).logits[0, -1].max().backward()
    assert norms == pytest.approx([23.6549], abs=2e-3)
