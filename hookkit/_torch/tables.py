"""A module's hook tables, and how torch calls a module.

Other libraries read, edit and copy these tables, so hooks kept anywhere else get lost. The tables
and `_call_impl`, which runs them, are in
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from operator import attrgetter
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.compiler import is_exporting
from torch.nn import Module
from torch.nn.modules import module as module_globals

from hookkit._torch import frames, function

PRE_HOOKS: Final = "_forward_pre_hooks"
PRE_KWARGS: Final = "_forward_pre_hooks_with_kwargs"
FORWARD_HOOKS: Final = "_forward_hooks"
FORWARD_KWARGS: Final = "_forward_hooks_with_kwargs"
FORWARD_ALWAYS: Final = "_forward_hooks_always_called"
NATIVE_BACKWARD_HOOKS: Final = "_backward_hooks"
NATIVE_BACKWARD_PRE_HOOKS: Final = "_backward_pre_hooks"
FORWARD_TABLES: Final = (PRE_HOOKS, PRE_KWARGS, FORWARD_HOOKS, FORWARD_KWARGS, FORWARD_ALWAYS)
ALL_TABLES: Final = (*FORWARD_TABLES, NATIVE_BACKWARD_HOOKS, NATIVE_BACKWARD_PRE_HOOKS)

IS_REPLICA: Final = "_is_replica"
"""An attribute of each module that `DataParallel` made, which shares the original's tables."""

ORIGINAL_MODULE: Final = "_orig_mod"
"""The name under which the result of `torch.compile(module)` holds the module."""

WRAPPED_MODULES: Final = ORIGINAL_MODULE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
"""The same for `checkpoint_wrapper`, `offload_wrapper` and FSDP1 too."""

lock = threading.RLock()
"""Held while hookkit changes any hook table, or its notes on them."""

if hasattr(os, "register_at_fork"):  # the thread that holds it does not exist in the child
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]

# If a later torch lacks one of these tables, we assume that it has hooks, and let torch run calls.
_GLOBAL_PRE, _GLOBAL_FORWARD, _GLOBAL_BACKWARD, _GLOBAL_BACKWARD_PRE = (
    getattr(module_globals, f"_global_{kind}_hooks", True)
    for kind in ("forward_pre", "forward", "backward", "backward_pre")
)
_MODULE_CALL = getattr(Module, "_wrapped_call_impl", Module.__call__)
_dispatch_depth = function("torch._C._len_torch_dispatch_stack", "torch.export inside a tool")
_MODULE_GLOBALS = vars(module_globals)
# The public function says the same at five times the cost.
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]


def needs_torch_dispatch(state: dict[str, Any]) -> object:
    """Whether a call must go through `Module.__call__`. `state` is the module's `__dict__`."""
    try:
        return (
            state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "_compiled_call_impl" in state
            or _GLOBAL_PRE
            or _GLOBAL_FORWARD
            or _GLOBAL_BACKWARD
            or _GLOBAL_BACKWARD_PRE
            or Module.__call__ is not _MODULE_CALL  # fx and export patch it
            or profiler._is_profiler_enabled  # it finds modules by torch's own frame
            or is_jit_tracing()
        )
    except (KeyError, AttributeError):  # `__init__` has not run, or torch lacks a private name
        return True


def has_global_forward_hooks() -> bool:
    return bool(_GLOBAL_PRE or _GLOBAL_FORWARD)


def is_being_exported() -> bool:
    """Whether fx, `torch.export` or `jit.trace` is recording a program that outlives its hooks."""
    return Module.__call__ is not _MODULE_CALL or is_jit_tracing() or is_exporting()


def is_exporting_here() -> bool:
    """Whether this thread runs a model for a `torch.export` that is not strict.

    torch's flag holds for the whole process, but the mode for fake tensors only for this thread.
    """
    return _dispatch_depth() > 0 and is_exporting()


