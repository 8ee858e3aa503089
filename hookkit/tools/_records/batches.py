"""The rows of a capture's calls, in batches for training."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from hookkit._errors import HookError, UsageError
from hookkit._stored import stored
from hookkit._tree.walk import Leaves, Outline, fill, outline_of

BUFFER_BYTES = 64 * 2**20
"""How much is read from disk before it is shuffled. Half of it stays, to mix with what follows."""


@stored
class Batches(IterableDataset[Any]):
    """What `Capture.batches` gives. `calls` has each name's values, which may be read on demand.

    The tensors of one call, under all names, are its columns. They have the same number of rows.
    """

    def __init__(
        self,
        calls: dict[str, list[Any]],
        size: int,
        shuffle: bool,
        generator: torch.Generator | None,
        is_on_disk: bool,
        as_dicts: bool,
    ) -> None:
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise UsageError(f"size must be a whole number from 1 up, but got {size!r}.")
        counts = {name: len(values) for name, values in calls.items()}
        if len({*counts.values()}) != 1:
            raise UsageError(
                f"batches needs one or more modules with as many calls each, but got {counts}."
            )
        self._calls, self._size, self._as_dicts = calls, int(size), as_dicts
        self._shuffle, self._generator, self._is_on_disk = shuffle, generator, is_on_disk
        self._begun: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or self._epoch()

    def __next__(self) -> Any:
        """One batch, for a look. A loop then goes on after it."""
        self._begun = self._begun or self._epoch()
        return next(self._begun)

    def _epoch(self) -> Iterator[Any]:
        count = len(next(iter(self._calls.values())))
        numbers, generator = _in_order(count), self._generator
        if (worker := get_worker_info()) is not None:
            numbers = numbers[worker.id :: worker.num_workers]
            if generator is not None:  # each worker has a copy, which is the same in each epoch
                seed = (generator.initial_seed() + worker.seed) % 2**63
                generator = torch.Generator().manual_seed(seed)
        order = partial(_permutation, generator=generator) if self._shuffle else _in_order
        numbers = numbers[order(len(numbers))]
        buffer, first = None, Leaves()
        for number in numbers.tolist():
            outline, found = self._read(number, first)
            if buffer is None:
                first = [(path, tensor[:0].clone()) for path, tensor in found]
                buffer = _Buffer([t for _, t in first], self._capacity(first), order, self._size)
            yield from map(partial(fill, outline), buffer.add([t.detach() for _, t in found]))
        if buffer is not None:
            yield from map(partial(fill, outline), buffer.rest())

    def _capacity(self, columns: Leaves) -> float:
        """How many rows wait before any is handed out."""
        if not (self._shuffle and self._is_on_disk):
            return math.inf if self._shuffle else self._size
        row_bytes = sum(math.prod(t.shape[1:]) * t.element_size() for _, t in columns)
        return max(self._size, BUFFER_BYTES // max(row_bytes, 1))

    def _read(self, number: int, first: Leaves) -> tuple[Outline, Leaves]:
        """The structure and the columns of one call, which must be like those of the `first`."""
        values = {name: calls[number] for name, calls in self._calls.items()}
        found: Leaves = []
        name = next(iter(values))
        outline = (
            outline_of(values, "", found)
            if self._as_dicts
            else outline_of(values[name], name, found)
        )
        shapes = {path: tuple(tensor.shape) for path, tensor in found}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise HookError(
                f"batches: call {number} has the shapes {shapes}, whose rows do not line up. It "
                "needs tensors with the same first size, as index=hookkit.tokens[:] gives."
            )
        kinds = [[(p, t.dtype, tuple(t.shape[1:])) for p, t in each] for each in (found, first)]
        if first and kinds[0] != kinds[1]:
            raise HookError(
                f"batches: the rows of call {number} are {kinds[0]}, and those of another are "
                f"{kinds[1]}. For a row for each token, capture with index=hookkit.tokens[:]."
            )
        return outline, found


class _Buffer:
    """Rows that wait to be handed out. New rows take the places of those that have gone.

    A new tensor for each refill would cost more in page faults than the reading does.
    """

    def __init__(
        self, columns: list[Tensor], capacity: float, order: Callable[[int], Tensor], size: int
    ) -> None:
        self._columns, self._capacity, self._order, self._size = columns, capacity, order, size
        self._free = _in_order(0)

    def add(self, columns: list[Tensor]) -> Iterator[list[Tensor]]:
        """Take in some rows. Whenever the buffer is full, give half of it in whole batches."""
        while len(columns[0]):
            if not len(self._free):
                self._grow(len(columns[0]))
            places, self._free = self._free[: len(columns[0])], self._free[len(columns[0]) :]
            for own, new in zip(self._columns, columns, strict=True):
                own.index_copy_(0, places.to(own.device), new[: len(places)].to(own.device))
            columns = [new[len(places) :] for new in columns]
            if not len(self._free) and (held := len(self._columns[0])) == self._capacity:
                self._free = self._order(held)[: max(held // 2 // self._size, 1) * self._size]
                yield from self._batches(self._free)

    def _grow(self, needed: int) -> None:
        held = len(self._columns[0])
        rows = int(min(self._capacity, 4 * held + needed))
        for at, own in enumerate(self._columns):
            self._columns[at] = own.new_empty((rows, *own.shape[1:]))
            self._columns[at][:held] = own
        self._free = _in_order(rows)[held:]

    def rest(self) -> Iterator[list[Tensor]]:
        places = _in_order(len(self._columns[0]))
        places = places[~torch.isin(places, self._free)]
        return self._batches(places[self._order(len(places))])

    def _batches(self, places: Tensor) -> Iterator[list[Tensor]]:
        for start in range(0, len(places), self._size):
            part = places[start : start + self._size]
            yield [own.index_select(0, part.to(own.device)) for own in self._columns]


def _in_order(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _permutation(count: int, generator: torch.Generator | None) -> Tensor:
    device = "cpu" if generator is None else generator.device
    return torch.randperm(count, generator=generator, device=device).cpu()
