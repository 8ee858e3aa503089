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


def with_nnsight() -> Job:
    wrapped = import_module("nnsight").NNsight(small_gpt2())

    def job() -> list[str]:
        with wrapped.trace(IDS) as tracer:
            cache = tracer.cache().save()
        return list(cache.keys())

    return job


def with_transformer_lens() -> Job:
    build = import_module("transformer_lens.model_bridge.sources._bridge_builder")
    model = small_gpt2()
    bridge = build.build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    return lambda: list(bridge.run_with_cache(IDS)[1])


def main(peer: str) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", hk.HookWarning)
    job, model = with_nnsight() if peer == "nnsight" else with_transformer_lens(), small_gpt2()
    names: Any = job()
    print(f"{peer} captures {len(names)} names")
    jobs = job, partial(with_capture, model, "**"), partial(model, IDS)
    theirs, ours, plain = fastest(*jobs, number=1, repeats=300)
    report(f"{peer} {version(peer)}, against a plain forward", theirs, plain)
    report("hookkit in the same process, against a plain forward", ours, plain)


if __name__ == "__main__":
    main(sys.argv[1])
