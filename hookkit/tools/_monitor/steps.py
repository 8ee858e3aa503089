"""The weights, gradients and updates of each step of an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookkit._errors import UsageError, name_of, warn
from hookkit._torch.dynamo import always_eager
from hookkit._types import Args, Kwargs
from hookkit.tools._monitor.tally import PARAMETERS, Key, Measured, Tally, measure
from hookkit.tools._numbers.plain import outside_modes_and_transforms

_STEPS_COPIES = (
    "DeepSpeed's ZeRO and mixed precision step copies of the weights, which a monitor cannot see, "
    "so leave out optimizer= there."
)


def own_optimizer(optimizer: Any, model: nn.Module) -> Optimizer:
    """The optimizer inside any wrappers of accelerate or Lightning, checked against `model`."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optimizer must be a torch optimizer, but got {name_of(optimizer)}.")
    if _held_by(optimizer).isdisjoint(map(id, model.parameters())):
        raise UsageError(
            f"This {name_of(optimizer)} holds no parameter of the model. Was it made for a copy, "
            f"or before the model was sharded? {_STEPS_COPIES}"
        )
    return optimizer


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


class Steps:
    """Hooks on an optimizer that add each step's weights, gradients and updates to a tally.

    Nothing is added before a step has ended, so a step that raises leaves no rows.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        modules: dict[str, nn.Module],
        tally: Tally,
        is_on: Callable[[], bool],
    ) -> None:
        self._modules, self._tally, self._is_on = dict(modules), tally, is_on
        self._weights: list[tuple[str, str, Tensor, Tensor]] = []
        """Of the step that is under way: each module, path, parameter and its earlier value."""
        self._gradients: list[Measured] | None = None
        self._held_at_first = _held_by(optimizer)
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def leave_out(self, name: str) -> None:
        self._modules.pop(name, None)
        if not self._modules:
            self.remove()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._weights, self._gradients = [], None

    @always_eager
    def _before(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
        self._weights, self._gradients = [], None
        if not self._is_on():
            return None
        held = _held_by(optimizer)
        if self._held_at_first and held.isdisjoint(self._held_at_first):
            self._held_at_first = set()  # so that this is said once
            warn(f"monitor: the optimizer holds none of the parameters it had. {_STEPS_COPIES}")
        with outside_modes_and_transforms():
            self._weights = [
                (module_name, PARAMETERS + name, weight, weight.detach().clone())
                for module_name, module in self._modules.items()
                for name, weight in module.named_parameters(recurse=False)
                if id(weight) in held and (weight.requires_grad or weight.grad is not None)
                if not nn.parameter.is_lazy(weight)
            ]
        # Lightning and L-BFGS run backward inside the step, in a closure. `args[0]` is `self`.
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": self._then_gradients(closure, optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_gradients(args[1], optimizer), *args[2:]), kwargs
        return self._measure_gradients(optimizer)

    def _then_gradients(self, closure: Callable[..., Any], optimizer: Optimizer) -> Any:
        def measuring(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._measure_gradients(optimizer)
            return loss

        return measuring

    @always_eager
    def _measure_gradients(self, optimizer: Optimizer) -> None:
        """Measure the gradients once, before the step can write into them.

        A fused optimizer is given them still scaled, with the scale in its `grad_scale`.
        """
        if self._gradients is None:
            scale = getattr(optimizer, "grad_scale", None)
            self._gradients = [
                measure(Key(module, path, "backward"), weight.grad, scale=_beside(scale, weight))
                for module, path, weight, _ in self._weights
                if weight.grad is not None
            ]

    @always_eager
    def _after(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        weights, measured = self._weights, self._gradients or []
        self._weights, self._gradients = [], None
        with outside_modes_and_transforms():
            for module, path, weight, before in weights:
                measured.append(measure(Key(module, path, "forward"), before))
                # In half precision the difference would be rounded again.
                before = before.to(torch.promote_types(before.dtype, torch.float32))
                change = before.neg_().add_(weight.detach())
                measured.append(measure(Key(module, path, "update"), change))
            # A scaler does not call an ordinary step that it skips. A fused one skips by itself.
            found_inf = getattr(optimizer, "found_inf", None)
            was_skipped = None if found_inf is None else torch.as_tensor(found_inf).sum() > 0
        for each in measured:
            self._tally.add(each, unless=was_skipped)


def _beside(scale: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if scale is None else scale.reshape(()).to(weight.device)
