"""Stream distilgpt2's activations to disk, then train a probe on each block from the files.

The probe says whether a sentence's subject is plural, for nouns that it was not trained on.

python examples/probe.py
"""

from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "distilbert/distilgpt2"
NOUNS = ["dog", "doctor", "car", "student", "bird", "key", "teacher", "book", "farmer", "ship"]
PLACES = ["near the house", "behind the trees", "in the city", "by the windows", "on the hill"]


def accuracy_of_probe(features: Tensor, labels: Tensor) -> float:
    """Trained on the first 70% of the sentences, and scored on the rest."""
    split = len(labels) * 7 // 10
    features = (features - features[:split].mean(0)) / features[:split].std(0)
    probe = nn.Linear(features.shape[1], 2)
    optimizer = torch.optim.Adam(probe.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(probe(features[:split]), labels[:split])
        torch.autograd.backward(loss)
        optimizer.step()
    return float((probe(features[split:]).argmax(1) == labels[split:]).float().mean())


def main() -> None:
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    data = [(f"The {n}{s} {place}", len(s)) for n, place, s in product(NOUNS, PLACES, ["", "s"])]
    labels = torch.tensor([plural for _, plural in data])

    with TemporaryDirectory() as folder:
        last_token = hk.capture(model, "transformer.h.*", keep=lambda h: h[:, -1], to=folder)
        with last_token, torch.no_grad():
            for sentence, _ in tqdm(data):
                model.transformer(**tokenizer(sentence, return_tensors="pt"))

        acts = hk.load(folder)
        for block in acts:
            features = torch.cat(acts.calls(block))
            accuracy = accuracy_of_probe(features, labels)
            print(f"{block}: {len(features)} sentences, held-out accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
