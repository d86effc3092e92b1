"""The vectors that the logit lens reads: stored vectors, centroids or directions. Selecting them reads no array."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from basinscope.analysis.data.current_basins import resolve_groups
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from basinscope.analysis.data.sources import collect_store_notes
from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, LayerChoice, parse_layers
from basinscope.prompts.selection import find_column, select_rows
from basinscope.store.conversions import build_point_table
from basinscope.store.directions import DirectionSource, find_direction
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

type VectorBlocks = Iterator[tuple[pd.DataFrame, np.ndarray]]
"""Pairs of a table with the columns `id` and `layer`, and a vector for each of its rows. Layers ascend."""


@dataclass
class LensInput:
    kind: Literal["prompts", "centroids", "directions"]
    layers: list[Layer]
    activation_keys: list[ActivationKey]
    parameters: dict[str, Any]
    vector_count: int
    """An upper bound, over all layers."""
    read_blocks: Callable[[], VectorBlocks]
    notes: list[str]
    """`read_blocks` may add to it."""


def select_vectors(store: StoreReader, keys: list[ActivationKey], where: list[str]) -> LensInput:
    rows, notes = _select_rows(store, keys, where)

    def read_blocks() -> VectorBlocks:
        windows = np.split(rows, np.flatnonzero(np.diff(rows // store.manifest.window_rows)) + 1)
        for window in windows:
            ids = build_point_table(store, keys[0], window)[["id"]]
            yield from ((ids.assign(layer=key.layer), store.read_rows(key, window)) for key in keys)

    count = int(store.tokens.lengths[rows].sum()) if keys[0].tokens == "all" else len(rows)
    layers, parameters = [key.layer for key in keys], {"tokens": keys[0].tokens, "site": keys[0].site}
    return LensInput("prompts", layers, keys, parameters, count * len(keys), read_blocks, notes)


def select_centroids(
    store: StoreReader, keys: list[ActivationKey], where: list[str], by: str, keep_outliers: bool
) -> LensInput:
    rows, notes = _select_rows(store, keys, where)
    column = find_column(store.prompts.columns, by)

    def read_blocks() -> VectorBlocks:
        for key in keys:
            selection = Selection(key.layer, key.tokens, where, keep_outliers=keep_outliers, site=key.site)
            dataset = load_dataset(store, selection)
            groups = resolve_groups(dataset, column)
            notes.extend(dataset.annotate_summary({}, column)["notes"])
            sizes = np.bincount(groups.labels[groups.labels >= 0])
            labels = pd.DataFrame({"id": groups.names, "layer": key.layer, "size": sizes})
            yield labels, dataset.full_dataset.compute_means(groups.labels, len(groups.names))

    parameters = {"by": column, "tokens": keys[0].tokens, "site": keys[0].site, "keep_outliers": keep_outliers}
    count = store.prompts[column].iloc[rows].nunique() * len(keys)
    return LensInput("centroids", [key.layer for key in keys], keys, parameters, count, read_blocks, notes)


def select_directions(
    store: StoreReader, sources: DirectionSource | Sequence[DirectionSource], layer: LayerChoice, reverse: bool
) -> LensInput:
    """`layer` selects among the layers at which every direction has a vector."""
    source_list = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    directions = [find_direction(store, source) for source in source_list]
    names = [direction.name for direction in directions]
    if not names or len(set(names)) < len(names):
        raise InputError("Pass at least one --direction, and give each a distinct name.")
    common_layers = [depth for depth in directions[0].layers if all(depth in other.vectors for other in directions)]
    if not common_layers:
        raise InputError("The directions have no layer in common. Pass one --direction at a time.")
    layers = parse_layers(layer, common_layers, "the direction", all_includes_embed=False)
    sign = -1 if reverse else 1
    blocks = [
        (pd.DataFrame({"id": names, "layer": name}), sign * np.stack([d.get_unit_vector(name) for d in directions]))
        for name in layers
    ]
    fingerprints = {direction.name: direction.fingerprint for direction in directions}
    parameters = {"direction": names, "reverse": reverse, "fingerprints": fingerprints}
    keys = [store.resolve_activation_key(None, None, None)]
    return LensInput("directions", layers, keys, parameters, len(names) * len(layers), lambda: iter(blocks), [])


def _select_rows(store: StoreReader, keys: list[ActivationKey], where: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return the rows that match `where` and that all of `keys` have, and the store's notes."""
    shortest = min(keys, key=store.get_readable_prompts)
    rows = select_rows(store.prompts.iloc[: store.get_readable_prompts(shortest)], where)
    return rows, collect_store_notes(store, shortest)
