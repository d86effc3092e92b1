"""`analyze project`: two-dimensional coordinates of the prompts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_optional_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.inheritance import inherit_from_column
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import MAX_POINTS, PROJECTIONS, Selection
from basinscope.analysis.data.sources import DataSource, open_source
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod, Projection
from basinscope.prompts.columns import read_labels
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.result_cache import get_or_compute_result

PROJECTION = Method(
    "projection",
    version=3,
    title="Projection",
    description="The prompts in two dimensions.",
    report_order=45,
    plot="maps:draw_projection",
    command="analyze project STORE",
)


@document_parameters
def analyze_project(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    space: Projection = "pca",
    by: str | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    seed: int = 0,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    remove: str | None = None,
    keep_outliers: bool = False,
) -> Result:
    """Project the prompts, or with `sae` their codes, to two dimensions.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    space
        The layout.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id`, `x` and `y` (missing for outliers), `basin`
        (before the projection) and `group`. With `by`, `group` holds that column and there is no basin.

    Examples
    --------
    >>> basinscope.analyze_project("run.zarr", space="umap", by="group").plot("map.png")
    """
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    if space not in PROJECTIONS:
        raise InputError(f"--space must be pca or umap here, not {space!r}.")

    def analyze_layer(dataset: Dataset) -> Result:
        groups = resolve_optional_groups(dataset.unprojected, by, basin_options)
        context, parameters = (
            dataset.create_context(groups.column if groups else None),
            groups.parameters if groups else {},
        )
        compute = partial(_compute_projection, dataset, groups)
        return get_or_compute_result(PROJECTION, context, parameters, compute, depends_on=[groups])

    selection = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site, remove=remove)
    source = open_source(store)
    return analyze_each_layer(analyze_layer, source, inherit_from_column(source, selection, by))


def _compute_projection(dataset: Dataset, groups: Groups | None) -> Result:
    points, by = dataset.full_dataset, groups.column if groups else None
    rows = pd.DataFrame(points.map_points(lambda block: block[:, :2]), columns=["x", "y"])
    rows.iloc[dataset.outlier_indices] = np.nan
    rows.insert(0, "id", points.ids)
    if (column := by or "group") in points.prompts:
        rows["group"] = read_labels(points.prompts[column]).to_numpy()
    if groups and by is None:
        rows["basin"] = groups.labels
    total = (dataset.unprojected.distances.centroid_distances**2).sum()
    fractions = (dataset.vectors[:, :2] ** 2).sum(axis=0) / total if total and dataset.space == "pca" else None
    return Result(PROJECTION.name, rows, {"shares_of_variance": fractions, **(groups.summary if groups else {})})
