"""Finding a tensor's total gradient after a backward hook has given the tensor a second node.

The caller's uses pass that later node, and uses inside the call only the earlier one. So a grad
hook further out listens at both, and each pass decides which of them has the total.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import junction, marks
from hookkit._backward.passes import current_pass, metadata_of, tag_of

_KEY = "hookkit.splits"


class Split:
    """A tensor's earlier node, known by its tag so that hooks on that node may hold this."""

    __slots__ = ("_output", "_tag")

    def __init__(self, tensor: Tensor, node: Node) -> None:
        self._tag, self._output = tag_of(node), tensor.output_nr

    def has_inside_uses(self) -> bool:
        """Whether, in this pass, a gradient reaches the earlier node around the later one."""
        graph = current_pass().graph
        node = graph.find(self._tag)
        if node is None or not _torch.will_run(node):
            return False
        users = graph.users((node, self._output))
        return any(self not in dict(splits_below(user)) for user, _ in users)


Splits = Sequence[tuple[Split, junction.Junction]]
"""The earlier nodes of one value, latest first, each with the place to listen at it."""


def splits_below(node: Node) -> Splits:
    splits: Splits = metadata_of(node).get(_KEY, ())
    return splits


def before_new_node(tensor: Tensor) -> list[Splits]:
    """For each layer of a tensor that is about to get a later node, what to `leave_on` that."""
    return [
        splits_below(node)
        if _torch.is_latest(node)  # so nothing has used it
        else [(Split(layer, node), junction.at(layer, node)), *splits_below(node)]
        for layer, node in marks.nodes_of(tensor)
    ]


def leave_on(tensor: Tensor, earlier: list[Splits]) -> None:
    for (_, node), splits in zip(marks.nodes_of(tensor), earlier, strict=False):
        if splits:
            metadata_of(node)[_KEY] = splits


def listen_to_total(tensor: Tensor, node: Node, listener: junction.Listener) -> None:
    """Show `listener` the gradient at the latest node that all uses of the value pass."""
    moment, splits = junction.now(), splits_below(node)
    if not splits:
        junction.listen(tensor, node, moment, listener)
        return
    levels = [split for split, _ in splits]
    junction.listen(tensor, node, moment, partial(_if_total, None, levels, listener))
    for split, place in splits:
        place.append((moment, partial(_if_total, split, levels, listener)))


def _if_total(
    here: Split | None, levels: Sequence[Split], listener: junction.Listener, grad: Tensor
) -> Tensor | None:
    earliest_used = next((split for split in reversed(levels) if split.has_inside_uses()), None)
    return listener(grad) if earliest_used is here else None
