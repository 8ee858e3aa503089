"""A training step with a monitor on values and gradients, against one without."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import transformers

import hookkit as hk
from benchmarks.timing import added_times, report

IDS = torch.arange(4 * 128).view(4, 128)
BLOCKS = "transformer.h.*"


def has_weights(name: str, module: torch.nn.Module) -> bool:
    return any(True for _ in module.parameters(recurse=False))


class Run:
    """A copy of the model that trains."""

    def __init__(self, model: Any, *, compiled: bool) -> None:
        self.model = copy.deepcopy(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.call: Callable[..., Any] = torch.compile(self.model) if compiled else self.model

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.call(IDS, labels=IDS, use_cache=False).loss.backward()
        self.optimizer.step()


def rows(model: Any, *, compiled: bool) -> None:
    cases: dict[str, tuple[list[Any], bool]] = {
        "every block": ([BLOCKS], True),
        "every block, paused": ([BLOCKS], True),
    }
    if not compiled:
        cases["every module"] = ["**"], False
        cases["every module with weights, optimizer="] = [has_weights], True
    plain, runs = Run(model, compiled=compiled), [Run(model, compiled=compiled) for _ in cases]
    with ExitStack() as stack:
        for run, (label, (where, with_steps)) in zip(runs, cases.items(), strict=True):
            optimizer = run.optimizer if with_steps else None
            monitor = hk.monitor(run.model, *where, grads=True, optimizer=optimizer)
            stack.callback(monitor.remove)
            if label.endswith("paused"):
                stack.enter_context(monitor.paused())
        base, *added = added_times(plain.step, *(run.step for run in runs), rounds=30)
    for label, time in zip(cases, added, strict=True):
        report(f"{label}, {'inductor' if compiled else 'eager'}", base + time, base)


def main() -> None:
    torch.set_num_threads(1)
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 1000}
    config = transformers.AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes)
    build: Any = transformers.AutoModelForCausalLM.from_config
    rows(build(config), compiled=False)
    rows(build(config), compiled=True)


if __name__ == "__main__":
    main()
