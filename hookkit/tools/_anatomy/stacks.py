"""Which calls are a model's blocks: the outermost that repeat and add to a residual stream.

A whole encoder adds to a stream too, and so may each half of a block:

    encoder                 has no peer, and all of its merges are in its layers
        layers.0            a block
            attention       adds to the stream, but lies inside a block
            feed_forward
        layers.1            a block

So the search goes from the model inwards, and stops at the first calls that have peers and do more
than hold blocks.
"""

from __future__ import annotations

from collections import Counter
from functools import cache
from itertools import takewhile
from typing import Any

from torch import nn

from hookkit._torch.tables import children_of, has_forward, weights_under
from hookkit.tools._anatomy.flow import Flow, FlowCall, Value
from hookkit.tools._anatomy.streams import Stream, carries, restarts_stream, streams_of

Stack = list[FlowCall]


class StackFinder:
    """Finds the stacks of blocks in a `Flow`. `modules` has the model's modules by name."""

    def __init__(self, flow: Flow, modules: dict[str, nn.Module]) -> None:
        self._flow, self._modules = flow, modules
        self._streams: dict[FlowCall, list[Stream]] = {}
        self._stacks_in = cache(self._search)

    def streams(self, call: FlowCall) -> list[Stream]:
        if call not in self._streams:
            self._streams[call] = streams_of(self._flow, call)
        return self._streams[call]

    def stacks(self) -> list[Stack]:
        """All stacks in running order. Stages that follow each other are joined into one stack."""
        stages = [stack for call in self._flow.calls for stack in self._stacks_in(call)]
        found: list[Stack] = []
        for stack in sorted(stages + self._lone_blocks(stages), key=lambda each: each[0].start):
            if found and self._is_next_stage(found[-1][-1], stack[0]):
                found[-1] = found[-1] + stack
            else:
                found.append(stack)
        return found

    def _lone_blocks(self, stages: list[Stack]) -> list[Stack]:
        """Blocks that are alone in their stage, and have the class of a block in `stages`.

        Such a block may change the stream's shape, and then only its class shows what it is.
        """
        blocks = [block for stack in stages for block in stack]
        kinds = {type(block.module) for block in blocks} - {nn.Sequential}
        return [
            [call]
            for outermost in self._flow.calls
            for call in outermost.with_descendants()
            if type(call.module) in kinds
            and self._is_only_one(call)
            and not any(each.start < call.end and call.start < each.end for each in blocks)
        ]

    def _is_only_one(self, call: FlowCall) -> bool:
        """Whether the module is the only child of a container."""
        container = self._container_of(call)
        return container is not None and len(children_of(container)) == 1

    def _search(self, parent: FlowCall) -> list[Stack]:
        """The stacks among the children of `parent`, and inside the children that are no blocks."""
        stacks = [run for run in self._runs(self._candidates(parent)) if self._is_repeated(run)]
        blocks = {call for stack in stacks for call in stack}
        for child in parent.children:
            stacks += [] if child in blocks else self._stacks_in(child)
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
                and not self._stacks_in(call)
                and restarts_stream(self._flow, call)
            )

        return [child for child in parent.children if child in chosen or is_peer(child)]

    def _holds_blocks(self, call: FlowCall, is_alone: bool) -> bool:
        """Whether a call that adds to a stream is a stage or an encoder, and so no block itself.

        Either has all its merges in residual children. But a block's children, such as an attention
        and an MLP, are built differently from each other, and a stage's are alike. `is_alone` says
        that no sibling of the call adds to a stream.
        """
        inner = [block for stack in self._stacks_in(call) for block in stack]
        merges = [merge for stream in self.streams(call) for merge in stream.merges]
        if not inner or not all(any(block.holds(merge) for block in inner) for merge in merges):
            return False
        if any(len(stream.merges) > 1 for block in inner for stream in self.streams(block)):
            return True  # that one has two halves itself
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
            return bool(self._passed_on(earlier, later))
        return self._feeds(earlier, later)

    def _feeds(self, earlier: FlowCall, later: FlowCall) -> bool:
        """Whether the input of `later` was computed from an output of `earlier`, in any way."""
        reached = self._flow.after(earlier.outputs.values(), later.start)
        given = [stream.given for stream in self.streams(later)] or later.inputs
        return not reached.isdisjoint(given)

    def _passed_on(self, earlier: FlowCall, later: FlowCall) -> list[Stream]:
        """The streams of one call that reach the next with no weights in between."""
        return [
            stream
            for stream in self.streams(earlier)
            if any(
                self._leads_to(earlier, earlier.outputs[stream.path], other.given)
                for other in self.streams(later)
            )
        ]

    def _leads_to(self, call: FlowCall, output: Value, target: Value) -> bool:
        """Whether what a call returns goes on to a later value, with no weights in between."""
        fits = carries(target.size)
        reached = self._flow.after(
            [output], target.number + 1, lambda value: not call.holds(value) and fits(value)
        )
        return target in reached

    def _is_repeated(self, run: Stack) -> bool:
        """Whether a run is a stack. A single layer counts, if it is alone in a container."""
        return any(map(self.streams, run)) and (len(run) > 1 or self._is_only_one(run[0]))

    def _is_next_stage(self, earlier: FlowCall, later: FlowCall) -> bool:
        """Whether the stack that begins with `later` continues the one that ends with `earlier`."""
        pairs = zip(earlier.name.split("."), later.name.split("."), strict=False)
        shared = ".".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        are_listed = _is_container(self._modules[shared])
        if type(earlier.module) is not type(later.module):
            return are_listed and bool(self._passed_on(earlier, later))
        return (are_listed or not self.streams(later)) and self._feeds(earlier, later)

    def _container_of(self, call: FlowCall) -> nn.Module | None:
        """The `Sequential`, `ModuleList` or the like that holds the call's module, if one does."""
        parent = self._modules[call.name.rpartition(".")[0]]
        return parent if call.name and _is_container(parent) else None

    def stream_paths(self, stack: Stack) -> list[str | None]:
        """For each block, the path of the one tensor that is the stream as it leaves."""
        paths: list[str | None] = []
        for at, block in enumerate(stack):
            found = [stream.path for stream in self.streams(block)]
            later = stack[at + 1] if at + 1 < len(stack) else None
            if later is not None and self.streams(later):
                if len(found) > 1:
                    found = [stream.path for stream in self._passed_on(block, later)]
                found = found if self._parts_passed_on(block, later) <= 1 else []
            elif at and type(stack[at - 1].module) is type(block.module):
                found = [path for path in found if path == paths[-1]]
            if not self.streams(block) and len({*block.outputs.values()}) == 1:
                found = [next(iter(block.outputs))]
            paths.append(found[0] if len(found) == 1 else None)
        return paths

    def _parts_passed_on(self, block: FlowCall, later: FlowCall) -> int:
        """How many outputs of `block` join the stream in `later`: two for `(hidden, residual)`."""
        targets = [later.outputs[stream.path] for stream in self.streams(later)]
        return sum(
            any(
                part.size == target.size and self._leads_to(block, part, target)
                for target in targets
            )
            for part in {*block.outputs.values()}
            if block.holds(part)
        )


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) or not has_forward(module)


def _build_of(module: nn.Module) -> Any:
    """A module's class and the shapes of its weights, which are equal for modules built alike."""
    return type(module), tuple(weight.shape for weight in weights_under(module))
