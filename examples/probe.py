"""Harvest the tokens of one block of distilgpt2 to disk, then train a probe from the files.

Interrupt it and run it again: the harvest goes on where it stopped. From any later token of a
sentence, the probe says whether its subject is plural, for nouns that it was not trained on.

python examples/probe.py
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME, BLOCK, FOLDER = "distilbert/distilgpt2", "transformer.h.3", "runs/probe"
NOUNS = ["dog", "doctor", "car", "student", "bird", "key", "teacher", "book", "farmer", "ship"]
PLACES = ["near the house", "behind the old trees", "in town", "by the windows", "on the hill"]
SENTENCES = [f"The {n}{s} {place}" for n, place, s in product(NOUNS, PLACES, ["", "s"])]
BATCH, TRAINING = 5, 70


class Labelled(nn.Module):
    """Takes a label for each token too, so that the harvest holds them in the same rows."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer: Any = AutoModelForCausalLM.from_pretrained(NAME).transformer

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Any:
        return self.transformer(input_ids, attention_mask=attention_mask)


def harvest(tokenizer: Any, sentences: list[str], folder: str) -> None:
    model = Labelled()
    batches = [sentences[at : at + BATCH] for at in range(0, len(sentences), BATCH)]
    paths: Any = {"": "input.labels", BLOCK: "output"}
    capture = hk.capture(
        model, at=paths, index=hk.tokens[2:], stop="forward", to=folder, resume=True
    )
    with capture as acts, torch.no_grad():
        done = acts.passes
        print(f"{done} of {len(batches)} batches are on disk")
        for batch in tqdm(batches[done:], initial=done, total=len(batches)):
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            is_plural = torch.tensor([text.split()[1].endswith("s") for text in batch])
            model(**inputs, labels=is_plural[:, None].expand_as(inputs["input_ids"]).long())


def main() -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    harvest(tokenizer, SENTENCES[:TRAINING], f"{FOLDER}/training")
    harvest(tokenizer, SENTENCES[TRAINING:], f"{FOLDER}/held-out")

    probe = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 2))
    optimizer = torch.optim.Adam(probe.parameters(), lr=0.003)
    batches = hk.load(f"{FOLDER}/training").batches([BLOCK, ""], 32, shuffle=True)
    for _ in range(40):
        for batch in batches:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(probe(batch[BLOCK]), batch[""]))
            optimizer.step()
    [batch] = hk.load(f"{FOLDER}/held-out").batches([BLOCK, ""], 1000)
    print(f"held-out accuracy {(probe(batch[BLOCK]).argmax(1) == batch['']).float().mean():.2f}")


if __name__ == "__main__":
    main()
