"""An output that the call also uses itself, under a backward hook.

    def forward(x):                  Mul <- later node <- the caller's uses of h
        h = 3 * x                     ^
        return h, 2 * h              Mul

The hook wants only the caller's uses, so they pass a later node. But `h.retain_grad()` and
`autograd.grad(loss, h)` then read the gradient at that node too, and would silently miss the part
from `2 * h`. So `guard` refuses a pass that asks for either.

A tool that only observes must change nothing, so its outputs get no later node. It does without the
gradient of `h` in a pass that has both kinds of use: see `unless_used_inside`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall
from hookkit._backward.collect.chain import listen
from hookkit._backward.collect.passes import current_pass
from hookkit._backward.collect.totals import LATER, is_later_node
from hookkit._backward.nodes import Grads, first_inputs, node_of
from hookkit._errors import HookError
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import metadata_of, node_number, running_node, will_run

_GUARDED = "hookkit.guarded"
"""Metadata key of a node that `guard` was given. Its value: whether it is an argument's alias."""
_EARLIEST = "hookkit.earliest"
"""Metadata key of the same nodes. Its value: the tensor's own node, below all that we added."""


def guard_if_needed(call: HookedCall, path: str, tensor: Tensor, is_alone: bool) -> None:
    """`guard` an output that has just got a later node, if the call may have used it as well."""
    node: Any = node_of(tensor)
    if node is not None and is_later_node(node):
        may_feed_others = metadata_of(node)[LATER] and not is_alone
        if may_feed_others or _GUARDED in metadata_of(node.next_functions[0][0]):
            guard(call, path, tensor, is_argument=False)


def guard(call: HookedCall, path: str, tensor: Tensor, *, is_argument: bool) -> None:
    """Make a pass raise if it asks torch for this output's gradient and would get only a part."""
    if (node := node_of(tensor)) is None:
        return
    below: Any = node.next_functions[0][0]
    metadata_of(node)[_GUARDED] = is_argument
    earliest: Any = metadata_of(below).get(_EARLIEST) or _our_nodes(node)[-1].next_functions[0][0]
    metadata_of(node)[_EARLIEST] = earliest
    check = partial(_refuse_if_asked_for, call, path, weakref.ref(tensor))
    listen(tensor, node, check)
    if earliest.next_functions:  # a leaf's node may serve other graphs too
        earliest.register_prehook(check)  # for a pass in which the caller has no use of it


def _our_nodes(node: Node | None) -> list[Node]:
    """The nodes that stand between the caller's uses of a tensor and its own node."""
    return [
        *takewhile(lambda n: is_later_node(n) or _GUARDED in metadata_of(n), first_inputs(node))
    ]


@always_eager
def _refuse_if_asked_for(
    call: HookedCall, path: str, output: weakref.ref[Tensor], _: object
) -> None:
    if (tensor := output()) is None:
        return
    running = current_pass()
    if not (tensor.retains_grad or id(tensor) in running.request.input_ids):
        return
    for node in _our_nodes(node_of(tensor)):
        users = running.graph.users(node.next_functions[0])  # type: ignore[arg-type]
        if metadata_of(node).get(_GUARDED) or any(user is not node for user, _ in users):
            raise HookError(
                f"The gradient of {call.label(path)} was asked for, by retain_grad() or "
                "autograd.grad, but the call uses that tensor too, and a backward hook keeps those "
                "uses apart from the caller's. Use a grad hook in place of the backward hook."
            )


@always_eager
def unless_used_inside(
    made: range, output: int, arrive: Callable[[Grads], None], grads: Grads
) -> None:
    """A node pre-hook: call `arrive(grads)`, unless the call's own use of this output is in the
    pass.

    `made` are the numbers of the call's nodes, and `output` is the tensor's `output_nr`.
    """
    users = current_pass().graph.users((running_node(), output))  # type: ignore[arg-type]
    if not any(node_number(user) in made and will_run(user) for user, _ in users):
        arrive(grads)
