"""One watched call, from its last pre-hook to its last forward hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._backward import marks, splits, writes
from hookkit._backward.call import Call
from hookkit._backward.inputs import Argument, open_arguments
from hookkit._backward.outputs import Outputs
from hookkit._backward.side import Side
from hookkit._tree.mirror import Mirror
from hookkit._tree.state import hidden_tensors
from hookkit._tree.walk import Leaves, is_under, leaves_under, outline_of, replace_leaves
from hookkit._types import Args, Kwargs

Complaint = Callable[[nn.Module, str], None]


def nodes_of_arguments(args: Args, kwargs: Kwargs) -> list[Node | None]:
    """Node numbers are per thread, so they alone could mistake an argument for a new tensor."""
    return [arg.grad_fn for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]


class Crossing:
    """The forward tensors of a call under way. Nothing in the graph holds it."""

    __slots__ = ("__weakref__", "arguments", "call", "complain", "older", "start", "write_back")

    start: int
    """The number of the first node that `forward` makes."""
    older: list[Node | None]

    def __init__(self, call: Call, complain: Complaint) -> None:
        self.call = call
        self.complain = complain
        self.arguments: list[Argument] = []
        self.write_back: Callable[[], object] | None = None

    def enter(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments for `forward`."""
        plan = self.call.plan
        with _torch.without_torch_function():
            if plan.on_inputs or plan.records_output:
                args, kwargs = self._with_views(args, kwargs)
        self.older = nodes_of_arguments(args, kwargs)
        self.start = _torch.next_node_number()
        return args, kwargs

    def _with_views(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        call = self.call
        found: Leaves = []
        outlines = outline_of(args, "args", found), outline_of(kwargs, "kwargs", found)
        call.inputs = Side(outlines, found)
        given = {slot: found[slot][1] for slot in call.inputs.slots}
        tensors = self._thawed(given) if call.plan.records else given
        if call.plan.on_inputs:
            if not found:
                self._complain_if_hidden("arguments", (args, kwargs))
            self.arguments = open_arguments(tensors)
            tensors = tensors | {argument.slot: argument.inner for argument in self.arguments}
        changed = {id(given[slot]): new for slot, new in tensors.items() if new is not given[slot]}
        return self._replaced(args, kwargs, changed) if changed else (args, kwargs)

    def _thawed(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        """Start a graph where a frozen model has none, for the gradients that are recorded."""
        call = self.call
        slots = self._recorded(call.inputs)
        # One output may feed another, and only a graph inside the call shows that.
        sources = chain(tensors.values(), call.module.parameters())
        if tensors and call.plan.records_output and not any(t.requires_grad for t in sources):
            slots.add(0)
        return tensors | {slot: marks.start_tracking(tensors[slot]) for slot in slots}

    def _recorded(self, side: Side) -> set[int]:
        paths = map(self.call.public_path, side.paths)
        pairs = zip(paths, side.slots, strict=True)
        return {slot for path, slot in pairs if is_under(path, self.call.plan.records)}

    def _replaced(self, args: Args, kwargs: Kwargs, new: dict[int, Tensor]) -> tuple[Args, Kwargs]:
        if all(path.count(".") == 1 for path in self.call.inputs.paths):
            new_args = tuple([new.get(id(arg), arg) for arg in args])
            return new_args, {name: new.get(id(arg), arg) for name, arg in kwargs.items()}
        result = replace_leaves((args, kwargs), new)
        mirror = Mirror((*args, *kwargs.values()), (*result[0], *result[1].values()))
        # A finalizer, since `leave` is never reached if the hooks are removed during the call.
        self.write_back = weakref.finalize(self, mirror.write_back)
        return result

    def leave(self, output: Any) -> Any:
        """The output for the caller."""
        with _torch.without_torch_function():
            return self._leave(output)

    def _leave(self, output: Any) -> Any:
        made = range(self.start, _torch.next_node_number())
        if self.write_back is not None:
            self.write_back()
        call = self.call
        found: Leaves = []
        if call.plan.has_backward:
            call.outputs = Side((outline_of(output, "output", found),), found)
        else:
            found = leaves_under("output", output)
            call.outputs = Side((), found)
        if not found and (call.plan.on_output or call.plan.has_backward):
            self._complain_if_hidden("output", output)
        given = {slot: found[slot][1] for slot in call.outputs.slots}
        tensors = self._watch(given, made)
        changed = {id(given[slot]): new for slot, new in tensors.items() if new is not given[slot]}
        return replace_leaves(output, changed) if changed else output

    def _watch(self, tensors: dict[int, Tensor], made: range) -> dict[int, Tensor]:
        """Attach every hook of the call. `made` has the numbers of the nodes that it made."""
        for argument in self.arguments:
            argument.connect(self.call, alone=len(self.arguments) == 1)
        new = {slot for slot, tensor in tensors.items() if self._is_among(tensor, made)}
        if self.call.plan.records_output:
            frozen = {s for s in self._recorded(self.call.outputs) if not tensors[s].requires_grad}
            tensors = tensors | {slot: marks.start_tracking(tensors[slot]) for slot in frozen}
            new |= frozen
        if written := [argument for argument in self.arguments if argument.was_written()]:
            return self._watch_after_writes(written, tensors, new)
        is_last = len(tensors) == 1 and self._is_among(tensors[0], made[-1:])
        return self._watch_outputs(tensors, new, unused={0} if is_last else set())

    def _watch_after_writes(
        self, written: list[Argument], tensors: dict[int, Tensor], new: set[int]
    ) -> dict[int, Tensor]:
        outputs = [*tensors.values()]
        writes.warn_of_shared_memory(self.call, written)
        gates = [gate for argument in self.arguments for gate in argument.gates]
        for argument in written:
            writes.reroute(self.call, argument, gates, outputs, self.start)
        # The caller may go on with either name, so they must be one object, as without hooks.
        own = {id(a.inner): a.original for a in written if a.origins[0].has_new_history()}
        renewed = {slot for slot, tensor in tensors.items() if id(tensor) in own}
        tensors = {slot: own.get(id(tensor), tensor) for slot, tensor in tensors.items()}

        # A returned view must be renewed on top of its tied base. A returned tensor is tied last,
        # so that its grad hooks sit below the tie, with its uses inside the call.
        returned = {id(tensor) for tensor in tensors.values()}
        ties = [tie for a in written for tie in writes.ties(a, outputs, self.start)]
        ties = ties if self.call.plan.has_backward else []
        for tie in (tie for tie in ties if id(tie[0]) not in returned):
            marks.tie(*tie)
        result = self._watch_outputs(tensors, new | renewed, unused=renewed)
        for tensor, thread in (tie for tie in ties if id(tie[0]) in returned):
            earlier = splits.before_new_node(tensor)
            marks.tie(tensor, thread)
            splits.leave_on(tensor, earlier)
        return result

    def _watch_outputs(
        self, tensors: dict[int, Tensor], new: set[int], unused: set[int]
    ) -> dict[int, Tensor]:
        outputs = Outputs(self.call, self.arguments, self.start)
        result = dict(tensors)
        # Views go first: they must find their base's node before it gets a new one.
        for slot in sorted(tensors, key=lambda slot: _torch.base_of(tensors[slot]) is None):
            if marks.tracked_layers(tensor := tensors[slot]):
                is_new, is_unused = slot in new, slot in unused
                result[slot] = outputs.watch(slot, tensor, is_new=is_new, is_unused=is_unused)
        return result

    def _is_among(self, tensor: Tensor, numbers: range) -> bool:
        """Whether the call made `tensor`, with a node that has one of these numbers."""
        layers = marks.tracked_layers(tensor)
        for layer in layers:
            node = marks.node_of_value(layer)
            if node is None or node in self.older or _torch.node_number(node) not in numbers:
                return False
        return bool(layers)

    def _complain_if_hidden(self, what: str, value: object) -> None:
        if any(tensor.requires_grad for tensor in hidden_tensors(value)):
            self.complain(
                self.call.module,
                f"find no tensor in its {what}: they are inside an object that hookkit does not "
                "look into. Use a tuple, dict or dataclass, or call hookkit.register_container.",
            )
