"""Finding what a module may change without our seeing it."""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from hookkit._tree.containers import SCALARS, contents_of
from hookkit._tree.walk import all_paths

_STATELESS = Tensor, Enum, torch.dtype, torch.device, torch.Size, slice, range, frozenset


def hidden_state(value: Any) -> list[tuple[str, Any]]:
    """The parts of `value`, with their paths, that can be changed and are no container."""
    return [
        (path, part)
        for path, part in all_paths(value, "")
        if type(part) not in SCALARS
        and not isinstance(part, _STATELESS)
        and contents_of(part) is None
        and not callable(part)
    ]
