"""The files of a capture folder."""

from __future__ import annotations

from pathlib import Path

from torch import distributed

FORMAT = "hookkit-capture"
VERSION = 1
MANIFEST = "manifest.json"
EVENTS = "events"
"""The key, in a shard's metadata, of the JSON list that says what its tensors are."""


def shard_file(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.safetensors"


def shard_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def rank_folders(folder: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in folder.glob(f"rank-*/{MANIFEST}"))


def own_rank() -> int | None:
    """This process's rank, if it is one of several."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() if distributed.get_world_size() > 1 else None
    return None
