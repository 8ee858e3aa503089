"""`capture` of values inside a forward, with its set-up, and `anatomy`, against a plain forward."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import hookkit as hk
from benchmarks.captures import IDS, small_gpt2
from benchmarks.timing import fastest, report

ROWS = {
    "one operation per block": ("transformer.h.*", "ops.add.0"),
    "all attention probabilities": ("transformer.h.*.attn", "attention.probs"),
}


def with_capture(model: nn.Module, ids: Tensor, where: str, at: str) -> object:
    with hk.capture(model, where, at=at) as acts:
        model(ids)
    return acts


def rows(name: str, model: nn.Module, ids: Tensor, repeats: int) -> None:
    jobs = [partial(with_capture, model, ids, *row) for row in ROWS.values()]
    plain, *times = fastest(partial(model, ids), *jobs, number=1, repeats=repeats)
    for label, time in zip(ROWS, times, strict=True):
        report(f"{name}: {label}", time, plain)


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    rows("small GPT-2", small_gpt2(), IDS, repeats=1000)
    gpt2 = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    rows("gpt2, 64 tokens", gpt2, torch.arange(64)[None], repeats=25)
    for length in 1, 8, 64:
        ids = torch.arange(length)[None]
        jobs = partial(hk.anatomy, gpt2, ids), partial(gpt2, ids)
        report(f"gpt2, {length} tokens: anatomy", *fastest(*jobs, number=1, repeats=10))


if __name__ == "__main__":
    main()
