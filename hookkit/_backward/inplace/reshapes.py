"""An output that is a reshape of a tensor which nobody else can reach.

    y = linear(x)    # on 3-D input: addmm(...).view(...)      Addmm <- View <- uses before a write
    y.relu_()                                                  Addmm <- CopySlices <- uses after it

Whatever is written later, all that arrives at the base is from uses of `y`. So this case needs none
of the searches of `written_outputs`. A backward hook listens at the base alone.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Size, Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import Hooked, now
from hookkit._backward.collect.chain import listen
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.hooks import GradientHook
from hookkit._backward.inplace.counter import chain_with_witness
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import RESHAPE, node_number
from hookkit._torch.tensors import base_of, is_only_way_to_base, version_of

_GradHooks = tuple[Hooked, tuple[GradientHook, ...], str]
"""What `run_grad_hooks` takes before the gradient."""


def hidden_base(view: Tensor, node: Node, start: int) -> Tensor | None:
    """The base, if the call has just made it and only `view` leads to it."""
    if node.name() != RESHAPE or view.is_nested or not is_only_way_to_base(view):
        return None
    base: Any = base_of(view)
    below = base.grad_fn
    return base if below and start <= node_number(below) == node_number(node) - 1 else None


def add_grad_hooks(view: Tensor, node: Node, base: Tensor, hooks: _GradHooks) -> None:
    """They run at the view's node, where the caller's tensor hooks see an edit, unless written."""
    at_base = chain_with_witness(base)
    state = at_base.witness, version_of(base), hooks
    listen(view, node, partial(_unless_written, *state))
    at_base.after_write.append((now(), partial(_if_written, *state, view.shape)))


@always_eager
def _unless_written(witness: Any, version: int, hooks: _GradHooks, grad: Tensor) -> Tensor | None:
    return run_grad_hooks(*hooks, grad) if version_of(witness) == version else None


def _if_written(
    witness: Any, version: int, hooks: _GradHooks, shape: Size, grad: Tensor
) -> Tensor | None:
    edited = None if version_of(witness) == version else run_grad_hooks(*hooks, grad.reshape(shape))
    return None if edited is None else edited.reshape(grad.shape)
