"""Which of gpt2's heads find the name? Activation patching, and its estimate from one pass.

python examples/activation_patching.py
"""

from typing import Any

from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "openai-community/gpt2"
PROMPT = "When John and Mary went to the store, {} gave a drink to"
MARY, JOHN = 5335, 1757
ATTENTIONS, HEADS = "transformer.h.*.attn", "attention.heads"


def metric(output: Any) -> Any:
    return output.logits[0, -1, MARY] - output.logits[0, -1, JOHN]


def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    prompts = [PROMPT.format("John"), PROMPT.format("Mary")]
    clean_ids, corrupted_ids = tokenizer(prompts, return_tensors="pt").input_ids.split(1)

    with hk.capture(model, ATTENTIONS, at=HEADS) as clean:
        print(f"clean: {metric(model(clean_ids)):.4f}")
    options: Any = {"at": HEADS, "over": 1, "inputs": corrupted_ids, "metric": metric}
    exact = hk.sweep(model, ATTENTIONS, clean, **options)
    estimate = hk.sweep(model, ATTENTIONS, clean, **options, estimate=True)

    print(f"corrupted: {exact.baseline:.4f}")
    for row in exact.top(3):
        cell = exact.modules.index(row.module), *row.index
        print(
            f"head {cell}: patched {exact.values[cell]:.3f}, estimate {estimate.values[cell]:.3f}"
        )
    plot({"exact": exact, "estimate=True": estimate})


def plot(grids: dict[str, hk.Sweep]) -> None:
    """`grid.plot()` draws one. This puts two on one scale."""
    effects = {title: grid.values - grid.baseline for title, grid in grids.items()}
    limit = max(effect.abs().max().item() for effect in effects.values())
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for panel, (title, effect) in zip(figure.subplots(1, 2), effects.items(), strict=True):
        image = panel.imshow(effect, cmap="RdBu", vmin=-limit, vmax=limit)
        panel.set(title=title, xlabel="head", ylabel="layer")
    figure.colorbar(image, label="change in logit(Mary) - logit(John)")
    figure.savefig("activation_patching.png")


if __name__ == "__main__":
    main()
