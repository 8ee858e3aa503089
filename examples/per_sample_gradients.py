"""Each sample's own gradient, from one backward pass over the batch.

A linear layer's weight gradient is the outer product of a call's input and that call's gradient.
`on_grad` pairs the two, also for a layer that is called twice and under checkpointing.

python examples/per_sample_gradients.py
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hookkit as hk


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shared, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def step(self, x: Tensor) -> Tensor:
        return torch.relu_(self.shared(x))

    def forward(self, x: Tensor) -> Any:
        return self.head(checkpoint(self.step, self.step(x), use_reentrant=False))


def per_sample_gradients(model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
    """For each linear layer, the gradients of its weight, as (sample, out, in)."""
    parts: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def pair(layer: nn.Linear, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
        def add(path: str, grad: Tensor) -> None:
            parts[layer].append(torch.einsum("bo,bi->boi", grad, input.detach()))

        return hk.on_grad(forward(input), add)

    layers = hk.select(model, nn.Linear)
    with hk.group(hk.register_around_hook(layer, pair) for layer in layers.values()):
        model(batch).square().sum().backward()
    return {name: torch.stack(parts[layer]).sum(0) for name, layer in layers.items()}


def main() -> None:
    torch.manual_seed(0)
    for name, gradients in per_sample_gradients(Model(), torch.randn(5, 4)).items():
        norms = ", ".join(f"{norm:.4f}" for norm in gradients.flatten(1).norm(dim=1))
        print(f"{name}.weight, gradient norm by sample: {norms}")


if __name__ == "__main__":
    main()
