"""Grad hooks inside a graph that Dynamo is tracing.

Dynamo can trace a tensor hook, but none of the means by which we follow a view through a write.
So here clones stand in for views where nobody can tell. In every other case the graph is broken:
the call then runs its hooks as plain Python, around a `forward` that is still compiled.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hookkit import _torch
from hookkit._backward.hooks import Bound, Plan
from hookkit._errors import HookError
from hookkit._signature import forward_parameters
from hookkit._tree.walk import Leaves, leaves_under, replace_leaves
from hookkit._types import Args, Kwargs


def enter(module: nn.Module, plan: Plan, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if torch.compiler.is_exporting():
        _torch.break_graph("hookkit's gradient hooks are not part of a traced or exported program")
    if plan.has_backward or plan.records:
        _torch.break_graph("hookkit runs backward hooks as plain Python; grad hooks can compile")
    if len(plan.on_inputs) == 0:
        return None
    names = [*_positional_names(module, len(args)), *kwargs]
    clones = {}
    for name, value in zip(names, (*args, *kwargs.values()), strict=True):
        for path, tensor in _distinct(leaves_under(f"input.{name}", value)):
            if tensor is not value:
                _torch.break_graph("hookkit follows tensors inside arguments as plain Python")
            if id(tensor) not in clones:
                clones[id(tensor)] = tensor.clone()
                _add_hooks(module, plan.on_inputs, path, clones[id(tensor)], tensor.shape)

    def cloned(value: Any) -> Any:
        return clones.get(id(value), value) if isinstance(value, Tensor) else value

    return tuple([cloned(arg) for arg in args]), {key: cloned(arg) for key, arg in kwargs.items()}


def leave(module: nn.Module, plan: Plan, args: Args, kwargs: Kwargs, output: Any) -> Any:
    if not torch.is_grad_enabled():
        return None
    found = _distinct(leaves_under("output", output))
    arguments = [tensor for _, tensor in _distinct(leaves_under("", (args, kwargs)))]
    if plan.on_inputs:
        for clone in arguments:
            _torch.break_graph_if_written(clone, "hookkit follows in-place writes as plain Python")
    clones = {}
    for path, tensor in found:
        others = arguments + [other for _, other in found if other is not tensor]
        if any(_torch.owner_of(tensor) is _torch.owner_of(other) for other in others):
            _torch.break_graph("hookkit follows an output that shares memory as plain Python")
        if plan.on_output:
            place = _place_for_hooks(tensor, alone=len(found) == 1)
            if place is None:
                clones[id(tensor)] = place = tensor.clone()
            _add_hooks(module, plan.on_output, path, place, tensor.shape)
    return replace_leaves(output, clones) if clones else None


def _place_for_hooks(tensor: Tensor, *, alone: bool) -> Tensor | None:
    """A tensor with the same gradient whose hook no later write can skip, or else `None`."""
    base = _torch.owner_of(tensor)
    if base.is_leaf:
        return None
    if base is tensor:
        return tensor
    is_reshape = tensor.is_contiguous() and base.is_contiguous() and tensor.numel() == base.numel()
    is_reshape = is_reshape and tensor.dtype == base.dtype
    if not alone:  # other outputs may use the view, which a clone misses, or else its base
        reason = "hookkit follows a view among several outputs as plain Python"
        if not is_reshape:
            _torch.break_graph(reason)
        _torch.break_graph_if_base_is_known(tensor, reason)
    return base if is_reshape else None


@_torch.constant_under_dynamo
def _positional_names(module: nn.Module, count: int) -> tuple[str, ...]:
    return tuple(forward_parameters(module).by_name((None,) * count, {}))


def _distinct(leaves: Leaves) -> Leaves:
    """The leaves that require a gradient, each tensor once."""
    found: Leaves = []
    for path, tensor in leaves:
        if tensor.requires_grad and not any(tensor is other for _, other in found):
            found.append((path, tensor))
    return found


def _add_hooks(
    module: nn.Module, hooks: tuple[Bound, ...], path: str, tensor: Tensor, shape: torch.Size
) -> None:
    def run(given: Tensor) -> Tensor:
        grad = given.reshape(shape)
        for _, function in hooks:
            result = function(module, path, grad)
            if result is not None:
                if result.shape != grad.shape or result.dtype != grad.dtype:
                    raise HookError  # breaks the graph, and plain Python then words the error
                grad = result
        return grad.reshape(given.shape)

    tensor.register_hook(run)  # type: ignore[no-untyped-call]
