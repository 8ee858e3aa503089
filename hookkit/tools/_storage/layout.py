"""The files of a capture folder."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import distributed

FORMAT = "hookkit-capture"
VERSION = 3
MANIFEST = "manifest.json"
EVENTS = "events"
"""The JSON list of what a shard's tensors are: a tensor of bytes, or in version 1 metadata."""
LOCK = "writer.lock"

_SHARD = re.compile(r"shard-([0-9]{6,})\.safetensors")


def shard_file(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.safetensors"


def count_shards(folder: Path) -> int:
    """One more than the highest number of a shard. A file with another name is none of ours."""
    names = (_SHARD.fullmatch(file.name) for file in folder.glob("shard-*"))
    return max((int(match[1]) + 1 for match in names if match), default=0)


def digest_of(manifest: Mapping[str, Any]) -> str:
    """Stands for a capture and what it was asked for. Each of its shards holds this."""
    fixed = [manifest[key] for key in ("id", "at", "modules", "other_names", "grads")]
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
