"""Views, version counters, tensor hooks and the wrappers of `torch.func`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from sys import getrefcount
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node

from hookkit._torch import function, require
from hookkit._torch.operations import outside_modes

_GRADIENTS = "backward and grad hooks"

base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that a view looks into. An in-place write on the view changes *its* history."""


def owner_of(tensor: Tensor) -> Tensor:
    """A view's base, or else the tensor itself. Dynamo can trace this, unlike `base_of`."""
    return tensor if tensor._base is None else tensor._base


version_of: Callable[[Tensor], int] = attrgetter("_version")
"""The count of in-place writes, shared by all views and detached aliases of one tensor."""

set_versions: Callable[[Sequence[Tensor], Sequence[int]], None] = function(
    "torch._C._autograd._unsafe_set_version_counter", _GRADIENTS
)
"""Hides an in-place operation that changed no data from the checks on saved tensors."""


def write_detector(tensors: Sequence[Tensor], *, may_compare: bool = True) -> Callable[[], bool]:
    """Make a function that says whether any of `tensors` has been written since this call.

    Inference tensors keep no count of writes, so with `may_compare` they are copied and compared.
    """
    counted = [(t, version_of(t)) for t in tensors if not t.is_inference()]
    plain = [t for t in tensors if t.layout is torch.strided and not t.is_nested]
    copied = [(t, t.clone()) for t in plain if may_compare and t.is_inference()]
    return lambda: (
        any(version_of(t) != version for t, version in counted)
        or any(t.shape != old.shape or bool(((t != old) & (old == old)).any()) for t, old in copied)
    )


def has_tensor_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` or `retain_grad` has been called on it."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def is_held_by_others(tensor: Tensor) -> bool:
    """Whether a view of this tensor exists, or a node has saved this very object."""
    count: int = tensor._use_count()  # type: ignore[attr-defined]
    return count > 1


def is_only_way_to_base(view: Tensor) -> bool:
    """Whether no variable, other view or node refers to the base of this view."""
    return _references_to_base(view) == _references_by_one_view()


def _references_to_base(view: Any) -> tuple[int, int]:
    return getrefcount(view._base), view._base._use_count()  # a debugger would hold a local


@cache
def _references_by_one_view() -> tuple[int, int]:
    """How many references a view holds to its base, which differs between versions of torch."""
    no_dispatch = require("torch._C._DisableTorchDispatch", _GRADIENTS)
    with torch.inference_mode(False), outside_modes(), no_dispatch():
        return _references_to_base(torch.empty(1, device="cpu").view(1))


without_torch_function: Callable[[], Any] = function(
    "torch._C.DisableTorchFunctionSubclass", _GRADIENTS
)
"""A context in which tensor subclasses do not intercept our bookkeeping."""

forward_ad_enabled: Callable[[], bool] = function("torch._C._is_fwd_grad_enabled", _GRADIENTS)
set_forward_ad_enabled: Callable[[bool], None] = function(
    "torch._C._set_fwd_grad_enabled", "hooks under forward-mode AD or in-place writes"
)
"""Keeps our in-place operations away from the tangents of forward-mode AD."""


def may_have_tangents() -> bool:
    """Whether a level of forward-mode AD is open."""
    return forward_ad._current_level >= 0


in_func_transform: Callable[[], bool] = function(
    "torch._C._are_functorch_transforms_active", _GRADIENTS
)
_is_wrapper = function("torch._C._functorch.is_functorch_wrapped_tensor", "torch.func")
_unwrap = function("torch._C._functorch.get_unwrapped", "torch.func")


def layers_of(tensor: Tensor) -> list[Tensor]:
    """A tensor, then each that `torch.func` has wrapped inside it. Each has a graph of its own."""
    layers = [tensor]
    while in_func_transform() and _is_wrapper(tensor):
        tensor = _unwrap(tensor)
        layers.append(tensor)
    return layers


def unwrapped(tensor: Tensor) -> Tensor:
    """The innermost layer, also of a wrapper that has outlived its transform."""
    while _is_wrapper(tensor):
        tensor = _unwrap(tensor)
    return tensor


def has_own_kernels(tensor: Tensor) -> bool:
    """Whether this is a subclass, such as `DTensor`, that implements only some operators."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that hold the data of a wrapper subclass, if it names them."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return None if flatten is None else [getattr(tensor, name) for name in flatten()[0]]


def example_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape as plain numbers. In an export, comparing a symbolic size would constrain it."""
    return _plain_numbers(tensor.shape)


def example_strides(tensor: Tensor) -> tuple[int, ...]:
    return _plain_numbers(tensor.stride())


def _plain_numbers(sizes: Any) -> tuple[int, ...]:
    return tuple([size if type(size) is int else size.node.hint or 0 for size in sizes])


def is_fake(tensor: Tensor) -> bool:
    """Whether this is a `FakeTensor`, which claims a device but holds no numbers."""
    return type(tensor) is not Tensor and hasattr(tensor, "fake_device")


tensor_hooks_of: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")


def add_tensor_hooks(tensor: Tensor, node: Node, hooks: dict[int, Any]) -> None:
    """`tensor.register_hook`, leaving the tensor as it was. `node` reads `hooks` in each pass."""
    users_hooks = tensor._backward_hooks
    tensor._backward_hooks = hooks
    node._register_hook_dict(tensor)
    tensor._backward_hooks = users_hooks


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor is left that has this memory."""
    return torch._C._storage_Use_Count(storage._cdata) == 1
