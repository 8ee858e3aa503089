"""The rows of a capture's calls, in batches for training."""

from __future__ import annotations

import math
from collections.abc import Iterator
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
        numbers, generator = torch.arange(count, device="cpu"), self._generator
        if (worker := get_worker_info()) is not None:
            numbers = numbers[worker.id :: worker.num_workers]
            if generator is not None:  # each worker has a copy, which is the same in each epoch
                seed = (generator.initial_seed() + worker.seed) % 2**63
                generator = torch.Generator().manual_seed(seed)
        if self._shuffle:
            numbers = numbers[_permutation(len(numbers), generator)]
        limit = (BUFFER_BYTES if self._is_on_disk else math.inf) if self._shuffle else 0
        waiting: list[list[Tensor]] = []
        rows = held = 0
        first: Leaves = []
        for left, number in zip(reversed(range(len(numbers))), numbers.tolist(), strict=True):
            outline, found = self._read(number, first)
            first = first or [(path, tensor[:0].clone()) for path, tensor in found]
            waiting.append([tensor for _, tensor in found])
            rows, held = rows + len(found[0][1]), held + sum(t.nbytes for _, t in found)
            if left and (held < limit or rows < self._size):
                continue
            columns = [
                torch.cat(each) if len(each) > 1 else each[0] for each in zip(*waiting, strict=True)
            ]
            waiting.clear()
            order = (
                _permutation(rows, generator) if self._shuffle else torch.arange(rows, device="cpu")
            )
            ready = rows // 2 if self._shuffle else rows
            ready = max(ready - ready % self._size, self._size) if left else rows
            for part in torch.split(order[:ready], self._size) if ready else ():
                yield fill(outline, [column[part] for column in columns])
            waiting.append([column[order[ready:]] for column in columns])
            rows, held = rows - ready, sum(tensor.nbytes for tensor in waiting[0])
            del columns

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


def _permutation(count: int, generator: torch.Generator | None) -> Tensor:
    device = "cpu" if generator is None else generator.device
    return torch.randperm(count, generator=generator, device=device).cpu()
