"""The examples, against figures that plain torch hooks gave."""

import re
import runpy

import pytest
import torch

import hookkit as hk
from tests.helpers import ROOT, require_model, run_python, tiny_llama


@pytest.fixture
def run(tmp_path):
    return lambda name: run_python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)


def names_in(example):
    return runpy.run_path(str(ROOT / "examples" / f"{example}.py"))


def decimals(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d{2,}", text)]


def test_demo(run):
    printed = run("demo")
    assert "gradient norm of output.features" in printed
    assert "ops.div.0" in printed
    assert re.search(r"body +output +backward +3 ", printed)
    assert "NaN in 'output' of 'body.0'" in printed


@pytest.mark.slow
def test_numerics(run, tmp_path):
    printed = run("numerics")
    assert re.search(r"step [1-9]\d*: NaN in the gradient of 'input.features' of 'length'", printed)
    assert re.search(r"encoder.0.0 +0 +output +forward +0.00\d+ +0.00\d+ +close", printed)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["errors.png", "scales.png"]


@pytest.mark.hub
def test_gpt2_hooks(run):
    require_model("distilbert/distilgpt2")
    printed = run("gpt2_hooks")
    norms = [40.854, 50.003, 59.823, 76.261, 142.206, 305.324]
    assert decimals(printed) == pytest.approx([*norms, 23.6549, 3.2652], abs=2e-3)
    assert "turned it off: None" in printed


@pytest.mark.hub
def test_activation_patching(run, tmp_path):
    require_model("openai-community/gpt2")
    expected = [2.5274, -2.9816, -1.602, -1.753, -2.032, -2.142, -3.741, -3.794]  # by torch's hooks
    assert decimals(run("activation_patching")) == pytest.approx(expected, abs=2e-3)
    assert (tmp_path / "activation_patching.png").exists()


@pytest.mark.hub
def test_steering(run):
    require_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    piano, bicycle, *steered = run("steering").splitlines()
    assert "Bonjour" in piano
    assert "Les avantages" in bicycle
    assert [line.split()[2] for line in steered] == ["'The", "'The"]


@pytest.mark.hub
def test_grad_cam(run, tmp_path):
    require_model("microsoft/resnet-50")
    assert decimals(run("grad_cam")) == pytest.approx([5.7367, 2.8668], abs=5e-3)
    assert (tmp_path / "grad_cam.png").exists()


@pytest.mark.hub
def test_dino_attention(tmp_path, monkeypatch, capsys):
    name, example = require_model("facebook/dinov2-small"), names_in("dino_attention")
    monkeypatch.chdir(tmp_path)
    image, load = example["load_image"](), example["AutoModel"].from_pretrained
    pixels = ((image - example["MEAN"]) / example["STD"]).permute(2, 0, 1)[None]
    with torch.no_grad():
        output = load(name, attn_implementation="eager")(pixels, output_attentions=True)
    expected = output.attentions[-1][0, :, 0, 1:].view(6, 28, 24)
    torch.testing.assert_close(example["head_maps"](load(name), image), expected)

    example["main"]()
    shares = expected.sum((1, 2)).tolist()
    assert decimals(capsys.readouterr().out) == pytest.approx(shares, abs=2e-4)
    assert (tmp_path / "dino_attention.png").exists()


@pytest.mark.hub
def test_probe_goes_on_after_an_interruption(tmp_path, monkeypatch, capsys):
    require_model("distilbert/distilgpt2")
    monkeypatch.chdir(tmp_path)
    example = names_in("probe")
    tokenizer = example["AutoTokenizer"].from_pretrained(example["NAME"])
    tokenizer.pad_token = tokenizer.eos_token

    def interrupted(batch, **options):
        if batch[0] == example["SENTENCES"][35]:
            raise KeyboardInterrupt
        return tokenizer(batch, **options)

    with pytest.raises(KeyboardInterrupt):
        example["harvest"](interrupted, example["SENTENCES"][:70], "runs/probe/training")
    example["main"]()
    printed = capsys.readouterr().out
    assert "7 of 14 batches are on disk" in printed
    assert max(decimals(printed)) >= 0.9  # chance is 0.5

    acts, model = hk.load("runs/probe/training"), example["AutoModelForCausalLM"]
    batch = tokenizer(example["SENTENCES"][35:40], padding=True, return_tensors="pt")
    hidden = model.from_pretrained(example["NAME"])(**batch, output_hidden_states=True)
    assert len(acts.calls("transformer.h.3")) == 14
    expected = hidden.hidden_states[4][:, 2:][batch["attention_mask"][:, 2:].bool()]
    torch.testing.assert_close(acts.calls("transformer.h.3")[7], expected)


@pytest.mark.hub
def test_skip_block(run):
    require_model("distilbert/distilgpt2")
    whole, *skipped = decimals(run("skip_block"))
    assert (whole, skipped[3]) == pytest.approx((-60.1490, -57.9037), abs=2e-3)


def test_per_sample_gradients():
    example = names_in("per_sample_gradients")
    torch.manual_seed(0)
    model, batch = example["Model"](), torch.randn(5, 4)
    found = example["per_sample_gradients"](model, batch)
    for at, sample in enumerate(batch):
        weights = {"shared": model.shared.weight, "head": model.head.weight}
        expected = torch.autograd.grad(model(sample[None]).square().sum(), [*weights.values()])
        torch.testing.assert_close([found[name][at] for name in weights], expected)
    assert found["shared"].abs().sum() > 0


@pytest.mark.hub
def test_induction_heads(run, tmp_path):
    require_model("openai-community/gpt2")
    printed = run("induction_heads")
    scores, (whole, ablated, *_) = decimals(printed)[:5], decimals(printed)[5:]
    assert printed.startswith("layer 7, head 10")
    assert scores == pytest.approx([0.8989, 0.8722, 0.8661, 0.8205, 0.7871], abs=2e-3)
    assert (tmp_path / "induction_heads.png").exists()

    example = names_in("induction_heads")
    model, ids = example["AutoModelForCausalLM"].from_pretrained(example["NAME"]), example["IDS"]
    labels = ids.masked_fill(torch.arange(41) < 22, -100)
    assert whole == pytest.approx(model(ids, labels=labels).loss.item(), abs=2e-3)
    model.transformer.h[7].attn.c_proj.weight.data[640:704] = 0  # the rows that read head 10
    assert ablated == pytest.approx(model(ids, labels=labels).loss.item(), abs=2e-3)


@pytest.mark.slow
def test_monitor_training(run, tmp_path):
    pytest.importorskip("tensorboard")
    run("monitor_training")
    example = names_in("monitor_training")
    events = example["EventAccumulator"](str(tmp_path / example["LOGS"])).Reload()
    points = events.Scalars("transformer.h.0/output/forward/rms")
    assert [point.step for point in points] == [*range(5, 61, 5)]
    assert (tmp_path / "monitor_training.png").exists()

    # The same training in plain torch, with no interruption.
    model, ids = example["new_model"](), torch.arange(32)[:, None] + torch.arange(16)
    optimizer, squares = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0), []
    mlp, updates, active = model.transformer.h[0].mlp, [], []
    mlp.act.register_forward_hook(lambda module, args, units: active.append(units > 0))
    for _ in range(35):
        optimizer.zero_grad()
        output = model(ids, labels=ids, output_hidden_states=True)
        squares.append(output.hidden_states[1].detach().square().mean())
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = mlp.c_fc.weight.detach().clone()
        optimizer.step()
        updates.append((mlp.c_fc.weight.detach() - before).square().mean())
    for tag, means in ("/output/forward", squares), (".mlp.c_fc/params.weight/update", updates):
        expected = torch.stack(means).view(7, 5).mean(1).sqrt().tolist()
        points = events.Scalars(f"transformer.h.0{tag}/rms")[:7]
        assert [point.value for point in points] == pytest.approx(expected, rel=2e-2)
    quietest = torch.stack(active).view(7, -1, 128).float().mean(1).amin(1).tolist()
    points = events.Scalars("transformer.h.0.mlp.act/quietest")[:7]
    assert [point.value for point in points] == pytest.approx(quietest, abs=0.01)
    assert events.Scalars("transformer.h.0.mlp.act/dead")[0].value == 0 < quietest[0]


