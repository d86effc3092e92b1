"""Output paths: validation against a command's inputs, atomic writes, and ownership of output directories."""

import errno
import glob
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import BinaryIO

from basinscope.core.errors import InputError, OutputConflictError
from basinscope.core.filesystem import UNFINISHED_SUFFIX, replace_atomically
from basinscope.core.store_paths import STORE_MARKER, is_store_file, is_system_file

PathLike = str | os.PathLike[str]

REPORT_SIGNATURE = b'<meta name="generator" content="basinscope'
_MODEL_FILE_SUFFIXES = {".bin", ".jinja", ".json", ".model", ".npz", ".pt", ".py", ".safetensors", ".txt"}
_INDEX_NAME = ".basinscope-outputs.json"


def check_output_paths(outputs: Mapping[str, PathLike | None], inputs: Iterable[object] = ()) -> None:
    """Raise `OutputConflictError` if writing an output would modify an input, a store or another output.

    `outputs` maps option names to paths. `inputs` holds paths, open stores, loaded models or lists of those;
    other values, such as arrays and None, are ignored.
    """
    paths = {option: resolve_path(path) for option, path in outputs.items() if path and not _is_stream_or_url(path)}
    input_paths = list(_find_input_paths(inputs))
    for option, path in paths.items():
        for input_path in input_paths:
            if _is_same_path(path, input_path):
                reason = f"is the input {input_path}"
            elif _is_inside(path, input_path) and _is_store_directory(input_path):
                reason = f"is inside the input store {input_path}"
            elif _is_inside(path, input_path) and path.suffix in _MODEL_FILE_SUFFIXES and path.is_file():
                reason = f"is a file of the input {input_path}"
            else:
                continue
            raise OutputConflictError(f"{option} {outputs[option]} {reason}. Choose another output path.")
        for parent in path.parents:
            if (parent / STORE_MARKER).is_file() and is_store_file(path.relative_to(parent)):
                raise OutputConflictError(
                    f"{option} {outputs[option]} is a file of the store {parent}. Choose another output path."
                )
    for (first_option, first), (second_option, second) in combinations(paths.items(), 2):
        if _is_same_path(first, second):
            raise OutputConflictError(f"{first_option} and {second_option} are both {first}. Give each its own path.")


def expand_user(path: PathLike) -> str:
    """Expand a leading `~`. Unlike `Path.expanduser`, keeps a URL intact and accepts a file name such as `~tmp.csv`."""
    return os.path.expanduser(path)  # noqa: PTH111


def resolve_path(path: PathLike) -> Path:
    return Path(expand_user(path)).resolve()


def _is_stream_or_url(path: PathLike) -> bool:
    """Whether `path` is a URL, a pipe, a device or a file descriptor such as /dev/stdout."""
    expanded = expand_user(path)
    if "://" in expanded or expanded.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return (file := Path(expanded)).exists() and not (file.is_file() or file.is_dir())


def _find_input_paths(inputs: Iterable[object]) -> Iterator[Path]:
    for value in inputs:
        if isinstance(value, str | os.PathLike):
            if os.fspath(value) and Path(expand_user(value)).exists():
                yield resolve_path(value)
        elif isinstance(value, list | tuple):
            yield from _find_input_paths(value)
        elif hasattr(type(value), "block_count") and hasattr(value, "location"):  # a StoreReader, and its local model
            yield from _find_input_paths([value.location, getattr(value, "provenance", {}).get("model")])
        elif isinstance(name := getattr(getattr(value, "checkpoint", None), "name", None), str):  # a Model
            yield from _find_input_paths([name])


def _is_same_path(first: Path, second: Path) -> bool:
    """`samefile` also detects hard links, bind mounts and case-insensitive file systems."""
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _is_inside(path: Path, directory: Path) -> bool:
    return any(_is_same_path(parent, directory) for parent in path.parents)


def _is_store_directory(path: Path) -> bool:
    return (path / "zarr.json").is_file() or (path / STORE_MARKER).is_file()


