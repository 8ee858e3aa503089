"""Grad hooks inside a graph that Dynamo is tracing.

Dynamo can trace a tensor hook, but none of the means by which we follow a view through a write.
So here clones stand in for views where nobody can tell. In every other case the graph is broken:
the call then runs its hooks as plain Python, around a `forward` that is still compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hookkit._backward.attach import tickets
from hookkit._backward.hooks import CallHooks, GradientHook
from hookkit._errors import HookError
from hookkit._signature import forward_parameters
from hookkit._torch import dynamo
from hookkit._torch.tensors import owner_of
from hookkit._tree.walk import Leaves, leaves_under, map_leaves
from hookkit._types import Args, Kwargs, PerCallHook

T = TypeVar("T")
_Clones = list[tuple[Tensor, Tensor]]
_Function = Callable[[str, Tensor], Tensor | None]


def enter(
    module: nn.Module, hooks: CallHooks, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    dynamo.note_hooked_trace(module)
    if torch.compiler.is_exporting():
        dynamo.break_graph("hookkit's gradient hooks are not part of a traced or exported program")
    if hooks.has_backward:
        dynamo.break_graph("hookkit runs backward hooks as plain Python; grad hooks can compile")
    if len(hooks.on_inputs) == 0:
        return None
    names = [*_positional_names(module, len(args)), *kwargs]
    clones: _Clones = []
    for name, value in zip(names, (*args, *kwargs.values()), strict=True):
        for path, tensor in _distinct(leaves_under(f"input.{name}", value)):
            if tensor is not value:
                dynamo.break_graph("hookkit follows tensors inside arguments as plain Python")
            if _cloned(clones, tensor) is tensor:
                clones.append((tensor, tensor.clone()))
                _add_hooks(
                    _functions(module, hooks.on_inputs, tensor), path, clones[-1][1], tensor.shape
                )
    new_kwargs = {key: _cloned(clones, arg) for key, arg in kwargs.items()}
    return tuple([_cloned(clones, arg) for arg in args]), new_kwargs


def _cloned(clones: _Clones, value: Any) -> Any:
    """Not by `id`, on which Dynamo would guard, and so compile anew for each input."""
    for tensor, clone in clones if isinstance(value, Tensor) else ():
        if tensor is value:
            return clone
    return value


def leave(module: nn.Module, hooks: CallHooks, args: Args, kwargs: Kwargs, output: Any) -> Any:
    if not torch.is_grad_enabled():
        return None
    found = _distinct(leaves_under("output", output))
    arguments = [tensor for _, tensor in _distinct(leaves_under("", (args, kwargs)))]
    if hooks.on_inputs:
        for clone in arguments:
            dynamo.break_graph_if_written(clone, "hookkit follows in-place writes as plain Python")
    clones: _Clones = []
    for path, tensor in found:
        others = arguments + [other for _, other in found if other is not tensor]
        if any(owner_of(tensor) is owner_of(other) for other in others):
            dynamo.break_graph("hookkit follows an output that shares memory as plain Python")
        if hooks.on_output:
            place = _place_for_hooks(tensor, alone=len(found) == 1)
            if place is None:
                place = tensor.clone()
                clones.append((tensor, place))
            _add_hooks(_functions(module, hooks.on_output, tensor), path, place, tensor.shape)
    return map_leaves(partial(_cloned, clones), output) if clones else None


def _place_for_hooks(tensor: Tensor, *, alone: bool) -> Tensor | None:
    """A tensor with the same gradient whose hook no later write can skip, or else `None`."""
    base = owner_of(tensor)
    if base.is_leaf:
        return None
    if base is tensor:
        return tensor
    is_reshape = tensor.is_contiguous() and base.is_contiguous() and tensor.numel() == base.numel()
    is_reshape = is_reshape and tensor.dtype == base.dtype
    if not alone:  # other outputs may use the view, which a clone misses, or else its base
        reason = "hookkit follows a view among several outputs as plain Python"
        if not is_reshape:
            dynamo.break_graph(reason)
        dynamo.break_graph_if_base_is_known(tensor, reason)
    return base if is_reshape else None


@dynamo.constant_under_dynamo
def _positional_names(module: nn.Module, count: int) -> tuple[str, ...]:
    return tuple(forward_parameters(module).by_name((None,) * count, {}))


def _distinct(leaves: Leaves) -> Leaves:
    """The leaves that require a gradient, each tensor once."""
    found: Leaves = []
    for path, tensor in leaves:
        if tensor.requires_grad and not any(tensor is other for _, other in found):
            found.append((path, tensor))
    return found


def on_grad(value: T, hook: _Function) -> T:
    """`hookkit.on_grad`. A clone is right unless one of the two is written later."""
    if not torch.is_grad_enabled():
        return value
    dynamo.break_graph_if_allowed("hookkit follows the value of on_grad as plain Python")
    clones: _Clones = []
    for path, tensor in _distinct(leaves_under("", value)):
        clone = tensor.clone()
        clones.append((tensor, clone))
        dynamo.refuse_if_told_apart(tensor, clone, _TOLD_APART)
        _add_hooks([hook], path, clone, tensor.shape)
    return map_leaves(partial(_cloned, clones), value)


_TOLD_APART = (
    "With fullgraph=True, on_grad gives a copy, but this program writes into that or the original "
    "and also uses the other. Write out of place, or compile without fullgraph=True."
)


def _functions(
    module: nn.Module, hooks: tuple[GradientHook, ...], tensor: Tensor
) -> list[_Function]:
    """What each hook runs for this call, as a function of the path and the gradient."""
    found: list[_Function] = []
    for hook in hooks:
        if isinstance(function := hook.function, PerCallHook):
            if (for_call := function.for_traced_call(module)) is not None:
                found.append(partial(for_call, module))
        elif function is not None:
            if type(tensor) not in (Tensor, nn.Parameter):  # it would not know our operator
                dynamo.break_graph("hookkit runs a grad hook on a tensor subclass as plain Python")
            dynamo.break_graph_unless(tickets.make_ready, hook, module)
            found.append(partial(tickets.traced_hook, hook.ticket.key))
    return found


def _add_hooks(functions: list[_Function], path: str, tensor: Tensor, shape: torch.Size) -> None:
    def run(given: Tensor) -> Tensor:
        grad = given.reshape(shape)
        for function in functions:
            result = function(path, grad)
            if result is not None:
                if result.shape != grad.shape or result.dtype != grad.dtype:
                    raise HookError  # breaks the graph, and plain Python then words the error
                grad = result
        return grad.reshape(given.shape)

    dynamo.add_traced_tensor_hook(tensor, run)
