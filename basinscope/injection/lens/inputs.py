"""The vectors that a lens reads: stored vectors, centroids, directions or features. Selecting them reads no array."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from basinscope.analysis.data.current_basins import resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from basinscope.analysis.data.sources import collect_store_notes
from basinscope.analysis.features.featured import list_featured_features
from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, LayerChoice, Site, parse_layers
from basinscope.injection.session_sae import SessionSae
from basinscope.prompts.selection import find_column, select_rows
from basinscope.store.conversions import build_point_table
from basinscope.store.directions import DirectionSource, find_direction
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

LOGIT_BATCH_SIZE = 128
_ROUNDING_ERROR = 1e-5


class VectorBlock(NamedTuple):
    labels: pd.DataFrame
    """One row for each vector, with at least the columns `id` and `layer`."""
    vectors: np.ndarray
    site: Site


type VectorBlocks = Iterator[VectorBlock]
"""The layers of each id ascend."""


@dataclass
class LensInput:
    kind: Literal["prompts", "centroids", "directions", "features"]
    layers: list[Layer]
    activation_keys: list[ActivationKey]
    parameters: dict[str, Any]
    vector_count: int
    """An upper bound, over all layers."""
    read_blocks: Callable[[], VectorBlocks]
    notes: list[str]
    """`read_blocks` may add to it."""
    sites: set[Site]


def select_vectors(
    store: StoreReader, keys: list[ActivationKey], where: list[str], *, center: bool = False
) -> LensInput:
    """`center` subtracts the mean of all stored vectors, since `where` may select a single one."""
    rows, notes = _select_rows(store, keys, where)

    def read_blocks() -> VectorBlocks:
        means = {
            key: _compute_inlier_mean(load_dataset(store, Selection(key.layer, key.tokens, site=key.site)))
            for key in keys
            if center
        }
        windows = np.split(rows, np.flatnonzero(np.diff(rows // store.manifest.window_rows)) + 1)
        for window in windows:
            ids = build_point_table(store, keys[0], window)[["id"]]
            for key in keys:
                vectors = store.read_rows(key, window)
                vectors = _subtract_mean(vectors, means[key]) if center else vectors
                yield VectorBlock(ids.assign(layer=key.layer), vectors, key.site)

    count = int(store.tokens.lengths[rows].sum()) if keys[0].tokens == "all" else len(rows)
    layers, parameters = [key.layer for key in keys], {"tokens": keys[0].tokens, "site": keys[0].site}
    return LensInput("prompts", layers, keys, parameters, count * len(keys), read_blocks, notes, {keys[0].site})


def select_centroids(
    store: StoreReader, keys: list[ActivationKey], where: list[str], by: str, keep_outliers: bool, *, center: bool
) -> LensInput:
    """`center` subtracts the mean of the selected vectors, including those with no label."""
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
            centroids = dataset.full_dataset.compute_means(groups.labels, len(groups.names))
            if center:
                centroids = _subtract_mean(centroids, _compute_inlier_mean(dataset))
            yield VectorBlock(labels, centroids, key.site)

    parameters = {"by": column, "tokens": keys[0].tokens, "site": keys[0].site, "keep_outliers": keep_outliers}
    count = store.prompts[column].iloc[rows].nunique() * len(keys)
    layers = [key.layer for key in keys]
    return LensInput("centroids", layers, keys, parameters, count, read_blocks, notes, {keys[0].site})


def select_directions(
    store: StoreReader, sources: DirectionSource | Sequence[DirectionSource], layer: LayerChoice, reverse: bool
) -> LensInput:
    """`layer` selects among the layers at which every direction has a vector."""
    source_list = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    directions = [find_direction(store, source, None) for source in source_list]
    names = [direction.name for direction in directions]
    if not names or len(set(names)) < len(names):
        raise InputError("Pass at least one --direction, and give each a distinct name.")
    common_layers = [depth for depth in directions[0].layers if all(depth in other.vectors for other in directions)]
    if not common_layers:
        raise InputError("The directions have no layer in common. Pass one --direction at a time.")
    layers = parse_layers(layer, common_layers, "the direction", all_includes_embed=False)
    sign, blocks = -1 if reverse else 1, []
    for site, members in groupby(directions, key=lambda direction: direction.site):
        pairs = list(product(members, layers))
        labels = pd.DataFrame([{"id": direction.name, "layer": name} for direction, name in pairs])
        blocks.append(VectorBlock(labels, sign * np.stack([d.get_unit_vector(name) for d, name in pairs]), site))
    fingerprints = {direction.name: direction.fingerprint for direction in directions}
    parameters = {"direction": names, "reverse": reverse, "fingerprints": fingerprints}
    keys = _list_origin_keys(store, layers)
    count, sites = len(names) * len(layers), {block.site for block in blocks}
    return LensInput("directions", layers, keys, parameters, count, lambda: iter(blocks), [], sites)


def select_features(sae: SessionSae, features: list[int], layer: LayerChoice, reverse: bool) -> LensInput:
    """No `features` selects those that the report shows."""
    store, files = sae.session.store, sae.files
    sae.check_features(features)
    layers = parse_layers(layer, [files.layer], f"SAE {files.name!r}", all_includes_embed=True)
    if not (features := features or list_featured_features(store, files.fingerprint)):
        raise InputError(f"The store has no atlas of SAE {files.name!r}. Run sae atlas first, or pass --feature.")

    def read_blocks() -> VectorBlocks:
        vectors = sae.compute_decoder_rows(np.array(features))
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        labels = pd.DataFrame({"id": list(map(str, features)), "layer": files.layer, "feature": features})
        yield VectorBlock(labels, (-1 if reverse else 1) * vectors / np.where(norms, norms, 1), files.site)

    parameters = {"sae": files.name, "sae_fingerprint": files.fingerprint, "features": features, "reverse": reverse}
    keys = _list_origin_keys(store, layers)
    return LensInput("features", layers, keys, parameters, len(features), read_blocks, [], {files.site})


def _list_origin_keys(store: StoreReader, layers: list[Layer]) -> list[ActivationKey]:
    """The default array, which is replayed, and the arrays at `layers`, so that `pack` keeps the result with them."""
    keys = (key for key in store.manifest.activation_keys if key.layer in layers)
    return list(dict.fromkeys([store.resolve_activation_key(None, None, None), *keys]))


def _compute_inlier_mean(dataset: Dataset) -> np.ndarray:
    return dataset.full_dataset.compute_means(np.where(dataset.is_inlier, 0, -1), 1)[0]


def _subtract_mean(vectors: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A difference that is only rounding error becomes zero."""
    differences = vectors - mean
    return differences * (np.linalg.norm(differences, axis=1, keepdims=True) > _ROUNDING_ERROR * np.linalg.norm(mean))


def _select_rows(store: StoreReader, keys: list[ActivationKey], where: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return the rows that match `where` and that all of `keys` have, and the store's notes."""
    shortest = min(keys, key=store.get_readable_prompts)
    rows = select_rows(store.prompts.iloc[: store.get_readable_prompts(shortest)], where)
    return rows, collect_store_notes(store, shortest)
