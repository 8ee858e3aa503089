"""Refusing an in-place reshape that a view of ours, or the tensor that it stands for, has missed.

    y = identity(h)      # with a grad hook, y is a view of h. Without, it is h
    y.unsqueeze_(0)      # reshapes y alone, so what is computed from h has changed

A write to the data shows through both names, but a change of shape does not. Nothing calls us when
that happens, so we look when the gradient comes by and when the hooks are removed. The tensors are
often gone by then. What remains is their count of writes, and the graph: a write to the data leaves
a node, and the reshape of a view leaves none. So a write without a node is suspect.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor
from torch.autograd.graph import Node

from hookkit._backward.call import HookedCall, ModuleNotes, now, tensor_label
from hookkit._backward.collect.chain import HookChain, chain_at
from hookkit._backward.collect.passes import current_pass
from hookkit._backward.collect.totals import is_later_node, users_of
from hookkit._backward.collect.workers import postpone_wrapped_nodes
from hookkit._backward.hooks import refuse
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.counter import LaterWrites, chain_with_witness, is_ours, witness_of
from hookkit._backward.inplace.region import Layout, Region
from hookkit._errors import HookError
from hookkit._torch.checkpoints import allow_second_unpack
from hookkit._torch.engine import (
    ALIAS,
    RENEWED_VIEW,
    RESHAPES_IN_PLACE,
    WRITE_THROUGH_VIEW,
    node_number,
    running_node,
    window_of,
)
from hookkit._torch.tensors import base_of, in_func_transform, version_of

REMEDY = "Make that write out of place, or clone the output before it."
_MISSED = (
    "is a view that stands for another tensor, and one of the two {} reshaped in place (as by "
    "unsqueeze_ or t_), which the other missed. Make that change out of place."
)
_RESHAPED = _MISSED.format("was")
_SUSPECT = _MISSED.format("may have been") + " A write under no_grad can look the same."
_UNLINKED = (
    "stands for a tensor that has no views (a sparse or nested one), and one of the two was later "
    f"written in place, which the other missed. {REMEDY}"
)


BaseWatch = tuple[Region, HookChain, LaterWrites]
"""A view's place in its base, the listeners at that base, and the writes into it."""


class SecondName(LaterWrites):
    """A view of ours and its original. It keeps no tensor alive, nor the call and its module."""

    __slots__ = ("is_judged", "layout", "original", "path", "view")

    def __init__(self, view: Tensor, original: Tensor, base: Any, path: str, layout: Any) -> None:
        """`layout` is `None` for an argument's view, which matters only if `forward` stored it."""
        self.base, self.view, self.original = ref(base), ref(view), ref(original)
        self.version, self.number = version_of(base), node_number(base.grad_fn)
        self.path, self.layout, self.is_judged = path, layout, False

    def check(self, module: Callable[[], object]) -> None:
        """Go by the tensors that are still alive."""
        if (view := self.view()) is None and self.layout is None:
            return
        if (base := self.base()) is None or not (writes := version_of(base) - self.version):
            return
        names = [name for name in (view, self.original()) if name is not None]
        nodes = self.nodes() or ()
        if view is base:
            problem = _UNLINKED
        elif len({self.layout, *map(Layout.of, names)} - {None}) > 1 or any(map(_reshapes, nodes)):
            problem = _RESHAPED
        elif len(names) < 2 and writes > self.explained() and not self.is_judged:
            problem = _SUSPECT
        else:
            return
        self.fail(module, problem)

    def fail(self, module: Callable[[], object], problem: str) -> None:
        """The model's own results have changed, so it is not enough to withhold a gradient."""
        self.base = type(None)  # the removal of the hooks need not say it again
        raise HookError(f"{tensor_label(module(), self.path)} {problem}")


def _reshapes(node: Node) -> bool:
    return node.name() in RESHAPES_IN_PLACE and not is_later_node(node)


def watch_argument(argument: Argument, call: HookedCall) -> None:
    """`forward` may have stored the view that it was given."""
    inner, base = argument.inner, argument.base
    if argument.base_node is None or argument.view is not inner:  # a leaf, or under `torch.func`
        return
    if base is not None or not argument.original.is_leaf:
        path = call.inputs.paths[argument.slot]
        name = SecondName(inner, argument.original, inner if base is None else base, path, None)
        call.stored_views = (*call.stored_views, name)
        call.hooked.notes.second_names.append(name)


