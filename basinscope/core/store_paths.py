"""Distinguishes a store's files from the user's files, by their paths."""

import re
from pathlib import PurePath

from basinscope.core.filesystem import UNFINISHED_SUFFIX

STORE_MARKER = "commits/basinscope"
WRITER_LOCK = "commits/writer.lock"
USER_DATA_LOCK = "commits/user-data.lock"
STAGING_DIRECTORY = "commits/staged"
GROUP_NAMES = ("vectors", "prompts", "tokens", "generated", "codes", "results", "commits")
TEMPORARY_FILE = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(UNFINISHED_SUFFIX)}")

_ZARR_FILE = re.compile(r"zarr\.json|c(\.[0-9]+)+")
_RESULT_KEY = r"(?!direction-)[a-z_-]+-[0-9a-f]{32}|findings-(fold|basin-study)"
_CACHED_RESULT = re.compile(rf"({_RESULT_KEY})\.(json|result|[0-9a-f]{{32}}\.data)")
_USER_DATA = re.compile(r"catalog\.(json|[0-9a-f]{32}\.data)|(direction|annotation)-[A-Za-z0-9_.-]+\.json")
_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini", ".directory"}


def is_system_file(path: PurePath) -> bool:
    """Whether a file manager or the file system, and not the user, created `path`."""
    return path.name in _SYSTEM_FILES or path.name.startswith("._")


def is_store_file(relative_path: PurePath) -> bool:
    """Whether a store uses this path, relative to its root."""
    if relative_path.parent == PurePath("results") and _USER_DATA.fullmatch(relative_path.name):
        return True
    is_control_file = relative_path.as_posix() in (STORE_MARKER, WRITER_LOCK, USER_DATA_LOCK)
    return is_control_file or relative_path.is_relative_to(STAGING_DIRECTORY) or is_derived_file(relative_path)


def is_derived_file(relative_path: PurePath) -> bool:
    """Whether the path holds arrays, metadata or a cached result, which a capture or an analysis can write again."""
    name = relative_path.name
    if len(relative_path.parts) == 1:
        return name == "zarr.json" or bool(TEMPORARY_FILE.fullmatch(name))
    if relative_path.parent == PurePath("results") and _CACHED_RESULT.fullmatch(name):
        return True
    return relative_path.parts[0] in GROUP_NAMES and bool(_ZARR_FILE.fullmatch(name) or TEMPORARY_FILE.fullmatch(name))
