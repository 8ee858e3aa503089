"""Three kinds of hook on distilgpt2, which stays the class that transformers made.

python examples/gpt2_hooks.py
"""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "distilbert/distilgpt2"
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def without_cache(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return args, {"use_cache": False}


def print_norm(module: nn.Module, args: Args, output: Tensor) -> None:
    print(f"block norm: {output[0, -1].norm():.3f}")


def print_gradients(module: nn.Module, grad_args: Args, grad_kwargs: Kwargs, grad: Any) -> None:
    print(f"gradient norm of inputs_embeds: {grad_kwargs['inputs_embeds'].norm():.4f}")
    print(f"gradient norm of last_hidden_state: {grad.last_hidden_state.norm():.4f}")


def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer("The Eiffel Tower is in the city of", return_tensors="pt").input_ids

    hk.register_forward_pre_hook(model, without_cache)
    for block in model.transformer.h:
        hk.register_forward_hook(block, print_norm)
    hk.register_backward_hook(model.transformer, print_gradients)

    output = model(inputs_embeds=model.transformer.wte(ids), use_cache=True)
    print(f"cache, after the pre-hook turned it off: {output.past_key_values}")
    output.logits[0, -1].max().backward()


if __name__ == "__main__":
    main()
