"""Telling a writer when each call of the model begins and ends, so that it can be resumed."""

from __future__ import annotations

from typing import Any

from torch import nn

from hookkit._calls.block import ModelBlock, in_backward
from hookkit._calls.traced import Channel
from hookkit.tools._storage.writer import Writer


class Passes(ModelBlock[int]):
    def __init__(self, model: nn.Module, writer: Writer) -> None:
        super().__init__(model)
        self._writer = writer

    def begin(self, name: str) -> int | None:
        return None if in_backward() else self._writer.begin_pass()

    def on_output(self, name: str, call: int, output: Any) -> None:
        self._writer.end_pass(call, has_failed=False)

    def on_failure(self, name: str, call: int) -> None:
        self._writer.end_pass(call, has_failed=True)

    def trace_output(self, channel: Channel, output: Any) -> None:
        channel.report_output(None)
