"""Refusing an in-place reshape that reached only one of an alias and its original.

    y = identity(h)      # with a grad hook, y is an alias of h. Without, it is h
    y.unsqueeze_(0)      # reshapes y alone, so what is computed from h has changed

A write to the data shows in both tensors, but a change of shape does not. Unchecked, a hook would
silently change the model's results. Nothing calls us when that happens, so we look when the
gradient comes by and when the hooks are removed. The tensors are often gone by then. What remains
is their version counter, and the graph: a write to the data leaves a node on the base, and the
reshape of a view leaves none. So a step of the counter without a node is suspect.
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
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.inplace.state import Argument
from hookkit._backward.inplace.version_counters import (
    LaterWrites,
    chain_with_counter,
    is_ours,
    version_counter_of,
)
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


BaseInfo = tuple[Region, HookChain, LaterWrites]
"""A view's place in its base, the listeners at that base, and the writes into it."""


class AliasCheck(LaterWrites):
    """Checks that an alias and its original still have one shape. It refers to both weakly."""

    __slots__ = ("is_checked_at_base", "layout", "original", "path", "view")

    def __init__(self, view: Tensor, original: Tensor, base: Any, path: str, layout: Any) -> None:
        """`layout` is that of `view`. An argument's alias has `None`: it counts only if stored."""
        self.base, self.view, self.original = ref(base), ref(view), ref(original)
        self.version, self.number = version_of(base), node_number(base.grad_fn)
        self.path, self.layout, self.is_checked_at_base = path, layout, False

    def check(self, module: Callable[[], object]) -> None:
        """Raise if the tensors that are still alive show that one may have been reshaped."""
        if (view := self.view()) is None and self.layout is None:
            return
        if (base := self.base()) is None or not (writes := version_of(base) - self.version):
            return
        alive = [each for each in (view, self.original()) if each is not None]
        nodes = self.nodes() or ()
        if view is base:
            problem = _UNLINKED
        elif len({self.layout, *map(Layout.of, alive)} - {None}) > 1 or any(map(_reshapes, nodes)):
            problem = _RESHAPED
        elif len(alive) < 2 and writes > self.explained() and not self.is_checked_at_base:
            problem = _SUSPECT
        else:
            return
        self.fail(module, problem)

    def fail(self, module: Callable[[], object], problem: str) -> None:
        """Raise, even for a tool that only observes: the model's own results have changed."""
        self.base = type(None)  # the removal of the hooks need not say it again
        raise HookError(f"{tensor_label(module(), self.path)} {problem}")


def _reshapes(node: Node) -> bool:
    return node.name() in RESHAPES_IN_PLACE and not is_later_node(node)


def add_for_argument(argument: Argument, call: HookedCall) -> None:
    """Have an argument's alias checked later, in case `forward` has stored it somewhere."""
    inner, base = argument.inner, argument.base
    if argument.base_node is None or argument.view is not inner:  # a leaf, or under `torch.func`
        return
    if base is not None or not argument.original.is_leaf:
        path = call.inputs.paths[argument.slot]
        aliased = AliasCheck(inner, argument.original, inner if base is None else base, path, None)
        call.argument_checks = (*call.argument_checks, aliased)
        call.module_ref.notes.alias_checks.append(aliased)


def add_for_output(original: Tensor, alias: Tensor, call: HookedCall, path: str) -> BaseInfo | None:
    """Have `alias` checked later, which the caller gets in place of the output `original`.

    Returns what it has found out about the base, if any, to save `written_outputs` the work.
    """
    allow_second_unpack()
    if in_func_transform():
        return None
    if (base := base_of(alias)) is None:
        if not original.is_leaf and (node := alias.grad_fn) is not None:
            counter = version_counter_of(original)
            check = partial(_check_unlinked, call, path, counter, version_of(counter))
            chain_at(node, alias.output_nr, alias).append((now(), check))
        return None
    if base.is_leaf:  # which keeps its shape
        return None
    region, chain = Region.of(alias, base), chain_with_counter(base)
    chain.alias_count += base is original
    aliased = AliasCheck(alias, original, base, path, region.view)
    call.module_ref.notes.alias_checks.append(aliased)
    place = base.output_nr, node_number(alias.grad_fn), base is original  # type: ignore[arg-type]
    chain.after_write.append((now(), partial(_check_at_base, aliased, call, chain.counter, *place)))
    return region, chain, aliased


def last_checks(notes: ModuleNotes) -> list[Callable[[], None]]:
    """Take the module's pending checks, to be run once its hooks are removed. Each may raise."""
    checks, notes.alias_checks.items = notes.alias_checks.items, {}
    return [partial(each.check, notes.module) for each in [*checks]]


# --- In backward ------------------------------------------------------------------------------


def _check_unlinked(call: HookedCall, path: str, counter: Tensor, version: int, _: Tensor) -> None:
    """Raise after a write into an `unlinked_alias` or its original, which the other misses."""
    if version_of(counter) != version:
        raise HookError(f"{call.label(path)} {_UNLINKED}")


def _check_at_base(
    aliased: AliasCheck,
    call: HookedCall,
    counter: Any,
    output: int,
    view_number: int,
    stands_for_base: bool,
    grad: Tensor,
) -> None:
    """A listener at the base of an alias whose memory was written: raise if that was a reshape.

    It goes by the tensors if they are alive, and else by the nodes that used the base after the
    alias was made. `view_number` is the number of the alias's node, `output` is the base's
    `output_nr`, and `stands_for_base` says that the alias's original is the base itself.
    """
    postpone_wrapped_nodes(grad)
    aliased.is_checked_at_base = True
    aliased.check(call.module_ref)
    writes = version_of(counter) - aliased.version
    if writes <= aliased.explained() or (
        aliased.view() is not None and aliased.original() is not None
    ):
        return
    users, through_views = _users_after_writes(output, view_number, writes)
    if writes <= through_views:
        return
    if any(_reshapes(node) or _has_other_layout(node, aliased.layout) for node in users):
        aliased.fail(call.module_ref, _SUSPECT)
    ours = [node for node in users if node_number(node) == view_number]
    if all(node in ours or node.name() in (RENEWED_VIEW, WRITE_THROUGH_VIEW) for node in users):
        # Only views were used, in the old shape, so most likely it was a write under `no_grad`.
        # That is certain only if there is one alias and its original is the base, since any use of
        # the base would show.
        if chain_at(running_node(), output).alias_count > 1:
            aliased.fail(call.module_ref, _SUSPECT)
        if not stands_for_base:
            refuse(call.hooks.all, f"{call.label(aliased.path)} {_SUSPECT}")
    elif not ours or aliased.base() is not None:
        # We let pass only what looks like `h += f(identity(h))` once `h` is gone: our view was
        # used first, and one of the base's own users will have been the write.
        aliased.fail(call.module_ref, _SUSPECT)


def _users_after_writes(output: int, view_number: int, writes: int) -> tuple[list[Node], int]:
    """The nodes that used the running node's tensor from `view_number` on, through `writes` writes.

    Also returns how many of those writes, counting from the first, went through a view.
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
