"""Selects the arrays that the map shows, and the one that the page opens with."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from basinscope.core.layers import LayerChoice, Site, get_layer_depth
from basinscope.core.result import Result
from basinscope.plots.style import slice_evenly
from basinscope.report.saved_results import get_activation_key
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

_DEFAULT_LAYER_COUNT, _LARGE_STORE_LAYER_COUNT = 6, 2
_MAX_SMALL_STORE_PROMPTS = 5_000
"""Each layer needs all pairwise distances, and its basins: about two CPU minutes for 20,000 prompts of width 768."""


def select_map_keys(
    store: StoreReader,
    layer: LayerChoice | None,
    tokens: str | None,
    site: Site | None,
    by: str | None,
    clusters: Mapping[str, Result],
    basin_keys: Sequence[ActivationKey],
    tuned_keys: Collection[ActivationKey],
) -> tuple[str | None, list[ActivationKey], ActivationKey]:
    """Return the column that the page opens with (None for the basins), the arrays, and the one that it opens with."""
    cluster_keys = {name: get_activation_key(result) for name, result in clusters.items()}
    if site is None and by in cluster_keys:
        site = cluster_keys[by].site
    site = store.resolve_site(site)
    cluster_keys = {name: key for name, key in cluster_keys.items() if key.site == site}
    if by is None:
        names = (name for name, key in cluster_keys.items() if _is_selected(store, key, layer, tokens))
        by = min(names, key=lambda name: (name != "cluster", name), default=None)
    preferred_key = _select_tuned_key(store, tuned_keys, layer, tokens, site) if by is None else cluster_keys.get(by)
    choice = preferred_key.tokens if tokens is None and preferred_key else tokens
    keys = store.resolve_activation_keys("all" if layer is None else layer, choice, site)
    main_layer = store.resolve_layers([key.layer for key in keys], None, "")[0]
    main_key = next(key for key in keys if key.layer == main_layer)
    if preferred_key and _is_selected(store, preferred_key, layer, tokens):
        main_key = preferred_key
    if layer is not None:
        return by, keys, main_key
    count = _DEFAULT_LAYER_COUNT if len(store) <= _MAX_SMALL_STORE_PROMPTS else _LARGE_STORE_LAYER_COUNT
    spaced = [keys[index] for index in np.unique(np.linspace(0, len(keys) - 1, count).round().astype(int))]
    spaced.remove(min(spaced, key=lambda key: abs(get_layer_depth(key.layer) - get_layer_depth(main_key.layer))))
    analyzed = [
        key
        for key in dict.fromkeys([*cluster_keys.values(), *basin_keys])
        # All layers of the map have the same points: prompts, or tokens.
        if key.site == site
        and (key.tokens == main_key.tokens or (tokens is None and "all" not in (key.tokens, main_key.tokens)))
    ]
    selected = {main_key, *spaced, *analyzed[slice_evenly(len(analyzed), count)]}
    return (
        by,
        sorted(selected, key=lambda key: (key.tokens != main_key.tokens, key.tokens, get_layer_depth(key.layer))),
        main_key,
    )


def _select_tuned_key(
    store: StoreReader, tuned_keys: Collection[ActivationKey], layer: LayerChoice | None, tokens: str | None, site: Site
) -> ActivationKey | None:
    """Of the selected arrays with current basins, return one at the layer nearest the default, or None."""
    keys = [
        key
        for key in store.manifest.activation_keys
        if key in tuned_keys and key.site == site and _is_selected(store, key, layer, tokens)
        if tokens is not None or key.tokens != "all"
    ]
    if not keys:
        return None
    nearest_layer = store.resolve_layers([key.layer for key in keys], None, "")[0]
    return next(key for key in keys if key.layer == nearest_layer)


def _is_selected(store: StoreReader, key: ActivationKey, layer: LayerChoice | None, tokens: str | None) -> bool:
    """Return whether `key` is among the arrays that `layer` and `tokens` select, where None selects any."""
    if tokens is not None and store.resolve_token_choice(tokens) != key.tokens:
        return False
    return layer is None or key.layer in store.resolve_layers(store.manifest.layers, layer, "the store")
