"""Find a NaN in a training loop, then compare float32 with bfloat16 layer by layer.

python examples/numerics.py
"""

import copy

import torch
from torch import Tensor, nn

import hookkit as hk


class Length(nn.Module):
    """The fault: the square root's slope is infinite once every feature of a sample is 0."""

    def forward(self, *, features: Tensor) -> dict[str, Tensor]:
        return {"length": features.square().sum(-1).sqrt()}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(6)]
        self.encoder = nn.Sequential(*blocks, nn.Linear(16, 16), nn.ReLU())
        self.length = Length()

    def forward(self, x: Tensor) -> Tensor:
        length: Tensor = self.length(features=self.encoder(x))["length"]
        return length


def find_the_nan(model: Model) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(1000):
        try:
            with hk.find_nans(model):
                model(torch.randn(32, 16)).mean().backward()
        except hk.NonFiniteError as error:
            print(f"step {step}: {error}")
            return
        optimizer.step()
        optimizer.zero_grad()


def run(model: Model, x: Tensor) -> hk.Capture:
    with hk.capture(model, nn.Linear, nn.LayerNorm, grads=True) as acts:
        model(x).mean().backward()
    return acts


def main() -> None:
    torch.manual_seed(0)
    model, x = Model(), torch.randn(32, 16)
    find_the_nan(copy.deepcopy(model))

    full, half = run(model, x), run(model.bfloat16(), x.bfloat16())
    comparison = hk.compare(full, half, rtol=0.02, atol=0.02)
    print(comparison)
    print(f"first outside the tolerance: {comparison.first}")
    full.summary().plot().savefig("scales.png")
    comparison.plot().savefig("errors.png")


if __name__ == "__main__":
    main()
