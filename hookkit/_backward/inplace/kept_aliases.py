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

from hookkit._backward.call import Call, now, public_path
from hookkit._backward.collect.chain import chain_at
from hookkit._backward.collect.workers import postpone_wrapped_nodes
from hookkit._backward.inplace.argument import Argument
from hookkit._backward.inplace.counter import chain_with_witness, witness_of
from hookkit._backward.inplace.later_writes import LaterWrites
from hookkit._backward.inplace.region import Layout, Region
from hookkit._backward.nodes import nodes_of
from hookkit._errors import describe, warn
from hookkit._torch.checkpoints import allow_second_unpack
from hookkit._torch.tensors import base_of, in_func_transform, is_held_by_others, version_of

REMEDY = "Make that write out of place, or clone the output before it."


def is_kept(argument: Argument) -> bool:
    """Whether `forward` may have stored the view that it was given. A wrong yes costs only time.

    `outer` is held just as `inner` is, but for the call's arguments and any node that saved it.
    """
    others = getrefcount(argument.inner) - getrefcount(argument.outer)
    return others > 1 and (others > 2 or not is_held_by_others(argument.inner))


def watch(
    original: Tensor, alias: Tensor, call: Call, path: str, between: Tensor | None = None
) -> ShapeCheck | None:
    """`alias` stands for `original`, at `path` of a call, and outlives that call.

    If the call passed an argument through, `between` is the view that `forward` had.
    """
    allow_second_unpack()
    base = base_of(alias)
    if base is None:
        if not original.is_leaf and not in_func_transform():
            check = _WriteCheck(original, call, path)
            for layer, node in nodes_of(alias):
                chain_at(node, layer.output_nr, layer).append((now(), check))
    elif base.grad_fn is not None and not in_func_transform():  # a leaf keeps its shape
        shapes = ShapeCheck(original, base, Region.of(alias, base), call, path)
        shapes.between = _gone if between is None else weakref.ref(between)
        shapes.follow(alias)
        chain_with_witness(base).after_write.append((now(), shapes.on_gradient))
        return shapes
    return None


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


class ShapeCheck:
    """It holds no tensor, and not the call: that holds its module, which may hold the view."""

    between: Callable[[], Tensor | None]
    was_freed_in_time = False
    """Whether the view, and all made from it, were gone before anything was written."""

    def __init__(self, original: Tensor, base: Any, region: Region, call: Call, path: str) -> None:
        self.writes = writes = LaterWrites(base)
        self.region, self._base, self._version = region, writes.base, writes.version
        # The sooner after a reshape we look, the fewer other writes there are to confuse it with.
        self._original = self._base if base is original else weakref.ref(original, self._look)
        self._module, self._complaints = weakref.ref(call.owner()), call.owner.complaints
        self._path: str | None = path

    def follow(self, view: Tensor) -> None:
        self._view: Callable[[], Tensor | None] = weakref.ref(view, self._on_freed)
        _live.setdefault(id(self._complaints), set()).add(self)

    def _look(self, _: object) -> None:
        self.check()

    def _on_freed(self, _: object) -> None:
        self._view = _gone  # the callback refers to us
        group = _live.get(id(self._complaints), set())
        group.discard(self)
        if not group:
            _live.pop(id(self._complaints), None)
        base = self._base()
        if base is not None and version_of(base) == self._version:
            self.was_freed_in_time = not is_held_by_others(base, but=1)  # the view that is going
        try:
            self.writes.look()  # while the base is still there
            self.check()
        finally:
            stored, self.between = self.between(), _gone
            if stored is None:
                self._path = None  # with the views gone, nothing more can come apart
                self._original = self._base  # the old one's callback refers to us
            else:
                self.follow(stored)

    def on_gradient(self, grad: Tensor) -> None:
        postpone_wrapped_nodes(grad)
        self.check()

    def check(self, reshaped: Tensor | None = None) -> None:
        """`reshaped` is a tensor that we have reshaped ourselves, which counts as no write."""
        base = self._base()
        if base is None or self._path is None:
            return
        if reshaped is None and version_of(base) == self._version:
            return
        if reshaped is self._base() and Layout.of(base) == self.region.view:  # it has followed
            self.region = Region(self.region.view, self.region.view)
        if reshaped is not None and reshaped is not self._original():
            return
        if self._module() is None:  # nobody is left to be misled
            return
        view, original = self._view(), self._original()
        names = view, original, self.between()
        is_apart = any(each is not None and Layout.of(each) != self.region.view for each in names)
        if not is_apart and (view is None or original is None):  # it may have been reshaped first
            is_apart = Layout.of(base) != self.region.base or not self.writes.all_have_nodes(base)
        if is_apart:
            path, self._path = public_path(self._module(), self._path), None
            warn(
                f"{path!r} of {describe(self._module())} is a view that stands for another tensor, "
                "and one of the two may have been reshaped in place (as by unsqueeze_ or t_), "
                "which the other missed. Make that change out of place."
            )


def _gone() -> None:
    pass


_live: dict[int, set[ShapeCheck]] = {}
"""By the id of a module's `complaints`. A weak reference calls back only while it exists."""


def after_carrying_back(reshaped: Tensor) -> None:
    for group in [*_live.values()]:
        for shapes in [*group]:
            shapes.check(reshaped)


def checks_for(complaints: set[str]) -> list[Callable[[], None]]:
    """A check of each view that is still alive, of the module with these complaints."""
    return [shapes.check for shapes in [*_live.get(id(complaints), ())]]
