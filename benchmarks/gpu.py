"""On a GPU: a step under a monitor, and `sweep` against its loop. Without one, at a toy size."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import hookkit as hk
from benchmarks.timing import fastest, report

ON_GPU = torch.cuda.is_available()
DEVICE, WIDTH, LENGTH = ("cuda", 1024, 2048) if ON_GPU else ("cpu", 64, 32)
HEADS, ATTENTIONS = 8, "model.layers.*.self_attn"


def llama() -> Any:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "vocab_size": 1000}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        "llama", num_hidden_layers=2, use_cache=False, **sizes, **heads
    )
    build: Any = transformers.AutoModelForCausalLM.from_config
    return build(config).to(DEVICE, torch.bfloat16)


def to_its_end(job: Callable[..., object], *args: Any) -> None:
    job(*args)
    if ON_GPU:
        torch.cuda.synchronize()


def step(model: Any, ids: Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids).loss.backward()


def metric(output: Any) -> Tensor:
    logit: Tensor = output.logits[:, -1, 0].float().mean()
    return logit


def sweep(model: Any, ids: Tensor) -> None:
    hk.sweep(model, ATTENTIONS, 0, at="attention.heads", over=1, inputs=ids, metric=metric)


@torch.no_grad()
def loop(model: Any, ids: Tensor) -> None:
    for name in hk.select(model, ATTENTIONS):
        for head in range(HEADS):
            with hk.patch(model, name, 0, at="attention.heads", index=(slice(None), head)):
                metric(model(ids))


def main() -> None:
    plain, ids = llama(), torch.randint(1000, (8, LENGTH), device=DEVICE)
    watched = copy.deepcopy(plain)
    with hk.monitor(watched, nn.Linear, grads=True):
        steps = [partial(to_its_end, step, model, ids) for model in (watched, plain)]
        report(f"a step under a monitor, on {DEVICE}", *fastest(*steps, number=3, repeats=5))
    jobs = [partial(to_its_end, job, plain.eval(), ids[:2, :32]) for job in (sweep, loop)]
    report(f"sweep against its loop, on {DEVICE}", *fastest(*jobs, number=1, repeats=5))


if __name__ == "__main__":
    main()
