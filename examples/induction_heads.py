"""Find gpt2's induction heads, draw them, and ablate the best. The model keeps its fused attention.

On a sequence that repeats, an induction head attends to the token after the current one's last
appearance.

python examples/induction_heads.py
"""

from contextlib import ExitStack
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "openai-community/gpt2"
PERIOD = 20
IDS = torch.tensor([[50256] + 2 * [1000 + 137 * i for i in range(PERIOD)]])


def plot(scores: Tensor, pattern: Tensor, title: str, tokens: list[str]) -> None:
    figure = Figure(figsize=(11.5, 5.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    image = left.imshow(scores, cmap="Blues", vmin=0, vmax=1)
    left.set(title="Induction score", xlabel="head", ylabel="layer")
    left.set(xticks=range(scores.shape[1]), yticks=range(len(scores)))
    right.imshow(pattern, cmap="Blues", vmin=0, vmax=1)
    right.set(title=title, xlabel="attends to", ylabel="token")
    right.set_xticks(range(len(tokens)), tokens, rotation=90, fontsize=7, parse_math=False)
    right.set_yticks(range(len(tokens)), tokens, fontsize=7, parse_math=False)
    figure.colorbar(image, ax=right, label="attention", shrink=0.8)
    figure.savefig("induction_heads.png", dpi=100, bbox_inches="tight")


@torch.no_grad()
def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)

    def loss_on_the_repeat() -> Tensor:
        logits = model(IDS).logits[0, PERIOD + 1 : -1]
        return torch.nn.functional.cross_entropy(logits, IDS[0, PERIOD + 2 :])

    with hk.capture(model, "transformer.h.*.attn", at="attention.probs") as acts:
        whole = loss_on_the_repeat()
    patterns = torch.cat([*acts.values()])  # (layer, head, query, key)
    scores = patterns.diagonal(1 - PERIOD, -2, -1)[..., -PERIOD:].mean(-1)
    best = [divmod(int(at), scores.shape[1]) for at in scores.flatten().topk(5).indices]
    for layer, head in best:
        print(f"layer {layer}, head {head}: {scores[layer, head]:.4f}")

    print(f"loss on the repeat: {whole:.4f}")
    with ExitStack() as patches:  # the heads stand in for each other, so one alone is not missed
        for count, (layer, head) in enumerate(best, 1):
            attention, index = f"transformer.h.{layer}.attn", (slice(None), head)
            patches.enter_context(hk.patch(model, attention, 0, at="attention.heads", index=index))
            print(f"without the best {count}: {loss_on_the_repeat():.4f}")

    layer, head = best[0]
    tokens = ["<start>", *(tokenizer.decode(token) for token in IDS[0, 1:])]
    plot(scores, patterns[layer, head], f"Layer {layer}, head {head}", tokens)


if __name__ == "__main__":
    main()
