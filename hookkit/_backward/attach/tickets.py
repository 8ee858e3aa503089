"""Running a user's grad hook as plain Python, from inside a compiled backward pass.

A hook that Dynamo traced would read its variables once, in forward, and could be neither paused nor
removed. So the graph gets one operator that compilers cannot see into:

    grad = hookkit.grad_hook(key, path, grad)

`key` is a tensor, so an input of the graph and no constant. A hook that is registered anew, or the
same code in another layer, then runs the same graph.
"""

from __future__ import annotations

import itertools
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._backward.call import ModuleNotes, hooked_for
from hookkit._backward.collect.running import apply_grad_hooks
from hookkit._backward.hooks import GradientHook
from hookkit._errors import HookError
from hookkit._torch import dynamo

_numbers = itertools.count()
_tickets: weakref.WeakValueDictionary[int, Ticket] = weakref.WeakValueDictionary()


class Ticket:
    """What a key stands for: one hook on one module. The hook holds it."""

    def __init__(self, hook: GradientHook, module: nn.Module) -> None:
        self.hook, self.module = weakref.ref(hook), weakref.ref(module)
        _tickets[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.key = torch.tensor(number, device="cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> Ticket | None:
        hook, module = memo.get(id(self.hook())), memo.get(id(self.module()))
        return None if hook is None or module is None else Ticket(hook, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a hook that was loaded gets a new one when it is first traced


def make_ready(hook: GradientHook, module: nn.Module) -> bool:
    """Before a trace. False if the hook's ticket is for another module that shares its hooks."""
    _define_operator()
    if hook.ticket is None:
        hook.ticket = Ticket(hook, module)
    return hook.ticket.module() is module


def traced_hook(key: Tensor, path: str, grad: Tensor) -> Tensor:
    edited: Tensor = torch.ops.hookkit.grad_hook(key, path, grad)
    return edited


@cache
def _define_operator() -> None:
    dynamo.define_on_gradient("grad_hook", "Tensor key, str path, Tensor grad", _run, _refuse)


def _run(key: Tensor, path: str, grad: Tensor) -> Tensor:
    # An operator may neither write into its argument nor return it, and the compiler reuses memory.
    own = grad.clone(memory_format=torch.contiguous_format)
    ticket = _tickets.get(key.tolist())  # type: ignore[call-overload]
    if ticket is None or (hook := ticket.hook()) is None or (module := ticket.module()) is None:
        return own
    edited = apply_grad_hooks(hooked_for(module, ModuleNotes()), (hook,), path, own)
    return (own if edited is None else edited).clone(memory_format=torch.contiguous_format)


def _refuse(*_: object) -> None:
    raise HookError(
        "A grad hook in a compiled model has no second-order gradient. Run that pass uncompiled."
    )
