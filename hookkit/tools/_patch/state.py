"""Finding and copying what a module may change without our seeing it, such as a cache."""

from __future__ import annotations

import copy
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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


def with_own_state(value: Any, model: nn.Module) -> Any:
    """`value`, or a deep copy if it has `hidden_state`. The model and functions are not copied."""
    if not hidden_state(value):
        return value
    functions = [part for _, part in all_paths(value, "") if callable(part)]
    same = {id(each): each for each in (*functions, *model.modules(), *model.parameters())}
    with _WithoutGraphs():
        return copy.deepcopy(value, same)


class _WithoutGraphs(TorchFunctionMode):
    """Makes `deepcopy` detach tensors, since torch refuses to deep-copy one that has a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func is Tensor.__deepcopy__
        return args[0].detach().clone() if is_copy else func(*args, **(kwargs or {}))
