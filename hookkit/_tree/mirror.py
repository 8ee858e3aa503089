"""Carrying what `forward` does to a rebuilt argument back to the caller's own object."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hookkit._tree import state


class Mirror:
    """Pairs a caller's argument with the copy that `forward` gets, container by container.

    hookkit hands `forward` a rebuilt container when it must swap a tensor in it. If `forward` then
    appends to that, the caller has to see it, which `write_back` sees to. Swapping the tensor in
    the caller's own container would show one thread's tensors to another.
    """

    def __init__(self, original: object, copy: object) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._containers: list[tuple[Any, Any, state.Pairs, state.Pairs]] = []
        self._pair(original, copy)

    def _pair(self, original: object, copy: object) -> None:
        if original is copy or id(copy) in self._originals:
            return
        self._originals[id(copy)] = original, copy
        if isinstance(copy, Tensor):
            return
        items, attributes = state.items_of(copy), state.attributes_of(copy)
        self._containers.append((original, copy, items, attributes))
        for read, copied in (state.items_of, items), (state.attributes_of, attributes):
            before = dict(read(original))
            for key, part in copied:
                if key in before:
                    self._pair(before[key], part)

    def write_back(self) -> None:
        """Repeat each change to a copy on its original."""
        for original, copy, items, attributes in self._containers:
            new_items, new_attributes = state.items_of(copy), state.attributes_of(copy)
            if not (_same(items, new_items) and _same(attributes, new_attributes)):
                state.overwrite(original, self._restore(new_items), self._restore(new_attributes))

    def _restore(self, pairs: state.Pairs) -> state.Pairs:
        return [(key, self._original(value)) for key, value in pairs]

    def _original(self, value: Any) -> Any:
        known = self._originals.get(id(value))
        return value if known is None else known[0]


def _same(before: state.Pairs, after: state.Pairs) -> bool:
    return len(before) == len(after) and all(
        old[0] == new[0] and old[1] is new[1] for old, new in zip(before, after, strict=True)
    )
