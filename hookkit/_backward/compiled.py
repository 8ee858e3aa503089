"""Grad hooks inside a graph that Dynamo is tracing.

Dynamo can trace a tensor hook, but none of the means by which we follow a view through a write.
So here views are replaced by clones where nobody can tell. In every other case the graph is
broken: the call then runs its hooks as plain Python, around a `forward` that is still compiled.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hookkit import _torch
from hookkit._backward.hooks import Bound, Plan
from hookkit._errors import HookError
from hookkit._tree.walk import Leaves, leaves_under, replace_leaves
from hookkit._types import Args, Kwargs


def enter(module: nn.Module, plan: Plan, args: Args, kwargs: Kwargs) -> None:
    if plan.on_inputs or plan.records:
        _torch.break_graph("hookkit runs backward hooks and inputs=True as plain Python")


def leave(module: nn.Module, plan: Plan, args: Args, kwargs: Kwargs, output: Any) -> Any:
    if not torch.is_grad_enabled():
        return None
    found = _distinct(leaves_under("output", output))
    arguments = [_memory(tensor) for _, tensor in leaves_under("", (args, kwargs))]
    clones = {}
    for path, tensor in found:
        others = [_memory(other) for _, other in found if other is not tensor]
        if any(_memory(tensor) is memory for memory in arguments + others):
            _torch.break_graph("hookkit follows an output that shares memory as plain Python")
        if tensor.is_leaf or _torch.base_of(tensor) is not None:
            clones[id(tensor)] = tensor = tensor.clone()
        _add_hooks(module, plan.on_output, path, tensor)
    return replace_leaves(output, clones) if clones else None


def _distinct(leaves: Leaves) -> Leaves:
    found: Leaves = []
    for path, tensor in leaves:
        if tensor.requires_grad and not any(tensor is other for _, other in found):
            found.append((path, tensor))
    return found


def _memory(tensor: Tensor) -> Tensor:
    base = _torch.base_of(tensor)
    return tensor if base is None else base


def _add_hooks(module: nn.Module, hooks: tuple[Bound, ...], path: str, tensor: Tensor) -> None:
    def run(grad: Tensor) -> Tensor:
        for _, function in hooks:
            result = function(module, path, grad)
            if result is not None:
                if result.shape != grad.shape or result.dtype != grad.dtype:
                    raise HookError  # breaks the graph, and plain Python then words the error
                grad = result
        return grad

    tensor.register_hook(run)  # type: ignore[no-untyped-call]
