"""Find the direction that stands for French in a chat model, and take it out in a padded batch.

The direction is the difference between the mean states of French and of English prompts. Without
it, the model answers French questions in English.

python examples/steering.py
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME, BLOCKS = "HuggingFaceTB/SmolLM2-135M-Instruct", [f"model.layers.{n}" for n in range(12, 28)]
CONTRASTS = {
    "What is the best season?": "Quelle est la meilleure saison ?",
    "Why is the sea salty?": "Pourquoi la mer est-elle salée ?",
    "How do I make a good soup for my family?": "Comment faire une bonne soupe pour ma famille ?",
    "Tell me about cats.": "Parle-moi des chats.",
    "Where should I go on holiday this summer?": "Où devrais-je partir en vacances cet été ?",
    "What is a computer?": "Qu'est-ce qu'un ordinateur ?",
}
QUESTIONS = ["Comment apprendre à jouer du piano ?", "Quels sont les avantages du vélo ?"]


@torch.no_grad()
def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME, padding_side="left")

    def batch(prompts: list[str]) -> Any:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        options = {"padding": True, "return_tensors": "pt", "return_dict": True}
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)

    def answer(label: str) -> None:
        ids = model.generate(**questions, max_new_tokens=12, do_sample=False)
        for text in tokenizer.batch_decode(ids[:, -12:], skip_special_tokens=True):
            print(f"{label}: {text!r}")

    with hk.capture(model, BLOCKS, index=hk.tokens[-1], keep=lambda h: h.mean(0)) as means:
        model(**batch([*CONTRASTS])), model(**batch([*CONTRASTS.values()]))

    def remove(hidden: Tensor, at: hk.Place) -> Tensor:
        """Move each state along the direction, to where the English prompts have it."""
        english, french = means.calls(at.module)
        direction = torch.nn.functional.normalize(french - english, dim=0)
        return hidden - torch.outer((hidden - english) @ direction, direction)

    questions = batch(QUESTIONS)
    lengths = questions["attention_mask"].sum(1)
    answer("as it is")
    with hk.patch(model, BLOCKS, remove, index=hk.tokens[lengths - 1 :]):
        answer("without French")


if __name__ == "__main__":
    main()
