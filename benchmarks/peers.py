"""Another library's way to capture everything in the small GPT-2, against a plain forward.

Each runs in a process of its own: nnsight patches torch when it is imported.
"""

import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import torch

import hookkit as hk
from benchmarks.captures import IDS, small_gpt2, with_capture
from benchmarks.timing import Job, fastest, report


def nnsight_jobs() -> tuple[Job, Any]:
    wrapped = import_module("nnsight").NNsight(small_gpt2())

    def job() -> object:
        with wrapped.trace(IDS) as tracer:
            cache = tracer.cache().save()
        return cache

    assert len(job()) > 70  # type: ignore[arg-type]
    return job, small_gpt2()


def transformer_lens_jobs() -> tuple[Job, Any]:
    """It runs a model of its own, so hookkit is measured on that one too."""
    lens = import_module("transformer_lens")
    sizes = {"n_layers": 6, "d_model": 24, "d_head": 12, "n_ctx": 1024, "d_vocab": 100}
    model = lens.HookedTransformer(lens.HookedTransformerConfig(**sizes, act_fn="gelu_new"))
    return partial(model.run_with_cache, IDS), model


def main(peer: str) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", hk.HookWarning)
    job, model = nnsight_jobs() if peer == "nnsight" else transformer_lens_jobs()
    where = "**" if peer == "nnsight" else "**.hook_*"
    jobs = job, partial(with_capture, model, where), partial(model, IDS)
    theirs, ours, plain = fastest(*jobs, number=1, repeats=300)
    report(f"{peer} {version(peer)}, against a plain forward", theirs, plain)
    report("hookkit on the same model, against a plain forward", ours, plain)


if __name__ == "__main__":
    main(sys.argv[1])