def watch_output(original: Tensor, alias: Tensor, call: HookedCall, path: str) -> BaseWatch | None:
    """The caller gets `alias` in place of `original`. The result serves `written_outputs` too."""
    allow_second_unpack()
    if in_func_transform():
        return None
    if (base := base_of(alias)) is None:
        if not original.is_leaf and (node := alias.grad_fn) is not None:
            witness = witness_of(original)
            check = partial(_check_unlinked, call, path, witness, version_of(witness))
            chain_at(node, alias.output_nr, alias).append((now(), check))
        return None
    if base.is_leaf:  # which keeps its shape
        return None
    region, chain = Region.of(alias, base), chain_with_witness(base)
    chain.stand_ins += base is original
    name = SecondName(alias, original, base, path, region.view)
    call.hooked.notes.second_names.append(name)
    place = base.output_nr, node_number(alias.grad_fn), base is original  # type: ignore[arg-type]
    chain.after_write.append((now(), partial(_check_at_base, name, call, chain.witness, *place)))
    return region, chain, name


def last_checks(notes: ModuleNotes) -> list[Callable[[], None]]:
    """For the removal of a module's hooks. Each may raise."""
    names, notes.second_names.items = notes.second_names.items, {}
    return [partial(name.check, notes.module) for name in [*names]]


# --- In backward ------------------------------------------------------------------------------


def _check_unlinked(call: HookedCall, path: str, witness: Tensor, version: int, _: Tensor) -> None:
    if version_of(witness) != version:
        raise HookError(f"{call.label(path)} {_UNLINKED}")


def _check_at_base(
    name: SecondName,
    call: HookedCall,
    witness: Any,
    output: int,
    view_number: int,
    stands_for_base: bool,
    grad: Tensor,
) -> None:
    """At the base's node, once its memory has been written."""
    postpone_wrapped_nodes(grad)
    name.is_judged = True
    name.check(call.hooked)
    writes = version_of(witness) - name.version
    if writes <= name.explained() or (name.view() is not None and name.original() is not None):
        return
    users, through_views = _users_after_writes(output, view_number, writes)
    if writes <= through_views:
        return
    if any(_reshapes(node) or _has_other_layout(node, name.layout) for node in users):
        name.fail(call.hooked, _SUSPECT)
    ours = [node for node in users if node_number(node) == view_number]
    if all(node in ours or node.name() in (RENEWED_VIEW, WRITE_THROUGH_VIEW) for node in users):
        # Only views were used, in the old shape, so most likely it was a write under `no_grad`.
        # That is certain if the only other name is the base, whose uses would show.
        if chain_at(running_node(), output).stand_ins > 1:
            name.fail(call.hooked, _SUSPECT)
        if not stands_for_base:
            refuse(call.hooks.all, f"{call.label(name.path)} {_SUSPECT}")
    elif not ours or name.base() is not None:
        # We let pass only what looks like `h += f(identity(h))` once `h` is gone: our view was
        # used first, and one of the base's own users will have been the write.
        name.fail(call.hooked, _SUSPECT)


def _users_after_writes(output: int, view_number: int, writes: int) -> tuple[list[Node], int]:
    """The later users of the base, and of each value that a write may have given it.

    Also how many writes through a view follow one another from the start.
    """
    graph, users, through_views = current_pass().graph, [], 0
    values: list[Any] = [(running_node(), output)]
    for depth in range(writes + 1):
        found = [each for value in values for each in users_of(graph, value)]
        found = [(node, at) for node, at in found if node_number(node) >= view_number]
        users += [node for node, _ in found]
        firsts = {node for node, at in found if at == 0}  # a write has the old value first
        known = [node for node in firsts if node.name() == WRITE_THROUGH_VIEW]
        through_views += not all(map(is_ours, known)) and through_views == depth
        unknown = [node for node in firsts if node.name() not in (ALIAS, RENEWED_VIEW)]
        values = [(node, 0) for node in known or unknown]
    return users, through_views


def _has_other_layout(node: Node, layout: Layout) -> bool:
    return node.name() == RENEWED_VIEW and window_of(node) != layout[:3]
