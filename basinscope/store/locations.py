"""Opens a `StoreReader` on a directory, a zip file, an HDF5 file or a URL."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from filelock import FileLock

from basinscope.core.directories import get_cache_directory
from basinscope.core.errors import DamagedStoreError, InputError, summarize_error
from basinscope.store.array_reader import create_corruption_error
from basinscope.store.backends.container import Container
from basinscope.store.backends.files import DirectoryBackend, ZipBackend
from basinscope.store.backends.zarr_container import ZarrContainer
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import Manifest
from basinscope.store.writing.copying import copy_store

HDF5_SUFFIXES = (".h5", ".hdf5")
ARCHIVE_SUFFIXES = (".zip", *HDF5_SUFFIXES)
_SUFFIXES_BY_SIGNATURE = {b"PK\x03\x04": ".zip", b"\x89HDF": ".h5"}


def open_location(path: str | os.PathLike[str], *, allow_partial: bool = False, unpack: bool = True) -> StoreReader:
    """With `unpack`, an HDF5 file is read through a Zarr copy in the cache directory."""
    location = name = str(path)
    if location.startswith(("http://", "https://", "s3://", "hf://")):
        from basinscope.core.remote import redact_url

        name = redact_url(location)
        container, file_identity = _open_remote_container(location, name)
    else:
        location = str(Path(path).expanduser().resolve())
        container, file_identity = _open_local_container(Path(location), name)
    store = read_store(container, name, allow_partial=allow_partial)
    if store is None:
        if "c.0" in container.files.list_names("commits"):
            raise create_corruption_error(name, "its manifest, zarr.json, is missing")
        raise InputError(f"There is no basinscope store at {name}. Create one with capture or import.")
    if unpack and not isinstance(container, ZarrContainer):
        store = _unpack_to_cache(store, file_identity)
    store.location = location
    return store


def read_store(container: Container, name: str, *, allow_partial: bool) -> StoreReader | None:
    """None if `container` has no manifest."""
    try:
        document = container.read_manifest()
    except DamagedStoreError as error:
        raise DamagedStoreError(
            f"The manifest of {name} is corrupt ({error}). Get a fresh copy of the store."
        ) from error
    if document is None:
        return None
    return StoreReader(container, Manifest.from_document(document, name), name, allow_partial=allow_partial)


def _open_local_container(path: Path, name: str) -> tuple[Container, object]:
    if not path.is_file():
        return ZarrContainer(DirectoryBackend(path)), None
    suffix: str | None = path.suffix
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        with path.open("rb") as file:
            suffix = _detect_suffix(file)
    if suffix is None:
        raise InputError(f"{name} is not a basinscope store. Pass a store's directory, or a .zip or .h5 from pack.")
    status = path.stat()
    return _open_archive(path, suffix, name), [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _open_remote_container(url: str, name: str) -> tuple[Container, object]:
    from basinscope.core.remote import RequestRejectedError, create_client
    from basinscope.store.backends.remote import RemoteBackend

    client, suffix = create_client(url), Path(urlsplit(url).path).suffix.lower()
    if suffix in ARCHIVE_SUFFIXES:
        try:
            file = client.open_file()
        except FileNotFoundError:
            raise InputError(f"There is no file at {name}. {client.missing_file_hint}") from None
        return _open_archive(file, suffix, name), name
    if suffix != ".zarr":
        # A download link, such as Zenodo's, may have no suffix. For a directory, servers send an error or an index.
        with suppress(FileNotFoundError, RequestRejectedError):
            if detected_suffix := _detect_suffix(file := client.open_file()):
                return _open_archive(file, detected_suffix, name), name
            file.close()
    return ZarrContainer(RemoteBackend(client)), None


def _detect_suffix(file: IO[bytes]) -> str | None:
    """The suffix of the archive format that the file's first bytes identify, or None."""
    file.seek(0)
    return _SUFFIXES_BY_SIGNATURE.get(file.read(4))


def _open_archive(file: Path | IO[bytes], suffix: str, name: str) -> Container:
    if suffix.lower() not in HDF5_SUFFIXES:
        return ZarrContainer(ZipBackend.open(file, name))
    import h5py

    from basinscope.store.backends.hdf5_container import Hdf5Container

    try:
        return Hdf5Container(h5py.File(file, "r"))
    except OSError as error:
        raise DamagedStoreError(
            f"{name} is not a valid HDF5 file ({summarize_error(error)}). Get a fresh copy."
        ) from error


def _unpack_to_cache(packed: StoreReader, file_identity: object) -> StoreReader:
    """Open the cached copy of an HDF5 store. The copy is created once per `file_identity` and manifest."""
    directory = (
        get_cache_directory() / "unpacked" / compute_checksum([file_identity, packed.manifest.model_dump()])[:32]
    )
    directory.mkdir(parents=True, exist_ok=True)
    container = ZarrContainer(DirectoryBackend(directory))
    with FileLock(directory.with_suffix(".lock")):
        if container.read_manifest() is None:
            try:
                copy_store(packed, container, stored_only=True)
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                raise
    store = read_store(container, packed.name, allow_partial=False)
    assert store is not None
    return store
