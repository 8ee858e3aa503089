"""A faster path for the commonest calls, which leaves out the searches that they cannot need.

A simple argument list has one tensor, in first place. A simple output has one tensor, which the
call's last operation made. Both are of the class `Tensor` itself. For anything else these functions
change nothing and say so, and `attacher` and `outputs` do the work.

The output may also be a reshape of a tensor that nobody else can reach:

    y = linear(x)    # on 3-D input: addmm(...).view(...)      Addmm <- View <- uses before a write
    y.relu_()                                                  Addmm <- CopySlices <- uses after it

Whatever is written later, all that arrives at the base is from uses of `y`. So a backward hook
listens at the base alone, and needs none of the searches of `inplace.written_outputs`.

Removing this file and the short path in `collect.gradients` was tried. The results stay right, but
a hook on a 3-D `Linear` takes 178 µs in place of 66.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Size, Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hookkit._backward.attach.outputs import add_later_node, keeps_inside_uses_out
from hookkit._backward.call import ModuleRef, now
from hookkit._backward.collect.chain import listen
from hookkit._backward.collect.gradients import before_output_node
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.collect.totals import listen_to_total
from hookkit._backward.hooks import GradientHook
from hookkit._backward.inplace.state import Argument, ForwardState
from hookkit._backward.inplace.version_counters import chain_with_counter
from hookkit._backward.nodes import can_rebase, can_view, node_of
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import RESHAPE, node_number
from hookkit._torch.tensors import base_of, in_func_transform, is_only_way_to_base, version_of


def view_argument(tensor: Tensor) -> Argument | None:
    """The two aliases of a call's only tensor, or `None` if it needs the general path."""
    if not tensor.requires_grad or (base_of(tensor) is not None and node_of(tensor) is None):
        return None
    if in_func_transform() or not can_view(tensor):
        return None
    outer = tensor[...]
    inner = outer[...]
    inner.__dict__ = tensor.__dict__
    return Argument(0, tensor, outer, inner, outer, inner)


def attach(state: ForwardState, tensor: Tensor, path: str) -> bool:
    """Attach the call's hooks to its only output. False, with nothing done, if it is not simple."""
    node, start = node_of(tensor), state.start
    if node is None or not start <= node_number(node) == state.end - 1:
        return False
    if node in state.older or in_func_transform():
        return False
    base = None
    if base_of(tensor) is not None and (base := hidden_base(tensor, node, start)) is None:
        return False

    hooks = state.hooks
    if hooks.has_backward:
        call, nodes = state.call, state.nodes
        if isinstance(node, BackwardCFunction):
            call.may_overwrite_gradients = True
        has_no_chain = now() == call.moment + 1  # so no listener of ours was added in the call
        if base is not None:
            below: Any = base.grad_fn
            if not (
                keeps_inside_uses_out(tensor, node, has_no_chain)
                and keeps_inside_uses_out(base, below, has_no_chain)
            ):
                return False
            place, output, shape = below, base.output_nr, tensor.shape
        else:
            if not keeps_inside_uses_out(tensor, node, has_no_chain):
                if not can_rebase(tensor):
                    return False
                node = add_later_node(tensor, is_unused=True)
            place, output, shape = node, tensor.output_nr, None
        place.register_prehook(partial(before_output_node, call, 0, nodes, output, shape, None))
    if on_output := hooks.on_output:
        if base is None:
            listen_to_total(
                tensor, node, partial(run_grad_hooks, state.module_ref, on_output, path)
            )
        else:
            _add_reshape_hooks(tensor, node, base, (state.module_ref, on_output, path))
    return True


# --- An output that is a reshape of a tensor which nobody else can reach ----------------------


_GradHooks = tuple[ModuleRef, tuple[GradientHook, ...], str]
"""What `run_grad_hooks` takes before the gradient."""


def hidden_base(view: Tensor, node: Node, start: int) -> Tensor | None:
    """The base of a reshaped output, if the call has just made it and only `view` leads to it.

    `node` is the view's node, and `start` is the number of the call's first node.
    """
    if node.name() != RESHAPE or view.is_nested or not is_only_way_to_base(view):
        return None
    base: Any = base_of(view)
    below = base.grad_fn
    return base if below and start <= node_number(below) == node_number(node) - 1 else None


def _add_reshape_hooks(view: Tensor, node: Node, base: Tensor, hooks: _GradHooks) -> None:
    """Run grad hooks at the view's node, or at its base's if the memory is written later.

    The view's node is better where it works, since the caller's tensor hooks then see an edit.
    """
    at_base = chain_with_counter(base)
    state = at_base.counter, version_of(base), hooks
    listen(view, node, partial(_unless_written, *state))
    at_base.after_write.append((now(), partial(_if_written, *state, view.shape)))


@always_eager
def _unless_written(counter: Any, version: int, hooks: _GradHooks, grad: Tensor) -> Tensor | None:
    return run_grad_hooks(*hooks, grad) if version_of(counter) == version else None


def _if_written(
    counter: Any, version: int, hooks: _GradHooks, shape: Size, grad: Tensor
) -> Tensor | None:
    edited = None if version_of(counter) == version else run_grad_hooks(*hooks, grad.reshape(shape))
    return None if edited is None else edited.reshape(grad.shape)
