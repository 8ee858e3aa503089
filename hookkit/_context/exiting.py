"""Ending a `with` block, wherever Ctrl-C strikes."""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from hookkit._torch.dynamo import always_eager


class SureExit:
    """A base for context managers whose `end` must run, wherever Ctrl-C strikes.

    Python can deliver a signal as `__exit__` begins, before any `try` in it. But `with` looks
    `__exit__` up before it enters, and lets go of it when it is done. So that lookup gives a new
    object, and if that is freed while the block is still open, the block is ended then.
    """

    is_entered = False
    _guard: object = None

    def end(self, error: BaseException | None) -> None:
        """Undo all that entering did. If it is interrupted, it is called again."""
        raise NotImplementedError

    def after_end(self, error: BaseException | None) -> bool:
        """Warn or raise, now that nothing is half removed. `True` swallows the error."""
        raise NotImplementedError

    @always_eager
    def _exit(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        self.end(error)
        self._guard = None
        return self.after_end(error)

    if TYPE_CHECKING:
        __exit__ = _exit
    else:

        class _Exit:
            def __get__(self, block, owner):
                if block is None:
                    return owner._exit
                method = partial(block._exit)
                if not block.is_entered:
                    block._guard = weakref.ref(method, lambda _: block._after_interrupt())
                return method

        __exit__ = _Exit()

    def _after_interrupt(self) -> None:
        """End a block whose `with` statement is over though its `__exit__` never got through."""
        self._guard = None
        self.end(KeyboardInterrupt())
