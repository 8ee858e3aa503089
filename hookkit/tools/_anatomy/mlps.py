"""Which module in a block is its MLP.

It is a branch of the stream that has two layers of weights with something nonlinear between them,
and that treats each position on its own.
"""

from __future__ import annotations

import math
import re

from hookkit.tools._anatomy.flow import Flow, FlowCall, Value, before, is_second_layer
from hookkit.tools._anatomy.streams import Stream

_ACROSS_POSITIONS = re.compile(
    r".*(attention|pool|fft|cum|scan|lstm|gru|rnn|grid_sample|fold|interpolate).*|roll|flip|pad"
)
_TURNS = "permute", "transpose", "movedim"


def mlp_of(flow: Flow, block: FlowCall, streams: list[Stream]) -> FlowCall | None:
    """The call that is a block's MLP, or `None` unless it has just one, in one module."""
    bypass = {value for stream in streams for value in stream.bypass}
    if not bypass:
        return None
    inside = flow.inside(block)
    from_stream = flow.after(bypass, block.end, lambda v: block.holds(v) and v.is_float)
    positions = streams[0].given.shape[:-1]
    mixing = {
        value
        for value in inside
        if value in from_stream and _mixes(flow, value, from_stream, positions, block.end)
    }

    def in_branch(value: Value) -> bool:
        return block.holds(value) and value not in bypass

    mixed = flow.after(mixing - bypass, block.end, in_branch) | before(mixing - bypass, in_branch)
    # The projections of the branches that mix nothing. A norm may serve both kinds of branch.
    own = [v for v in inside if v.is_projection and v in from_stream and v not in mixed]
    layered = [value for value in own if is_second_layer(value, {*own}, in_branch)]
    if not layered:
        return None

    calls = [call for call in block.with_descendants()[1:] if all(map(call.holds, layered))]
    pure = [c for c in calls if not any(v in mixed for v in flow.inside(c) if v.is_projection)]
    if not pure:
        return None
    # The outermost has the router and any shared expert. Within it, a wrapper that only adds a norm
    # or the residual is left off.
    widest = [value for value in own if pure[0].holds(value)]
    call = [each for each in pure if all(map(each.holds, widest))][-1]
    needed = before(layered, in_branch)
    is_whole = all(call.holds(value) for value in own if value in needed)
    merges = [merge for stream in streams for merge in stream.merges if call.holds(merge)]
    return call if is_whole and len(merges) <= 1 else None


def _mixes(
    flow: Flow, value: Value, from_stream: set[Value], positions: tuple[int, ...], end: int
) -> bool:
    """Whether an operation may move information from one position to another."""
    given = [parent for parent in value.parents if parent in from_stream]
    if value.operation.startswith("conv"):
        return any(math.prod(each.shape[2:]) > 1 for each in value.parents if each.is_weight)
    if _ACROSS_POSITIONS.fullmatch(value.operation):
        return True
    if value.is_product:
        return not value.is_projection
    # The positions are sliced, or trade places with the features. Flattening them is harmless.
    had_them = any(each.shape[: len(positions)] == positions for each in given)

    def lacks_them(each: Value) -> bool:
        return (
            each.shape[: len(positions)] != positions and math.prod(positions) not in each.shape[:1]
        )

    if had_them and lacks_them(value) and value.operation in _TURNS:
        # So is a turn that is undone before any weights, as around a norm of an image's channels.
        turned = flow.after([value], end, lambda each: each.is_product or lacks_them(each))
        return any(each.is_product for each in turned)
    return had_them and lacks_them(value) and value.operation != "stack"
