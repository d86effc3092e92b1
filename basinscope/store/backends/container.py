"""The interface that the Zarr and HDF5 containers implement."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from basinscope.core.errors import DamagedStoreError
from basinscope.store.backends.files import FileBackend
from basinscope.store.schema.nodes import ArraySpec, NodeSpec


class MissingDataError(DamagedStoreError):
    """A chunk or a metadata file is absent, which in an unfinished store may mean that it is not written yet."""


class Container(Protocol):
    files: FileBackend
    """Holds the JSON documents under `results/`."""

    def read_manifest(self) -> Any | None: ...

    def write_manifest(self, document: dict[str, Any]) -> None: ...

    def create_node(self, node: NodeSpec) -> None:
        """Create or resize an array, or create a group."""

    def check_node(self, node: NodeSpec, *, may_be_longer: bool) -> None:
        """Raise a DamagedStoreError unless the node matches its specification."""

    def read(self, spec: ArraySpec, start: int, stop: int) -> np.ndarray: ...

    def write(self, spec: ArraySpec, start: int, values: np.ndarray) -> None:
        """Replace whole chunks. `start` must be the first row of a chunk."""


def read_incrementally(
    read: Callable[[ArraySpec, int, int], np.ndarray], spec: ArraySpec, start: int, stop: int
) -> np.ndarray:
    """Allocate as chunks are read, so that a declared size without chunks allocates nothing."""
    step = 16 * spec.chunk_rows
    blocks = [read(spec, block_start, min(block_start + step, stop)) for block_start in range(start, stop, step)]
    return np.concatenate(blocks) if blocks else np.empty((0, *spec.shape[1:]), spec.dtype)
