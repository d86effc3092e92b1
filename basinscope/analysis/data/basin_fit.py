"""Fits basins on a dataset, assigns the points outside its sample, and evaluates their stability."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.clustering import ClusteringConfig
from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.eps_scan import scan_eps
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.algorithms.points import Points
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL, create_rng
from basinscope.analysis.algorithms.unimodality import compute_basin_p_value
from basinscope.analysis.data.confounds import measure_confounds
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import FullDataset, NearestNeighborFinder
from basinscope.analysis.data.group_table import describe_groups
from basinscope.analysis.data.stability import find_stable_range, measure_resampling_stability
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.prompts.columns import read_labels
from basinscope.store.result_cache import get_or_compute_result

BASINS: Method = Method(
    "basins",
    version=5,
    title="Basins",
    description="Unsupervised clusters, and their dependence on eps.",
    report_order=40,
    plot="maps:draw_basins",
    command="analyze basins STORE",
)
STABILITY = Method("stability", version=2)

DEFAULT_SUBSAMPLE_COUNT = 10
_FORM_THRESHOLD = 0.8


def evaluate_basins(dataset: Dataset, clustering: ClusteringConfig, subsample_count: int, seed: int) -> Result:
    """Return the basins of every point, with their stability over `subsample_count` subsamples."""
    basins = assign_basins(dataset, clustering)
    labels, summary = basins.rows["basin"].to_numpy()[dataset.point_indices], basins.summary
    if not subsample_count or not summary["basins"]:
        return basins

    def compute_stability() -> Result:
        stability = measure_resampling_stability(dataset, clustering, labels, subsample_count, create_rng(seed))
        return Result(STABILITY.name, pd.DataFrame(), stability)

    parameters = {**asdict(clustering), "draws": subsample_count, "seed": seed}
    result = get_or_compute_result(
        STABILITY, dataset.create_context(), parameters, compute_stability, depends_on=[basins]
    )
    summary["resampled_ari"] = result.summary["ari"]
    if summary["resampled_ari"] is None:
        summary["notes"].insert(0, "Stability cannot be judged: subsamples retain too few members of these basins.")
    for basin, jaccard_index in zip(summary["each_basin"], result.summary["each_basin"], strict=True):
        basin["stability"] = jaccard_index
    basins.parameters |= parameters
    return basins


def fit_basins(dataset: Dataset, clustering: ClusteringConfig) -> Result:
    """Return the basins of the fitted points only: no outlier, and none outside the sample."""
    dataset.require_points(max(2, clustering.min_samples), "Finding basins", ", or lower --min-samples")
    compute = partial(_compute_basins, dataset, clustering)
    return get_or_compute_result(BASINS, dataset.create_context(), asdict(clustering), compute)


def assign_basins(dataset: Dataset, clustering: ClusteringConfig) -> Result:
    """A point outside the sample joins the basin of its nearest sampled point, if that is within `eps`."""
    fitted, context, parameters = fit_basins(dataset, clustering), dataset.create_context(), asdict(clustering)
    if dataset.is_complete:
        return fitted

    def assign_remaining_points() -> Result:
        fitted_labels, labels = fitted.rows["basin"].to_numpy(), np.full(len(dataset.full_dataset), NOISE)
        if dataset.sample is not None:
            eps, find_nearest = fitted.summary["eps"] or np.inf, NearestNeighborFinder(dataset.vectors)
            labels = dataset.full_dataset.map_points(partial(_assign_block, find_nearest, fitted_labels, eps))
        labels[dataset.point_indices], labels[dataset.outlier_indices] = fitted_labels, NOISE
        rows, summary = _describe_basins(dataset.full_dataset, labels, dataset.is_inlier)
        return Result(BASINS.name, rows, {**fitted.summary, **summary})

    return get_or_compute_result(BASINS, context, parameters, assign_remaining_points, depends_on=[fitted])


def _assign_block(find_nearest: NearestNeighborFinder, labels: np.ndarray, eps: float, block: Points) -> np.ndarray:
    indices, distances = find_nearest(block)
    return np.where(distances <= eps, labels[indices], NOISE)


def _describe_basins(
    points: FullDataset, labels: np.ndarray, inliers: np.ndarray | slice
) -> tuple[pd.DataFrame, dict[str, Any]]:
    rows, basin_count = pd.DataFrame({"id": points.ids, "basin": labels}), int(labels.max()) + 1
    summary: dict[str, Any] = {"basins": basin_count, "noise": int((labels[inliers] == NOISE).sum())}
    if "group" in points.prompts:
        rows["group"] = read_labels(points.prompts["group"]).to_numpy()
        group_labels = pd.factorize(rows["group"])[0][inliers]
        if (is_labeled := group_labels != NOISE).any():
            pair = labels[inliers][is_labeled], group_labels[is_labeled]
            summary["ari_with_groups"] = compute_adjusted_rand_index(*pair)
    each_basin = describe_groups(points, labels, range(basin_count))[0].drop(columns="central_ids")
    return rows, {**summary, "each_basin": each_basin.to_dict("records")}


def _compute_basins(dataset: Dataset, clustering: ClusteringConfig) -> Result:
    labels, eps, tree = clustering.run(dataset.distances, dataset.valley_distances)
    basin_count, steps = int(labels.max()) + 1, scan_eps(tree, labels) if tree else []
    rows, summary = _describe_basins(FullDataset(dataset.prompts, dataset.rows, dataset.vectors), labels, slice(None))
    each_basin, max_basin_count = summary.pop("each_basin"), max([basin_count, *(step.basins for step in steps)])
    summary |= {
        "method": clustering.method,
        "eps": eps,
        "eps_chosen": eps and clustering.eps is None,
        "stable_eps": find_stable_range(steps, eps) if eps and basin_count > 1 else None,
        "min_samples": clustering.min_samples,
        "p_valley": compute_basin_p_value(dataset.valley_distances, labels, max_basin_count),
        **measure_confounds(dataset, labels),
    }
    notes = []
    if basin_count == 0:
        notes.append("Every prompt is noise at this --eps. Raise it, or omit it.")
    elif basin_count == 1 and clustering.eps is None:
        hint = " The figure shows what a smaller --eps gives." if eps else ""
        notes.append(f"Found no gap in density, so the prompts are one basin.{hint}")
    elif (summary["explained_by_form"] or 0) >= _FORM_THRESHOLD:
        notes.append(
            "The prompts' last tokens or lengths predict these basins, which may then not reflect meaning. "
            "To group the prompts by meaning, run analyze clusters."
        )
    if summary["p_valley"] > SIGNIFICANCE_LEVEL:
        notes.append(
            f"No density valley separates these basins (p_valley = {summary['p_valley']:.2g}), "
            "so they may be fragments of one cluster."
        )
    tables = {"each_basin": each_basin, "eps_scan": list(map(asdict, steps))}
    return Result(BASINS.name, rows, {**summary, **tables, "notes": notes})
