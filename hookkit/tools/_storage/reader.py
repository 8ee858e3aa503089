"""Opening a capture folder."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from hookkit._errors import HookError, warn
from hookkit.tools._extras import require
from hookkit.tools._records import Capture, Record, Records, Stored
from hookkit.tools._storage import layout
from hookkit.tools._storage.codec import Json, decode

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)


def load(folder: str | os.PathLike[str], *, rank: int | None = None) -> Capture:
    """Open a capture that `capture(to=folder)` wrote. Tensors are read when they are asked for.

    Nothing is unpickled, and no class is imported. A capture whose writer did not finish opens
    with a warning, and holds every call in its finished shards.

    Args:
        folder: The capture's folder.
        rank: Whose capture to open, if several processes wrote there. By default, this process's.
    """
    shards = Shards(_resolve(Path(folder).expanduser().absolute(), rank))
    manifest = _read_manifest(shards.folder / layout.MANIFEST)
    records = Records(manifest["at"], has_grads=manifest["grads"])
    count = manifest["shards"] if manifest["complete"] else len(layout.shard_files(shards.folder))
    calls: dict[tuple[str, int], Record] = {}
    for number in range(count):
        try:
            for event in json.loads(shards.open(number).metadata()[layout.EVENTS]):
                _replay(event, records, calls, shards.tensor)
        except _MALFORMED as error:
            raise shards.damaged(number, error) from error
    if not manifest["complete"]:
        warn(
            f"The capture in {shards.folder} is incomplete: its writer failed, was killed or is "
            f"still running. It holds the {len(records.in_order)} calls of {count} finished shards."
        )
    return Capture(records)


def _resolve(folder: Path, rank: int | None) -> Path:
    ranks = layout.rank_folders(folder) if folder.is_dir() else []
    if rank is not None:
        return layout.rank_folder(folder, rank)
    if (folder / layout.MANIFEST).exists() or not ranks:
        return folder
    if (own := layout.own_rank()) is not None and layout.rank_folder(folder, own) in ranks:
        return layout.rank_folder(folder, own)
    if len(ranks) == 1:
        return ranks[0]
    raise HookError(
        f"{folder} holds the captures of several processes ({', '.join(r.name for r in ranks)}). "
        "Choose one, as in load(folder, rank=0)."
    )


def _read_manifest(file: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
        if manifest["format"] != layout.FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] > layout.VERSION:
            raise HookError(
                f"{file} has format version {manifest['version']}, and this hookkit reads up to "
                f"{layout.VERSION}. Upgrade hookkit."
            )
        for key, kind in ("at", str | list), ("grads", bool), ("complete", bool), ("shards", int):
            if not isinstance(manifest[key], kind):
                raise ValueError(f"{key!r} is {manifest[key]!r}")
    except (OSError, *_MALFORMED) as error:
        raise HookError(
            f"{file.parent} is not a capture: cannot read {file.name} ({error!r}). Give the folder "
            "that was passed to capture(to=...)."
        ) from error
    return manifest


Fetch = Callable[[Any], Tensor]


@dataclass(slots=True)
class StoredValue:
    """A value on disk. Calling it reads it."""

    data: Json
    fetch: Fetch

    def __call__(self) -> Any:
        return decode(self.data, {"tensor": self.fetch})


@dataclass(slots=True)
class StoredShape:
    """The structure of a value's gradients. Calling it fills them in."""

    data: Json

    def __call__(self, grads: Mapping[str, Stored]) -> Any:
        return decode(self.data, {"grad": lambda path: grads[path]() if path in grads else None})


def _replay(
    event: Json, records: Records, calls: dict[tuple[str, int], Record], fetch: Fetch
) -> None:
    key = event["module"], event["call"]
    record = calls.setdefault(key, Record(*key))
    if "grad" in event:
        record.add_grad(event["path"], StoredValue(event["grad"], fetch), event["pass"])
    else:
        record.values = {path: StoredValue(data, fetch) for path, data in event["values"].items()}
        record.grad_shapes = {path: StoredShape(data) for path, data in event["shapes"].items()}
        records.add(record)


class Shards:
    """The finished shards of a folder. The last one used stays open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._safetensors = require("safetensors", "disk")
        self._last: tuple[int, Any] = -1, None

    def open(self, number: int) -> Any:
        last = self._last
        if last[0] != number:
            file = layout.shard_file(self.folder, number)
            try:
                self._last = last = number, self._safetensors.safe_open(file, framework="pt")
            except (OSError, self._safetensors.SafetensorError) as error:
                raise self.damaged(number, error) from error
        return last[1]

    def tensor(self, place: Any) -> Tensor:
        number, key = int(place[0]), str(place[1])
        try:
            tensor: Tensor = self.open(number).get_tensor(key)
        except self._safetensors.SafetensorError as error:
            raise self.damaged(number, error) from error
        return tensor

    def damaged(self, number: int, error: Exception) -> HookError:
        return HookError(
            f"{layout.shard_file(self.folder, number)} is missing, truncated or damaged "
            f"({error!r}). Copy it again, or repeat the capture."
        )
