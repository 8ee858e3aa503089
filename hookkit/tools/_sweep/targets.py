"""Where a sweep's cells are in the value that it edits, and what `index=` leaves of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hookkit.tools._patch.edit import Edit
from hookkit.tools._runtime.indexing import Index
from hookkit.tools._runtime.tokens import Positions

Cell = tuple[int, ...]


@dataclass
class Target:
    """The value that is edited in one module, as a run without an edit has it."""

    calls_before: int
    """How many calls of modules had ended when the target was first reached."""
    sizes: tuple[int, ...]
    dims: tuple[int, ...]
    changes: Tensor
    """By cell, whether the edit may change anything."""
    first_value: Any = None
    shapes: list[dict[str, torch.Size]] = field(default_factory=list)
    """For each call of the module, the shape of each tensor in the value."""
    positions: list[Positions | None] = field(default_factory=list)
    """For each call of the module, the positions of its tokens, which each share has too."""
    strength: Tensor | None = None
    """For an estimate, a zero for each cell and example. Its gradient is the effect."""

    def cells(self) -> Iterator[Cell]:
        return itertools.product(*map(range, self.sizes))

    def index_of(self, cell: Cell) -> Index | None:
        """The index that picks a cell: `[:, 3, ...]` for the cell `(3,)` and `dims=(1,)`."""
        if not self.dims:
            return None
        at = dict(zip(self.dims, cell, strict=True))
        front = [at.get(dim, slice(None)) for dim in range(max(*at, -1) + 1)]
        back = [at.get(dim, slice(None)) for dim in range(min(*at, 0), 0)]
        return (*front, ..., *back)


def coordinates(shape: Sequence[int], dims: Sequence[int]) -> list[Tensor]:
    """For each of `dims`, the numbers 0, 1, 2... along it, which broadcast to `shape`."""
    ones = [1] * (len(shape) - 1)
    return [torch.arange(shape[d], device="cpu").view(-1, *ones).movedim(0, d) for d in dims]


class PartEdit(Edit):
    """An edit of what the user's index picks from one cell.

    An index may drop or merge the swept dimensions, so it is applied to their coordinates as it is
    to the value. Say that `tokens[-1]` picks three rows, at the positions `[4, 2, 4]`. In a sweep
    over positions, cell 4 then has rows 0 and 2 of that part, and cell 3 has none.
    """

    _within: Index = ()

    def _coordinates(self, shape: torch.Size, dims: Sequence[int]) -> list[Tensor]:
        """Those of the part's elements, with a size of 1 wherever they do not vary."""
        found = []
        for whole in coordinates(shape, dims):
            part = super().part_of(whole.expand(shape))
            for dim in range(part.dim() if part.numel() else 0):
                if torch.equal(part, (first := part.narrow(dim, 0, 1)).expand_as(part)):
                    part = first
            found.append(part)
        return found

    def cells_with_a_part(self, tensor: Tensor, target: Target) -> Tensor:
        has_part = torch.zeros_like(target.changes)
        if super().part_of(tensor).numel():
            has_part[tuple(self._coordinates(tensor.shape, target.dims))] = True
        return has_part

    def choose(self, tensor: Tensor, target: Target, cell: Cell) -> bool:
        """Edit only this cell's elements from now on, and say whether it has any."""
        if not cell:
            return super().part_of(tensor).numel() > 0
        each = zip(self._coordinates(tensor.shape, target.dims), cell, strict=True)
        is_own = reduce(torch.logical_and, (coordinate == at for coordinate, at in each))
        if not is_own.any():
            return False
        within: list[Any] = []
        for size, found in zip(is_own.shape, is_own.nonzero().T, strict=True):
            # One index drops its dimension, as in a loop over heads. Tokens keep their rows.
            drops = bool((found == found[0]).all()) and not (self.tokens and not within)
            within.append(slice(None) if size == 1 else int(found[0]) if drops else found)
        self._within = tuple(within)
        return True

    def part_of(self, tensor: Tensor, whose: str = "the") -> Tensor:
        return super().part_of(tensor, whose)[self._within]

    def put(self, whole: Tensor, part: Any) -> None:
        picked = super().part_of(whole).clone()
        picked[self._within] = part
        super().put(whole, picked)