def test_any_model_on_a_tiny_llama():
    model, (clean, other) = tiny_llama(initializer_range=0.3), torch.randint(50, (2, 1, 6))
    lens, heads = names_in("any_model")["study"](model, clean, other, [3, 4])
    states = model(clean, output_hidden_states=True).hidden_states
    logits = model.lm_head(torch.cat([model.model.norm(states[1]), states[2]]))[:, -1]
    torch.testing.assert_close(lens, logits.softmax(-1)[:, [3, 4]])

    # The heads lie side by side in what the output projection is given.
    def preference(ids):
        return model(ids).logits[0, -1, 3:5].diff().neg()[0]

    baseline, projection, seen = preference(other), model.model.layers[1].self_attn.o_proj, []
    with projection.register_forward_pre_hook(lambda module, args: seen.append(args[0])):
        model(clean)
    is_head = torch.arange(32) // 8 == 2
    with projection.register_forward_pre_hook(lambda module, args: seen[0].where(is_head, args[0])):
        torch.testing.assert_close(heads[1, 2], preference(other) - baseline, rtol=0, atol=1e-4)


@pytest.mark.hub
def test_any_model(tmp_path, monkeypatch, capsys):
    name, example = require_model("distilbert/distilgpt2"), names_in("any_model")
    monkeypatch.chdir(tmp_path)
    example["main"]([name])
    ids = example["AutoTokenizer"].from_pretrained(name)(example["PROMPT"].format("Mary Smith"))
    ids, model = (
        torch.tensor([ids.input_ids]),
        example["AutoModelForCausalLM"].from_pretrained(name),
    )
    expected = model(ids).logits[0, -2].softmax(-1)[ids[0, -1]].item()
    assert decimals(capsys.readouterr().out)[0] == pytest.approx(expected, abs=2e-4)
    assert (tmp_path / "any_model.png").exists()


@pytest.mark.hub
def test_indirect_objects(tmp_path, monkeypatch, capsys):
    """The heads are those of Wang et al. (2022), with their signs."""
    require_model("openai-community/gpt2")
    monkeypatch.chdir(tmp_path)
    names_in("indirect_objects")["main"](16)
    found = re.findall(r"head (\S+) +([+-])\d+% \+- \d+%", capsys.readouterr().out)
    assert {("9.9", "-"), ("9.6", "-"), ("10.7", "+"), ("11.10", "+")} <= {*found[:6]}
    assert {("8.6", "-"), ("7.9", "-"), ("8.10", "-"), ("7.3", "-")} == {*found[6:]}
    assert (tmp_path / "indirect_objects.png").exists()
