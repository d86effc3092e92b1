"""Durable file system operations, which survive a power failure."""

import errno
import os
from pathlib import Path

UNFINISHED_SUFFIX = ".unfinished"


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents, and sync each new directory entry."""
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    if os.name != "posix":  # Windows cannot open a directory
        return
    try:
        sync_path(directory, os.O_RDONLY)
    except OSError as error:
        # Some SMB and FUSE mounts cannot fsync a directory, and a write-only directory cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
