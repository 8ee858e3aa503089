"""Repeating on the caller's tensor what `forward` did to our stand-in alone.

    def forward(x):              x is a view of the caller's h. Without hooks, it is h
        return x.unsqueeze_(0)   so when the call ends, h is given that shape too

A write to the data needs this only for a tensor that has no views, such as a sparse one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall
from hookkit._backward.collect.totals import LATER
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.counter import CARRIED_BACK
from hookkit._backward.inplace.region import Layout
from hookkit._backward.nodes import first_inputs, nodes_of, unseen_write, walk
from hookkit._errors import HookError
from hookkit._torch.engine import (
    RENEWED_VIEW,
    WRITE_THROUGH_VIEW,
    metadata_of,
    next_node_number,
    node_number,
    window_of,
)
from hookkit._torch.tensors import base_of, layers_of, owner_of


def carry_back(argument: Argument, *, is_returned: bool) -> bool:
    """True if the argument was reshaped."""
    if base_of(layers_of(argument.outer)[-1]) is None:  # an `unlinked_alias`
        with torch.set_grad_enabled(argument.has_new_history()), unseen_write(argument.original):
            argument.original.copy_(argument.inner)
        return False
    layout = Layout.of(argument.inner)
    if layout == Layout.of(argument.outer):
        return False
    original = argument.original
    with _carrying_back(original):
        original.as_strided_(layout.size, layout.stride, layout.offset)
    # This copies no data, but leads its later uses through the reshape in the call.
    if is_returned and not layout.repeats_elements():
        with _carrying_back(original):
            original.copy_(argument.inner)
    return True


@contextmanager
def _carrying_back(tensor: Tensor) -> Iterator[None]:
    start = next_node_number()
    with unseen_write(tensor):
        yield
    for _, node in nodes_of(owner_of(tensor)):
        if node_number(node) >= start:
            metadata_of(node)[CARRIED_BACK] = True


def refuse_if_used_by_old_name(
    call: HookedCall, argument: Argument, ends: Sequence[Node], start: int
) -> None:
    """The caller's tensor had its old shape while the nodes from `start` to `ends` were made."""
    if _is_used_by_old_name(argument, ends, start):
        raise HookError(
            f"{call.label(call.inputs.paths[argument.slot])} was reshaped in place, and forward "
            "may also have used it under another name, which still had the old shape. Make that "
            "change out of place."
        )


def _is_used_by_old_name(argument: Argument, ends: Sequence[Node], start: int) -> bool:
    def is_inside(node: Node) -> bool:
        return node_number(node) >= start and node is not argument.base_node

    writes = takewhile(is_inside, first_inputs(owner_of(argument.view).grad_fn))
    versions = {(argument.base_node, argument.base_output), *((node, 0) for node in writes)}
    users = [node for node in walk(ends, is_inside) if versions.intersection(node.next_functions)]
    if argument.base is argument.original:
        return not all(map(_is_of_a_view, users))
    # It is a view itself, which the reshape has made autograd renew with the shape that it had.
    old = Layout.of(argument.outer_view)[:3]
    return any(node.name() == RENEWED_VIEW and window_of(node) == old for node in users)


def _is_of_a_view(user: Node) -> bool:
    """Our views reach their base in these ways only."""
    return user.name() in (RENEWED_VIEW, WRITE_THROUGH_VIEW) or LATER in metadata_of(user)
