"""Deletes a store's own files from its directory, and no others."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from basinscope.core.filesystem import UNFINISHED_SUFFIX
from basinscope.core.store_paths import (
    GROUP_NAMES,
    STAGING_DIRECTORY,
    TEMPORARY_FILE,
    is_derived_file,
    is_store_file,
    is_system_file,
)


def find_foreign_files(root: Path) -> Iterator[Path]:
    """The files under `root` that neither basinscope nor the system created."""
    for directory, _, names in root.walk():
        paths = (directory / name for name in names)
        yield from (path for path in paths if not is_system_file(path) and not is_store_file(path.relative_to(root)))


def remove_store_files(root: Path, group: str | None = None) -> None:
    """Delete the arrays and cached results of the store under `root`, or only those of one `group`.

    Directions, annotations and the user's files are kept.
    """
    if group is None:
        (root / "zarr.json").unlink(missing_ok=True)
    for name in GROUP_NAMES if group is None else [group]:
        if (root / name).is_symlink():
            (root / name).unlink()
        for directory, _, file_names in (root / name).walk(top_down=False):
            if directory.is_relative_to(root / STAGING_DIRECTORY):  # workers are already writing the new store there
                continue
            for path in (directory / file_name for file_name in file_names):
                if is_derived_file(path.relative_to(root)):
                    path.unlink()
            with suppress(OSError):  # it is not empty
                directory.rmdir()


def remove_temporary_files(root: Path) -> None:
    """Delete what an interrupted writer left, except in the staging directory of Dask workers."""
    pattern = f".*{UNFINISHED_SUFFIX}"
    paths = [*root.glob(pattern), *(root / "commits").glob(pattern)]
    paths += [path for name in GROUP_NAMES if name != "commits" for path in (root / name).rglob(pattern)]
    for path in paths:
        if TEMPORARY_FILE.fullmatch(path.name):
            path.unlink(missing_ok=True)
