"""A tour of hookkit on a small model. It downloads nothing.

python examples/demo.py
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hookkit as hk


@dataclass
class Prediction:
    logits: Tensor
    features: Tensor


class Classifier(hk.HookableModule):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True))
        self.head = nn.Linear(8, 3)

    def forward(self, x: Tensor, *, temperature: float = 1.0) -> Prediction:
        features = self.body(x)
        return Prediction(self.head(features) / temperature, features)


def cool(module: Classifier, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args, {"temperature": 0.5}


def report(module: nn.Module, path: str, grad: Tensor) -> None:
    print(f"  gradient norm of {path}: {grad.norm():.3f}")


def main() -> None:
    torch.manual_seed(0)
    model, x, labels = Classifier(), torch.randn(6, 4), torch.randint(3, (6,))

    def step() -> None:
        loss = nn.functional.cross_entropy(model(x).logits, labels)
        torch.autograd.backward(loss)

    print("Hooks reach keyword arguments, and every tensor in a dataclass:")
    with model.register_forward_pre_hook(cool), model.register_grad_hook(report):
        step()

    print("\nA capture keeps body.0's negative values, though the ReLU overwrites them:")
    with hk.capture(model, "body.*", "head", grads=True) as acts:
        step()
    print(acts.summary())

    print("\nValues inside a forward have paths too:")
    with hk.list_paths(model, "") as rows:
        model(x)
    print(rows)

    print("\nA monitor keeps running statistics, here of three steps with the ReLU skipped:")
    skipped = hk.register_around_hook(model.body[1], lambda module, forward, input: input)
    with skipped, hk.monitor(model, "body", grads=True) as monitor:
        for _ in range(3):
            step()
        print(monitor.read())

    print("\nA patch plants a fault, and find_nans names it:")
    try:
        with hk.patch(model, "body.0", torch.log), hk.find_nans(model):
            step()
    except hk.NonFiniteError as error:
        print(f"  {error}")


if __name__ == "__main__":
    main()
