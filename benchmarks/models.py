"""What gradient hooks add to a training step of real architectures, against what torch's add.

The hooks do nothing and the models are tiny, so this shows the overhead at its worst.
"""

import copy
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

import hookkit as hk
from benchmarks.timing import Job, added_times, report

IDS = torch.arange(3, 35).view(2, 16)
WIDTH = 32
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 4 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "gpt2": ("AutoModelForCausalLM", {"n_layer": 2, "n_embd": WIDTH, "n_head": 2}),
    "gpt_neox": ("AutoModelForCausalLM", SIZES),
    "llama": ("AutoModelForCausalLM", SIZES),
    "bert": ("AutoModelForMaskedLM", SIZES),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {
            "d_model": WIDTH,
            "d_kv": 16,
            "d_ff": 4 * WIDTH,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
}
Register = Callable[[nn.Module], object]


def two(module: Any, a: Any) -> None: ...
def three(module: Any, a: Any, b: Any) -> None: ...
def around(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


RIVALS: dict[str, tuple[Register, Register]] = {
    "backward": (
        partial(hk.register_backward_hook, hook=three),
        partial(nn.Module.register_full_backward_hook, hook=three),
    ),
    "grad": (
        partial(hk.register_grad_hook, hook=three),
        partial(nn.Module.register_full_backward_pre_hook, hook=two),
    ),
}


def build(kind: str) -> nn.Module:
    head, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=100, bos_token_id=1, eos_token_id=2, **sizes
    )
    model: nn.Module = getattr(transformers, head).from_config(config)
    return model


def training_step(
    model: nn.Module, register: Register | None = None, *, leaves: bool = False
) -> Job:
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if register is not None and not (leaves and [*module.children()]):
            register(module)
    weights = [*model.parameters()]

    def step() -> None:
        for weight in weights:
            weight.grad = None
        model(input_ids=IDS, labels=IDS).loss.backward()

    return step


def small_models() -> None:
    for hook, leaves in ("backward", True), ("backward", False), ("grad", True), ("grad", False):
        for kind in MODELS:
            model = build(kind)
            steps = [training_step(model, register, leaves=leaves) for register in RIVALS[hook]]
            _, ours, theirs = added_times(training_step(model), *steps, rounds=150)
            report(f"{hook} hook on every {'leaf ' * leaves}module: {kind}", ours, theirs)


def full_size() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    kinds: dict[str, Register] = {
        "pre-hook": partial(hk.register_forward_pre_hook, hook=three),
        "around hook": partial(hk.register_around_hook, hook=around),
        "forward hook": partial(hk.register_forward_hook, hook=three),
        **{f"{kind} hook": ours for kind, (ours, _) in RIVALS.items()},
        "torch's full backward hook": RIVALS["backward"][1],
    }
    plain = training_step(model)
    for kind, register in kinds.items():
        base, added = added_times(plain, training_step(model, register), rounds=12)
        report(f"a step of distilgpt2, {kind} on every module", base + added, base)


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    warnings.filterwarnings("ignore", "Full backward hook|For backward hooks")
    small_models()
    if "small" not in sys.argv:
        full_size()


if __name__ == "__main__":
    main()
