"""A monitor's figures since its last read, and joining those of several processes."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookkit._errors import UsageError
from hookkit._text import module_label
from hookkit._torch.parallel import is_dtensor
from hookkit.tools._numbers.moments import Moments, Row, Total, read_all, rows_of
from hookkit.tools._numbers.plain import (
    outside_modes_and_transforms,
    real_numbers_in,
    splits,
    without_partial_sums,
)


class Piece(NamedTuple):
    """Which part of a distributed tensor this process holds.

    A plain tensor has no piece: it is taken to hold this process's own samples.
    """

    whole: Hashable
    """Equal on all the processes that share the tensor."""
    shard: Hashable
    """Equal on processes that hold the same numbers, of which only one may be counted."""
    along: tuple[int, ...]
    """The shard's place along the dimension `by`."""


def piece_of(mesh: Any, placements: Sequence[Any], by: int | None, rank: int) -> Piece:
    places = [*zip(mesh.get_coordinate() or (), placements, strict=False)]
    whole = (*mesh.mesh.flatten().tolist(), *map(str, placements))
    shard = tuple(place for place, each in places if not each.is_replicate())
    return Piece(whole, shard, tuple(place for place, each in places if splits(each, by, rank)))


def join_pieces(parts: Iterable[tuple[Piece | None, Total]]) -> Total | None:
    """One total for the totals of all processes, or `None` if they differ in the size of `by`.

    Replicas count once. Shards along `by` are laid side by side, and all others are pooled.
    """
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


PHASES = "forward", "backward", "update"
PARAMETERS = "params."
"""The prefix of a parameter's path, as in `params.weight`."""


class Key(NamedTuple):
    module: str
    path: str
    phase: str

    def __str__(self) -> str:
        return f"{self.path!r} of {module_label(self.module)!r} ({self.phase})"


class Measured(NamedTuple):
    """One tensor, reduced to rows of `_numbers/moments.py` that are still on its device."""

    key: Key
    piece: Piece | None
    width: int | None
    rows: list[Row]


def measure(
    key: Key,
    tensor: Tensor,
    by: int | None = None,
    scale: Tensor | None = None,
    layout: tuple[Any, Any] | None = None,
) -> Measured:
    """Reduce a tensor, divided by `scale`, to statistics for each index of dimension `by`.

    `layout` is the mesh and placements, if a plain tensor is the local part of a `DTensor`.
    """
    rank = tensor.dim()
    if by is not None:
        if tensor.is_nested or not -rank <= by < rank:
            shape = "nested" if tensor.is_nested else f"of shape {tuple(tensor.shape)}"
            raise UsageError(
                f"monitor: by={by} is no dimension of {key}, which is {shape}. Choose other "
                "tensors with at=, or reshape or drop this one with keep=."
            )
        by = by % rank - rank  # from the end, since `vmap` hides dimensions in front
    with outside_modes_and_transforms():
        if is_dtensor(tensor):
            spread: Any = without_partial_sums(tensor.detach(), by)
            tensor, layout = spread, (spread.device_mesh, spread.placements)
        piece = layout and piece_of(*layout, by, rank)
        numbers = real_numbers_in(tensor)
        width = None if by is None else (numbers if numbers.dim() >= rank else tensor).size(by)
        return Measured(key, piece, width, rows_of(numbers, by, scale))


class Taken(NamedTuple):
    """What one process has gathered between two reads, on the CPU."""

    totals: list[tuple[Key, Piece | None, Total]]
    withheld: dict[Key, str]


class Tally:
    """The running statistics for each key. Any thread may add to it."""

    def __init__(self) -> None:
        self._moments: dict[tuple[Key, Piece | None], Moments] = {}
        self._withheld: dict[Key, str] = {}
        self._lock = threading.Lock()

    def calls(self) -> dict[Key, int]:
        with self._lock:
            return {key: moments.calls for (key, _), moments in self._moments.items()}

    def add(self, measured: Measured, unless: Tensor | None = None) -> None:
        key, piece, width, rows = measured
        with self._lock:
            if (moments := self._moments.get((key, piece))) is None:
                moments = self._moments[key, piece] = Moments(width)
            if width != moments.width:
                raise UsageError(
                    f"monitor: the dimension by= of {key} had size {moments.width}, and now has "
                    f"{width}. Choose one of a fixed size, such as the heads or the units. The "
                    "figures so far can still be read."
                )
            moments.add(rows, unless)

    def withhold(self, key: Key, reason: str) -> None:
        """Leave out the rows at this path and below it, until the next read."""
        with self._lock:
            self._withheld.setdefault(key, reason)

    def take(self) -> Taken:
        """Read all statistics from their devices, and start afresh."""
        with self._lock:
            moments, withheld = self._moments, self._withheld
            self._moments, self._withheld = {}, {}
        with outside_modes_and_transforms():
            totals = zip(moments, read_all([*moments.values()]), strict=True)
        return Taken([(*place, total) for place, total in totals if total.calls], withheld)


def figures_of(parts: Sequence[Taken]) -> tuple[dict[Key, tuple[Any, ...]], dict[Key, str]]:
    """The calls and figures of all these processes together, and why some rows are left out."""
    withheld = {key: reason for part in parts for key, reason in part.withheld.items()}
    by_key: dict[Key, list[tuple[Piece | None, Total]]] = {}
    figures = {}
    with outside_modes_and_transforms():
        for key, piece, total in (each for part in parts for each in part.totals):
            if piece is None and key.path.startswith(PARAMETERS) and len(parts) > 1:
                # DDP's ranks hold copies of a weight and FSDP1's hold shards, all as plain tensors.
                piece = Piece("parameter", total.figures(), ())
            if not any(above in withheld for above in _at_and_above(key)):
                by_key.setdefault(key, []).append((piece, total))
        for key in sorted(by_key, key=lambda key: PHASES.index(key.phase)):
            if (whole := join_pieces(by_key[key])) is None:
                withheld[key] = "Its dimension by= has another size on another rank."
            else:
                figures[key] = whole.calls, *whole.figures()
    return figures, withheld


def _at_and_above(key: Key) -> Iterator[Key]:
    path = key.path
    while path:
        yield Key(key.module, path, key.phase)
        path = path.rpartition(".")[0]
