"""The files of a capture folder: their names, the lock, and replacing one safely."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import distributed

from hookkit._errors import import_extra

FORMAT = "hookkit-capture"
VERSION = 4
"""The newest that can be read. It adds `index` to 3, which is written for a capture with none."""
MANIFEST = "manifest.json"
EVENTS = "events"
"""The key of a shard's list of events: a tensor of JSON bytes, or in version 1 a metadata entry."""
LOCK = "writer.lock"

_SHARD = re.compile(r"shard-([0-9]{6,})\.safetensors")


def shard_file(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.safetensors"


def count_shards(folder: Path) -> int:
    """One more than the highest number of a shard. A file with another name is none of ours."""
    names = (_SHARD.fullmatch(file.name) for file in folder.glob("shard-*"))
    return max((int(match[1]) + 1 for match in names if match), default=0)


def digest_of(manifest: Mapping[str, Any]) -> str:
    """A hash of a capture's id and of what it was asked for. Each of its shards holds this."""
    fixed = [manifest[key] for key in ("id", "at", "modules", "other_names", "grads")]
    fixed += [manifest["index"]] if "index" in manifest else []
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:32]


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def rank_folders(folder: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in folder.glob(f"rank-*/{MANIFEST}"))


def own_rank() -> int | None:
    """This process's rank, if it is one of several."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() if distributed.get_world_size() > 1 else None
    return None


def lock(file: Path) -> Callable[[], None]:
    """Keep other writers out until the result is called, or this process dies.

    Raises:
        TimeoutError: Another writer, in any process, has the lock.
    """
    # A marker file in place of a real lock would outlive a writer that is killed.
    held = import_extra("filelock", "disk").FileLock(
        file, thread_local=False, fallback_to_soft=False
    )
    try:
        held.acquire(blocking=False)
    except TimeoutError:
        raise
    except (OSError, NotImplementedError):
        pass  # some clusters have no locks, and a harvest there is better than none

    def release() -> None:
        with suppress(OSError):  # while it is held, so that it is nobody else's
            file.unlink()
        held.release()

    return release


def move_into_place(finished: Path, file: Path) -> None:
    """Rename a file once its bytes are on the disk, or a power cut could leave it there empty."""
    _sync(finished, os.O_RDWR)
    finished.replace(file)
    with suppress(OSError):  # Windows cannot open a folder
        _sync(file.parent, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    """Flush a file or folder to the disk, where the file system can do that."""
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
