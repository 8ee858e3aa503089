"""Checking that an edit does in a recomputation what it did the first time."""

from __future__ import annotations

from typing import Any

import torch

from hookkit._calls.paths import Path
from hookkit._calls.tool import Call
from hookkit._errors import HookError
from hookkit._text import module_label
from hookkit._torch.operations import outside_modes
from hookkit._tree.walk import leaves


def check_that_it_repeats(tool: str, call: Call[None], at: Path, old: Any, new: Any) -> None:
    """Refuse a recomputation in which the edit makes something else of the same value.

    Its variables are as they were, but not an attribute that it reads, or a tensor's contents.
    """
    assert call.memo is not None
    tensors = [[t for _, t in leaves(v) if _sums_up(t)] for v in (old, new)]
    with outside_modes(), torch.no_grad():
        sums = [[_sums_of(tensor) for tensor in side] for side in tensors]
        if not call.is_recomputation:
            call.memo.setdefault("sums", []).append(sums)
            return
        # An around hook may run one forward several times.
        alike = [first for first in call.memo.get("sums", ()) if _agree(first[0], sums[0], 0)]
        coarsest = max([torch.finfo(t.dtype).eps for t in tensors[1]], default=0)
        if alike and not any(_agree(f[1], sums[1], max(coarsest / 64, 1e-6)) for f in alike):
            raise HookError(
                f"{tool}: the edit of {at.text!r} of {module_label(call.name)!r} gave another "
                "value when a checkpoint recomputed it, so the gradients would be wrong. Something "
                "that it reads has changed since the forward pass. Run backward before that "
                "changes."
            )


def _sums_of(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.sum(dtype=wide), torch.linalg.vector_norm(tensor, 1, dtype=wide)


def _sums_up(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    is_plain = is_plain and not (tensor.is_meta or tensor.is_nested)
    return is_plain and tensor.dtype in (
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
    )


def _agree(first: list[Any], second: list[Any], tolerance: float) -> bool:
    """Each item is a tensor's sum, and the sum of its magnitudes. A NaN agrees with anything."""
    return len(first) == len(second) and not any(
        ((a - b).abs() > tolerance * size) | ((size - other).abs() > tolerance * size)
        for (a, size), (b, other) in zip(first, second, strict=True)
    )
