"""Reading a tensor's node, and adding nodes that change no data.

There are two ways to add one. `alias` gives a new tensor object, and `rebase` changes the old one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit._torch.tensors import (
    base_of,
    forward_ad_enabled,
    has_own_kernels,
    in_func_transform,
    layers_of,
    may_have_tangents,
    set_forward_ad_enabled,
    set_versions,
    version_of,
)

Grads = tuple[Tensor | None, ...]
Layers = list[tuple[Tensor, Node]]
"""The tensors that record one tensor's history, each with its node: the tensor itself, or under
`torch.func` one for each level."""


def node_of(tensor: Tensor) -> Node | None:
    """The tensor's `grad_fn`, or `None` if torch cannot give it.

    Reading `grad_fn` *renews* a view whose memory was written since: torch gives it a new node that
    leads straight to its base. It cannot do that for one of the views that `chunk` gives, and
    raises. The model can no longer compute with that view, though it may pass it around.
    """
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def nodes_of(tensor: Tensor) -> Layers:
    """The tensor with its node, if it has one. Under `torch.func`, a pair for each level."""
    if in_func_transform():
        return [(layer, node) for layer in layers_of(tensor) if (node := node_of(layer))]
    node = node_of(tensor)
    return [] if node is None else [(tensor, node)]


def needs_gradient(tensor: Tensor) -> bool:
    """Whether what is computed from this tensor can have a graph."""
    for layer in layers_of(tensor) if in_func_transform() else (tensor,):
        try:
            if layer.requires_grad and (layer.grad_fn is not None or layer.is_leaf):
                return True
        except RuntimeError:  # as in `node_of`
            return False
    return False


def walk(starts: Iterable[Node], follow: Callable[[Node], bool]) -> Iterator[Node]:
    """Each node that `starts` lead to, through nodes that `follow` accepts."""
    seen = {node for node in starts if follow(node)}
    stack = list(seen)
    while stack:
        node = stack.pop()
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen and follow(below):
                seen.add(below)
                stack.append(below)


def first_inputs(node: Node | None) -> Iterator[Node]:
    """`node`, the node of its first input, and so on. From a view, this leads to its base."""
    while node is not None:
        yield node
        below = node.next_functions
        node = below[0][0] if below else None


TAG = "hookkit.tag"
_tags = itertools.count()


def tag_of(node: Any) -> int:
    """A number by which `Graph.find` finds this node again in backward.

    Hooks keep the number, because a hook that held its own node would never be freed.
    """
    tag: int = node.metadata.setdefault(TAG, next(_tags))
    return tag


# --- Aliases: a new tensor object with a node of its own ---------------------------------------


def can_view(tensor: Tensor) -> bool:
    """Whether a view can safely stand in for this tensor.

    Sparse and nested tensors have no plain views. A leaf that is itself a view has no safe ones:
    after any write, autograd would attach them to its base, which has no history.
    """
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return base_of(tensor) is None or not tensor.is_leaf


def alias(tensor: Tensor) -> Tensor:
    """A view of all of `tensor`, with its class and attributes, and with a node of its own.

    A tensor that has no safe views gets an `unlinked_alias`. A plain alias shares the very
    `__dict__` of its original, so `vars(a) is vars(b)` tells it from a view that the model made.
    """
    if not can_view(tensor):
        return with_class_of(tensor, unlinked_alias(tensor))
    if type(tensor) is Tensor:
        view = tensor[...]
        view.__dict__ = tensor.__dict__
        return view
    return with_class_of(tensor, tensor.view_as(tensor) if has_own_kernels(tensor) else tensor[...])


def with_class_of(tensor: Tensor, result: Tensor) -> Tensor:
    """Give `result` the class and the Python attributes of `tensor`."""
    cls = type(tensor)
    if cls is not Tensor and has_own_kernels(tensor):
        # A wrapper subclass keeps its data in attributes, so those of `result` must win.
        result.__dict__ = tensor.__dict__ | result.__dict__
        return result
    if cls is not Tensor and not isinstance(tensor, nn.Parameter):
        result = result.as_subclass(cls)
    result.__dict__ = tensor.__dict__
    return result


class _UnlinkedAlias(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, source: Tensor | None) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)  # a gradient of None stays None

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        return grads[0] if ctx.needs_input_grad[0] else None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        return tangents[0]


def unlinked_alias(tensor: Tensor, source: Tensor | None = None) -> Tensor:
    """A tensor with the same memory and gradient, which autograd does not know as a view.

    A write into one of the two is therefore missing from the history of the other. The result
    requires a gradient if `tensor` or `source` does.
    """
    if tensor.is_nested and tensor.layout is torch.strided:
        return tensor.clone()  # a `Function` cannot take one
    result: Tensor = _UnlinkedAlias.apply(tensor, source)  # type: ignore[no-untyped-call]
    return result


# --- A later node for the same tensor object --------------------------------------------------


def can_rebase(tensor: Tensor) -> bool:
    """Whether `rebase` works on a tensor that was computed."""
    return (
        base_of(tensor) is None
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.retains_grad or in_func_transform())
        and (type(tensor) is Tensor or not has_own_kernels(tensor))
    )


def rebase(tensor: Tensor) -> None:
    """Make all later uses of this very object pass through a new node. Earlier uses do not.

    `transpose_(0, 0)` is an in-place operation that moves no data, so it only adds a node. The
    version counter is put back, or every node that saved the tensor would raise in backward.
    """
    if may_have_tangents():
        with unseen_write(tensor):
            tensor.transpose_(0, 0)
    else:  # the same without a `with`, which would cost as much again
        version = version_of(tensor)
        tensor.transpose_(0, 0)
        set_versions((tensor,), (version,))


@contextmanager
def unseen_write(tensor: Tensor) -> Iterator[None]:
    """Hide the block's writes into `tensor` from its version counter and from forward-mode AD.

    It is for writes that we make only to add a node. Autograd still records them in the graph.
    """
    version, forward_ad = version_of(tensor), forward_ad_enabled()
    set_forward_ad_enabled(False)
    try:
        yield
    finally:
        set_forward_ad_enabled(forward_ad)
        set_versions((tensor,), (version,))
