"""Skip each of distilgpt2's blocks in turn, and see what the answer loses.

python examples/skip_block.py
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "distilbert/distilgpt2"
PROMPT = "The Eiffel Tower is in the city of"
PARIS = 6342


def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids

    @torch.no_grad()
    def answer() -> str:
        logits = model(ids).logits[0, -1]
        return f"logit of ' Paris' {logits[PARIS]:.4f}, best {tokenizer.decode(logits.argmax())!r}"

    print(f"whole model:     {answer()}")
    for number, block in enumerate(model.transformer.h):
        with hk.skip(model, block):
            print(f"without block {number}: {answer()}")


if __name__ == "__main__":
    main()
