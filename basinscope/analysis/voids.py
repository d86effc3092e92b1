"""`analyze voids`: tests for a density minimum between two groups."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.density_gaps import compute_valley_p_value
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.group_statistics import build_averaging_matrix
from basinscope.analysis.algorithms.points import to_dense
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL, create_rng
from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.inheritance import inherit_from_column
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource, open_source
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod, FullSpace
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.result_cache import get_or_compute_result

VOIDS = Method(
    "voids",
    version=4,
    title="Voids",
    description="Tests for a density minimum between each pair of groups.",
    report_order=50,
    plot="geometry:draw_voids",
    command="analyze voids STORE",
)

_MIN_TESTED_SIZE = 5
_MIN_CONCLUSIVE_SIZE = 8
_MAX_GROUPS = 200
_TRIALS_PER_POINT = 0.3
"""The Bonferroni factor for choosing the deepest valley. It was fitted on uniform samples, the worst case."""
_COLUMNS = ["a", "b", "size_a", "size_b", "separation", "p_value"]


@document_parameters
def analyze_voids(
    store: DataSource,
    *,
    layer: LayerChoice | None = None,
    by: str | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    seed: int = 0,
    space: FullSpace | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
) -> Result:
    """Test for a density minimum between each pair of basins or groups.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.

    Returns
    -------
    Result
        One row per layer and pair, with the columns `layer`, `a`, `b`, `size_a`, `size_b`, `separation` (in standard
        deviations), `p_value`, `p_adjusted` (Holm) and `verdict`.

    Examples
    --------
    >>> basinscope.analyze_voids("run.zarr", layer=8, by="group").rows
    """
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)

    def analyze_layer(dataset: Dataset) -> Result:
        groups = resolve_groups(dataset, by, basin_options)
        parameters, compute = {**groups.parameters, "seed": seed}, partial(_test_voids, dataset, groups, seed)
        return get_or_compute_result(
            VOIDS, dataset.create_context(groups.column), parameters, compute, depends_on=[groups]
        )

    selection = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site)
    selection = inherit_from_column(source := open_source(store), selection, by, allows_projection=False)
    return analyze_each_layer(analyze_layer, source, selection.require_unprojected("A test of voids"))


def _test_voids(dataset: Dataset, groups: Groups, seed: int) -> Result:
    labels, names = groups.labels[dataset.point_indices], groups.names
    if len(names) > _MAX_GROUPS:
        raise InputError(f"There are {len(names):,} groups, and the limit is {_MAX_GROUPS}. Select some with --where.")
    rows = run_void_tests(dataset.valley_distances, labels, len(names), create_rng(seed))
    for column in "a", "b":
        rows[column] = [names[label] for label in rows[column]]
    p_values = rows["p_value"].dropna().sort_values(kind="stable")
    rows["p_adjusted"] = (p_values * np.arange(len(p_values), 0, -1)).cummax().clip(upper=1)  # Holm's correction
    if groups.basins is not None:  # the basins were fitted to these points
        rows["p_adjusted"] = rows["p_adjusted"].clip(lower=groups.basins.summary["p_valley"])
    is_void = rows["p_adjusted"] <= SIGNIFICANCE_LEVEL
    is_inconclusive = ~is_void & (rows[["size_a", "size_b"]].min(axis=1) < _MIN_CONCLUSIVE_SIZE)
    rows["verdict"] = np.select([is_void, is_inconclusive], ["void", "too small to tell"], "no void")
    summary = {"by": groups.column, "groups": len(names), "pairs": len(rows)}
    summary |= {"tested_pairs": int((~is_inconclusive).sum()), "voids": int(is_void.sum())}
    notes = []
    if len(names) < 2:
        notes.append(
            f"There is {'one' if names else 'no'} {groups.kind}, so no pair to test. --by COLUMN tests your own groups."
        )
    if is_inconclusive.any():
        notes.append(
            f"{is_inconclusive.sum():,} pair(s) are too small to tell: a group has under {_MIN_CONCLUSIVE_SIZE} "
            f"distinct prompts{'' if dataset.sample is None else ' in the sample'}."
        )
    return Result(VOIDS.name, rows, {**summary, **groups.summary, "notes": notes})


def run_void_tests(
    distances: PairwiseDistances, labels: np.ndarray, label_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return one row per pair of labels. Duplicate points count once, because they are density spikes."""
    distinct = distances.distinct_indices
    tester = _CentroidLineTester(distances.select_subset(distinct), labels[distinct], label_count, rng)
    records = [(a, b, *tester.sizes[[a, b]], *tester.test_pair(a, b)) for a, b in combinations(range(label_count), 2)]
    return pd.DataFrame(records, columns=_COLUMNS).astype({"separation": float, "p_value": float})


class _CentroidLineTester:
    """Two-fold cross-fitting: each half of the points is projected on the line between centroids of the other half."""

    def __init__(
        self, distances: PairwiseDistances, labels: np.ndarray, label_count: int, rng: np.random.Generator
    ) -> None:
        self.sizes = np.bincount(labels[labels != NOISE], minlength=label_count)
        order = np.lexsort((rng.random(len(labels)), labels))
        self._folds = []
        for train, test in (order[::2], order[1::2]), (order[1::2], order[::2]):
            centroids = to_dense(build_averaging_matrix(labels[train], label_count) @ distances.points[train])
            products = (distances.points[test] @ centroids.T).T.copy()
            self._folds.append((labels[test], distances.squared_norms[test], products, centroids @ centroids.T))

    def test_pair(self, a: int, b: int) -> tuple[float, float]:
        """Return the groups' separation in pooled standard deviations, and the p-value of their deepest valley."""
        if self.sizes[[a, b]].min() < _MIN_TESTED_SIZE:
            return np.nan, np.nan
        positions, labels = map(np.concatenate, zip(*(_project_fold(a, b, *fold) for fold in self._folds), strict=True))
        low, high = np.median(positions[labels == a]), np.median(positions[labels == b])
        std = np.sqrt((positions[labels == a].var() + positions[labels == b].var()) / 2)
        trial_count = max(1, _TRIALS_PER_POINT * len(positions))
        p_value = min(1.0, trial_count * compute_valley_p_value(np.sort(positions), low, high)) if low < high else 1.0
        return (high - low) / std if std else np.nan, p_value


def _project_fold(
    a: int, b: int, labels: np.ndarray, squared_norms: np.ndarray, products: np.ndarray, gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the labels of the points near the line from centroid `a` to centroid `b`."""
    length = np.sqrt(max(gram[a, a] + gram[b, b] - 2 * gram[a, b], 1e-300))
    positions = (products[b] - products[a] - gram[a, b] + gram[a, a]) / length
    squared_residuals = squared_norms - 2 * products[a] + gram[a, a] - positions**2
    # Without the other groups' points near the line, two slices of one cluster would have a gap between them.
    is_member = (labels == a) | (labels == b)
    is_near = is_member | (squared_residuals <= squared_residuals[is_member].max() + 1e-9 * squared_norms.max())
    midpoint = (np.median(positions[labels == a]) + np.median(positions[labels == b])) / 2
    return positions[is_near] - midpoint, labels[is_near]
