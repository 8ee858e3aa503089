"""Keeping a second writer out of a folder. The system frees the lock if the first is killed."""

from __future__ import annotations

import errno
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path


class FolderLock:
    """Raises `BlockingIOError` if another writer, in any process, has this file."""

    _descriptor: int | None = None

    def __init__(self, file: Path) -> None:
        self._file = file
        self._descriptor = _take(file)
        _held.add(self)

    def release(self) -> None:
        if self._descriptor is not None and sys.platform != "win32":
            self._file.unlink(missing_ok=True)
        self.forget()

    def forget(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = forget


def _take(file: Path) -> int:
    if sys.platform == "win32":
        try:  # such a file is deleted when its last handle closes
            return os.open(file, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_TEMPORARY)
        except FileExistsError as error:
            raise BlockingIOError from error
    import fcntl

    while True:
        descriptor = os.open(file, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return descriptor  # a file system without locks
            os.close(descriptor)
            raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                return descriptor
        os.close(descriptor)  # the last writer deleted it just now


_held: weakref.WeakSet[FolderLock] = weakref.WeakSet()


def _forget_all() -> None:
    """A forked `DataLoader` worker must not keep the lock of a writer that is killed."""
    for lock in [*_held]:
        lock.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
