"""A logit lens and a sweep of heads, with no name from inside any model.

The model has to copy a surname from earlier in its prompt. The lens shows after which block it
has the answer. The sweep gives each head in turn its output from that prompt, during one that asks
for the other surname.

python examples/any_model.py [NAME ...]      any causal language models on the Hugging Face hub
"""

import sys
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAMES = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "We met Mary Smith and John Brown. Later we called {}"
RIGHT, WRONG = " Smith", " Brown"


class Findings(NamedTuple):
    lens: Tensor
    """For each block, the probabilities of the right and the wrong answer."""
    heads: Tensor
    """For each block and head, how far it moves the logits towards the right answer."""


def logit_lens(model: nn.Module, parts: hk.Anatomy, ids: Tensor) -> Tensor:
    """The next token's logits, as they would be if the model ended after each block."""
    with hk.capture(model, at=parts.stream, keep=lambda stream: stream[:, -1:]) as streams:
        model(ids)
    # Put them all in the last block's place, as a batch, for the model to decode in its own way.
    last, batch = parts.blocks[-1], torch.cat([streams[block] for block in parts.blocks])
    with hk.patch(model, last, batch, at=parts.stream[last]):
        logits: Tensor = model(ids[:, -1:].expand(len(batch), 1)).logits
    return logits[:, 0]


@torch.no_grad()
def study(model: nn.Module, clean: Tensor, other: Tensor, answers: list[int]) -> Findings:
    parts = hk.anatomy(model, clean)
    lens = logit_lens(model, parts, clean).softmax(-1)[:, answers]

    def preference(output: Any) -> Tensor:
        right, wrong = output.logits[:, -1, answers].unbind(-1)
        difference: Tensor = right - wrong
        return difference.mean()

    with hk.capture(model, parts.attentions, at="attention.heads") as heads:
        model(clean)
    inputs = {"input_ids": other, "use_cache": False}
    grid = hk.sweep(
        model,
        parts.attentions,
        heads,
        at="attention.heads",
        over=1,
        inputs=inputs,
        metric=preference,
    )
    return Findings(lens, grid.values - grid.baseline)


def plot(findings: dict[str, Findings]) -> None:
    figure = Figure(figsize=(10, 3.4 * len(findings)), layout="constrained")
    rows = figure.subfigures(len(findings), squeeze=False)[:, 0]
    for row, (name, (lens, heads)) in zip(rows, findings.items(), strict=True):
        row.suptitle(name, parse_math=False)
        left, right = row.subplots(1, 2)
        left.plot(lens.numpy(), marker=".", label=[RIGHT.strip(), WRONG.strip()])
        left.set(title="Logit lens", xlabel="after block", ylabel="probability", yscale="log")
        left.legend()
        limit = heads.abs().max().item()
        image = right.imshow(heads.T.numpy(), cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
        right.set(title="Patching one head", xlabel="block", ylabel="head")
        row.colorbar(image, label=f"change in logit{RIGHT} - logit{WRONG}")
    figure.savefig("any_model.png", dpi=90)


def main(names: list[str]) -> None:
    findings = {}
    for name in names:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        prompts = [PROMPT.format("Mary"), PROMPT.format("John")]
        clean, other = tokenizer(prompts, return_tensors="pt").input_ids.split(1)
        answers = [tokenizer.encode(word, add_special_tokens=False)[0] for word in (RIGHT, WRONG)]
        findings[name] = lens, heads = study(model, clean, other, answers)
        block, head = divmod(int(heads.argmax()), heads.shape[1])
        print(f"{name}: {RIGHT.strip()} has probability {lens[-1, 0]:.4f} after the last block")
        print(f"  head {head} of block {block} moves the logits most, by {heads.max():.4f}")
    plot(findings)


if __name__ == "__main__":
    main(sys.argv[1:] or [*NAMES])
