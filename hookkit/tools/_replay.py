"""Matching each recomputation under activation checkpointing to the call that it repeats."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from hookkit import _torch
from hookkit._types import AnyHook
from hookkit.tools._block import Block, in_backward

T = TypeVar("T")


class Replays(threading.local, Generic[T]):
    """Remembers a tool's calls in each checkpointed region, and hands them out again in order.

    It wraps the function that recomputes the region, so it also works after the block has ended.
    """

    current: dict[str, Iterator[T]] | None = None
    """The calls still to come in the region that this thread is recomputing."""

    def call(self, block: Block[Any], name: str, new: Callable[[str], T]) -> T | None:
        """`new(name)` for a call, and the same again for its recomputation.

        `None` for the recomputation of a call that the tool did not see.
        """
        if self.current is not None:
            call = next(self.current.get(name, iter(())), None)
        else:
            call = None if in_backward() else new(name)
        if call is not None:
            regions = {id(pair[0]): pair for pair in _torch.enclosing_checkpoints(_Replay.__call__)}
            for region, attribute in regions.values():
                if attribute is None:
                    block.on_unknown_function(region)
                else:
                    self._replay_of(block, region, attribute).calls[name].append(call)
        return call

    def _replay_of(self, block: Block[Any], region: Any, attribute: str) -> _Replay:
        outermost = replay = getattr(region, attribute)
        while isinstance(replay, _Replay):  # nested tools each have one
            if replay.owner is self:
                return replay
            replay = replay.recompute
        new = _Replay(self, block, outermost)
        setattr(region, attribute, new)
        return new


class _Replay:
    def __init__(self, owner: Replays[Any], block: Block[Any], recompute: AnyHook) -> None:
        self.owner = owner
        self.block = block
        self.recompute = recompute
        self.calls: dict[str, list[Any]] = defaultdict(list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = self.owner.current
        self.owner.current = {name: iter(calls) for name, calls in self.calls.items()}
        try:
            with self.block.hooks_in_place():
                return self.recompute(*args, **kwargs)
        finally:
            self.owner.current = outer
