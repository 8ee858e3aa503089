"""Finding a model's blocks, attentions, MLPs and residual stream from what it computes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from hookkit._errors import SelectionError
from hookkit._register import check_module
from hookkit._stored import stored
from hookkit._text import Rows
from hookkit._torch import dynamo
from hookkit.tools._anatomy.flow import FlowCall, Recorder
from hookkit.tools._anatomy.mlps import mlp_of
from hookkit.tools._anatomy.stacks import StackFinder
from hookkit.tools._runtime.block import Block

_LEFT_OUT = {"attention": "(none found)", "mlp": "(none found)", "stream": "(not one tensor)"}


@stored
class BlockRow(NamedTuple):
    """One block. A part is `None` or empty where it could not be told for certain."""

    stack: int
    block: str
    attention: tuple[str, ...]
    mlp: str | None
    stream: str | None


class Anatomy(Rows[BlockRow]):
    """What [`anatomy`][hookkit.anatomy] found: a table with a row for each block.

    Attributes:
        blocks: The names of the repeated residual blocks, in running order.
        stacks: The same, as a list for each stack: an encoder, a decoder, a vision tower.
        attentions: The modules in them that have `attention.*` paths.
        mlps: For each block whose MLP is one module, that module.
        stream: For each block, the path of the residual stream as it leaves. The tools take it
            as `at=`.
    """

    _columns = BlockRow._fields

    def __init__(self, rows: list[BlockRow]) -> None:
        super().__init__(rows)
        self.blocks: list[str] = [row.block for row in rows]
        self.stacks: list[list[str]] = [
            [row.block for row in rows if row.stack == number]
            for number in dict.fromkeys(row.stack for row in rows)
        ]
        self.attentions: list[str] = [*dict.fromkeys(n for row in rows for n in row.attention)]
        self.mlps: list[str] = [*dict.fromkeys(row.mlp for row in rows if row.mlp is not None)]
        self.stream: dict[str, str] = {row.block: row.stream for row in rows if row.stream}

    def _cell(self, column: str, value: Any) -> str:
        if column in _LEFT_OUT and not value:
            return _LEFT_OUT[column]
        return ", ".join(value) if column == "attention" else str(value)


def anatomy(model: nn.Module, /, *args: Any, **kwargs: Any) -> Anatomy:
    """Call a model once, without a graph, and find its parts from what it computes.

    No name of a class or an attribute is read, and no activation is kept. What cannot be told for
    certain is left out, and the table says so.

    Args:
        model: Any module.
        *args: Its arguments. A small input does as well as a large one.
        **kwargs: Its keyword arguments.

    Raises:
        SelectionError: The model has no repeated residual blocks.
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
        for block, stream in zip(stack, finder.stream_paths(stack), strict=True):
            if block.name not in rows:  # a block with shared weights runs several times
                mlp = mlp_of(flow, block, finder.streams(block))
                parts = _attentions_in(block), None if mlp is None else mlp.name, stream
                rows[block.name] = BlockRow(number, block.name, *parts)
    if not rows:
        raise SelectionError(
            f"anatomy: this call of {type(model).__name__} has no repeated residual blocks: "
            "modules that run one after another, each adding to its input something that it "
            "computes from it. If the model does the adding itself, hookkit.list_paths shows "
            "those sums."
        )
    return Anatomy([*rows.values()])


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
