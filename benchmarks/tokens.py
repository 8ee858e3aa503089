"""Steering by `tokens` in `generate`, and reading a harvest back in shuffled batches."""

from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

import hookkit as hk
from benchmarks.timing import added_times, report

ROWS, WIDTH = 1024, 768


def steering() -> None:
    name = "HuggingFaceTB/SmolLM2-135M"
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids, vector = torch.arange(1, 17)[None], torch.zeros(model.config.hidden_size)

    def generate() -> None:
        model.generate(ids, max_new_tokens=16, min_new_tokens=16, pad_token_id=0)

    def by_hand() -> None:
        add = nn.Module.register_forward_hook
        with hk.group(add(layer, lambda m, a, h: h + vector) for layer in model.model.layers):
            generate()

    def by_tokens() -> None:
        with hk.patch(model, "model.layers.*", lambda h: h + vector, index=hk.tokens[15:]):
            generate()

    theirs, added = added_times(by_hand, by_tokens, rounds=15)
    report("steering SmolLM2's blocks by tokens, against torch's hooks", theirs + added, theirs)


def read(folder: str) -> tuple[float, float]:
    """The rows a second, and the MiB of peak memory that reading adds."""
    import resource

    torch.set_num_threads(1)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, perf_counter()
    rows = sum(len(batch) for batch in hk.load(folder).batches("", 4096, shuffle=True))
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return rows / (perf_counter() - start), growth / 1024


def batches(calls: int) -> None:
    model, rows = nn.Identity(), torch.ones(ROWS, WIDTH)
    with TemporaryDirectory() as folder:
        with hk.capture(model, to=folder):
            for _ in range(calls):
                model(rows)
        with ProcessPoolExecutor(1, get_context("spawn")) as new_process:
            speed, growth = new_process.submit(read, folder).result()
    size = calls * rows.nbytes / 2**30
    print(f"shuffled batches of {size:.1f} GiB: {speed:,.0f} rows a second, {growth:.0f} MiB added")


def main() -> None:
    torch.set_num_threads(1)
    for calls in (170, 1700) if find_spec("resource") else ():
        batches(calls)
    steering()


if __name__ == "__main__":
    main()
