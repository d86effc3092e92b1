"""The stability of basins under subsampling and under changes of `eps`."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from scipy.special import betainc

from basinscope.analysis.algorithms.clustering import ClusteringConfig
from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.eps_scan import ScanStep
from basinscope.analysis.algorithms.group_statistics import measure_stability
from basinscope.analysis.algorithms.sampling import sample_rows
from basinscope.analysis.data.dataset import Dataset
from basinscope.core.progress import track_steps

_SUBSAMPLE_FRACTION = 0.8
_DEFAULT_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 1_000, 2_500
_MIN_RETENTION_PROBABILITY = 0.9
_MIN_STABLE_ARI = 0.9


def find_stable_range(steps: list[ScanStep], eps: float) -> list[float]:
    """Return the interval around `eps` in which the ARI with its basins is at least `_MIN_STABLE_ARI`."""
    sides = [step for step in reversed(steps) if step.eps < eps], [step for step in steps if step.eps > eps]
    return [[eps, *(step.eps for step in takewhile(lambda s: s.ari >= _MIN_STABLE_ARI, side))][-1] for side in sides]


def measure_resampling_stability(
    dataset: Dataset, clustering: ClusteringConfig, labels: np.ndarray, subsample_count: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Recluster subsamples. Return their mean ARI, and each basin's mean Jaccard index with its best match.

    A basin is evaluated only if subsamples usually retain `min_samples` of its members; otherwise its index is NaN and
    its members are excluded from the ARI. `ari` is None if that excludes most of the clustered points.
    """
    basin_sizes, min_samples = np.bincount(labels[labels != NOISE]), clustering.min_samples
    sample_size = _choose_sample_size(basin_sizes, len(dataset), min_samples)
    # The binomial survival function.
    retention = betainc(min_samples, np.maximum(basin_sizes - min_samples + 1, 1), sample_size / len(dataset))
    is_evaluated = retention >= _MIN_RETENTION_PROBABILITY
    is_included = np.append(is_evaluated, True)[labels]  # NOISE indexes the appended value
    if sample_size <= max(2, min_samples) or not is_evaluated.any():
        subsample_count = 0
    steps = track_steps("subsample", range(subsample_count), subsample_count)
    subsamples = (sample_rows(len(dataset), sample_size, rng) for _ in steps)
    clusterings = ((rows, _cluster_subsample(dataset, clustering, rows)) for rows in subsamples)
    ari, jaccard_indices = measure_stability(labels, clusterings, is_included)
    has_ari = not np.isnan(ari) and 2 * basin_sizes[is_evaluated].sum() >= basin_sizes.sum()
    return {"ari": ari if has_ari else None, "each_basin": np.where(is_evaluated, jaccard_indices, np.nan).tolist()}


def _cluster_subsample(dataset: Dataset, clustering: ClusteringConfig, rows: np.ndarray) -> np.ndarray:
    valley_distances = distances = dataset.distances.select_subset(rows)
    if dataset.valley_distances is not dataset.distances:
        valley_distances = dataset.valley_distances.select_subset(rows)
    if clustering.eps is not None:  # a subsample is less dense, so eps is scaled by the neighbor distances
        rank = max(1, clustering.min_samples - 1)
        before, after = (np.median(each.find_neighbors(rank)[1][:, -1]) for each in (dataset.distances, distances))
        clustering = replace(clustering, eps=clustering.eps * max(1.0, float(after / before) if before else 1.0))
    return clustering.run(distances, valley_distances).labels


def _choose_sample_size(basin_sizes: np.ndarray, point_count: int, min_samples: int) -> int:
    """Increase the size until the basin of the median clustered point retains 4 x `min_samples` members."""
    median_size = np.median(np.repeat(basin_sizes, basin_sizes)) if len(basin_sizes) else point_count
    required_size = np.clip(4 * min_samples * point_count / median_size, _DEFAULT_SAMPLE_SIZE, _MAX_SAMPLE_SIZE)
    return round(min(_SUBSAMPLE_FRACTION * point_count, float(required_size)))
