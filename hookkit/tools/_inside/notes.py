"""A mapping from tensors that does not keep them alive."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class TensorNotes(Generic[T]):
    """A note for each tensor, by identity.

    The entry of a tensor that was freed is never dropped, so use this only for the length of one
    call.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def __setitem__(self, tensor: Tensor, note: T) -> None:
        self._by_id[id(tensor)] = weakref.ref(tensor), note

    def get(self, value: object) -> T | None:
        entry = self._by_id.get(id(value))
        # A new tensor may have taken the id of one that has been freed.
        return entry[1] if entry is not None and entry[0]() is value else None

    def copy(self, old: object, new: Tensor) -> None:
        """Give `new` the note that `old` has, if it has one."""
        if (note := self.get(old)) is not None:
            self[new] = note

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def any_alive(self) -> bool:
        return any(reference() is not None for reference, _ in self._by_id.values())
