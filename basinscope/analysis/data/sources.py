"""Step 1 of loading a dataset: opening its source. Also the queries that analyses make about a store."""

import os
from collections.abc import Iterator

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, Site, get_layer_depth
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey, GenerationKey
from basinscope.store.store import Store
from basinscope.store.writing.copying import strip_local_paths

DataSource = StoreLike | np.ndarray


def open_source(source: DataSource) -> StoreReader | np.ndarray:
    if isinstance(source, Store | StoreReader | str | os.PathLike):
        return open_store(source)
    array = np.asarray(source)
    if array.dtype.kind not in "fiu" or array.ndim not in (2, 3) or not array.size or not np.isfinite(array).all():
        raise InputError(f"Expected a store, or finite numbers of shape [n, d] or [n, layers, d], not {array.shape}.")
    return array


def list_stored_layers(store: StoreReader, tokens: str | None, site: Site | None = "resid") -> list[Layer]:
    """Return the layers that have vectors for `tokens` at `site`, including `embed`."""
    key = store.resolve_activation_key(None, tokens, site)
    return store.manifest.get_site_layers(key.site)[key.tokens]


def find_matching_layer(
    store: StoreReader, layer: Layer, other: StoreReader, other_tokens: str | None, other_site: Site | None
) -> Layer:
    """Return the stored layer of `other` whose relative depth is nearest to that of `layer` in `store`."""
    depth = get_layer_depth(layer) / store.block_count * other.block_count
    layers = list_stored_layers(other, other_tokens, other_site)
    return min(layers, key=lambda stored: abs(get_layer_depth(stored) - depth))


def get_model_name(store: StoreReader) -> str | None:
    return strip_local_paths(store.provenance).get("model")


def collect_store_notes(store: StoreReader, key: ActivationKey) -> list[str]:
    """Return the capture's warnings, and a note if the store is partial."""
    notes = list(store.manifest.get_warnings(key.tokens))
    readable_count = store.get_readable_prompts(key)
    if readable_count < (total := store.manifest.prompts):
        notes.append(f"The store is partial: this covers its first {readable_count:,} of {total:,} prompts.")
    return notes


def read_last_tokens(
    store: StoreReader, key: ActivationKey, rows: np.ndarray, point_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the id and the position of the last token that each point depends on. None if that is not stored."""
    if not store.manifest.token_count or key.tokens == "generated":
        return None
    tokens = store.tokens
    if key.tokens == "all":
        positions = np.array([int(point_id.rpartition(":")[2]) for point_id in point_ids])
    else:
        positions = np.array([tokens.get_range(key.tokens, row)[-1] for row in rows])
    return tokens.ids[tokens.offsets[rows] + positions], positions


def iterate_trajectories(store: StoreReader, layer: Layer, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the decoding states of the sorted `rows`, with one storage window in memory at a time."""
    for _, window in pd.Series(rows).groupby(rows // store.manifest.window_rows):
        yield from store.read_trajectories(layer, window.to_numpy())


def get_trajectory_checksum(store: StoreReader, layer: Layer) -> str:
    return store.get_array_checksum(GenerationKey(layer))
