"""Opens a `StoreReader` on a directory, a zip file, an HDF5 file or a URL."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING
from urllib.parse import urlsplit

from filelock import FileLock

from basinscope.core import limits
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

if TYPE_CHECKING:
    from basinscope.core.remote import RemoteClient

URL_PREFIXES = ("http://", "https://", "s3://", "hf://")
HDF5_SUFFIXES = (".h5", ".hdf5")
ARCHIVE_SUFFIXES = (".zip", *HDF5_SUFFIXES)
_SUFFIXES_BY_SIGNATURE = {b"PK\x03\x04": ".zip", b"\x89HDF": ".h5"}
_DOWNLOAD_BLOCK_BYTES = 16 << 20


def open_location(path: str | os.PathLike[str], *, allow_partial: bool = False, unpack: bool = True) -> StoreReader:
    """With `unpack`, an HDF5 file is read through a Zarr copy in the cache directory."""
    location = str(path)
    if location.startswith(URL_PREFIXES):
        store = _open_url(location, allow_partial=allow_partial, unpack=unpack)
    else:
        location = str(Path(path).expanduser().resolve())
        container, file_identity = _open_local_container(Path(location), str(path))
        store = _require_store(container, str(path), allow_partial=allow_partial)
        if unpack and not isinstance(container, ZarrContainer):
            store = _open_unpacked(_unpack_to_cache(store, file_identity), store.name)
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


def _require_store(container: Container, name: str, *, allow_partial: bool) -> StoreReader:
    if (store := read_store(container, name, allow_partial=allow_partial)) is not None:
        return store
    if "c.0" in container.files.list_names("commits"):
        raise create_corruption_error(name, "its manifest, zarr.json, is missing")
    raise InputError(f"There is no basinscope store at {name}. Create one with capture or import.")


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


def _open_url(url: str, *, allow_partial: bool, unpack: bool) -> StoreReader:
    from basinscope.core.remote import RequestRejectedError, create_client, redact_url
    from basinscope.store.backends.remote import RemoteBackend

    client, name = create_client(url), redact_url(url)
    suffix: str | None = Path(urlsplit(url).path).suffix.lower()
    if suffix in ARCHIVE_SUFFIXES:
        try:
            file = client.open_file()
        except FileNotFoundError:
            raise InputError(f"There is no file at {name}. {client.missing_file_hint}") from None
    elif suffix != ".zarr":
        # A download link, such as Zenodo's, may have no suffix. For a directory, servers send an error or an index.
        with suppress(FileNotFoundError, RequestRejectedError):
            if not (suffix := _detect_suffix(file := client.open_file())):
                file.close()
    if suffix in HDF5_SUFFIXES:
        with file:
            return _unpack_remote_hdf5(client, file, name) if unpack else _download_hdf5(file, name)[0]
    files = ZipBackend.open(file, name) if suffix == ".zip" else RemoteBackend(client)
    return _require_store(ZarrContainer(files), name, allow_partial=allow_partial)


def _download_hdf5(remote_file: IO[bytes], name: str) -> tuple[StoreReader, str]:
    """Return the store in a temporary copy of the file, and the file's hash.

    h5py holds a global lock while it reads, and its finalizers take that lock in whichever thread collects garbage.
    A read that waited for another thread, such as fsspec's, could therefore deadlock.
    """
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    file, digest = TemporaryFile(dir=get_cache_directory()), hashlib.sha256()  # noqa: SIM115 (h5py keeps it open)
    remote_file.seek(0)
    while block := remote_file.read(_DOWNLOAD_BLOCK_BYTES):
        file.write(block)
        digest.update(block)
    return _require_store(_open_archive(file, ".h5", name), name, allow_partial=False), digest.hexdigest()


def _unpack_remote_hdf5(client: RemoteClient, remote_file: IO[bytes], name: str) -> StoreReader:
    """Download the file, unless the server reports the version that it had when this URL was last unpacked."""
    version, records = client.read_version(), DirectoryBackend(get_cache_directory() / "downloads")
    key = compute_checksum([client.url, version])[:32]  # the query may select the file, and may be secret
    with FileLock(records.get_path(f"{key}.lock")):
        record = version and records.read(key, limits.MAX_METADATA_BYTES)
        if not record or not (_get_unpacked_directory(copy_name := record.decode()) / "zarr.json").exists():
            copy_name = _unpack_to_cache(*_download_hdf5(remote_file, name))
            records.write(key, copy_name.encode())
    return _open_unpacked(copy_name, name)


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


def _unpack_to_cache(packed: StoreReader, file_identity: object) -> str:
    """Return the name of the cached copy of an HDF5 store, which is created once per `file_identity` and manifest."""
    directory = _get_unpacked_directory(compute_checksum([file_identity, packed.manifest.model_dump()])[:32])
    directory.mkdir(parents=True, exist_ok=True)
    container = ZarrContainer(DirectoryBackend(directory))
    with FileLock(directory.with_suffix(".lock")):
        if container.read_manifest() is None:
            try:
                copy_store(packed, container, stored_only=True)
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                raise
    return directory.name


def _get_unpacked_directory(copy_name: str) -> Path:
    return get_cache_directory() / "unpacked" / copy_name


def _open_unpacked(copy_name: str, name: str) -> StoreReader:
    container = ZarrContainer(DirectoryBackend(_get_unpacked_directory(copy_name)))
    return _require_store(container, name, allow_partial=False)