def is_being_scripted() -> bool:
    """Whether TorchScript is reading the caller's hooks."""
    return any(f.f_globals.get("__name__") == "torch.jit._recursive" for f in frames())


def has_own_dispatch(cls: type[nn.Module]) -> bool:
    """Whether a class replaces the inner half of `Module.__call__`."""
    return getattr(cls, "_call_impl", None) is not getattr(Module, "_call_impl", None)


def has_forward(module: nn.Module) -> bool:
    """Whether a module can be called. A container such as `ModuleList` cannot."""
    forward = getattr(module, "forward", None)
    return forward is not None and getattr(forward, "__func__", None) is not Module.forward


children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
"""A module's children under every name. `named_children` leaves out a child's second name."""


def weights_under(module: nn.Module) -> Iterator[Tensor]:
    """`module.parameters()` at a fifth of the cost. A shared weight comes more than once."""
    seen, waiting = {module}, [module]
    for each in waiting:
        for weight in each._parameters.values():
            if weight is not None:
                yield weight
        for child in each._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the result of `torch.compile(module)`, or had `.compile()` called."""
    return ORIGINAL_MODULE in module._modules or module._compiled_call_impl is not None


def is_call_frame(frame: FrameType) -> bool:
    """Whether this frame is torch's, running a module's hooks and its `forward`."""
    return frame.f_globals is _MODULE_GLOBALS and frame.f_code.co_name in ("inner", "_call_impl")


def module_that_called(depth: int) -> nn.Module | None:
    """The module whose call torch runs in the frame `depth` above the caller's, if it does."""
    frame = sys._getframe(depth + 1)
    module: nn.Module | None = frame.f_locals["self"] if is_call_frame(frame) else None
    return module


def kwargs_of_current_call() -> dict[str, Any]:
    """The keyword arguments that torch holds for the hook that it is now running.

    torch withholds them once a hook's `with_kwargs` flag is gone: after quantization has copied
    the hook, or when the hook was removed earlier in this call.
    """
    frame = next(filter(is_call_frame, frames()), None)
    kwargs: dict[str, Any] = {} if frame is None else frame.f_locals["kwargs"]
    return kwargs


def reread_forward(module: nn.Module) -> None:
    """From a pre-hook, make the call under way run what `module.forward` is now.

    torch reads that attribute before the pre-hooks, into a variable of the closure that runs them.
    """
    frame = next((f for f in frames() if f.f_code is Module._call_impl.__code__), None)
    if frame is not None and frame.f_locals["self"] is module and not is_jit_tracing():
        inner = frame.f_locals["inner"]
        cell = inner.__closure__[inner.__code__.co_freevars.index("forward_call")]
        cell.cell_contents = module.forward


def finish_interrupted_calls(traceback: TracebackType | None) -> None:
    """Run the hooks that tidy up after each module call which a `BaseException` has cut short.

    torch runs `always_call` hooks only for an `Exception`. And a module under FSDP2 that misses its
    forward hook keeps its gathered weights, which are stale after the optimizer's next step.
    """
    stack = [frame for frame, _ in walk_tb(traceback)]
    calls: dict[Module, dict[str, Any]] = {}
    for frame in stack:  # the mixin's own `__call__` has run the `always_call` hooks
        is_torchs = frame.f_code is Module._call_impl.__code__
        if is_torchs or frame.f_code.co_name == "__call__":
            local = frame.f_locals
            if isinstance(module := local.get("self"), Module):
                calls[module] = local if is_torchs else calls.get(module, {})
    for module, local in reversed(calls.items()):
        done = local.get("called_always_called_hooks", module._forward_hooks)
        for key, hook in [*module._forward_hooks.items()]:
            state = getattr(getattr(hook, "__self__", None), "_training_state", None)
            if getattr(state, "name", None) == "FORWARD":
                hook(module, (), None)
            elif key in module._forward_hooks_always_called and key not in done:
                rest = [local["kwargs"]] * (key in module._forward_hooks_with_kwargs)
                hook(module, local["args"], *rest, None)
