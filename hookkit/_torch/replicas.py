"""The threads in which torch's `parallel_apply` runs the replicas of a model.

They are plain threads, which inherit no context variable and are told nothing of their caller. See
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/parallel_apply.py
"""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any, NamedTuple

from torch.nn.parallel import parallel_apply

from hookkit._torch import frames


class Batch:
    """One call of `parallel_apply`, which all of its threads share."""

    def __init__(self, size: int, caller: int) -> None:
        self.size = size
        self.caller = caller
        """The id of the thread that waits for the replicas."""
        self.notes: dict[object, Any] = {}


class Replica(NamedTuple):
    """One thread's part in a `Batch`: which piece of the batch it has, counted from 0."""

    position: int
    batch: Batch


_batches: weakref.WeakKeyDictionary[threading.Thread, Batch] = weakref.WeakKeyDictionary()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.replica = _replica_of_this_thread()


def _replica_of_this_thread() -> Replica | None:
    """This thread's place among the replicas, read from the frame of the waiting caller."""
    this = threading.current_thread()
    if (
        getattr(getattr(this, "_target", None), "__globals__", None)
        is not parallel_apply.__globals__
    ):
        return None
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]  # this very frame, which must not end up in its own locals
    for caller, top in stacks.items():
        for frame in frames(top):
            if frame.f_code is parallel_apply.__code__:
                threads = frame.f_locals.get("threads", ())
                if this in threads:
                    batch = _batches.setdefault(threads[0], Batch(len(threads), caller))
                    return Replica(threads.index(this), batch)
    return None


this_thread = _ThisThread()
