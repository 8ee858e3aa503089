"""How far a shortcut's results may be from those of plain calls.

A difference is measured against what the edits do, and never against the size of the outputs. A
mask of -1e4 in the logits says nothing of how much of a difference would matter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hookkit._tree.walk import leaves

SHORTCUT = 1e-3
"""The fraction of the greatest effect by which a shortcut may be off."""
NOISE = 0.05
"""The fraction by which two plain calls may differ. It is larger, as no slower plan would help."""


class ShortcutError(Exception):
    """A shortcut would change the result, or it cannot be shown that it would not."""


@dataclass
class Differences:
    """What the checks of one plan have found, in the outputs or in the metric."""

    error: float = 0.0
    """The greatest difference between a shortcut's result and a plain call's."""
    effect: float = 0.0
    """The greatest effect in a plain call. A shortcut's own error must not count as an effect."""

    def note(self, result: Any, plain: Any, baseline: Any) -> None:
        self.error = max(self.error, distance(result, plain))
        if plain is not baseline and math.isfinite(effect := distance(plain, baseline)):
            self.effect = max(self.effect, effect)

    def require(self, part: float, rounding: float = 0.0) -> None:
        """Raise if the error exceeds both this `part` of the effect and `rounding`."""
        if self.error > max(part * self.effect, rounding):
            raise ShortcutError


def rounding_of(value: Tensor) -> float:
    """What the last few operations of a metric may lose, in float32."""
    return 8 * torch.finfo(torch.float32).eps * float(value.abs().nan_to_num(0, 0, 0).max())


def distance(value: Any, expected: Any) -> float:
    """The greatest difference of a tensor in `value` from the one at its path in `expected`."""
    right = dict(leaves(expected))
    return max((_distance(tensor, right.get(path)) for path, tensor in leaves(value)), default=0.0)


def _distance(tensor: Tensor, expected: Tensor | None) -> float:
    if expected is None or tensor.shape != expected.shape:
        return math.inf
    if not tensor.numel():
        return 0.0
    # Integers may be labels, whose differences mean nothing, so count how many differ.
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return float((tensor != expected).float().mean())
    gaps = tensor - expected
    gaps = gaps.abs() if gaps.is_complex() else gaps.abs_()
    if math.isnan(greatest := float(gaps.amax())):
        is_same = (tensor == expected) | (tensor.isnan() & expected.isnan())
        return float(gaps.nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max())
    return greatest
