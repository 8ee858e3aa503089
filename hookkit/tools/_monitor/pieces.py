"""Which part of a whole tensor this process holds, and joining the figures of all the parts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hookkit.tools._numbers.moments import Total
from hookkit.tools._numbers.plain import splits


class Piece(NamedTuple):
    """A plain tensor has none: it is taken for this process's own samples."""

    whole: Hashable
    """Equal on all the processes that share the tensor."""
    shard: Hashable
    """Equal on those that hold the same numbers, of which only one may count."""
    along: tuple[int, ...]
    """The shard's place along the dimension `by`."""


def piece_of(mesh: Any, placements: Sequence[Any], by: int | None, rank: int) -> Piece:
    places = [*zip(mesh.get_coordinate() or (), placements, strict=False)]
    whole = (*mesh.mesh.flatten().tolist(), *map(str, placements))
    shard = tuple(place for place, each in places if not each.is_replicate())
    return Piece(whole, shard, tuple(place for place, each in places if splits(each, by, rank)))


def joined(parts: Iterable[tuple[Piece | None, Total]]) -> Total | None:
    """`None` if the parts differ in the size of `by`."""
    distinct: dict[Hashable, tuple[Piece | None, Total]] = {}
    for number, (piece, total) in enumerate(parts):
        distinct.setdefault(piece or number, (piece, total))
    calls: dict[Hashable, int] = {}
    slices: dict[tuple[int, ...], list[Total]] = {}
    for key, (piece, total) in distinct.items():
        calls[piece.whole if piece else key] = total.calls  # the shards of a tensor are one call
        slices.setdefault(piece.along if piece else (), []).append(total)
    if len(distinct) == 1:
        return total
    rows = []
    for _, totals in sorted(slices.items()):
        if len({(each.is_by_index, each.rows.shape[-1]) for each in totals}) > 1:
            return None
        rows.append(total._replace(rows=torch.cat([each.rows for each in totals])).joined())
    return Total(sum(calls.values()), total.is_by_index, torch.cat(rows, -1)[None])
