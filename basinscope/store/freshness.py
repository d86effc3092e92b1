"""Keeps a long-lived store as current as one that a new process opens."""

import os
from pathlib import Path

from basinscope.store.locations import open_location
from basinscope.store.reader import StoreReader


class LatestReader:
    def __init__(self, path: str | os.PathLike[str], *, allow_partial: bool) -> None:
        self._version = _read_local_version(str(Path(path).expanduser().resolve()))
        self._reader = open_location(path, allow_partial=allow_partial)

    def get_reader(self, *, is_complete_check: bool = True) -> StoreReader:
        """Reopen the store if it was written. `is_complete_check` also covers saved items and new commits."""
        reader = self._reader
        version = _read_local_version(reader.location)
        if version not in (None, self._version) or (is_complete_check and not reader.finished):
            self._reader = open_location(reader.location, allow_partial=reader.allow_partial)
            self._version, self._reader.name = version, reader.name
        elif is_complete_check and "catalog" in vars(reader):
            reader.catalog.refresh()
        return self._reader


def _read_local_version(location: str) -> tuple[int, ...] | None:
    """Changes whenever the manifest or the archive is replaced. None if there is no such file, as after a move."""
    path = Path(location) / "zarr.json" if Path(location).is_dir() else Path(location)
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
