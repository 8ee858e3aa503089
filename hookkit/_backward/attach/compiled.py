"""Grad hooks inside a graph that Dynamo is tracing.

Dynamo can trace a tensor hook, but not the reading of nodes by which we follow a view through a
write. So here a clone takes the place of an alias, where the program cannot tell the difference. In
every other case we break the graph: the call's hooks are then attached by the eager code, around a
`forward` that is still compiled.

A user's hook is not traced. It would read its variables once, in forward, and could be neither
paused nor removed. The graph gets one operator that compilers cannot see into, which calls it:

    grad = hookkit.grad_hook(key, path, grad)

`key` is a tensor, and so an input of the graph and no constant. A hook that is registered anew, or
the same code in another layer, then runs the same graph without compiling again.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hookkit._backward.call import ModuleNotes, module_ref_for
from hookkit._backward.collect.running import apply_grad_hooks
from hookkit._backward.hooks import GradientHook, HookSet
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
    module: nn.Module, hooks: HookSet, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    """`Watch.enter` under Dynamo: give `forward` a hooked clone of each tensor argument."""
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
    """The clone that was made of `value`, or else `value` itself.

    It searches a list, since Dynamo would guard on an `id`, and compile anew for each input.
    """
    for tensor, clone in clones if isinstance(value, Tensor) else ():
        if tensor is value:
            return clone
    return value


def leave(module: nn.Module, hooks: HookSet, args: Args, kwargs: Kwargs, output: Any) -> Any:
    """`Watch.leave` under Dynamo: hook the outputs, or break the graph if that would be wrong."""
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
    """The tensor on which to hook this output: itself, or the base that it is a reshape of.

    A later write would skip a hook on a view. `None` means that the output has to be cloned.
    """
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
    """`hookkit.on_grad` under Dynamo. It breaks the graph, or under `fullgraph=True` uses clones.

    A clone is right unless the program writes into it or the original and then uses the other.
    """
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
            dynamo.break_graph_unless(make_ready, hook, module)
            found.append(partial(traced_hook, hook.ticket.key))
    return found


def _add_hooks(functions: list[_Function], path: str, tensor: Tensor, shape: torch.Size) -> None:
    """Run `functions` in turn on the gradient of `tensor`, which they see in `shape`."""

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


# --- Running a user's hook as plain Python from inside the compiled graph ---------------------


_numbers = itertools.count()
_keys: weakref.WeakValueDictionary[int, CompiledHookKey] = weakref.WeakValueDictionary()


class CompiledHookKey:
    """The number by which a compiled graph finds one grad hook on one module.

    `key` holds that number as a tensor. The hook holds this object, as its `ticket`, and all other
    references are weak. So once the hook is gone, the graph finds nothing and leaves the gradient
    be.
    """

    def __init__(self, hook: GradientHook, module: nn.Module) -> None:
        self.hook, self.module = weakref.ref(hook), weakref.ref(module)
        _keys[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.key = torch.tensor(number, device="cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledHookKey | None:
        hook, module = memo.get(id(self.hook())), memo.get(id(self.module()))
        return None if hook is None or module is None else CompiledHookKey(hook, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a hook that was loaded gets a new one when it is first traced


def make_ready(hook: GradientHook, module: nn.Module) -> bool:
    """Define the operator and give `hook` a key, before Dynamo traces a call of `module`.

    False if the hook's key is for another module, which shares its hook tables with this one.
    """
    _define_operator()
    if hook.ticket is None:
        hook.ticket = CompiledHookKey(hook, module)
    return hook.ticket.module() is module


def traced_hook(key: Tensor, path: str, grad: Tensor) -> Tensor:
    edited: Tensor = torch.ops.hookkit.grad_hook(key, path, grad)
    return edited


@cache
def _define_operator() -> None:
    dynamo.define_on_gradient("grad_hook", "Tensor key, str path, Tensor grad", _run, _refuse)


def _run(key: Tensor, path: str, grad: Tensor) -> Tensor:
    """The body of the operator `hookkit.grad_hook`: run the hook that `key` stands for."""
    # An operator may neither write into its argument nor return it, and the compiler reuses memory.
    own = grad.clone(memory_format=torch.contiguous_format)
    found = _keys.get(key.tolist())  # type: ignore[call-overload]
    if found is None or (hook := found.hook()) is None or (module := found.module()) is None:
        return own
    edited = apply_grad_hooks(module_ref_for(module, ModuleNotes()), (hook,), path, own)
    return (own if edited is None else edited).clone(memory_format=torch.contiguous_format)


def _refuse(*_: object) -> None:
    raise HookError(
        "A grad hook in a compiled model has no second-order gradient. Run that pass uncompiled."
    )
