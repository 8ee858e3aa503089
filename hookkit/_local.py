"""`local()`: hooks that serve only the calls made from inside one block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial

from hookkit._torch.checkpoints import (
    Recomputation,
    enclosing_recomputations,
    in_torch_recomputation,
)
from hookkit._torch.engine import backward_pass_id, context_of_backward_pass


class Scope:
    """One `local()` block."""

    def __init__(self) -> None:
        self.is_open = True
        self.at_end: list[Callable[[], None]] = []
        self.backward_pass = backward_pass_id()

    def has_caller(self) -> bool:
        """Whether the call that is running now was made from inside this block."""
        scopes = _entered.get() if backward_pass_id() == self.backward_pass else _in_backward()
        if self not in scopes:
            return False
        # If checkpointing runs this call again, it does so later and perhaps on another thread.
        for region in enclosing_recomputations():
            if isinstance(region, Recomputation):
                region.contexts.setdefault(_recomputed, partial(_set, _recomputed, scopes))
        return True


Scopes = tuple[Scope, ...]

_entered: ContextVar[Scopes] = ContextVar("hookkit.local", default=())
_recomputed: ContextVar[Scopes] = ContextVar("hookkit.local.recomputed", default=())
"""The blocks that were open when the region that is being recomputed first ran."""


def _in_backward() -> Scopes:
    if in_torch_recomputation():
        return _recomputed.get()
    context = context_of_backward_pass()
    return _entered.get() or (() if context is None else context.get(_entered, ()))


@contextmanager
def _set(variable: ContextVar[Scopes], scopes: Scopes) -> Iterator[None]:
    before = variable.get()
    variable.set(scopes)
    try:
        yield
    finally:
        variable.set(before)  # `reset` would fail in a generator that ends in another context


def current_scope() -> Scope | None:
    """The innermost open block. A task may outlive the one that it was started in."""
    for scope in reversed(_entered.get()):
        if scope.is_open:
            return scope
    return None


def local() -> AbstractContextManager[None]:
    """Within a `with` block, new hooks and tools serve only the calls made from inside it.

    That follows `contextvars`: the thread or asyncio task, and `asyncio.to_thread`. It covers those
    calls' backward passes, recomputations and [`DataParallel`][hookkit.DataParallel] replicas. The
    hooks are removed at the end of the block.
    """
    return _block()


@contextmanager
def _block() -> Iterator[None]:
    scope = Scope()
    try:
        with _set(_entered, (*_entered.get(), scope)):
            yield
    finally:
        scope.is_open = False
        while scope.at_end:
            scope.at_end.pop()()
