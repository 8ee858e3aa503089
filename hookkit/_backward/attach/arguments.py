"""Giving `forward` views of its arguments, to learn the call's share of each gradient.

    module(a, b)         a <- release <- collect <- forward's uses of a
                         b <- release <- collect <- forward's uses of b

Both releases are made before either collect. The engine runs later nodes first, so there is a
moment in backward at which all shares are known and none has moved on.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from hookkit._backward.call import HookedCall
from hookkit._backward.collect.gradients import ArgumentNodes, before_collect, before_release
from hookkit._backward.collect.simple import at_only_release
from hookkit._backward.inplace import second_names
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.nodes import alias, needs_gradient, nodes_of
from hookkit._torch.tensors import add_tensor_hooks, in_func_transform, version_of


def open_all(slots: Sequence[int], tensors: Sequence[Tensor]) -> list[Argument]:
    """Two views of each tensor that needs a gradient."""
    outers = [(slot, alias(tensors[slot])) for slot in slots if needs_gradient(tensors[slot])]
    opened = []
    for slot, outer in outers:
        inner = alias(outer)
        if in_func_transform():
            for (view, _), (below, _) in zip(nodes_of(inner), nodes_of(outer), strict=True):
                opened.append(Argument(slot, tensors[slot], outer, inner, below, view))
        else:
            opened.append(Argument(slot, tensors[slot], outer, inner, outer, inner))
    return opened


def connect(
    call: HookedCall, arguments: Sequence[Argument]
) -> tuple[list[ArgumentNodes], list[Argument]]:
    """Add the hooks, and give the arguments' nodes and the arguments that `forward` wrote into.

    This waits until `forward` has returned, since it may run a backward pass of its own.
    """
    nodes, written = [], []
    is_alone = not arguments or arguments[0].slot == arguments[-1].slot
    for argument in arguments:
        slot = argument.slot
        nodes.append((slot, argument.collect, argument.release))
        second_names.watch_argument(argument, call)
        if version_of(argument.view) != argument.version:
            written.append(argument)  # `written_arguments` hooks these
        elif is_alone:
            hooks = {0: partial(at_only_release, call, slot)}
            add_tensor_hooks(argument.outer_view, argument.release, hooks)
        else:
            argument.collect.register_prehook(partial(before_collect, call, slot))
            argument.release.register_prehook(partial(before_release, call, slot, False))
    return nodes, written
