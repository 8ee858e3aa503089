"""Forcing a model that routes tokens to send them all the same way.

In a mixture of experts with a capacity for the whole batch, rows affect each other only when an
expert is full. That may happen for a few cells, which no spot check would find. With every token
at one expert, it happens at once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hookkit.tools._sweep.guards import Mode

_NAMES = "topk", "argmax", "max", "sort", "argsort"
_CHOICES = {getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES}


class Routes(Mode):
    """Notices a choice among scores. If it `forces`, every row makes the same choice."""

    def __init__(self, *, forces: bool) -> None:
        super().__init__()
        self._forces, self.has_seen_one = forces, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func in _CHOICES and args and args[0].is_floating_point() and args[0].dim() > 1):
            return result
        if isinstance(result, Tensor) and result.is_floating_point():  # a maximum, and no choice
            return result
        self.has_seen_one, scores = True, args[0]
        if not self._forces:
            return result
        falling = torch.linspace(1, 0.5, scores.shape[-1], dtype=scores.dtype, device=scores.device)
        return func(falling.expand_as(scores), *args[1:], **(kwargs or {}))
