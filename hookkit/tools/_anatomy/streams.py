"""Whether a call adds to a residual stream.

given ---------------- add ---- norm ---- output      the bypass, which has no projection
  |                     |
  norm - linear - linear                              a branch, which `add` merges
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hookkit.tools._anatomy.flow import Flow, FlowCall, Value, before, is_second_layer

_SUMS = {"add", "sub", "addcmul", "lerp", "index_add", "scatter_add"}


class Stream(NamedTuple):
    """A residual stream through one call, which enters it as the argument `given`."""

    given: Value
    path: str
    """The path of the output at which the stream leaves the call."""
    bypass: set[Value]
    merges: list[Value]
    """The sums on the bypass that take in a branch."""


def carries(size: int) -> Callable[[Value], bool]:
    """A test of whether a value can be on the bypass of a stream with `size` elements.

    A slice of the stream can. A statistic of it, such as a norm's variance, is too small. Nor does
    a softmax carry on what was added to its scores.
    """
    return lambda value: (
        value.is_float
        and not (value.is_projection or value.operation == "softmax")
        and 8 * value.size > size
    )


def streams_of(flow: Flow, call: FlowCall) -> list[Stream]:
    """A `Stream` for each output of the call that is an argument plus a branch."""
    found: dict[Value, Stream] = {}
    for given in dict.fromkeys(call.inputs):
        outputs = {
            path: value
            for path, value in call.outputs.items()
            if value.size == given.size and len(value.shape) > 1 and call.holds(value)
        }
        if not outputs:
            continue
        direct = flow.after([given], call.end, _within(call, carries(given.size)))
        computed = flow.after([given], call.end, call.holds)
        branches = flow.after([v for v in computed if v.is_projection and call.holds(v)], call.end)
        for path, output in outputs.items():
            if output in direct and output not in found:
                bypass = before([output], direct.__contains__)
                sums = [v for v in bypass if v.operation in _SUMS and call.holds(v)]
                merges = [v for v in sums if _is_merge(v, bypass, branches)]
                # Some blocks return their branch beside the stream, for the next one to add.
                is_deferred = sums and any(v in branches - direct for v in outputs.values())
                if merges or is_deferred:
                    found[output] = Stream(given, path, bypass, merges)
    return [found[output] for output in dict.fromkeys(call.outputs.values()) if output in found]


def last_stream(call: FlowCall) -> list[Stream]:
    """The stream that leaves a block which has no bypass, from where it began inside."""
    if len({*call.outputs.values()}) != 1:
        return []
    path, output = next(iter(call.outputs.items()))
    bypass = before([output], _within(call, carries(output.size)))
    return [Stream(output, path, bypass, [*_last_sums(call, [output])])]


def restarts_stream(flow: Flow, call: FlowCall) -> bool:
    """Whether a call keeps the stream's shape, and ends by adding to a stream that began inside."""
    shapes = {given.shape for given in call.inputs}
    outputs = [output for output in call.outputs.values() if output.shape in shapes]
    return any(adds_a_branch(flow, merge, call.holds) for merge in _last_sums(call, outputs))


def adds_a_branch(flow: Flow, value: Value, among: Callable[[Value], bool] = bool) -> bool:
    """Whether `value` is the sum of something and of a branch that was computed from that."""
    for parent in filter(among, value.parents if value.operation in _SUMS else ()):
        computed = flow.after([parent], value.number) - {parent}
        projections = [each for each in computed if each.is_projection]
        if not flow.after(projections, value.number).isdisjoint(value.parents):
            return True
    return False


def projects_stream(flow: Flow, call: FlowCall) -> bool:
    """Whether a call ends with `shortcut(x) + branch(x)`, where only the branch has two layers.

    Those have something nonlinear between them, unlike the two of a low-rank adapter.
    """
    for merge in _last_sums(call, call.outputs.values()):
        computed = flow.after(call.inputs, call.end, call.holds)
        projections = {value for value in computed if value.is_projection and call.holds(value)}
        sides = [
            before([each], call.holds) & projections for each in merge.parents if each in computed
        ]
        is_deep = any(is_second_layer(value, side, call.holds) for side in sides for value in side)
        if is_deep and min(map(len, sides)) <= 1:
            return True
    return False


def _last_sums(call: FlowCall, outputs: Iterable[Value]) -> Iterator[Value]:
    """The sums in a call that lead to these outputs with no projection."""
    for output in outputs:
        if call.holds(output) and not output.is_projection:
            bypass = before([output], _within(call, carries(output.size)))
            yield from (value for value in bypass if value.operation in _SUMS)


def _within(call: FlowCall, passes: Callable[[Value], bool]) -> Callable[[Value], bool]:
    return lambda value: call.holds(value) and passes(value)


def _is_merge(value: Value, bypass: set[Value], branches: set[Value]) -> bool:
    return any(
        one in bypass and other in branches and one is not other
        for one in value.parents
        for other in value.parents
    )
