"""Asking things of a file system that not every file system can do."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hookkit._errors import import_extra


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
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
