"""Operations that add a node to the graph and leave the data alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward.passes import metadata_of

ALIAS_NODE = "AliasBackward0"
REBASE_NODE = "TransposeBackward1"
RENEWED_VIEW = "AsStridedBackward0"
_TIE = "hookkit.tie"

KEEPS_NO_RESULT = frozenset(
    f"{name}Backward0"
    for name in ("Add", "Addmm", "Cat", "Convolution", "Div", "Embedding", "Gelu", "Mm", "Mul")
)
"""Common nodes that do not save their result, through which second-order gradients would enter."""


def tracked_layers(tensor: Tensor) -> list[Tensor]:
    """The tensors that record `tensor`'s history: itself, or under `torch.func` one per level."""
    if _torch.in_func_transform():
        return [layer for layer in _torch.layers_of(tensor) if layer.requires_grad]
    return [tensor] if tensor.requires_grad else []


def nodes_of(tensor: Tensor) -> list[tuple[Tensor, Node]]:
    """Each tracked layer that was computed, with the node that computed it."""
    # Reading `grad_fn` also renews the node of a view whose base was written since.
    return [(layer, node) for layer in tracked_layers(tensor) if (node := layer.grad_fn)]


def node_of_value(layer: Tensor) -> Node | None:
    """The node that gave a tensor its value. A view's renewal, at its next use, gives it none."""
    node, base = layer.grad_fn, _torch.base_of(layer)
    if base is not None and node and _torch.version_of(layer) and node.name() == RENEWED_VIEW:
        return base.grad_fn
    return node


def can_view(tensor: Tensor) -> bool:
    """Sparse and nested tensors have no plain views.

    A leaf that is itself a view has no safe ones: after any write, autograd would attach them to
    its base, which has no history.
    """
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return _torch.base_of(tensor) is None or not tensor.is_leaf


def alias(tensor: Tensor) -> Tensor:
    """Another name for `tensor`, whose uses pass through a node of their own."""
    cls = type(tensor)
    if not can_view(tensor):
        result = detour(tensor)
    elif cls is not Tensor and _torch.has_own_kernels(tensor):
        result = tensor.view_as(tensor)
    else:
        result = tensor[...]
    return _dressed_as(tensor, result)


def _dressed_as(tensor: Tensor, result: Tensor) -> Tensor:
    """Give `result` the class and the Python attributes of `tensor`."""
    cls = type(tensor)
    if cls is not Tensor and _torch.has_own_kernels(tensor):
        result.__dict__ = tensor.__dict__ | result.__dict__  # its own hold its data
        return result
    if cls is not Tensor and not isinstance(tensor, nn.Parameter):
        result = result.as_subclass(cls)
    result.__dict__ = tensor.__dict__
    return result


class _Detour(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, spark: Tensor | None) -> Tensor:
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


def detour(tensor: Tensor, spark: Tensor | None = None) -> Tensor:
    """An alias that autograd takes for a new tensor: a write to one misses the other's history."""
    if tensor.is_nested and tensor.layout is torch.strided:
        return tensor.clone()  # a `Function` cannot take one
    result: Tensor = _Detour.apply(tensor, spark)  # type: ignore[no-untyped-call]
    return result


def start_tracking(tensor: Tensor) -> Tensor:
    """An alias that requires a gradient, of a tensor that does not. It is no leaf, so writable."""
    if tensor.requires_grad or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    if tensor.is_inference():
        tensor = tensor.clone()
    return _dressed_as(tensor, detour(tensor, torch.empty(0, requires_grad=True)))


def can_rebase(tensor: Tensor) -> bool:
    """Whether `rebase` and `tie` work on a tensor that the call computed."""
    return (
        _torch.base_of(tensor) is None
        and can_view(tensor)
        and not tensor.retains_grad
        and (type(tensor) is Tensor or not _torch.has_own_kernels(tensor))
        and not _torch.in_func_transform()
    )


def rebase(tensor: Tensor) -> None:
    """Make all later uses of this very object pass through a new node. Earlier uses do not."""
    version, forward_ad = _torch.version_of(tensor), _torch.forward_ad_enabled()
    _torch.set_forward_ad_enabled(False)  # as `UnseenWrite` does, without the cost of a `with`
    tensor.transpose_(0, 0)
    _torch.set_forward_ad_enabled(forward_ad)
    _torch.set_versions((tensor,), (version,))


def tie(tensor: Tensor, thread: Tensor) -> None:
    """Make every pass through later uses of `tensor` reach `thread`, a zero from `thread_to`."""
    with UnseenWrite(tensor):
        tensor[None][:0].add_(thread.real.to(tensor))
    assert tensor.grad_fn is not None
    metadata_of(tensor.grad_fn)[_TIE] = True


def is_mark(node: Node) -> bool:
    """Whether `rebase` or `tie` made this node, which so hands its first input on unchanged."""
    return node.name() == REBASE_NODE or _TIE in metadata_of(node)


def thread_to(view: Tensor, version: int) -> Tensor:
    """A zero that depends on the node that `view` had at `version`, before it was written."""
    with UnseenWrite(view):
        _torch.set_versions((view,), (version,))
        return view[None][:0].sum()


class UnseenWrite:
    """Hides writes that change no data from forward-mode AD and the checks on saved tensors."""

    __slots__ = ("_forward_ad", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __enter__(self) -> None:
        self._version = _torch.version_of(self._tensor)
        self._forward_ad = _torch.forward_ad_enabled()
        _torch.set_forward_ad_enabled(False)

    def __exit__(self, *_: object) -> None:
        _torch.set_forward_ad_enabled(self._forward_ad)
        _torch.set_versions((self._tensor,), (self._version,))


class WriteCounter:
    """Counts the in-place writes to a tensor's memory from now on, without keeping its graph."""

    __slots__ = ("_start", "_witness")

    def __init__(self, tensor: Tensor) -> None:
        # A detached tensor shares the version counter, even after it is given other data.
        self._witness = _torch.layers_of(tensor.detach())[-1]
        if type(self._witness) is Tensor and can_view(tensor) and not _torch.in_func_transform():
            self._witness.data = self._witness.new_empty(0)
        self._start = _torch.version_of(self._witness)

    def count(self) -> int:
        return _torch.version_of(self._witness) - self._start
