"""Assembles the object that the page's script reads."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from basinscope.core.progress import track_steps
from basinscope.core.result import Result
from basinscope.core.text import shorten_labels
from basinscope.plots.style import COLORS
from basinscope.report.explorer.columns import encode_column
from basinscope.report.explorer.features import encode_feature_panel
from basinscope.report.explorer.layers import LayerEncoder
from basinscope.report.explorer.points import PagePoints
from basinscope.report.explorer.scores import ScoreSources, encode_result_scores
from basinscope.report.headline import Headline
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

_MAX_PATHS = 40
_MAX_ID_LENGTH = 16
_SCALE_STEP_COUNT = 32
_SCALE_RANGES = {"light": (0, 0.9), "dark": (0.25, 1)}
"""The part of viridis that contrasts with each theme's background."""


def build_explorer_data(
    store: StoreReader,
    keys: list[ActivationKey],
    main_key: ActivationKey,
    *,
    columns: Sequence[str],
    by: str | None,
    space: str | None,
    seed: int,
    clusters: Mapping[str, Result],
    basin_spaces: Mapping[ActivationKey, str],
    results: Sequence[Result],
    scores: ScoreSources,
    headline: Headline,
) -> dict[str, Any]:
    """`clusters` has the result of each of `columns` that `analyze_clusters` wrote."""
    points = PagePoints.from_store(store, keys)
    layout_names = sorted(clusters, key=lambda name: (name != by, bool(clusters[name].parameters.get("where"))))
    layout_results = [clusters[name] for name in layout_names]
    encoder = LayerEncoder(store, points, results, layout_results, basin_spaces, scores.fits, space, seed)
    own_results = [result for result in results if result.source is store]
    layers = list(map(encoder.encode_layer, track_steps("layer", keys, len(keys))))
    fit_scores = [score for layer in layers for score in layer["scores"]]
    return {
        **points.encode_texts({key.tokens for key in keys}),
        "unit": "token" if main_key.tokens == "all" else "prompt",
        "columns": [encode_column(points.prompts[name], by, clusters, own_results) for name in columns],
        "layers": layers,
        "scores": encode_result_scores(points, scores.results, fit_scores),
        **encode_feature_panel(points, own_results),
        "paths": _list_paths(results, points.ids),
        "cards": [
            {"value": card.value, "size": card.size, "central": [i for i in indices if i >= 0]}
            for card in headline.cards
            for indices in [points.ids.get_indexer(card.central_ids).tolist()]
        ],
        "initial": {"layer": keys.index(main_key), "space": space or ("tsne" if by in clusters else "pca"), "by": by},
        "colors": COLORS,
        "scales": {
            theme: list(map(to_hex, colormaps["viridis"](np.linspace(*bounds, _SCALE_STEP_COUNT))))
            for theme, bounds in _SCALE_RANGES.items()
        },
    }


def _list_paths(results: Sequence[Result], ids: pd.Index) -> list[dict[str, Any]]:
    """Return the shortest paths of `analyze_detours`. The map draws a path's points in any layer's coordinates."""
    paths: dict[object, dict[str, Any]] = {}
    for result in results:
        if result.method == "detours":
            with suppress(AttributeError, KeyError, TypeError, ValueError):  # a malformed result
                for row in result.rows.dropna(subset="ratio").head(_MAX_PATHS).itertuples():
                    if (indices := ids.get_indexer(row.route)).min() >= 0:
                        path = {"layer": str(row.layer), "space": str(result.parameters["space"])}
                        path_key = *path.values(), row.ratio, *indices
                        paths[path_key] = path | {"ratio": float(row.ratio), "points": indices.tolist()}
    ends = shorten_labels((ids[path["points"][end]] for path in paths.values() for end in (0, -1)), _MAX_ID_LENGTH)
    return [
        path | {"label": f"{a} to {b}: {path['ratio']:.2f} at layer {path['layer']}"}
        for path, (a, b) in zip(paths.values(), batched(ends, 2, strict=True), strict=True)
    ]
