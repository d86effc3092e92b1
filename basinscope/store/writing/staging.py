"""The directory that Dask workers write chunks to, until the single writer moves them into the store.

A worker that the scheduler considers lost may still be writing, so workers never write to the final paths.
"""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from basinscope.core.store_paths import STAGING_DIRECTORY
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.backends.zarr_container import ZarrContainer
from basinscope.store.lazy import create_unreachable_error
from basinscope.store.schema.manifest import CommitRecord
from basinscope.store.writing.writer import WindowArrays, WindowSlot, create_writer_pool


@dataclass(frozen=True)
class StagingArea:
    store: Path
    run: str

    @property
    def _directory(self) -> Path:
        return self.store / STAGING_DIRECTORY / self.run

    def require_visible(self) -> None:
        if not self._directory.is_dir():
            raise create_unreachable_error(str(self.store))

    def write(
        self, slots: list[WindowSlot], job: Callable[[], list[WindowArrays]]
    ) -> list[tuple[int, str, CommitRecord]]:
        """Runs on a worker. Returns each window's index, staging directory and checksums."""
        windows, staged = job(), []
        self.require_visible()
        with create_writer_pool() as pool:
            for slot, arrays in zip(slots, windows, strict=True):
                container = ZarrContainer(DirectoryBackend(self._directory / (attempt := uuid.uuid4().hex)))
                staged.append((slot.window, attempt, dict(slot.write(container, arrays, pool.map))))
        return staged

    def commit_attempt(self, attempt: str) -> None:
        directory, files = self._directory / attempt, DirectoryBackend(self.store)
        for chunk in [path for path in directory.rglob("*") if path.is_file()]:
            files.move_file(chunk, chunk.relative_to(directory).as_posix())
        shutil.rmtree(directory)


@contextmanager
def open_staging_area(files: DirectoryBackend) -> Iterator[StagingArea]:
    staging = StagingArea(files.root, uuid.uuid4().hex)
    files.get_path(f"{STAGING_DIRECTORY}/{staging.run}").mkdir(parents=True)
    try:
        yield staging
    finally:
        clear_staging(files)


def clear_staging(files: DirectoryBackend) -> None:
    shutil.rmtree(files.get_path(STAGING_DIRECTORY), ignore_errors=True)
