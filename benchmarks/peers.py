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
from transformers import AutoModelForCausalLM

import hookkit as hk
from benchmarks import inside
from benchmarks.captures import IDS, small_gpt2, with_capture
from benchmarks.timing import Job, fastest, report


def with_nnsight() -> Job:
    wrapped = import_module("nnsight").NNsight(small_gpt2())

    def job() -> list[str]:
        with wrapped.trace(IDS) as tracer:
            cache = tracer.cache().save()
        return list(cache.keys())

    return job


def inner_operations() -> None:
    """Each block's first residual sum, by nnsight's `.source` and by `ops.add.0`."""
    wrapped, model = import_module("nnsight").NNsight(small_gpt2()), small_gpt2()
    sources = [block.source for block in wrapped.transformer.h]

    def job() -> list[Any]:
        saved = []
        with wrapped.trace(IDS):
            for source in sources:
                saved.append(source.self_ln_2_0.input.save())
        return saved

    assert len(job()) == len(sources)
    ours = partial(inside.with_capture, model, IDS, "transformer.h.*", "ops.add.0")
    # nnsight's wrapping and rewriting are done once, above. The like of that is one long capture.
    entered = small_gpt2()
    with hk.capture(entered, "transformer.h.*", at="ops.add.0"):
        jobs = job, ours, partial(entered, IDS), partial(model, IDS)
        *times, plain = fastest(*jobs, number=1, repeats=600)
    for name, time in zip(("nnsight", "hookkit", "hookkit, entered once"), times, strict=True):
        report(f"one operation per block with {name}, against a plain forward", time, plain)


def with_transformer_lens() -> Job:
    build = import_module("transformer_lens.model_bridge.sources._bridge_builder")
    model = small_gpt2()
    bridge = build.build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    return lambda: list(bridge.run_with_cache(IDS)[1])


def beside_nnterp() -> None:
    """Each block's stream and attention pattern, from a model whose names neither is told."""
    name, ids = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.arange(64)[None]
    standardized = import_module("nnterp").StandardizedTransformer
    wrapped = standardized(name, enable_attention_probs=True, device_map="cpu", dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    parts = hk.anatomy(model, ids)

    def theirs() -> list[Any]:
        saved = []
        with wrapped.trace({"input_ids": ids, "attention_mask": torch.ones_like(ids)}):
            for layer in range(wrapped.num_layers):
                saved.append(wrapped.attention_probabilities[layer].save())
                saved.append(wrapped.layers_output[layer].save())
        return saved

    def ours() -> list[Any]:
        at = dict.fromkeys(parts.attentions, "attention.probs") | parts.stream
        with hk.capture(model, at=at) as acts:
            model(ids)
        pairs = zip(parts.attentions, parts.blocks, strict=True)
        return [acts[name] for pair in pairs for name in pair]

    gaps = [(a - b).abs().max() / b.abs().max() for a, b in zip(ours(), theirs(), strict=True)]
    print(f"{len(gaps)} values differ by at most {max(gaps):.1g} of their largest element")
    *times, plain = fastest(theirs, ours, partial(model, ids), number=1, repeats=15)
    for label, time in zip((f"nnterp {version('nnterp')}", "hookkit"), times, strict=True):
        report(f"{label}, against a plain forward", time, plain)


def main(peer: str) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", hk.HookWarning)
    if peer == "nnterp":
        beside_nnterp()
        return
    job, model = with_nnsight() if peer == "nnsight" else with_transformer_lens(), small_gpt2()
    names: Any = job()
    print(f"{peer} captures {len(names)} names")
    jobs = job, partial(with_capture, model, "**"), partial(model, IDS)
    theirs, ours, plain = fastest(*jobs, number=1, repeats=300)
    report(f"{peer} {version(peer)}, against a plain forward", theirs, plain)
    report("hookkit in the same process, against a plain forward", ours, plain)
    if peer == "nnsight":
        inner_operations()


if __name__ == "__main__":
    main(sys.argv[1])
