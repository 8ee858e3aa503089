"""Harvest one block of distilgpt2 to disk, then train a probe from the files.

Interrupt it and run it again: the harvest goes on where it stopped. The probe says whether a
sentence's subject is plural, for nouns that it was not trained on.

python examples/probe.py
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME, BLOCK, FOLDER = "distilbert/distilgpt2", "transformer.h.1", "runs/probe"
NOUNS = ["dog", "doctor", "car", "student", "bird", "key", "teacher", "book", "farmer", "ship"]
PLACES = ["near the house", "behind the old trees", "in town", "by the windows", "on the hill"]
SENTENCES = [f"The {n}{s} {place}" for n, place, s in product(NOUNS, PLACES, ["", "s"])]
BATCH = 5


def harvest(tokenizer: Any) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    batches = [SENTENCES[at : at + BATCH] for at in range(0, len(SENTENCES), BATCH)]
    paths: Any = {"": ["input.input_ids", "input.attention_mask"], BLOCK: "output"}
    capture = hk.capture(model, at=paths, stop="forward", to=FOLDER, resume=True)
    with capture as acts, torch.no_grad():
        done = acts.passes
        print(f"{done} of {len(batches)} batches are on disk")
        for batch in tqdm(batches[done:], initial=done, total=len(batches)):
            model(**tokenizer(batch, padding=True, return_tensors="pt"))


class Harvest(Dataset[tuple[Tensor, int]]):
    """Each sentence's mean activation, and whether its second token is a plural."""

    def __init__(self, plurals: set[int]) -> None:
        self.acts, self.plurals = hk.load(FOLDER), plurals

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        call, row = divmod(index, BATCH)
        inputs, hidden = self.acts.calls("")[call], self.acts.calls(BLOCK)[call][row]
        is_token = inputs["input.attention_mask"][row].bool()
        is_plural = int(inputs["input.input_ids"][row, 1]) in self.plurals
        return hidden[is_token][1:].mean(0), int(is_plural)  # the first position is an outlier


def main() -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    harvest(tokenizer)

    data = Harvest({tokenizer.encode(f" {noun}s")[0] for noun in NOUNS})
    split = len(SENTENCES) * 7 // 10
    probe = nn.Sequential(nn.BatchNorm1d(768), nn.Linear(768, 2))
    optimizer = torch.optim.Adam(probe.parameters(), lr=0.003, weight_decay=0.01)
    for _ in range(20):
        for features, labels in DataLoader(Subset(data, range(split)), 14, shuffle=True):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(probe(features), labels))
            optimizer.step()
    [(features, labels)] = DataLoader(Subset(data, range(split, len(SENTENCES))), len(SENTENCES))
    print(f"held-out accuracy {(probe.eval()(features).argmax(1) == labels).float().mean():.2f}")


if __name__ == "__main__":
    main()
