"""First-order estimates of all cells, from the gradients of their strengths.

A cell has a strength for each example's rows. If the examples do not affect each other, one
backward pass of the metric's sum then gives each example's own effect. That is checked by passes in
which the examples have different weights: each gradient must scale with its own example's weight,
and with no other. Where it does not, each example gets a backward pass.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hookkit._errors import UsageError
from hookkit.tools._sweep.cells import SweepPatch
from hookkit.tools._sweep.checks import SHORTCUT

_WEIGHTS = [sign * 2.0**power for power in (0, 1, -1, 2, -2, 3, -3, 4) for sign in (1, -1)]
"""Powers of two, which scale a gradient with no rounding, even in bfloat16."""


def effects_on(value: Tensor, patch: SweepPatch) -> Tensor:
    """Each cell's effect on the metric's `value`: `(module, *cell, *value.shape)`."""
    if not value.requires_grad:
        raise UsageError(
            "sweep: estimate=True needs the metric's gradient, but its result has none. "
            "Compute it from the output without .item(), argmax or .detach(). If the model "
            "itself detaches the edited values, leave out estimate=True."
        )
    by_rows = _gradients(value, torch.ones_like(value), patch)
    if value.dim() == 0:
        return by_rows.sum(-1)
    if by_rows.shape[-1] == len(value) and _are_independent(value, by_rows, patch):
        return by_rows
    examples = torch.arange(len(value), device="cpu")
    return torch.stack([_gradients(value, examples == n, patch).sum(-1) for n in examples], -1)


def _are_independent(value: Tensor, by_rows: Tensor, patch: SweepPatch) -> bool:
    """Each pass takes one digit of an example's number, so any two differ in some pass."""
    base, examples = len(_WEIGHTS), torch.arange(len(value), device="cpu")
    allowed = SHORTCUT * by_rows.abs().max() if by_rows.numel() else 0
    for place in range(math.ceil(math.log(len(value), base))):
        weights = by_rows.new_tensor(_WEIGHTS)[examples // base**place % base]
        if not ((_gradients(value, weights, patch) / weights - by_rows).abs() <= allowed).all():
            return False
    return True


def _gradients(value: Tensor, weights: Tensor, patch: SweepPatch) -> Tensor:
    """Those of all strengths, on the CPU, for a weighted sum of `value`."""
    names = [*patch.choice.modules]
    strengths = [patch.targets[name].strength for name in names]
    grads = torch.autograd.grad(
        value,
        strengths,  # type: ignore[arg-type]
        weights.to(value),
        retain_graph=value.dim() > 0,
        allow_unused=True,
    )
    for name, grad in zip(names, grads, strict=True):
        if grad is None:
            raise patch.unreached(name)
    return torch.stack([grad.cpu().to(value.dtype) for grad in grads])
