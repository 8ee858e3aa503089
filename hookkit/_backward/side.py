"""The leaves of a call's arguments, or of its output, without their tensors."""

from __future__ import annotations

from torch import Tensor

from hookkit._tree.walk import Leaves, Outline


class Side:
    """A tensor's *slot* is the number of the first leaf that holds it."""

    __slots__ = ("_by_slot", "outlines", "paths", "slots")

    def __init__(self, outlines: tuple[Outline, ...], leaves: Leaves) -> None:
        self.outlines = outlines
        self.paths: list[str] = []
        self.slots: list[int] = []
        self._by_slot: dict[int, list[str]] = {}
        first: dict[int, int] = {}
        for number, (path, tensor) in enumerate(leaves):
            self.paths.append(path)
            self.slots.append(first.setdefault(id(tensor), number))

    def paths_by_slot(self) -> dict[int, list[str]]:
        if not self._by_slot:
            by_slot: dict[int, list[str]] = {}
            for path, slot in zip(self.paths, self.slots, strict=True):
                by_slot.setdefault(slot, []).append(path)
            self._by_slot = by_slot
        return self._by_slot

    def spread(self, by_slot: dict[int, Tensor]) -> list[Tensor | None]:
        """The gradient of each leaf."""
        return [*map(by_slot.get, self.slots)]
