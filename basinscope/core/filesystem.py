"""Durable file system operations, which survive a power failure."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED_SUFFIX = ".unfinished"


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents, and sync each new directory entry."""
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


@contextmanager
def replace_atomically(path: Path, temporary_stem: str | None = None) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    create_directory(path.parent)
    temporary_path = path.with_name(f"{temporary_stem or f'.{uuid.uuid4().hex}'}{UNFINISHED_SUFFIX}")
    try:
        yield temporary_path
        _sync_path(temporary_path, os.O_RDWR)
        temporary_path.replace(path)
        sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def _sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    if os.name != "posix":  # Windows cannot open a directory
        return
    try:
        _sync_path(directory, os.O_RDONLY)
    except OSError as error:
        # Some SMB and FUSE mounts cannot fsync a directory, and a write-only directory cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
