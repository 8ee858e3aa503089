"""Noting whether tensors hold a NaN or an infinity, and reading that from the device later."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._backward import Grads, node_of, walk
from hookkit._torch.engine import next_node_number, node_number
from hookkit._torch.operations import outside_modes
from hookkit._tree.containers import SCALARS, contents_of, is_cache
from hookkit._tree.state import attributes_of
from hookkit._tree.walk import Leaves, all_paths, join, leaves
from hookkit.tools._inside.notes import TensorNotes
from hookkit.tools._numbers.plain import stored_numbers

Found = dict[str, str]
"""For each kind of bad number ("NaN", "inf", "-inf"), the first path that holds one."""

INFINITIES = "inf", "-inf"
_OBJECT_DEPTH = 3


def tensors_in(value: Any, path: str, depth: int = _OBJECT_DEPTH) -> Iterator[tuple[str, Any]]:
    """The leaves, and the tensors in the attributes of other objects, such as a distribution's.

    A cache is given as it is. It holds every layer's values, which would take too long to check.
    """
    for at, part in all_paths(value, path):
        if isinstance(part, Tensor):
            yield at, part
        elif depth and type(part) not in SCALARS and contents_of(part) is None:
            if is_cache(part):
                yield at, part
            elif not callable(part):  # such as a module, whose tensors are its weights
                for name, attribute in attributes_of(part):
                    yield from tensors_in(attribute, join(at, name), depth - 1)


class Extremes:
    """The least and greatest element of each of some tensors. Either is NaN if any element is."""

    def __init__(self, tensors: Iterable[tuple[str, Any]] = ()) -> None:
        self.unread: list[tuple[str, Tensor]] = []
        self.unchecked: list[str] = []
        """The paths at which no numbers were to be had. An offloaded weight is on `meta` between
        calls, and one that ZeRO-3 has sharded is empty."""
        self.has_tensors = False
        self._found: Found = {}
        with outside_modes(), torch.no_grad():
            for path, tensor in tensors:
                self.has_tensors = True
                if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
                    self.unchecked.append(path)
                elif tensor.is_floating_point() or tensor.is_complex():
                    ends = [(path, _ends(each)) for each in stored_numbers(tensor) if each.numel()]
                    self.unread += ends
                    self.unchecked += [] if ends else [path]

    def note(self, path: str, low: float, high: float) -> None:
        for kind, is_there in (
            ("NaN", math.isnan(low) or math.isnan(high)),
            ("inf", high == math.inf),
            ("-inf", low == -math.inf),
        ):
            if is_there:
                self._found.setdefault(kind, path)

    def found(self, kinds: Sequence[str]) -> Found:
        """Which of `kinds` the tensors held, and where. Call `read_together` first."""
        return {kind: self._found[kind] for kind in kinds if kind in self._found}


def _ends(numbers: Tensor) -> Tensor:
    if numbers.is_complex():
        numbers = torch.view_as_real(numbers.resolve_conj()).abs()
    return torch.stack(torch.aminmax(numbers))


def read_together(every: Iterable[Extremes]) -> None:
    """Read the extremes from their devices, with one wait for each device and dtype."""
    groups: dict[object, list[Tensor]] = {}
    waiting = [(extremes, extremes.unread) for extremes in every]
    with outside_modes():
        for extremes, unread in waiting:
            extremes.unread = []
            for _, ends in unread:
                groups.setdefault((ends.device, ends.dtype), []).append(ends)
        read = {key: iter(torch.stack(group).tolist()) for key, group in groups.items()}
        for extremes, unread in waiting:
            for path, ends in unread:
                extremes.note(path, *next(read[ends.device, ends.dtype]))


@dataclass(eq=False)
class Operation:
    path: str
    source: object
    given: Extremes
    made: Extremes
    earlier: list[Operation] = field(default_factory=list)
    """The call's operations that computed its arguments, or in backward its gradients."""

    def makes(self, kinds: Sequence[str]) -> bool:
        return bool(self.made.found(kinds)) and not self.given.found(kinds)

    def first_with(self, kinds: Sequence[str]) -> Operation:
        """Go back from this operation, for as long as an earlier one gave it one of `kinds`."""
        found = self
        while bad := [each for each in found.earlier if each.made.found(kinds)]:
            found = bad[0]
        return found


class Operations:
    """The extremes around each operation of one call, and around its nodes in backward."""

    def __init__(self) -> None:
        self._forward: list[Operation] = []
        self._backward: list[Operation] = []
        self._makers: TensorNotes[Operation] = TensorNotes()
        self._outputs: dict[str, Operation] = {}
        self._senders: dict[int, list[Operation]] = {}
        """By the number of a node that has yet to run, the operations that sent it a gradient."""

    def add(
        self,
        with_backward: bool,
        path: str,
        source: object,
        arguments: Any,
        result: Any,
        start: int,
    ) -> None:
        """Note an operation that has run. `start` is the number of its first autograd node."""
        made = leaves(result)
        if not made or "empty" in path:  # new memory holds anything until it is written
            return
        given = leaves(arguments)
        earlier = [maker for _, tensor in given if (maker := self._makers.get(tensor)) is not None]
        # An argument that was written holds the result by now, so its maker speaks for it.
        written = {id(tensor) for _, tensor in made}
        unwritten = [leaf for leaf in given if id(leaf[1]) not in written]
        operation = Operation(path, source, Extremes(unwritten), Extremes(made), earlier)
        self._forward.append(operation)
        for _, tensor in made:
            self._makers[tensor] = operation
        own = range(start, next_node_number())
        last = [node for _, tensor in made if with_backward and (node := node_of(tensor))]
        for node in walk(last, lambda node: node_number(node) in own):
            below = [node_number(each) for each, _ in node.next_functions if each is not None]
            node.register_hook(partial(self._after_node, path, source, node_number(node), below))

    def note_outputs(self, outputs: Leaves) -> None:
        self._outputs = {path: maker for path, t in outputs if (maker := self._makers.get(t))}
        self._makers = TensorNotes()

    def _after_node(
        self, path: str, source: object, number: int, below: list[int], made: Grads, given: Grads
    ) -> None:
        earlier = self._senders.pop(number, [])
        step = Operation(path, source, Extremes(leaves(given)), Extremes(leaves(made)), earlier)
        self._backward.append(step)
        for each in below:
            self._senders.setdefault(each, []).append(step)

    def culprit(self, kind: str, path: str, phase: str) -> Operation | None:
        """The operation that made the bad number which the call gave at `path`."""
        operations = self._forward if phase == "forward" else self._backward
        read_together(extremes for each in operations for extremes in (each.given, each.made))
        # An earlier one may be harmless, if `where` drops its NaN. So go back from the output.
        last = self._outputs.get(path) if phase == "forward" else None
        if last is not None and (found := last.first_with([kind])).makes([kind]):
            return found
        with_one = [each for each in operations if each.made.found([kind])]
        return next(
            (each for each in with_one if each.makes([kind])), with_one[0] if with_one else None
        )

    def infinity_before(self, culprit: Operation, given: Extremes, phase: str) -> Operation | None:
        """The operation that made an infinity which `culprit` got. `given` is the call's."""
        found = culprit.first_with(INFINITIES)
        if not found.given.found(INFINITIES):
            return None if found is culprit else found
        # It came from outside the call, or through a child, whose operations are not among these.
        operations = self._forward if phase == "forward" else self._backward
        makers = [each for each in operations[: operations.index(found)] if each.makes(INFINITIES)]
        return makers[0] if len(makers) == 1 and not given.found(INFINITIES) else None
