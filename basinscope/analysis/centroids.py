"""`analyze centroids`: the mean of each basin, or of each value of a column."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.sampling import create_rng, sample_rows
from basinscope.analysis.algorithms.silhouette import compute_silhouettes
from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.group_table import describe_groups
from basinscope.analysis.data.inheritance import inherit_from_column, inherit_from_direction
from basinscope.analysis.data.pipeline import analyze_each_layer, load_dataset
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource, open_source
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod, Space
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.directions import Direction, DirectionSource, find_direction
from basinscope.store.result_cache import get_or_compute_result

CENTROIDS = Method(
    "centroids",
    version=4,
    title="Centroids",
    description="Each group's centroid, size and radius.",
    report_order=60,
    plot="maps:draw_centroids",
    command="analyze centroids STORE",
)

_MAX_SILHOUETTE_POINTS = 10_240
_MAX_SILHOUETTE_GROUPS = 1_000


@document_parameters
def analyze_centroids(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    by: str | None = None,
    direction: DirectionSource | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    seed: int = 0,
    space: Space | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
) -> Result:
    """Describe the centroid of each basin or group.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    direction
        Add each group's mean score along this direction, in the stored vectors' own coordinates. Unless `layer`,
        `tokens` or `site` is given, it scores the vectors that the direction came from.

    Returns
    -------
    Result
        One row per layer and group, with the columns `layer`, `basin`, `size`, `radius`, `nearest_id` and
        `central_ids`, and where they apply `groups`, `nearest_text` and `mean_score`. The centroids are in
        `arrays["centroids"]`, in the coordinates of `space`.

    Examples
    --------
    >>> basinscope.analyze_centroids("run.zarr", by="group").arrays["centroids"]
    """
    basin_options, source, resolved = BasinOptions(eps, min_samples, method, basin_sample), open_source(store), None
    scored = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site)
    selection = inherit_from_column(source, scored, by)
    if direction is not None:
        if isinstance(source, np.ndarray) or scored.uses_codes:
            raise InputError("--direction scores a store's raw vectors, not codes or an array.")
        resolved = find_direction(source, direction, site)
        if selection == scored:
            selection = scored = inherit_from_direction(source, scored, resolved)
        else:  # the column and the direction each have their own vectors
            scored = inherit_from_direction(source, scored, resolved)
            selection = replace(selection, notes=selection.notes + scored.notes)

    def analyze_layer(dataset: Dataset) -> Result:
        groups = resolve_groups(dataset, by, basin_options)
        context = dataset.create_context(groups.column, exact=by is not None and not dataset.transform)
        parameters, compute = {**groups.parameters, "seed": seed}, partial(_compute_centroids, dataset, groups, seed)
        result = get_or_compute_result(CENTROIDS, context, parameters, compute, depends_on=[groups])
        if resolved is not None:
            vectors = scored if layer is None and scored.layer is not None else replace(scored, layer=dataset.layer)
            result.rows["mean_score"] = _compute_mean_scores(dataset, groups, resolved, vectors)
            result.parameters["direction"] = resolved.name
        return result

    return analyze_each_layer(analyze_layer, source, selection)


def _compute_mean_scores(dataset: Dataset, groups: Groups, direction: Direction, selection: Selection) -> np.ndarray:
    """`selection` has the vectors to score, which may be of other tokens than those of `dataset`."""
    assert dataset.store is not None
    key, labels = dataset.activation_key, groups.labels
    tokens, site = selection.tokens or key.tokens, selection.site or key.site
    scored = load_dataset(dataset.store, replace(selection, tokens=tokens, site=site, where=dataset.where, space=None))
    if scored.activation_key != key or dataset.codes:
        prompt_labels = pd.Series(labels).groupby(dataset.full_dataset.rows).max()
        labels = np.where(scored.is_inlier, prompt_labels[scored.full_dataset.rows], NOISE)
    means = scored.full_dataset.compute_means(labels, len(groups.names))
    direction.require_site(site)
    return means @ direction.get_unit_vector(scored.layer)


def _compute_centroids(dataset: Dataset, groups: Groups, seed: int) -> Result:
    labels, group_count = groups.labels, len(groups.names)
    summary: dict[str, Any] = {**groups.parameters, "notes": []}
    if groups.basins is not None:
        summary = {key: groups.basins.summary[key] for key in ("noise", "eps", "notes")} | groups.summary
    rows, centroids = describe_groups(dataset.full_dataset, labels, groups.names)
    sample, silhouette = sample_rows(len(dataset), _MAX_SILHOUETTE_POINTS, create_rng(seed)), np.nan
    if 1 < group_count <= _MAX_SILHOUETTE_GROUPS and group_count < (labels != NOISE).sum():
        (silhouette,) = compute_silhouettes(
            dataset.distances.select_subset(sample), [labels[dataset.point_indices][sample]]
        )
        if len(sample) < dataset.is_inlier.sum():
            summary["notes"].append(f"The silhouette is that of a sample of {len(sample):,} prompts.")
    arrays = {"centroids": centroids, "labels": labels, **dataset.feature_columns}
    return Result(CENTROIDS.name, rows, {"basins": group_count, "silhouette": silhouette, **summary}, arrays=arrays)
