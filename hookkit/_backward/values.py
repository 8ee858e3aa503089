"""Grad hooks on a bare value or on one operation, with no module around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from hookkit._backward.attach import compiled
from hookkit._backward.attach.open_call import OpenCall
from hookkit._backward.call import Hooked, HookedCall, ModuleNotes, hooked_for
from hookkit._backward.hooks import CallHooks, GradientHook, Kind
from hookkit._backward.leaves import index_of
from hookkit._errors import name_of
from hookkit._signature import ON_GRAD, is_long_form
from hookkit._torch.dynamo import eager_unless_inlined
from hookkit._torch.engine import next_node_number
from hookkit._torch.tables import is_being_exported
from hookkit._torch.tensors import without_torch_function
from hookkit._types import Kwargs

T = TypeVar("T")
ValueHook = Callable[[str, Tensor], Tensor | None]


class _Subject:
    """Stands where a module would: it is what messages name, and it has the hook."""

    def __init__(self, name: str, hook: ValueHook) -> None:
        self.description, self.hook = name, hook

    @property
    def __name__(self) -> str:
        return name_of(self.hook)

    def __call__(self, _: object, path: str, grad: Tensor) -> Tensor | None:
        return self.hook(path, grad)


def _hooked(name: str, hook: ValueHook, kind: Kind) -> tuple[Hooked, CallHooks]:
    subject = _Subject(name, hook)
    return hooked_for(subject, ModuleNotes()), CallHooks([GradientHook(subject, kind)])


@eager_unless_inlined
def on_grad(value: T, hook: Callable[[str, Tensor], Tensor | None]) -> T:
    """Give `value` back, for use in its place, and run `hook` on the gradient of those uses.

    It works in any hook, edit or `forward`, so a closure can pair a call's values with its
    gradients. A leaf that needs no gradient passes untouched.

    Args:
        value: A tensor, or any structure of tensors.
        hook: `(path, grad)`, run for each tensor leaf, with the paths of
            [`leaves`][hookkit.leaves]. It may return a new gradient.

    Examples:
        >>> x = torch.ones(1, requires_grad=True)
        >>> y = on_grad(x, lambda path, grad: 10 * grad)
        >>> torch.autograd.grad(y + x, x)
        (tensor([11.]),)
    """
    if is_dynamo_compiling():
        return compiled.on_grad(value, hook)
    is_long_form(hook, ON_GRAD)
    return watch_value(value, hook, "the value given to on_grad")


def watch_value(value: T, hook: ValueHook, name: str, *, made_since: int | None = None) -> T:
    """`on_grad`. Tensors with a node numbered from `made_since` up are hooked as they are."""
    if not is_grad_enabled():
        return value
    call = OpenCall()
    call.enter(*_hooked(name, hook, "output"), (), {})
    call.call = HookedCall(call.hooked, call.hooks)
    if is_being_exported():
        call.call.hooked.complain("are not part of a traced or exported program.")
        return value
    call.end = next_node_number()
    call.start = call.end if made_since is None else made_since
    with without_torch_function():
        call.call.outputs, tensors = index_of({"": value}, with_outlines=False)
        if not tensors:
            call.complain_if_hidden("contents", value)
        result: T = call.attach_to_leaves(value, tensors)
    return result


def watch_arguments(run: Callable[[Kwargs], T], named: Kwargs, hook: ValueHook, name: str) -> T:
    """`run(named)`. The hook sees that call's share of the gradient of each `kwargs.NAME`."""
    if not is_grad_enabled():
        return run(named)
    call, views = OpenCall(), dict(named)
    call.enter(*_hooked(name, hook, "input"), (), views)
    result: T = call.leave(run(views), (), {})
    return result
