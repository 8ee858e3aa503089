"""Opening a capture folder."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from hookkit._errors import HookError, import_extra, warn
from hookkit._stored import stored
from hookkit.tools._records.captures import Capture, Record, Selection
from hookkit.tools._records.stores import Recording
from hookkit.tools._storage import files
from hookkit.tools._storage.codec import Json, decode
from hookkit.tools._storage.shards import MALFORMED, Shards

Manifest = dict[str, Any]


def load(folder: str | os.PathLike[str], *, rank: int | None = None) -> Capture:
    """Open a capture that `capture(to=folder)` wrote. Tensors are read when they are asked for.

    Nothing is unpickled, and no class is imported. A capture whose writer did not finish opens
    with a warning, and holds every call in its finished shards.

    Args:
        folder: The capture's folder.
        rank: Whose capture to open, if several processes wrote there. By default, this process's.
    """
    import_extra("safetensors", "disk")
    path = _resolve(Path(folder).expanduser().absolute(), rank)
    records = FolderRecords(path, read_manifest(path))
    records.read_shards()
    if not records.manifest["complete"]:
        warn(
            f"The capture in {path} is incomplete: its writer failed, was killed or is still "
            f"running. It holds the {len(records.in_order)} calls of {records.shard_count} "
            "finished shards. capture(..., resume=True) goes on with it."
        )
    return Capture(records)


@stored
def reopen(folder: str, identity: str | None) -> FolderRecords:
    """Unpickle a capture on disk. It raises if the folder now holds one with another id."""
    records = FolderRecords(Path(folder), read_manifest(Path(folder)))
    if records.manifest.get("id") != identity:
        raise records.shards.replaced()
    records.read_shards()
    return records


def _resolve(folder: Path, rank: int | None) -> Path:
    """The folder to read: `folder` itself, or that of one rank inside it."""
    ranks = files.rank_folders(folder) if folder.is_dir() else []
    if rank is not None:
        return files.rank_folder(folder, rank)
    if (folder / files.MANIFEST).exists() or not ranks:
        return folder
    if (own := files.own_rank()) is not None and files.rank_folder(folder, own) in ranks:
        return files.rank_folder(folder, own)
    if len(ranks) == 1:
        return ranks[0]
    raise HookError(
        f"{folder} holds the captures of several processes ({', '.join(r.name for r in ranks)}). "
        "Choose one, as in load(folder, rank=0)."
    )


_FIELDS: dict[str, Any] = {"at": str | list | dict, "grads": bool, "complete": bool, "shards": int}
_FIELDS_SINCE_2: dict[str, Any] = {"id": str, "modules": list, "other_names": dict}


def read_manifest(folder: Path) -> Manifest:
    file = folder / files.MANIFEST
    try:
        manifest: Manifest = json.loads(file.read_bytes())
        if manifest["format"] != files.FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] > files.VERSION:
            raise HookError(
                f"{file} has format version {manifest['version']}, and this hookkit reads up to "
                f"{files.VERSION}. Upgrade hookkit."
            )
        for key, kind in (_FIELDS | (_FIELDS_SINCE_2 if manifest["version"] > 1 else {})).items():
            if not isinstance(manifest[key], kind) or (key == "shards" and manifest[key] < 0):
                raise ValueError(f"{key!r} is {manifest[key]!r}")
        selection_in(manifest)
    except (OSError, *MALFORMED) as error:
        raise HookError(
            f"{folder} is not a capture: cannot read {file.name} ({error!r}). Give the folder "
            "that was passed to capture(to=...)."
        ) from error
    return manifest


def selection_in(manifest: Manifest) -> Selection:
    at, names = manifest["at"], manifest.get("modules", ())
    by_module = {name: at[name] if isinstance(at, dict) else at for name in names}
    return Selection(
        by_module, manifest.get("other_names", {}), manifest["grads"], manifest.get("index")
    )


class FolderRecords(Recording):
    """Records whose values are JSON, which says where in the shards their tensors are."""

    reads_lazily = True

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(selection_in(manifest))
        self.manifest = manifest
        self.shards = Shards(folder, files.digest_of(manifest) if manifest["version"] > 1 else None)
        self.shard_count = 0
        self._calls: dict[tuple[str, int], Record] = {}

    def read_shards(self) -> None:
        manifest, on_disk = self.manifest, files.count_shards(self.shards.folder)
        self.shard_count = max(on_disk, manifest["shards"])
        # A writer that resumes may have begun since the manifest was read.
        has_more = manifest["complete"] and on_disk > manifest["shards"]
        if has_more and read_manifest(self.shards.folder) == manifest:
            raise self._at_odds(f"counts {manifest['shards']} shards, but there are {on_disk}")
        for number in range(self.shard_count):
            try:
                for event in self.shards.events(number):
                    self._replay(event)
            except MALFORMED as error:
                raise self.shards.damaged(number, error) from error
        if manifest["version"] == 1:
            self.passes = self.fewest_calls()

    def _replay(self, event: Json) -> None:
        """Bring the records up to date with one event, as the writer had them at that point."""
        if "ended" in event:
            self.unfinished.pop(event["ended"], None)
            self.passes += 1
        elif "failed" in event:
            self.passes += 1
        elif "dropped" in event:
            self.drop(event["dropped"])
        else:
            key = event["module"], event["call"]
            record = self._calls.get(key) or self._calls.setdefault(key, Record(*key))
            if "withheld" in event:
                record.withhold(*event["withheld"])
            elif "grad" in event:
                record.add_grad(event["path"], event["grad"], event["pass"])
            else:
                record.values, record.grad_shapes = event["values"], event["shapes"]
                self._check_paths(record)
                record.within = event.get("within")
                self.next_pass = max(self.next_pass, event.get("within", -1) + 1)
                self.add(record)
            if "reduced" in event:
                record.reduced = event["reduced"]

    def _check_paths(self, record: Record) -> None:
        if self.manifest["version"] == 1:  # whose manifest names no module, and has no digest
            at = self.selection.at.setdefault(record.module, self.manifest["at"])
            if record.values.keys() != ({at} if isinstance(at, str) else {*at}):
                raise self._at_odds(f"has at={at!r}, but the shards hold {[*record.values]}")

    def _at_odds(self, what: str) -> HookError:
        return HookError(
            f"{self.shards.folder / files.MANIFEST} {what}. It was edited, or files were added. "
            "Copy the folder again as a whole, or repeat the capture."
        )

    def drop(self, passes: Iterable[int]) -> None:
        for number in passes:
            for record in self.unfinished.get(number, ()):
                self._calls.pop((record.module, record.number), None)
            super().drop([number])

    def value(self, record: Record, path: str) -> Any:
        return decode(record.values[path], {"tensor": self.tensor})

    def gradient(self, record: Record, path: str) -> Any:
        def at_leaf(leaf: str) -> Any:
            return decode(record.grads.get(leaf), {"tensor": self.tensor})

        return decode(record.grad_shapes[path], {"grad": at_leaf, "tensor": self.tensor})

    def tensor(self, place: Any) -> Tensor:
        return self.shards.tensor(place)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (str(self.shards.folder), self.manifest.get("id"))
