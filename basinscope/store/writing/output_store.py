"""Locks the directory that a store is written to, and plans how to create, resume, extend or repair the store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.outputs import resolve_path
from basinscope.core.store_paths import STORE_MARKER, WRITER_LOCK, is_system_file
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.backends.zarr_container import ZarrContainer
from basinscope.store.locations import ARCHIVE_SUFFIXES, read_store
from basinscope.store.operations.verification import IntegrityReport, check_integrity, describe_outdated
from basinscope.store.reader import StoreReader
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import Manifest
from basinscope.store.writing.cleanup import find_foreign_files, remove_store_files
from basinscope.store.writing.write_plan import WritePlan


@contextmanager
def lock_output_directory(out: str | os.PathLike[str], *, overwrite: bool) -> Iterator[OutputStore]:
    """Lock `out` against other writers. If no store is written, the directory is left unchanged."""
    if "://" in str(out) or Path(out).suffix.lower() in ARCHIVE_SUFFIXES:
        raise InputError(
            "--out must be a local directory, such as run.zarr. Afterwards, pack creates a zip or HDF5 file."
        )
    directory = resolve_path(out)
    files = DirectoryBackend(directory)
    if directory.exists() and not _is_store_or_empty(directory):
        raise InputError(
            f"{out} exists and is not a basinscope store, so it is never overwritten. Choose another --out."
        )
    marker = files.get_path(STORE_MARKER)
    created_directories = [parent for parent in marker.parents if not parent.exists()]
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except (NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write to {out} ({error.strerror}). Choose another --out.") from error
    try:
        lock = FileLock(files.get_path(WRITER_LOCK)).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another process is writing to {out}. Wait for it to exit, or choose another --out."
        ) from None
    is_unused = False
    try:
        with lock:
            try:
                yield OutputStore(files, str(out), overwrite)
            finally:
                if is_unused := marker.parent in created_directories and not (directory / "zarr.json").exists():
                    remove_store_files(directory)
    finally:
        if is_unused:  # Windows cannot delete the lock file while it is held
            for key in STORE_MARKER, WRITER_LOCK:
                files.get_path(key).unlink(missing_ok=True)
            for created_directory in created_directories:
                with suppress(OSError):  # it is not empty
                    created_directory.rmdir()


def _is_store_or_empty(directory: Path) -> bool:
    if not directory.is_dir():
        return False
    with suppress(DamagedStoreError):
        if ZarrContainer(DirectoryBackend(directory)).read_manifest() is not None:
            return True
    if (directory / STORE_MARKER).is_file():
        # A killed process can leave a marker without data, and the user may have added files since.
        return any(directory.glob("commits/c.*")) or not any(find_foreign_files(directory))
    return all(path.is_dir() or is_system_file(path) for path in directory.rglob("*"))


class OutputStore:
    def __init__(self, files: DirectoryBackend, name: str, overwrite: bool) -> None:
        self._files, self._name, self._overwrite = files, name, overwrite
        self._container = ZarrContainer(files)
        self.existing: StoreReader | None = None
        try:
            self.existing = self._open_store(allow_partial=True)
            if self.existing is None and any(files.root.glob("commits/c.*")):
                raise DamagedStoreError(f"{name} has no manifest. Get a fresh copy, or pass --overwrite.")
        except DamagedStoreError, InputError:
            if not overwrite:
                raise

    def open_finished_store(self) -> StoreReader:
        """Reopen the store, in order to add SAE codes."""
        store = self._open_store(allow_partial=False)
        if store is None or not store.finished:
            raise DamagedStoreError(f"{self._name} is partial. Run its capture again to finish it.")
        return store

    def describe_outdated(self) -> list[str]:
        """Notes on the codes and saved items that do not match the store that was written."""
        return describe_outdated(self.open_finished_store())

    def _open_store(self, *, allow_partial: bool) -> StoreReader | None:
        if (store := read_store(self._container, self._name, allow_partial=allow_partial)) is not None:
            store.location = str(self._files.root)
        return store

    def prepare(self, layout: StoreLayout, *, is_append: bool = False) -> WritePlan:
        """Plan the writes that make the store match `layout`. This modifies no arrays."""
        existing = self.existing
        if existing is not None and (differences := layout.find_differences(existing.manifest, is_append=is_append)):
            if not self._overwrite:
                message = (
                    f"{self._name} already holds a store with other {'; '.join(differences)}. "
                    "Choose another --out, or pass --overwrite to replace it."
                )
                if existing.manifest.token_count and not layout.find_differences(existing.manifest, is_append=True):
                    message += " To add prompts or layers to it, capture with --append."
                raise InputError(message)
            with suppress(DamagedStoreError):  # corrupt items are kept as they are
                existing.catalog.prepare_overwrite()
            existing = None
        if existing is not None:
            _inherit_manifest_fields(layout.manifest, existing.manifest)
        return WritePlan(
            self._files, layout, existing, check_integrity(existing) if existing is not None else IntegrityReport()
        )


def _inherit_manifest_fields(planned: Manifest, stored: Manifest) -> None:
    """Keep the original provenance, and record each new device or library version under `later_runs`."""
    run = {key: planned.provenance.get(key) for key in ("device", "versions")}
    runs = [{key: stored.provenance.get(key) for key in run}, *stored.provenance.get("later_runs", [])]
    planned.provenance = {**stored.provenance, **({} if run in runs else {"later_runs": [*runs[1:], run]})}
    planned.codes, planned.compressor, planned.window_hash = stored.codes, stored.compressor, stored.window_hash
    planned.additions = [*stored.additions, stored.prompts] if planned.prompts > stored.prompts else stored.additions
