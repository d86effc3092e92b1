"""A store's vectors as a Dask array, whose tasks open the store wherever they run."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from uuid import uuid4

import numpy as np

from basinscope.core.cluster import current_cluster
from basinscope.core.errors import BasinscopeError, InputError
from basinscope.store.locations import open_location
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey

_BLOCK_VALUES = 4_000_000


@dataclass(frozen=True)
class StoreAddress:
    """What a task needs to open the same store, and to detect that it has changed."""

    location: str
    name: str
    allow_partial: bool
    content_checksum: str

    @classmethod
    def from_store(cls, store: StoreReader) -> StoreAddress:
        """On a cluster, this checks that every worker can open the store."""
        address = cls(store.location, store.name, store.allow_partial, _compute_content_checksum(store))
        if cluster := current_cluster.get():
            cluster.run_on_each_worker(_require_reachable, address)
        return address

    def open(self) -> StoreReader:
        try:
            store = open_location(self.location, allow_partial=self.allow_partial)
        except InputError:
            raise create_unreachable_error(self.name) from None
        if _compute_content_checksum(store) != self.content_checksum:
            raise BasinscopeError(f"{self.name} has changed, or is another store on a worker. Run the command again.")
        return store


def create_unreachable_error(name: str) -> BasinscopeError:
    return BasinscopeError(f"A worker cannot see {name}. Put it on a disk that every worker has at the same path.")


def _compute_content_checksum(store: StoreReader) -> str:
    manifest = store.manifest
    return compute_checksum([manifest.table_checksums, manifest.site_checksums, manifest.provenance])


def _require_reachable(address: StoreAddress) -> None:
    address.open()


_open_cached = lru_cache(2)(StoreAddress.open)


def read_vectors(address: StoreAddress, key: ActivationKey, rows: np.ndarray) -> np.ndarray:
    return _open_cached(address).read_rows(key, rows)


def create_lazy_vectors(store: StoreReader, key: ActivationKey, rows: np.ndarray) -> Any:
    """`rows` must be ascending. Each block consists of whole windows, which are verified as they are read."""
    import dask
    import dask.array

    lengths = store.tokens.lengths[rows] if key.tokens == "all" else np.ones(len(rows), dtype=int)
    window_rows, address = store.manifest.window_rows, StoreAddress.from_store(store)
    width = store.get_width(key.site)
    block_rows = window_rows * max(1, int(_BLOCK_VALUES / (width * window_rows * lengths.mean())))
    split_indices = np.flatnonzero(np.diff(rows // block_rows)) + 1
    blocks = [
        dask.array.from_delayed(
            dask.delayed(partial(read_vectors, address, key, indices), name=f"read-{uuid4().hex}")(),
            (int(counts.sum()), width),
            np.float32,
        )
        for indices, counts in zip(np.split(rows, split_indices), np.split(lengths, split_indices), strict=True)
    ]
    return dask.array.concatenate(blocks)
