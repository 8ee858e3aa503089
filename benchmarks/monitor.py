"""A training step with a monitor on every block's values and gradients, against one without."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers

import hookkit as hk
from benchmarks.timing import added_times, report

IDS = torch.arange(4 * 128).view(4, 128)


def step(model: Any) -> None:
    model.zero_grad()
    model(IDS, labels=IDS, use_cache=False).loss.backward()


def rows(label: str, model: Any, *, compiled: bool) -> None:
    plain, watched, paused = (copy.deepcopy(model) for _ in range(3))
    with ExitStack() as stack:
        stack.enter_context(hk.monitor(watched, "transformer.h.*", grads=True))
        idle = stack.enter_context(hk.monitor(paused, "transformer.h.*", grads=True))
        stack.enter_context(idle.paused())
        models = [torch.compile(m) if compiled else m for m in (plain, watched, paused)]
        base, *added = added_times(*(partial(step, each) for each in models), rounds=40)
    for state, time in zip(("running", "paused"), added, strict=True):
        report(f"a monitor that is {state}, {label}", base + time, base)


def main() -> None:
    torch.set_num_threads(1)
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 1000}
    config = transformers.AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes)
    build: Any = transformers.AutoModelForCausalLM.from_config
    rows("eager", build(config), compiled=False)
    rows("with inductor", build(config), compiled=True)


if __name__ == "__main__":
    main()
