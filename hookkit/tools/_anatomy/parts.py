"""Finding a model's blocks, attentions, MLPs and residual stream from what it computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hookkit._errors import SelectionError
from hookkit._register import check_module
from hookkit._text import Rows, module_label, printable
from hookkit._torch import dynamo
from hookkit.tools._anatomy.flow import Flow, FlowCall, Recorder
from hookkit.tools._anatomy.mlps import mlp_of
from hookkit.tools._anatomy.stacks import StackFinder
from hookkit.tools._anatomy.streams import adds_a_branch, last_stream
from hookkit.tools._runtime.block import Block

_LEFT_OUT = {"attention": "(none found)", "mlp": "(none found)", "stream": "(not one tensor)"}


class BlockRow(NamedTuple):
    """One block. A part is `None` or empty where it could not be told for certain.

    `mlp` and `stream` are lists where the block has several.
    """

    stack: int
    block: str
    attention: tuple[str, ...]
    mlp: str | list[str] | None
    stream: str | list[str] | None


class Anatomy(Rows[BlockRow]):
    """What [`anatomy`][hookkit.anatomy] found: a table with a row for each block.

    Attributes:
        blocks: The names of the repeated residual blocks, in running order.
        stacks: The same, as a list for each stack: an encoder, a decoder, a vision tower.
        attentions: The modules in them that have `attention.*` paths. With no blocks, all such.
        mlps: The blocks' MLPs, where one is a module.
        stream: For each block, the path of the residual stream as it leaves, or a list of both
            paths if it carries two. The tools take it as `at=`.
    """

    _columns = BlockRow._fields

    def __init__(self, rows: list[BlockRow], attentions: Iterable[str] = ()) -> None:
        super().__init__(rows)
        self.blocks: list[str] = [row.block for row in rows]
        self.stacks: list[list[str]] = [
            [row.block for row in rows if row.stack == number]
            for number in dict.fromkeys(row.stack for row in rows)
        ]
        attentions = [*attentions, *(name for row in rows for name in row.attention)]
        mlps = [[row.mlp] if isinstance(row.mlp, str) else row.mlp or [] for row in rows]
        self.attentions: list[str] = [*dict.fromkeys(attentions)]
        self.mlps: list[str] = [*dict.fromkeys(name for names in mlps for name in names)]
        self.stream: dict[str, Any] = {row.block: row.stream for row in rows if row.stream}

    def _cells(self) -> Iterator[list[str]]:
        yield from super()._cells()
        for name in [] if self.blocks else self.attentions:
            yield ["-", "(none found)", printable(module_label(name)), "-", "-"]

    def _cell(self, column: str, value: Any) -> str:
        if column in _LEFT_OUT and not value:
            return _LEFT_OUT[column]
        return ", ".join(value) if isinstance(value, tuple | list) else str(value)


def anatomy(model: nn.Module, /, *args: Any, **kwargs: Any) -> Anatomy:
    """Call a model once, without a graph, and find its parts from what it computes.

    No name of a class or an attribute is read, and no activation is kept. What cannot be told for
    certain is left out, and the table says so.

    Args:
        model: Any module.
        *args: Its arguments. A small input does as well as a large one.
        **kwargs: Its keyword arguments.

    Raises:
        SelectionError: The model has no residual stream and no attention.
    """
    check_module(model)
    modules = dict(model.named_modules())
    recorder = Recorder(model)
    with Block(recorder, is_quiet=True), dynamo.without_compiling(), torch.no_grad():
        model(*args, **kwargs)
    flow = recorder.flow
    finder = StackFinder(flow, modules)
    rows: dict[str, BlockRow] = {}
    for stack in finder.stacks():
        number = len({row.stack for row in rows.values()})
        for block, paths in zip(stack, finder.stream_paths(stack), strict=True):
            if block.name not in rows:  # a block with shared weights runs several times
                mlps = _mlps_in(flow, finder, block, paths)
                parts = _attentions_in(block), _one_or_all(mlps), _one_or_all(paths)
                rows[block.name] = BlockRow(number, block.name, *parts)
    if rows:
        return Anatomy([*rows.values()])
    attentions = [name for call in flow.calls for name in _attentions_in(call)]
    if not attentions and not any(adds_a_branch(flow, value) for value in flow.values):
        raise SelectionError(
            f"anatomy: this call of {type(model).__name__} has no repeated residual blocks and no "
            "attention: nothing in it adds to a value what it has computed from that. "
            "hookkit.list_paths shows what it does have."
        )
    return Anatomy([], attentions)


def _one_or_all(names: list[str]) -> str | list[str] | None:
    return names[0] if len(names) == 1 else names or None


def _mlps_in(flow: Flow, finder: StackFinder, block: FlowCall, paths: list[str]) -> list[str]:
    """The MLP of each stream, or else those of the transformer layers that the block wraps."""
    streams = finder.streams(block) or last_stream(block)
    apart = [[each] for each in streams if each.path in paths] if len(paths) > 1 else [streams]
    found = [mlp_of(flow, block, each) for each in apart]
    if not any(found):
        inner = [each for stack in finder.stacks_in(block) for each in stack]
        found = [mlp_of(flow, each, finder.streams(each)) for each in inner if _attentions_in(each)]
    return [
        *dict.fromkeys(call.name for call in sorted(filter(None, found), key=lambda c: c.start))
    ]


def _attentions_in(block: FlowCall) -> tuple[str, ...]:
    """The names of the modules in a block that attend.

    An attention in a child with no weights has paths in the parent too. Only the child is named.
    """
    calls = [call for call in block.with_descendants() if call.attends]
    own = [
        call
        for call in calls
        if not any(each.attends and not [*each.module.parameters()] for each in call.children)
    ]
    return tuple(dict.fromkeys(call.name for call in own))
