"""Steer chosen steps of `generate()` on distilgpt2, by adding a direction to one block's output.

python examples/steering.py
"""

from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "distilbert/distilgpt2"
BLOCK = "transformer.h.4"


def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)

    def generate(label: str) -> None:
        prompt = tokenizer("The Eiffel Tower is in the city of", return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=5, do_sample=False, pad_token_id=50256)
        print(f"{label}: {ids[0, -5:].tolist()} {tokenizer.decode(ids[0, -5:])!r}")

    with hk.capture(model, BLOCK, keep=lambda hidden: hidden[0, -1]) as acts:
        for country in "Japan", "England":
            model(**tokenizer(f"The largest city in {country} is", return_tensors="pt"))
    japan, england = acts.calls(BLOCK)

    def steer(hidden: Tensor) -> Tensor:
        hidden[:, -1] += 3 * (japan - england)
        return hidden

    with hk.capture(model, BLOCK) as acts:
        generate("unsteered")
    print(f"calls of {BLOCK}: {len(acts.calls(BLOCK))}")
    with hk.patch(model, BLOCK, steer, calls=[0]):
        generate("step 0")
    with hk.patch(model, BLOCK, steer, calls=[1, 2]):
        generate("steps 1 and 2")


if __name__ == "__main__":
    main()
