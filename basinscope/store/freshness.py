"""Keeps a long-lived store as current as one that a new process opens."""

import os
from contextlib import suppress
from pathlib import Path

from basinscope.core.errors import BasinscopeError
from basinscope.store.locations import URL_PREFIXES, open_location
from basinscope.store.reader import StoreReader


class LatestReader:
    """Holds a reader, and replaces it when the store has been written."""

    def __init__(self, path: str | os.PathLike[str], *, allow_partial: bool) -> None:
        self._is_url = str(path).startswith(URL_PREFIXES)
        self._location = str(path if self._is_url else Path(path).expanduser().resolve())
        # The version is read first, so that a write in between causes another open, and is never missed.
        self._version = self._read_version()
        self.reader = open_location(path, allow_partial=allow_partial)
        """As of the last check."""

    def check_arrays(self) -> StoreReader:
        """The check for values that depend on no saved item. It sends no request to a server."""
        if not self._is_url and (version := self._read_version()) not in (None, self._version):
            self._reopen(version)
        return self.reader

    def check_all(self) -> StoreReader:
        """A local store that was moved or deleted stays open."""
        reader = self.reader
        if self._is_url and not reader.is_archive:
            version, is_changed = None, reader.container.read_manifest() != reader.manifest.to_document()
        elif (version := self._read_version()) is None:
            is_changed = self._is_url  # the server gives no way to tell
        else:
            is_changed = version != self._version
        if is_changed or not reader.finished:  # a commit does not change the manifest
            self._reopen(version)
        else:
            reader.refresh_catalog()
        return self.reader

    def _reopen(self, version: object) -> None:
        reader = open_location(self._location, allow_partial=self.reader.allow_partial)
        reader.name = self.reader.name
        self.reader, self._version = reader, version

    def _read_version(self) -> object:
        """A value that changes whenever a manifest or an archive is replaced, or None."""
        if self._is_url:
            from basinscope.core.remote import create_client

            with suppress(BasinscopeError, FileNotFoundError):  # it is a directory, or opening it reports the cause
                return create_client(self._location).read_version()
            return None
        path = Path(self._location)
        if not (file := path / "zarr.json" if path.is_dir() else path).is_file():
            return None
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
