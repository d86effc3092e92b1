"""File access for a store in a directory or a zip file. Every read has a size limit."""

import stat
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO

from basinscope.core.errors import DamagedStoreError, summarize_error
from basinscope.core.filesystem import create_directory, replace_atomically, sync_directory


def create_size_error(key: str, limit: int) -> DamagedStoreError:
    return DamagedStoreError(f"{key} is larger than the limit of {limit:,} bytes")


class FileBackend:
    is_remote_directory = False

    def read(self, key: str, limit: int) -> bytes | None:
        """The file's bytes, or None if it is absent."""
        raise NotImplementedError

    def write(self, key: str, content: bytes) -> None:
        raise PermissionError(f"{key} cannot be written")

    def list_names(self, directory: str) -> list[str]:
        raise NotImplementedError


class DirectoryBackend(FileBackend):
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def get_path(self, key: str) -> Path:
        path = (self.root / key).resolve()
        if not path.is_relative_to(self.root):
            raise DamagedStoreError(f"{key} is a link that resolves outside the store")
        return path

    def read(self, key: str, limit: int) -> bytes | None:
        path = self.get_path(key)
        if not path.is_file():
            return None
        if path.stat().st_size > limit:
            raise create_size_error(key, limit)
        return path.read_bytes()

    def write(self, key: str, content: bytes) -> None:
        with replace_atomically(self.get_path(key)) as temporary_path:
            temporary_path.write_bytes(content)

    def move_file(self, source: Path, key: str) -> None:
        """Rename `source`, which must be synced and on the same file system, to `key`."""
        path = self.get_path(key)
        create_directory(path.parent)
        source.replace(path)
        sync_directory(path.parent)

    def list_names(self, directory: str) -> list[str]:
        return sorted(path.name for path in self.get_path(directory).glob("*"))


class ZipBackend(FileBackend):
    def __init__(self, archive: zipfile.ZipFile, prefix: str = "") -> None:
        self._archive = archive
        self._prefix = prefix

    @classmethod
    def open(cls, file: Path | IO[bytes], name: str) -> ZipBackend:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise DamagedStoreError(
                f"{name} is not a valid zip file ({summarize_error(error)}). Get a fresh copy."
            ) from error
        for member in archive.infolist():
            path = PureWindowsPath(member.filename)  # splits at either kind of slash
            if path.anchor or ".." in path.parts or stat.S_ISLNK(member.external_attr >> 16):
                raise DamagedStoreError(
                    f"{name} is refused: its entry {member.filename!r} resolves outside the archive."
                )
        # A store that another tool zipped may be in a top-level directory.
        manifest_keys = [
            key for key in archive.namelist() if key.rpartition("/")[2] == "zarr.json" and key.count("/") <= 1
        ]
        return cls(archive, manifest_keys[0].removesuffix("zarr.json") if len(manifest_keys) == 1 else "")

    def read(self, key: str, limit: int) -> bytes | None:
        try:
            member = self._archive.getinfo(self._prefix + key)
        except KeyError:
            return None
        if member.file_size > limit:
            raise create_size_error(key, limit)
        # zipfile limits the decompressed size for these two methods only.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedStoreError(f"{key} is neither stored nor deflated in the zip")
        try:
            with self._archive.open(member) as file:
                return file.read(member.file_size + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise DamagedStoreError(f"{key} is corrupt in the zip ({summarize_error(error)})") from error

    def write(self, key: str, content: bytes) -> None:
        if self._archive.mode == "r":
            super().write(key, content)
        member = zipfile.ZipInfo(key)  # with no date, so that the zip is reproducible
        member.external_attr = (stat.S_IFREG | 0o644) << 16
        # Vectors are compressed already.
        self._archive.writestr(
            member, content, zipfile.ZIP_STORED if key.startswith("vectors/") else zipfile.ZIP_DEFLATED
        )

    def list_names(self, directory: str) -> list[str]:
        prefix = f"{self._prefix}{directory}/"
        return sorted(key.removeprefix(prefix) for key in self._archive.namelist() if key.startswith(prefix))
