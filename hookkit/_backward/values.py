"""Grad hooks on a bare value or on one operation, with no module around it.

Each is handled as a call of a make-believe module, so in-place writes are followed in the same way.
Pickles name `on_grad` in this file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from hookkit._backward.attach import compiled
from hookkit._backward.attach.attacher import Attacher
from hookkit._backward.call import HookedCall, ModuleNotes, ModuleRef, module_ref_for
from hookkit._backward.hooks import GradientHook, HookSet, Kind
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
    """Takes the place of a module in messages, and adapts `hook` to the form of a grad hook."""

    def __init__(self, name: str, hook: ValueHook) -> None:
        self.description, self.hook = name, hook

    @property
    def __name__(self) -> str:
        return name_of(self.hook)

    def __call__(self, _: object, path: str, grad: Tensor) -> Tensor | None:
        return self.hook(path, grad)


def _in_place_of_module(name: str, hook: ValueHook, kind: Kind) -> tuple[ModuleRef, HookSet]:
    subject = _Subject(name, hook)
    return module_ref_for(subject, ModuleNotes()), HookSet([GradientHook(subject, kind)])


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
    return hook_value(value, hook, "the value given to on_grad")


def hook_value(value: T, hook: ValueHook, name: str, *, made_since: int | None = None) -> T:
    """`on_grad` in eager code. `name` is what messages call the value.

    Each tensor is replaced by an alias, so that the hook sees only the uses from here on. A tensor
    whose node has a number from `made_since` up is hooked as it is, since the caller has just made
    it.
    """
    if not is_grad_enabled():
        return value
    attacher = Attacher()
    attacher.enter(*_in_place_of_module(name, hook, "output"), (), {})
    attacher.call = HookedCall(attacher.module_ref, attacher.hooks)
    if is_being_exported():
        attacher.call.module_ref.warn_once("are not part of a traced or exported program.")
        return value
    attacher.end = next_node_number()
    attacher.start = attacher.end if made_since is None else made_since
    with without_torch_function():
        attacher.call.outputs, tensors = index_of({"": value}, with_outlines=False)
        if not tensors:
            attacher.warn_if_hidden("contents", value)
        result: T = attacher.attach_to_leaves(value, tensors)
    return result


def hook_arguments(run: Callable[[Kwargs], T], named: Kwargs, hook: ValueHook, name: str) -> T:
    """Return `run(named)`, and give `hook` the gradient that flows from it into each argument.

    The hook's path is `kwargs.NAME` for `named[NAME]`. `name` is what messages call the operation.
    """
    if not is_grad_enabled():
        return run(named)
    attacher, views = Attacher(), dict(named)
    attacher.enter(*_in_place_of_module(name, hook, "input"), (), views)
    result: T = attacher.leave(run(views), (), {})
    return result
