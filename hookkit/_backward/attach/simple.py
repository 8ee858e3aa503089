"""The commonest calls, with the searches left out that they cannot need.

A simple argument list has one tensor, in first place. A simple output has one tensor, which the
call's last operation made. Both are of the class `Tensor` itself. For anything else these functions
change nothing and say so, and `arguments` and `outputs` do the work.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hookkit._backward.attach.outputs import add_later_node, keeps_inside_uses_out
from hookkit._backward.call import now
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.collect.simple import before_output_node
from hookkit._backward.collect.totals import listen_to_total
from hookkit._backward.inplace import reshapes
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.forward_state import ForwardState
from hookkit._backward.nodes import can_rebase, can_view, node_of
from hookkit._torch.engine import node_number
from hookkit._torch.tensors import base_of, in_func_transform


def open_argument(tensor: Tensor) -> Argument | None:
    if not tensor.requires_grad or (base_of(tensor) is not None and node_of(tensor) is None):
        return None
    if in_func_transform() or not can_view(tensor):
        return None
    outer = tensor[...]
    inner = outer[...]
    inner.__dict__ = tensor.__dict__
    return Argument(0, tensor, outer, inner, outer, inner)


def attach(state: ForwardState, tensor: Tensor, path: str) -> bool:
    """Attach the call's hooks to its output, which the caller gets as it is."""
    node, start = node_of(tensor), state.start
    if node is None or not start <= node_number(node) == state.end - 1:
        return False
    if node in state.older or in_func_transform():
        return False
    base = None
    if base_of(tensor) is not None and (base := reshapes.hidden_base(tensor, node, start)) is None:
        return False

    hooks = state.hooks
    if hooks.has_backward:
        call, nodes = state.call, state.nodes
        if isinstance(node, BackwardCFunction):
            call.may_overwrite_gradients = True
        is_quiet = now() == call.moment + 1  # so no listener of ours was added in the call
        if base is not None:
            below: Any = base.grad_fn
            if not (
                keeps_inside_uses_out(tensor, node, is_quiet)
                and keeps_inside_uses_out(base, below, is_quiet)
            ):
                return False
            place, output, shape = below, base.output_nr, tensor.shape
        else:
            if not keeps_inside_uses_out(tensor, node, is_quiet):
                if not can_rebase(tensor):
                    return False
                node = add_later_node(tensor, is_unused=True)
            place, output, shape = node, tensor.output_nr, None
        place.register_prehook(partial(before_output_node, call, 0, nodes, output, shape, None))
    if on_output := hooks.on_output:
        if base is None:
            listen_to_total(tensor, node, partial(run_grad_hooks, state.hooked, on_output, path))
        else:
            reshapes.add_grad_hooks(tensor, node, base, (state.hooked, on_output, path))
    return True
