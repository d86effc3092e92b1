"""Opens the `store` argument of a public function."""

import os

from basinscope.store.freshness import LatestReader
from basinscope.store.locations import open_location
from basinscope.store.reader import StoreReader
from basinscope.store.store import Store, get_reader

StoreLike = Store | StoreReader | str | os.PathLike[str]


def open(path: str | os.PathLike[str], *, allow_partial: bool = False) -> Store:
    """Open a store for reading.

    Parameters
    ----------
    path
        A store's directory, a `.zip` or `.h5` file from `pack`, or an http(s), `s3://` or `hf://` URL of one of those.
    allow_partial
        Allow reading the committed prompts of an unfinished capture.

    Returns
    -------
    Store
        The open store, which every function accepts as `store`.

    Examples
    --------
    >>> basinscope.open("run.zarr").vectors(8)
    """
    return Store(LatestReader(path, allow_partial=allow_partial))


def open_store(store: StoreLike, *, allow_partial: bool = False, reload: bool = False) -> StoreReader:
    """The reader of `store`. `reload` bypasses an open store's caches, and the unpacked copy of an HDF5 file."""
    if isinstance(store, Store | StoreReader):
        if not reload:
            return get_reader(store)
        store = get_reader(store).location
    return open_location(store, allow_partial=allow_partial, unpack=not reload)
