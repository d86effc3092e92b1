"""The HDF5 container: the same arrays and manifest in one file, for interchange."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from basinscope.core import limits
from basinscope.core.errors import BasinscopeError, DamagedStoreError, InputError, summarize_error
from basinscope.store.backends.files import FileBackend
from basinscope.store.schema.manifest import MANIFEST_KEY
from basinscope.store.schema.nodes import ArraySpec, GroupSpec, NodeSpec

# Filters that every HDF5 library has. Any other would be loaded as a plugin.
_BUILTIN_FILTERS = {h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_FLETCHER32}


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except BasinscopeError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DamagedStoreError(f"{path} is corrupt ({summarize_error(error)})") from error


def _get_node(file: Any, path: str) -> Any:
    """The node at `path`, or None. Raises if the node or its data is outside `file`."""
    node = file
    for name in filter(None, path.split("/")):
        link = node.get(name, getlink=True)
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise DamagedStoreError(f"{path} is a link that may resolve outside the file")
        node = node[name]
    if isinstance(node, h5py.Dataset):
        properties = node.id.get_create_plist()
        filters = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
        if node.is_virtual or node.external or filters - _BUILTIN_FILTERS:
            raise DamagedStoreError(f"{path} needs data or a filter from outside the file")
        if math.prod(node.chunks or ()) * node.dtype.itemsize > limits.MAX_FILE_BYTES:
            raise DamagedStoreError(f"{path} has chunks larger than the limit of {limits.MAX_FILE_BYTES:,} bytes")
    return node


class _Hdf5Backend(FileBackend):
    """Plain files, each as a dataset of bytes."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, key: str, limit: int) -> bytes | None:
        with _translate_errors(key):
            dataset = _get_node(self._file, key)
            if dataset is not None and (getattr(dataset, "dtype", None) != np.uint8 or dataset.size > limit):
                raise DamagedStoreError(f"{key} is not a file of at most {limit:,} bytes")
            return None if dataset is None else dataset[()].tobytes()

    def write(self, key: str, content: bytes) -> None:
        self._file.create_dataset(key, data=np.frombuffer(content, np.uint8), compression="gzip")

    def list_names(self, directory: str) -> list[str]:
        with _translate_errors(directory):
            group = _get_node(self._file, directory)
            return sorted(group) if isinstance(group, h5py.Group) else []


class Hdf5Container:
    def __init__(self, file: Any) -> None:
        self._file = file
        self.files: FileBackend = _Hdf5Backend(file)

    def read_manifest(self) -> Any | None:
        content = self.files.read(MANIFEST_KEY, limits.MAX_METADATA_BYTES)
        with _translate_errors("the manifest"):
            return None if content is None else json.loads(content)

    def write_manifest(self, document: dict[str, Any]) -> None:
        self.files.write(MANIFEST_KEY, json.dumps(document).encode())

    def create_node(self, node: NodeSpec) -> None:
        if isinstance(node, GroupSpec):
            self._file.require_group(node.path).attrs.update(node.attributes)
        elif node.path == "results":
            self._file.require_group(node.path)
        elif node.dtype == "string":
            self._file.create_dataset(node.path, node.shape, h5py.string_dtype())
        elif not node.shape[0]:  # an empty array can have no chunks
            self._file.create_dataset(node.path, node.shape, node.dtype)
        else:
            self._file.create_dataset(
                node.path,
                node.shape,
                node.dtype,
                chunks=(min(node.chunk_rows, node.shape[0]), *node.shape[1:]),
                fillvalue=np.nan if node.dtype == "float32" else -1,
                shuffle=True,
                compression="gzip",
                compression_opts=1,
                fletcher32=True,
            )

    def check_node(self, node: NodeSpec, *, may_be_longer: bool) -> None:
        path = node.path
        with _translate_errors(path):
            actual = _get_node(self._file, path)
            if isinstance(node, GroupSpec) or path == "results":
                is_valid = isinstance(actual, h5py.Group)
            else:
                is_valid = isinstance(actual, h5py.Dataset) and actual.shape == node.shape
                is_valid = is_valid and bool(
                    h5py.check_string_dtype(actual.dtype) if node.dtype == "string" else actual.dtype == node.dtype
                )
        if not is_valid:
            raise DamagedStoreError(f"{path} is missing, or has a shape or dtype that differs from the manifest")

    def read(self, spec: ArraySpec, start: int, stop: int) -> np.ndarray:
        with _translate_errors(f"{spec.path}, rows {start} to {stop - 1},"):
            dataset = _get_node(self._file, spec.path)
            return (dataset.asstr() if spec.dtype == "string" else dataset)[start:stop]

    def write(self, spec: ArraySpec, start: int, values: np.ndarray) -> None:
        if spec.dtype == "string" and any("\0" in text for text in values):
            raise InputError(f"{spec.path} holds a NUL character, which HDF5 cannot store. Pack to a .zip.")
        self._file[spec.path][start : start + len(values)] = values
