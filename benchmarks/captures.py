"""`capture` on GPT-2 models, with its set-up."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GPT2Config

import hookkit as hk
from benchmarks.timing import fastest, report

IDS = torch.arange(16)[None]


def small_gpt2() -> Any:
    config: Any = GPT2Config
    sizes = {"n_layer": 6, "n_embd": 24, "n_head": 2, "vocab_size": 100}
    build: Callable[..., Any] = AutoModelForCausalLM.from_config
    return build(config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)).eval()


def with_capture(model: nn.Module, where: str) -> object:
    with hk.capture(model, where) as acts:
        model(IDS)
    return acts


def cloned(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: cloned(item) for key, item in value.items()}
    return tuple(map(cloned, value)) if isinstance(value, tuple) else value


def by_hand(model: nn.Module) -> object:
    acts: dict[str, Any] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        acts[name] = cloned(output)

    handles = [m.register_forward_hook(partial(keep, name)) for name, m in model.named_modules()]
    model(IDS)
    for handle in handles:
        handle.remove()
    return acts


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", hk.HookWarning)  # GPT-2 never calls `attn_dropout`
    model = small_gpt2()
    jobs = partial(with_capture, model, "**"), partial(by_hand, model), partial(model, IDS)
    ours, theirs, plain = fastest(*jobs, number=1, repeats=4000)
    report("every module of a small GPT-2, against hooks that clone", ours, theirs)
    report("every module of a small GPT-2, against a plain forward", ours, plain)
    report("hooks that clone, against a plain forward", theirs, plain)

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    blocks = partial(with_capture, model, "transformer.h.*")
    times = fastest(blocks, partial(model, IDS), number=1, repeats=400)
    report("distilgpt2's blocks, against a plain forward", *times)

    harvested, batch = copy.deepcopy(model), torch.arange(4 * 64).view(4, 64)
    with TemporaryDirectory() as folder:
        with hk.capture(harvested, "transformer.h.1", stop="forward", to=folder):
            times = fastest(partial(harvested, batch), partial(model, batch), number=1, repeats=15)
    report("harvesting block 1 of distilgpt2, against a plain forward", *times)


if __name__ == "__main__":
    main()
