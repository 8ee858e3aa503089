"""Which calls are a model's blocks: the outermost that repeat and add to a residual stream.

A whole encoder adds to a stream too, and so may each half of a block:

    encoder                 has no peer, and all of its merges are in its layers
        layers.0            a block
            attention       adds to the stream, but lies inside a block
            feed_forward
        layers.1            a block

So the search goes from the model inwards, and stops at the first calls that have peers and do more
than hold blocks.

A block that changes the stream's shape has no bypass, and neither has any resnet in a UNet's
decoder. So the search runs twice. The first finds the classes of the model's blocks, and the second
takes the other modules of those classes too.
"""

from __future__ import annotations

from collections import Counter
from functools import cache
from itertools import takewhile
from typing import Any

from torch import nn

from hookkit._torch.tables import children_of, has_forward, weights_under
from hookkit.tools._anatomy.flow import Flow, FlowCall, Value
from hookkit.tools._anatomy.streams import (
    Stream,
    carries,
    projects_stream,
    restarts_stream,
    streams_of,
)

Stack = list[FlowCall]


class StackFinder:
    """Finds the stacks of blocks in a `Flow`. `modules` has the model's modules by name."""

    def __init__(self, flow: Flow, modules: dict[str, nn.Module]) -> None:
        self._flow, self._modules = flow, modules
        self._streams: dict[FlowCall, list[Stream]] = {}
        self._kinds: set[type] = set()
        self.stacks_in = cache(self._search)

    def streams(self, call: FlowCall) -> list[Stream]:
        if call not in self._streams:
            self._streams[call] = streams_of(self._flow, call)
        return self._streams[call]

    def stacks(self) -> list[Stack]:
        """All stacks in running order. Stages that follow each other are joined into one stack."""
        self._kinds = self._kinds_of([block for stack in self._stages() for block in stack])
        self.stacks_in.cache_clear()
        found: list[Stack] = []
        for stack in self._stages():
            if found and self._is_next_stage(found[-1], stack[0]):
                found[-1] = found[-1] + stack
            else:
                found.append(stack)
        return found

    def _stages(self) -> list[Stack]:
        return [stack for call in self._flow.calls for stack in self.stacks_in(call)]

    def _kinds_of(self, blocks: list[FlowCall]) -> set[type]:
        """The classes of these blocks, and of repeated modules elsewhere that have a shortcut."""
        others: Counter[type] = Counter()
        known = {*blocks}

        def holds_a_block(call: FlowCall) -> bool:
            if call in known or any([holds_a_block(child) for child in call.children]):  # noqa: C419
                return True
            is_block = not self.streams(call) and self._has_shortcut(call)
            others[type(call.module)] += is_block
            return is_block

        for call in self._flow.calls:
            holds_a_block(call)
        repeated = {kind for kind, count in others.items() if count > 1}
        return (repeated | {type(block.module) for block in blocks}) - {nn.Sequential}

    def _has_shortcut(self, call: FlowCall) -> bool:
        return projects_stream(self._flow, call) or restarts_stream(self._flow, call)

    def _is_of_a_kind(self, call: FlowCall) -> bool:
        """Whether the call has the class of a block, in a place where blocks stand."""
        kind = type(call.module)
        if kind not in self._kinds or any(
            type(c.module) is kind for c in call.with_descendants()[1:]
        ):
            return False
        return (
            self._container_of(call) is not None
            or bool(self.streams(call))
            or self._has_shortcut(call)
        )

    def _is_only_one(self, call: FlowCall) -> bool:
        """Whether the module is the only child of a container."""
        container = self._container_of(call)
        return container is not None and len(children_of(container)) == 1

    def _search(self, parent: FlowCall) -> list[Stack]:
        """The stacks among the children of `parent`, and inside the children that are no blocks."""
        stacks = [run for run in self._runs(self._candidates(parent)) if self._is_repeated(run)]
        blocks = {call for stack in stacks for call in stack}
        for child in parent.children:
            stacks += [] if child in blocks else self.stacks_in(child)
        return sorted(stacks, key=lambda stack: stack[0].start)

    def _candidates(self, parent: FlowCall) -> list[FlowCall]:
        """The children of `parent` that may be blocks, in running order."""
        kinds = Counter(type(child.module) for child in parent.children)
        residual = [
            child
            for child in parent.children
            if (self._container_of(child) or kinds[type(child.module)] > 1) and self.streams(child)
        ]
        is_alone = len(residual) == 1
        holders = {type(each.module) for each in residual if self._holds_blocks(each, is_alone)}
        chosen = {each for each in residual if type(each.module) not in holders}
        # A block that changes the stream's shape, as the first of a ResNet's stage does, has no
        # bypass from its input. Nor has one that starts the stream anew. These count as blocks if
        # they share a container with one.
        peers = {
            (type(each.module), self._container_of(each))
            for each in chosen
            if type(each.module) is not nn.Sequential
        }
        containers = {self._container_of(each) for each in chosen} - {None}

        def is_peer(call: FlowCall) -> bool:
            container = self._container_of(call)
            return (type(call.module), container) in peers or (
                container in containers
                and not self.stacks_in(call)
                and restarts_stream(self._flow, call)
            )

        return [c for c in parent.children if c in chosen or self._is_of_a_kind(c) or is_peer(c)]

    def _holds_blocks(self, call: FlowCall, is_alone: bool) -> bool:
        """Whether a call that adds to a stream is a stage or an encoder, and so no block itself.

        Either has all its merges in residual children. But a block's children, such as an attention
        and an MLP, are built differently from each other, and a stage's are alike. `is_alone` says
        that no sibling of the call adds to a stream.
        """
        inner = [block for stack in self.stacks_in(call) for block in stack]
        merges = [merge for stream in self.streams(call) for merge in stream.merges]
        if not inner or not all(any(block.holds(merge) for block in inner) for merge in merges):
            return False
        if any(len(stream.merges) > 1 for block in inner for stream in self.streams(block)):
            return True  # that one has two halves itself
        leaving = self._flow.after(
            [call.outputs[each.path] for each in self.streams(call)[:1]], call.end
        )
        if sum(output in leaving for output in call.outputs.values()) > 1:
            return True  # it hands out the stream on the way too, as for a UNet's skip connections
        builds = {_build_of(block.module) for block in inner}
        is_among_peers = not is_alone and self._container_of(call) is not None
        return len(builds) == 1 or (len(builds) < len(inner) and not is_among_peers)

    def _runs(self, calls: list[FlowCall]) -> list[Stack]:
        """Group the calls into runs, in which each call passes its stream on to the next."""
        runs: list[Stack] = []
        for call in calls:
            # The layers of a few towers may take turns.
            run = next((run for run in runs[:-5:-1] if self._continues(run[-1], call)), None)
            if run is None:
                runs.append(run := [])
            run.append(call)
        return runs

    def _continues(self, earlier: FlowCall, later: FlowCall) -> bool:
        container = self._container_of(later)
        is_peer = container is not None and container is self._container_of(earlier)
        if not is_peer and self.streams(earlier) and self.streams(later):
            return self._passes_on(earlier, later)
        return self._feeds(earlier, later)

    def _feeds(self, earlier: FlowCall, later: FlowCall) -> bool:
        """Whether the input of `later` was computed from an output of `earlier`, in any way."""
        reached = self._flow.after(earlier.outputs.values(), later.start)
        given = [stream.given for stream in self.streams(later)] or later.inputs
        return not reached.isdisjoint(given)

    def _passes_on(self, earlier: FlowCall, later: FlowCall) -> bool:
        """Whether a stream of one call reaches the next with no weights in between."""
        return any(
            self._leads_to(earlier, earlier.outputs[stream.path], other.given)
            for stream in self.streams(earlier)
            for other in self.streams(later)
        )

    def _leads_to(self, call: FlowCall, output: Value, target: Value) -> bool:
        """Whether what a call returns goes on to a later value, with no weights in between."""
        fits = carries(target.size)
        reached = self._flow.after(
            [output], target.number + 1, lambda value: not call.holds(value) and fits(value)
        )
        return target in reached

    def _is_repeated(self, run: Stack) -> bool:
        """Whether a run is a stack. A single layer counts, if it is alone in a container."""
        if any(map(self._is_of_a_kind, run)):
            return True
        return any(map(self.streams, run)) and (len(run) > 1 or self._is_only_one(run[0]))

    def _is_next_stage(self, stack: Stack, later: FlowCall) -> bool:
        """Whether the stage that begins with `later` continues `stack`."""
        earlier = stack[-1]
        pairs = zip(earlier.name.split("."), later.name.split("."), strict=False)
        shared = ".".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        are_listed = _is_container(self._modules[shared])
        if all(type(block.module) is not type(later.module) for block in stack):
            return are_listed and self._passes_on(earlier, later)
        return (are_listed or not self.streams(later)) and self._feeds(earlier, later)

    def _container_of(self, call: FlowCall) -> nn.Module | None:
        """The `Sequential`, `ModuleList` or the like that holds the call's module, if one does."""
        parent = self._modules[call.name.rpartition(".")[0]]
        return parent if call.name and _is_container(parent) else None

    def stream_paths(self, stack: Stack) -> list[list[str]]:
        """For each block, the path of each of its streams as it leaves, if that is one tensor."""
        paths: list[list[str]] = []
        for at, block in enumerate(stack):
            streams, later = self.streams(block), stack[at + 1] if at + 1 < len(stack) else None
            found = [stream.path for stream in streams]
            are_apart = len({stream.given for stream in streams}) == len(streams)
            if later is not None and self.streams(later):
                parts = self._parts_passed_on(block, later)
                found = [path for path in found if are_apart or block.outputs[path] in parts]
                found = found if len(parts) <= len(found) else []
            elif (
                at
                and type(stack[at - 1].module) is type(block.module)
                and self.streams(stack[at - 1])
            ):
                found = [path for path in found if path in paths[-1]]
            elif not are_apart:
                found = []
            if not streams and len({*block.outputs.values()}) == 1:
                found = [next(iter(block.outputs))]
            paths.append(found)
        return paths

    def _parts_passed_on(self, block: FlowCall, later: FlowCall) -> set[Value]:
        """The outputs of `block` that join a stream in `later`: both of `(hidden, residual)`."""
        targets = [later.outputs[stream.path] for stream in self.streams(later)]
        return {
            part
            for part in filter(block.holds, block.outputs.values())
            if any(part.size == end.size and self._leads_to(block, part, end) for end in targets)
        }


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) or not has_forward(module)


def _build_of(module: nn.Module) -> Any:
    """A module's class and the shapes of its weights, which are equal for modules built alike."""
    return type(module), tuple(weight.shape for weight in weights_under(module))