@contextmanager
def open_output(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that atomically replaces `path` when the block exits without an exception.

    Expands `~`, creates parent directories, writes through a symbolic link and keeps an existing file's permissions.
    """
    if _is_stream_or_url(path):
        with Path(expand_user(path)).open("ab") as stream:
            yield stream
        return
    target = resolve_path(path)
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    prefix = f".{target.name[:50]}."
    _remove_orphaned_files(target.parent, prefix)
    with replace_atomically(target, f"{prefix}{os.getpid()}-{os.urandom(4).hex()}") as temporary:
        anonymous_file = _open_anonymous_file(target.parent)
        with anonymous_file or temporary.open("x+b") as file:
            yield file
            if anonymous_file:
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, follow_symlinks=True)
        with suppress(OSError):  # the target is new, or the file system has no permissions
            shutil.copymode(target, temporary)


def _open_anonymous_file(directory: Path) -> BinaryIO | None:
    """A file with no name, which the kernel deletes even after SIGKILL. None where O_TMPFILE is unsupported."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _remove_orphaned_files(directory: Path, prefix: str) -> None:
    """Delete the temporary files of killed processes that were writing the same output."""
    for path in directory.glob(f"{glob.escape(prefix)}*-????????{UNFINISHED_SUFFIX}"):
        import psutil

        process_id = path.name.removeprefix(prefix).partition("-")[0]
        if process_id.isdecimal() and not psutil.pid_exists(int(process_id)):
            path.unlink(missing_ok=True)


def has_signature(path: Path, signature: bytes) -> bool:
    """Whether `path` is a file whose first 4 KiB contain `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(4096)


class OutputDirectory:
    """The `--out` directory of the demo or a study, which may also hold the user's files.

    An index in the directory records the digest of each output that basinscope wrote. An existing path that is not in
    the index is never replaced, and one that was modified since is replaced only with `overwrite`. Stores and reports
    are recognized by their content, so they are not indexed.
    """

    def __init__(
        self, path: PathLike, names: Iterable[str] = (), *, inputs: Iterable[object] = (), overwrite: bool = False
    ) -> None:
        """Check the outputs `names`, relative to `path`, before any work. Writes nothing."""
        self.path = Path(expand_user(path))
        self._inputs, self._overwrite = list(inputs), overwrite
        is_blocked = any(parent.is_file() for parent in (self.path, *self.path.parents))
        if "://" in str(path) or is_blocked or _is_store_directory(self.path):
            raise InputError(f"--out {path} is a store, a URL or a file, or is below a file. Give a directory.")
        self._digests = self._read_index()
        for name in names:
            self._check_ownership(name)

    @contextmanager
    def reserve_path(self, name: str) -> Iterator[Path]:
        """Yield the path of the file or directory `name` to write to, and record it in the index."""
        self._check_ownership(name)
        self._write_index_entry(name, None)  # None matches any content, so that a killed run can be resumed
        try:
            yield self.path / name
        finally:
            self._write_index_entry(name, _compute_digest(self.path / name))

    def _check_ownership(self, name: str) -> None:
        path = self.path / name
        check_output_paths({"The output": path}, self._inputs)
        digest = _compute_digest(path)
        if not digest or has_signature(path, REPORT_SIGNATURE):
            return
        if name not in self._digests:
            raise OutputConflictError(
                f"{path} exists and was not written by this command, so it is never replaced. "
                "Move it, or choose another --out."
            )
        if self._digests[name] not in (None, digest) and not self._overwrite:
            raise OutputConflictError(
                f"{path} was modified after basinscope wrote it. Move it, choose another --out, or pass --overwrite."
            )

    def _read_index(self) -> dict[str, str | None]:
        index_path = self.path / _INDEX_NAME
        try:
            return dict(json.loads(index_path.read_bytes())) if index_path.is_file() else {}
        except (TypeError, ValueError) as error:
            raise InputError(f"{index_path} is not a valid index. Delete it, or choose another --out.") from error

    def _write_index_entry(self, name: str, digest: str | None) -> None:
        self._digests[name] = digest
        if digest == "":
            del self._digests[name]
        with open_output(self.path / _INDEX_NAME) as file:
            file.write(json.dumps(self._digests, indent=1, sort_keys=True).encode())


def _compute_digest(path: Path) -> str:
    """The SHA-256 of a file or of a directory's files. Empty if there is no file at or below `path`."""
    if path.is_dir():
        digests = [_compute_digest(child) for child in sorted(path.iterdir()) if not is_system_file(child)]
        return hashlib.sha256("".join(digests).encode()).hexdigest() if any(digests) else ""
    if not os.path.lexists(path):
        return ""
    if not path.is_file():
        return "not a regular file"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
