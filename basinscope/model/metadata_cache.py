"""A disk cache for facts about model and SAE files that take torch, or a read of gigabytes, to compute."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from basinscope import __version__
from basinscope.core.directories import get_cache_directory
from basinscope.core.outputs import open_output


def read_metadata(key: object) -> Any:
    """Return the value cached under the JSON-serializable `key`, or None."""
    with suppress(OSError, ValueError):
        return json.loads(_get_entry_path(key).read_bytes())
    return None


def write_metadata(key: object, value: object) -> None:
    with suppress(OSError), open_output(_get_entry_path(key)) as file:  # an unwritable cache only costs time
        file.write(json.dumps(value).encode())


def get_or_compute_metadata(key: object, compute: Callable[[], Any]) -> Any:
    if (value := read_metadata(key)) is None:
        write_metadata(key, value := compute())
    return value


def get_file_signature(path: Path) -> list[object]:
    """Changes with every write to the file: unlike the modification time, the change time cannot be set back."""
    status = path.stat()
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def get_directory_signature(directory: Path) -> list[list[object]]:
    return [get_file_signature(path) for path in sorted(directory.glob("*")) if path.is_file()]


def get_library_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the versions of those distributions that are installed, without importing them."""
    versions = {}
    for name in names:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _get_entry_path(key: object) -> Path:
    digest = hashlib.sha256(json.dumps([__version__, key], sort_keys=True).encode()).hexdigest()
    return get_cache_directory() / "metadata" / f"{digest}.json"
