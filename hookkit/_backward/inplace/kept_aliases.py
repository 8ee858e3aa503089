"""Telling the user when a view of ours and the tensor that it stands for have come apart.

    y = identity(h)      # with a grad hook, y is a view of h. Without, it is h
    y.unsqueeze_(0)      # reshapes y alone

A write to the data shows through both names, but a change of shape does not. Nor does anything
carry over to or from the stand-in for a tensor that has no views. Nothing calls us when that
happens, so we look when the gradient comes by, the view is freed, or the hooks are removed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from sys import getrefcount
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hookkit._backward.call import Call, now, public_path
from hookkit._backward.collect.chain import chain_at
from hookkit._backward.collect.totals import LATER
from hookkit._backward.collect.workers import postpone_wrapped_nodes
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.counter import chain_with_witness, witness_of
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.nodes import first_inputs, nodes_of
from hookkit._errors import describe, warn
from hookkit._torch.checkpoints import allow_second_unpack
from hookkit._torch.engine import (
    WRITE_THROUGH_VIEW,
    backward_pass_id,
    count_custom_writes,
    has_writing_functions,
    metadata_of,
    node_number,
)
from hookkit._torch.tensors import base_of, in_func_transform, is_held_by_others, version_of

REMEDY = "Make that write out of place, or clone the output before it."
CARRIED_BACK = "hookkit.carried_back"
"""In the metadata of a node that we made to repeat a reshape, and that stands for no write."""


def is_kept(argument: Argument) -> bool:
    """Whether `forward` may have stored the view that it was given. A wrong yes costs only time.

    `outer` is held just as `inner` is, but for the call's arguments and any node that saved it.
    """
    others = getrefcount(argument.inner) - getrefcount(argument.outer)
    return others > 1 and (others > 2 or not is_held_by_others(argument.inner))


def watch(
    original: Tensor, alias: Tensor, call: Call, path: str, region: Region | None = None
) -> Region | None:
    """`alias` stands for `original`, at `path` of a call, and outlives that call.

    Its `region` is slow to read, so it is handed on from one who needs it to the next.
    """
    allow_second_unpack()
    base = base_of(alias)
    if base is None:
        if not original.is_leaf and not in_func_transform():
            check = _WriteCheck(original, call, path)
            for layer, node in nodes_of(alias):
                chain_at(node, layer.output_nr, layer).append((now(), check))
    elif base.grad_fn is not None and not in_func_transform():  # a leaf keeps its shape
        region, shapes = region or Region.of(alias, base), _ShapeCheck(alias, _on_freed)
        shapes.begin(original, base, region, call, path)
        _live.setdefault(shapes.group, {})[id(shapes)] = shapes
        chain = chain_with_witness(base)
        chain.after_write.append((now(), shapes.on_gradient))
        chain.if_none_after_write = shapes.on_no_gradient
        return region
    return None


def warn_of_lost_zeros(module: object) -> None:
    """A custom `Function` that wrote through one of our views may have been given no gradient.

    It would turn that into zeros. But autograd wraps a write through a view in a node that hands
    `None` straight on, and no hook may put a tensor in its place.
    """
    warn(
        f"A tensor that passed {describe(module)} was written in place, it seems by a custom "
        "autograd Function, and got no gradient. Because of the hooks there, earlier weights may "
        "have None as their gradient in place of zeros. Write out of place."
    )


class _WriteCheck:
    """For an `unlinked_alias`, which any later write cuts off from the original."""

    def __init__(self, original: Tensor, call: Call, path: str) -> None:
        self._witness, self._call, self._path = witness_of(original), call, path
        self._version = version_of(self._witness)

    def __call__(self, grad: Tensor) -> None:
        if version_of(self._witness) != self._version:
            warn(
                f"{self._call.name_of(self._path)} stands for a tensor that has no views (a "
                "sparse or nested one), and one of the two was later written in place, which the "
                f"other missed. {REMEDY}"
            )


class _ShapeCheck(weakref.ref[Any]):
    """A weak reference to our view."""

    __slots__ = (
        *("_base", "_custom_writes", "_module", "_number", "_original", "_region", "_version"),
        *("_had_custom_write", "_had_pass", "group", "path"),
    )

    def begin(self, original: Tensor, base: Any, region: Region, call: Call, path: str) -> None:
        self._original, self._base = weakref.ref(original), weakref.ref(base)
        self._region, self._version = region, version_of(base)
        self._number = node_number(base.grad_fn)
        # Not the call: it holds its module, which may hold the view, and `_live` holds this.
        self._module, self.group = weakref.ref(call.owner()), id(call.owner.complaints)
        self._custom_writes = count_custom_writes()
        self._had_custom_write = self._had_pass = False
        self.path: str | None = path

    def on_gradient(self, grad: Tensor) -> None:
        self._had_pass = True
        postpone_wrapped_nodes(grad)
        self.check()

    def on_no_gradient(self) -> None:
        self._had_pass = True
        if (base := self._base()) is not None:
            self._explain_writes(base)
        if self._had_custom_write:
            warn_of_lost_zeros(self._module())

    def check(self) -> None:
        base = self._base()
        if base is None or version_of(base) == self._version or self.path is None:
            return
        if self._module() is None:  # nobody is left to be misled
            return
        layouts = [Layout.of(tensor) for tensor in (self(), self._original()) if tensor is not None]
        is_apart = any(layout != self._region.view for layout in layouts)
        if not is_apart and len(layouts) < 2:  # a name that is gone may have been reshaped
            is_apart = Layout.of(base) != self._region.base or not self._explain_writes(base)
        if is_apart:
            path, self.path = public_path(self._module(), self.path), None
            warn(
                f"{path!r} of {describe(self._module())} is a view that stands for another tensor, "
                "and one of the two may have been reshaped in place (as by unsqueeze_ or t_), "
                "which the other missed. Make that change out of place."
            )

    def _explain_writes(self, base: Tensor) -> bool:
        """False if one is left over. Reshaping a view counts as a write, but leaves no node."""
        unexplained, through_views = version_of(base) - self._version, 0
        for node in first_inputs(base.grad_fn):
            if node_number(node) == self._number:
                # A custom write counts twice, and through a view its own node cannot be seen.
                custom = self._count_custom_writes(through_views)
                self._had_custom_write |= custom > 0
                return unexplained <= custom
            if metadata_of(node).keys().isdisjoint((LATER, CARRIED_BACK)):
                unexplained -= 1 + isinstance(node, BackwardCFunction)
                through_views += node.name() == WRITE_THROUGH_VIEW
            if unexplained <= 0:
                break
        return True

    def _count_custom_writes(self, most: int) -> int:
        if not most:
            return 0
        count = count_custom_writes(search=True) - self._custom_writes
        # A backward pass frees the Function's node, and then only its class is left.
        if (self._had_pass or backward_pass_id() != -1) and has_writing_functions():
            return most
        return max(0, min(count, most))


_live: dict[int, dict[int, _ShapeCheck]] = {}
"""By the id of a module's `complaints`. A weak reference calls back only while it exists."""


def checks_for(complaints: set[str]) -> list[Callable[[], None]]:
    """A check of each view that is still alive, of the module with these complaints."""
    return [shapes.check for shapes in [*_live.get(id(complaints), {}).values()]]


def _on_freed(shapes: _ShapeCheck) -> None:
    group = _live.get(shapes.group, {})
    group.pop(id(shapes), None)
    if not group:
        _live.pop(shapes.group, None)
    shapes.check()
    shapes.path = None  # with the view gone, nothing more can come apart
