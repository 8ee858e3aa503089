"""Streaming a capture into a folder."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hookkit._errors import HookError, UsageError
from hookkit._tree.walk import Outline, fill
from hookkit.tools._extras import require
from hookkit.tools._records import GradShape, Record, Records, Stored
from hookkit.tools._storage import layout
from hookkit.tools._storage.codec import Json, encode, encode_tensor
from hookkit.tools._storage.reader import Shards, StoredShape, StoredValue

SHARD_BYTES = 32 * 2**20
"""A shard is written once this much is waiting, which bounds the memory in use."""

_ALIGNMENT = 16
_SHARD_ENTRIES = 10_000  # safetensors limits the size of a header


class WriteError(HookError, OSError):
    """A capture could not be written."""


class Writer:
    """A `Store` on disk. An event is written in the same shard as its tensors or a later one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"to= must be the path of a folder, but got {folder!r}.")
        self._save = require("safetensors.torch", "disk").save_file
        self._top = Path(folder).expanduser().absolute()
        rank = layout.own_rank()
        self._folder = self._top if rank is None else layout.rank_folder(self._top, rank)
        self._shards = Shards(self._folder)
        self._lock = threading.RLock()
        self._count = self._bytes = 0
        self._tensors: dict[str, Tensor] = {}
        self._events: list[Json] = []
        self._has_failed = False
        self._refuse_if_taken()

    def _refuse_if_taken(self) -> None:
        folder = self._folder
        manifests = (folder / layout.MANIFEST, self._top / layout.MANIFEST)
        if any(map(Path.exists, manifests)) or layout.shard_files(folder):
            raise self._taken()
        if layout.rank_folders(folder):
            raise self._taken()

    def _taken(self) -> HookError:
        return WriteError(
            f"{self._folder} already holds a capture. Delete it, or use another folder."
        )

    def open(self, records: Records) -> None:
        self._refuse_if_taken()
        # One buffer for all shards. Separate copies would leave the heap ever more fragmented.
        with torch.inference_mode(False):
            self._buffer = torch.empty(SHARD_BYTES, dtype=torch.uint8, device="cpu")
        self._manifest = {
            "format": layout.FORMAT,
            "version": layout.VERSION,
            "at": records.at,
            "grads": records.has_grads,
            "complete": False,
            "shards": 0,
        }
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Exclusive, so that of two writers only one gets the folder.
            with (self._folder / layout.MANIFEST).open("x", encoding="utf-8") as file:
                json.dump(self._manifest, file, indent=1)
        except OSError as error:
            raise WriteError(f"Cannot start a capture in {self._folder}: {error}") from error

    def put(self, value: Any, reduce: Callable[[Tensor], Any], path: str) -> Stored:
        def on_leaf(leaf: Tensor) -> Json:
            return encode(reduce(leaf), lambda kept: encode_tensor(kept, self._put_tensor), path)

        return StoredValue(encode(value, on_leaf, path), self._fetch)

    def grad_shape(self, outline: Outline, paths: list[str]) -> GradShape:
        numbered = fill(outline, [torch.tensor(number) for number in range(len(paths))])
        return StoredShape(encode(numbered, lambda number: {"grad": paths[int(number)]}, ""))

    def add_call(self, record: Record) -> None:
        self._add(record, values=_data(record.values), shapes=_data(record.grad_shapes))

    def add_grad(self, record: Record, path: str) -> None:
        grad: Any = record.grads[path]
        self._add(record, path=path, grad=grad.data, **{"pass": record.grad_pass})

    def close(self, *, complete: bool) -> None:
        del self._buffer
        if self._has_failed:
            return
        with self._lock:
            self._flush()
            manifest = self._manifest | {"complete": complete, "shards": self._count}
            with self._replacing(self._folder / layout.MANIFEST) as file:
                file.write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    def _add(self, record: Record, **fields: Json) -> None:
        with self._lock:
            self._events.append({"module": record.module, "call": record.number, **fields})
            if len(self._events) + len(self._tensors) >= _SHARD_ENTRIES:
                self._flush()

    def _put_tensor(self, tensor: Tensor) -> Json:
        with self._lock:
            place = [self._count, len(self._tensors)]
            start, end = self._bytes, self._bytes + tensor.nbytes
            if end < self._buffer.nbytes:
                room = self._buffer[start:end].view(tensor.dtype).view(tensor.shape)
                room.copy_(tensor)
                self._tensors[str(place[1])] = room
                self._bytes = end + -end % _ALIGNMENT
            else:  # it fills the shard and is written at once, so it needs no copy
                self._tensors[str(place[1])] = tensor.cpu().contiguous().as_subclass(Tensor)
                self._flush()
        return {"tensor": place}

    def _fetch(self, place: Any) -> Tensor:
        with self._lock:
            if place[0] == self._count and not self._has_failed:
                return self._tensors[str(place[1])].clone()
            return self._shards.tensor(place)

    def _flush(self) -> None:
        if self._has_failed:
            raise WriteError(
                f"An earlier write to {self._folder} failed, so the capture has ended."
            )
        if self._tensors or self._events:
            with self._replacing(layout.shard_file(self._folder, self._count)) as file:
                self._save(self._tensors, file, {layout.EVENTS: json.dumps(self._events)})
            self._tensors, self._events = {}, []
            self._count, self._bytes = self._count + 1, 0

    @contextmanager
    def _replacing(self, file: Path) -> Iterator[Path]:
        """Write under another name and then rename, so that nobody finds half a file."""
        partial = file.with_name(file.name + ".partial")
        try:
            yield partial
            partial.replace(file)
        except BaseException as error:
            self._has_failed = True
            partial.unlink(missing_ok=True)
            if not isinstance(error, Exception):
                raise
            raise WriteError(
                f"Cannot write {file}: {error}. The {self._count} finished shards still load."
            ) from error


def _data(stored: dict[str, Any]) -> dict[str, Json]:
    return {path: value.data for path, value in stored.items()}
