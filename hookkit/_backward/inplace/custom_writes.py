"""A custom autograd `Function` that writes through a view, and says so with `mark_dirty`.

    Double.apply(h)          h's node <- Double's node
    Double.apply(our view)   h's node <- CopySlices, which hides Double's node

Given no gradient, a `Function` gets zeros, but `CopySlices` hands `None` on and never calls it. No
hook may replace `None`, so a node of ours has to make those zeros:

                             h's node <- `_Zeros` <- CopySlices

It can be added only just before the write is recorded, and torch has no hook there. So we wrap
`mark_dirty`. That also tells such a write from a reshape, which leaves the same trace.
"""

from __future__ import annotations

import sys
import weakref
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.autograd.graph import Node

from hookkit._backward.collect.totals import LATER
from hookkit._backward.nodes import unseen_write
from hookkit._errors import warn
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import backward_pass_id, metadata_of
from hookkit._torch.tensors import base_of, in_func_transform, without_torch_function

BEFORE_CUSTOM_WRITE = "hookkit.before_custom_write"
"""In the metadata of the node that a base had when a `Function` wrote through one of its views."""

_MAKES_ZEROS = "hookkit.makes_zeros"
_WROTE = "wrote with mark_dirty into a view that a backward or grad hook put in place of a tensor"
_REMEDY = "Give that Function a clone, or hook the output of the module before."


@cache
def start_noticing() -> None:
    """Called before the first view is handed out. It lasts, since views outlive their hooks."""
    original = FunctionCtx.mark_dirty

    @always_eager
    @wraps(original)
    def mark_dirty(ctx: FunctionCtx, *tensors: Tensor) -> None:
        original(ctx, *tensors)
        if isinstance(ctx, BackwardCFunction) and not in_func_transform():
            may_take_none = "set_materialize_grads" in sys._getframe(1).f_code.co_names
            with without_torch_function():
                for tensor in tensors:
                    _before_write(ctx, tensor, may_take_none)

    FunctionCtx.mark_dirty = mark_dirty  # type: ignore[method-assign, assignment]


def makes_zeros(node: Node | None) -> bool:
    return isinstance(node, BackwardCFunction) and _MAKES_ZEROS in metadata_of(node)


def _before_write(function: Any, tensor: object, may_take_none: bool) -> None:
    base = base_of(tensor) if isinstance(tensor, Tensor) else None
    if base is None or base.grad_fn is None or not function.next_functions:
        return
    metadata_of(base.grad_fn)[BEFORE_CUSTOM_WRITE] = True
    if vars(tensor) is vars(base):  # so without hooks, it would be the base itself
        write = _Write(function, base, may_take_none)
        with torch.enable_grad(), unseen_write(base):
            _Zeros.apply(base, write)  # type: ignore[no-untyped-call]
        metadata_of(base.grad_fn).update({LATER: True, _MAKES_ZEROS: True})


class _Write:
    """It does not hold the `Function`'s node, which must free its saved tensors after a pass."""

    def __init__(self, function: Any, base: Tensor, may_take_none: bool) -> None:
        self._name = name = function.name().removesuffix("Backward")
        self._zeros = partial(torch.zeros, base.shape, dtype=base.dtype, device=base.device)
        inputs = sum(node is not None for node, _ in function.next_functions)
        self._are_zeros_enough = inputs == 1 and not may_take_none
        self._passes: set[int] = set()
        self._function = weakref.ref(function, partial(_warn_if_refused, name, weakref.ref(base)))
        function.apply = self._run

    def _run(self, *grads: Any) -> Any:
        self._passes.add(backward_pass_id())
        function: Any = self._function()
        return type(function).apply(function, *grads)

    @always_eager
    def gradient(self, given: Tensor | None) -> Tensor | None:
        """What the base would have got without hooks. A `None` of the `Function`'s own stays."""
        has_run = backward_pass_id() in self._passes
        self._passes.discard(backward_pass_id())
        if has_run or given is not None:
            return given
        if self._are_zeros_enough:
            return self._zeros()
        warn(
            f"{self._name} {_WROTE}, and got no gradient, so it was not run. Earlier weights may "
            f"have None as their gradient in place of zeros. {_REMEDY}"
        )
        return None


def _warn_if_refused(name: str, reference: weakref.ref[Tensor], _: object) -> None:
    """As the `Function`'s node is freed. torch's error does not say where the view came from."""
    if (base := reference()) is not None and makes_zeros(base.grad_fn):
        warn(f"{name} {_WROTE}, and failed. torch lets it return only one tensor then. {_REMEDY}")


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, write: _Write) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(base)
        ctx.write = write
        return base

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        return ctx.write.gradient(grads[0]), None
