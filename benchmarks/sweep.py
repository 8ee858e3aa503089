"""`sweep` against a loop of `patch`, and against TransformerLens if that is installed."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from time import process_time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, ViTConfig, ViTForImageClassification

import hookkit as hk

NAME = "openai-community/gpt2"
PROMPTS = [
    "<|endoftext|>When John and Mary went to the shops, {} gave the bag to",
    "<|endoftext|>When Tom and James went to the park, {} gave the ball to",
]
RIGHT, WRONG = [5335, 4186], [1757, 3700]  # " Mary" and " Tom"; " John" and " James"
HEADS = {"where": "transformer.h.*.attn", "at": "attention.heads"}
POSITIONS = {"where": "transformer.h.*", "at": "output"}


def logit_difference(logits: Tensor) -> Tensor:
    if logits.dim() == 2:  # of an image's classes
        return logits[0, 0] - logits[0, 1]
    return (logits[[0, 1], -1, RIGHT] - logits[[0, 1], -1, WRONG]).mean()


def timed(job: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """CPU seconds on one thread, which other work on the machine disturbs least."""
    start = process_time()
    values = job()
    return process_time() - start, values


def swept(model: Any, clean: hk.Capture, inputs: Any, site: Any, **options: Any) -> Tensor:
    def metric(output: Any) -> Tensor:
        return logit_difference(output.logits)

    return hk.sweep(
        model, edit=clean, inputs=inputs, metric=metric, over=1, **site, **options
    ).values


def looped(model: Any, clean: hk.Capture, inputs: Any, site: Any) -> Tensor:
    values, rows = [], site.get("index", slice(None))
    for name in clean:
        for index in range(clean[name].shape[1]):
            with hk.patch(model, name, clean, at=site["at"], index=(rows, index)):
                values.append(logit_difference(model(**inputs).logits))
    return torch.stack(values).view(len(clean), -1)


def with_transformer_lens(clean_ids: Tensor, corrupted_ids: Tensor) -> Callable[[], Tensor]:
    bridge = import_module("transformer_lens.model_bridge").TransformerBridge
    model = bridge.boot_transformers(NAME, device="cpu")
    _, cache = model.run_with_cache(clean_ids)
    patching = import_module("transformer_lens.patching")
    heads = patching.get_act_patch_attn_head_out_all_pos
    return partial(heads, model, corrupted_ids, cache, logit_difference)


def show(label: str, theirs: tuple[float, Tensor], ours: tuple[float, Tensor]) -> None:
    difference = (theirs[1] - ours[1]).abs().max()
    times = f"({theirs[0]:.1f} s / {ours[0]:.2f} s, values within {difference:.0e})"
    print(f"{label:62} {theirs[0] / ours[0]:6.1f}  {times}", flush=True)


def vit_tiny() -> None:
    sizes: Any = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    model = ViTForImageClassification(ViTConfig(**sizes)).train(False)
    image, other = torch.randn(2, 1, 3, 224, 224)
    site: Any = {"where": hk.anatomy(model, image).attentions, "at": "attention.heads"}
    with hk.capture(model, site["where"], at=site["at"]) as clean:
        model(other)
    jobs = [partial(job, model, clean, {"pixel_values": image}, site) for job in (looped, swept)]
    best = [min((timed(job) for _ in range(3)), key=lambda run: run[0]) for job in jobs]
    show("36 heads of a ViT-Tiny: a loop of patch over sweep", *best)


def estimates(model: Any) -> None:
    inputs = torch.randint(50_000, (64, 15))

    def by_example(output: Any) -> Any:
        return output.logits[:, -1, RIGHT[0]] - output.logits[:, -1, WRONG[0]]

    options: Any = HEADS | {"edit": 0, "over": 1, "inputs": inputs, "estimate": True}
    each = timed(lambda: hk.sweep(model, metric=by_example, **options).values.mean(-1))
    mean = timed(lambda: hk.sweep(model, metric=lambda o: by_example(o).mean(), **options).values)
    show("an estimate for each of 64 examples, over that of their mean", each, mean)


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    clean_ids, corrupted_ids = (
        tokenizer([*map(str.format, PROMPTS, names)], return_tensors="pt").input_ids
        for names in (["John", "James"], ["Mary", "Tom"])
    )
    captures, last_only = {}, {"input_ids": corrupted_ids, "logits_to_keep": 1}
    sites: Any = {"144 heads": HEADS, "layers by positions": POSITIONS}
    sites["144 heads at the last token"] = HEADS | {"index": hk.tokens[-1]}
    for kind, site in sites.items():
        with hk.capture(model, site["where"], at=site["at"]) as clean:
            model(clean_ids)
        captures[kind], inputs = clean, {"input_ids": corrupted_ids}
        jobs = (partial(job, model, clean, inputs, site) for job in (looped, swept))
        show(f"{kind}: a loop of patch over sweep", *map(timed, jobs))

    vit_tiny()
    estimates(model)
    heads = partial(swept, model, captures["144 heads"], last_only, HEADS)
    exact, estimated = timed(heads), timed(partial(heads, estimate=True))
    loop = timed(partial(looped, model, captures["144 heads"], last_only, HEADS))
    show("144 heads, logits_to_keep=1: a loop of patch over sweep", loop, exact)
    if find_spec("transformer_lens"):
        warnings.simplefilter("ignore")
        theirs = timed(with_transformer_lens(clean_ids, corrupted_ids))
        show("144 heads: TransformerLens over sweep, logits_to_keep=1", theirs, exact)
        show("144 heads: TransformerLens over sweep, estimate=True", theirs, estimated)


if __name__ == "__main__":
    main()
