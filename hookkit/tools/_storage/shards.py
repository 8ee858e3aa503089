"""Reading single tensors from a folder's safetensors files.

The library parses a file's whole header at each opening, and maps the file, so that two reads share
memory. Here each header is parsed once. A read then opens the file, copies one tensor and closes
it: that takes the same time for any call, leaves no file open, and is safe after a fork.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from hookkit._errors import HookError
from hookkit.tools._storage import files

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
"""By the names that safetensors gives them."""

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)


class _Header(NamedTuple):
    file: str
    metadata: dict[str, str]
    tensors: dict[str, Any]
    data_start: int
    mark_at: int | None
    """Where the capture's digest stands in the file. Version 1 has none."""
    mark: object
    """That digest, or else the file's size and time."""


class Shards:
    """The shards of one folder. `digest` is the one that each must hold, or `None` in version 1."""

    def __init__(self, folder: Path, digest: str | None) -> None:
        self.folder, self.digest = folder, digest
        self._headers: dict[int, _Header] = {}

    def events(self, number: int) -> Any:
        header = self._header(number)
        if self.digest is None:
            return json.loads(header.metadata[files.EVENTS])
        return json.loads(self.tensor([number, files.EVENTS]).numpy().tobytes())

    def tensor(self, place: Any) -> Tensor:
        number, header = int(place[0]), self._header(int(place[0]))
        try:
            entry = header.tensors[str(place[1])]
            start, end = entry["data_offsets"]
            data = torch.empty(end - start, dtype=torch.uint8, device="cpu")
            with open(header.file, "rb") as file:
                if _mark_of(file, header.mark_at) != header.mark:
                    raise self.replaced()
                file.seek(header.data_start + start)
                if file.readinto(data.numpy()) != end - start:  # type: ignore[arg-type]
                    raise ValueError("it ends too soon")
            shape = entry["shape"]
            if entry["dtype"] == "F4":  # whose last size counts halves of bytes
                shape = [*shape[:-1], shape[-1] // 2]
            if end == start:
                return torch.empty(shape, dtype=DTYPES[entry["dtype"]], device="cpu")
            return data.view(DTYPES[entry["dtype"]]).view(shape)
        except (OSError, *MALFORMED) as error:
            raise self.damaged(number, error) from error

    def describe(self, place: Any) -> str:
        """The dtype and rank of a stored tensor, in words, from the header alone."""
        entry = self._header(int(place[0])).tensors[str(place[1])]
        return describe_tensor(DTYPES[entry["dtype"]], len(entry["shape"]))

    def _header(self, number: int) -> _Header:
        if number not in self._headers:
            try:
                self._headers[number] = self._read_header(number)
            except (OSError, *MALFORMED) as error:
                raise self.damaged(number, error) from error
        return self._headers[number]

    def _read_header(self, number: int) -> _Header:
        path = files.shard_file(self.folder, number)
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            text = file.read(min(length, size))
            tensors = json.loads(text)
            metadata = tensors.pop("__metadata__")
            if (
                8 + length + max((t["data_offsets"][1] for t in tensors.values()), default=0)
                != size
            ):
                raise ValueError(f"it has {size} bytes, which is not what its header says")
            mark_at = None if self.digest is None else 8 + text.find(self.digest.encode())
            mark = _mark_of(file, mark_at)
        if metadata.get("capture") != self.digest:
            raise HookError(
                f"{path} does not go with {files.MANIFEST}. It is from another capture, the "
                "manifest was edited, or the folder was captured again since it was opened. Copy "
                "the folder again as a whole, or open it anew with hookkit.load."
            )
        if self.digest is not None and metadata["number"] != str(number):
            raise HookError(
                f"{path} holds shard {metadata['number']}, so files were swapped, doubled or "
                "renamed. Copy the folder again as a whole, or repeat the capture."
            )
        return _Header(str(path), metadata, tensors, 8 + length, mark_at, mark)

    def replaced(self) -> HookError:
        return HookError(
            f"The files in {self.folder} are not those that this Capture was opened from: the "
            "folder was captured again or changed since. Open it anew with hookkit.load."
        )

    def damaged(self, number: int, error: Exception) -> HookError:
        return HookError(
            f"{files.shard_file(self.folder, number)} is missing, truncated or damaged "
            f"({error!r}). Copy it again, or repeat the capture."
        )


def describe_tensor(dtype: torch.dtype, rank: int) -> str:
    return f"a {str(dtype).removeprefix('torch.')} tensor of rank {rank}"


def _mark_of(file: BinaryIO, at: int | None) -> object:
    """What shows that a file was replaced: the digest at offset `at`, or else its size and time."""
    if at is None:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns
    file.seek(at)
    return file.read(32)
