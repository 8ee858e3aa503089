"""Where does gpt2 keep the name? Activation patching, and its estimate from one backward pass.

python examples/activation_patching.py
"""

from functools import partial
from itertools import product
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "openai-community/gpt2"
PROMPT = "When John and Mary went to the store, {} gave a drink to"
MARY, JOHN = 5335, 1757
BLOCKS = "transformer.h.*"
FIRST = 9  # the prompts agree before this position


def copy_position(source: Tensor, position: int, hidden: Tensor) -> Tensor:
    hidden = hidden.clone()
    hidden[:, position] = source[:, position]
    return hidden


def plot(effects: dict[str, Tensor], tokens: list[str]) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    limit = max(effect.abs().max().item() for effect in effects.values())
    for panel, (title, effect) in zip(figure.subplots(1, 2), effects.items(), strict=True):
        image = panel.imshow(effect, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
        panel.set(title=title, ylabel="block", xticks=range(len(tokens)), xticklabels=tokens)
    figure.colorbar(image, label="change in logit(Mary) - logit(John)")
    figure.savefig("activation_patching.png")


def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    prompts = [PROMPT.format("John"), PROMPT.format("Mary")]
    clean_ids, corrupt_ids = tokenizer(prompts, return_tensors="pt").input_ids.split(1)

    def metric(ids: Tensor) -> Any:
        logits = model(ids, logits_to_keep=1).logits[0, -1]
        return logits[MARY] - logits[JOHN]

    with hk.capture(model, BLOCKS) as clean:
        print(f"clean: {metric(clean_ids):.4f}")
    with hk.capture(model, BLOCKS, grads=True) as corrupt:
        baseline = metric(corrupt_ids)
        baseline.backward()
    print(f"corrupt: {baseline:.4f}")

    products = [(clean[block] - corrupt[block]) * corrupt.grads[block] for block in clean]
    estimate = torch.cat(products).sum(-1)[:, FIRST:]
    patched = []
    for block, position in tqdm([*product(clean, range(FIRST, clean_ids.shape[1]))]):
        with hk.patch(model, block, partial(copy_position, clean[block], position)):
            patched.append(metric(corrupt_ids) - baseline.detach())
    effect = torch.stack(patched).view(estimate.shape)

    for n in 7, 8, 9:
        print(
            f"block {n}, last position: patched {effect[n, -1]:.3f}, estimate {estimate[n, -1]:.3f}"
        )
    tokens = [tokenizer.decode(token) for token in clean_ids[0, FIRST:]]
    plot({"activation patching": effect, "attribution patching": estimate}, tokens)


if __name__ == "__main__":
    main()
