"""Chooses DBSCAN's `eps` from the data, without labels.

1. Scan a log grid, from the `eps` at which the first clusters form to the one at which all points are one cluster.
2. For each pair of nearby clusters, project their points, and the noise nearest to them, on the line between their
   centroids. Find the deepest valley, and its p-value under uniform density.
3. Keep a split only if some valley is significant after correction for the search.
4. Select the split that divides the most points most evenly across its valleys, or else one cluster.

benchmarks/README.md has the rule's error rates.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import entr

from basinscope.analysis.algorithms.dbscan import NOISE, DensityTree
from basinscope.analysis.algorithms.density_gaps import WIDE_SEPARATION, DensityGapFinder, DensityValley
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.core.progress import track_steps

_GRID_SIZE = 48
_NARROW_VALLEY_LEVEL, _WIDE_VALLEY_LEVEL = 1e-5, 1e-2
"""The significance levels for a split. Small clusters can reach only the second."""
_RANKING_LEVEL = 2e-3
"""Less strict, because it only ranks the splits of data that is known to have a gap."""


@dataclass
class ScanStep:
    eps: float
    basins: int
    clustered: float
    """The fraction of points that are not noise."""
    ari: float
    """With the labels at the selected `eps`."""


def build_eps_grid(tree: DensityTree) -> np.ndarray:
    """Return a log grid from the `eps` at which clusters form to the one at which all points are one cluster."""
    max_weight = float(tree.weights.max())
    if max_weight == 0:
        return np.array([1.0])
    weights = tree.weights[tree.weights > 1e-4 * max_weight]
    # Slightly above each weight, so that the labels do not depend on its rounding.
    return np.unique(np.geomspace(np.quantile(weights, 0.02), max_weight, _GRID_SIZE)) * (1 + 1e-4)


def scan_eps(tree: DensityTree, selected_labels: np.ndarray) -> list[ScanStep]:
    steps = []
    for eps in build_eps_grid(tree).tolist():
        labels = tree.compute_labels(eps)
        ari = compute_adjusted_rand_index(labels, selected_labels)
        steps.append(ScanStep(eps, int(labels.max()) + 1, float((labels != NOISE).mean()), ari))
    return steps


def is_significant_gap(cut_count: int, valley: DensityValley) -> bool:
    """The p-value is Bonferroni-corrected for `cut_count`, the number of cuts in the finest split."""
    level = _WIDE_VALLEY_LEVEL if valley.separation >= WIDE_SEPARATION else _NARROW_VALLEY_LEVEL
    return valley.p_value * cut_count <= level


def choose_eps(
    distances: PairwiseDistances, tree: DensityTree, min_samples: int, valley_distances: PairwiseDistances
) -> float:
    """Return the `eps` of the most informative split, or of a single cluster if no valley is significant."""
    max_eps = float(build_eps_grid(tree)[-1])
    distinct = valley_distances.distinct_indices  # a duplicate is a density spike, and no evidence of a cluster
    if len(distinct) < 2 * min_samples:
        if len(distinct) > 1 and len(distances) >= min_samples * len(distinct):  # one cluster per repeated point
            return float(distances.select_subset(distinct).find_neighbors(1)[1].min()) / 2 or max_eps
        return max_eps
    if len(distinct) < len(distances):
        subset = distances.select_subset(distinct)
        valley_distances = subset if valley_distances is distances else valley_distances.select_subset(distinct)
        tree = DensityTree(subset, min_samples)

    splits: dict[bytes, tuple[float, float, np.ndarray]] = {}
    for eps in build_eps_grid(tree).tolist():
        if (labels := tree.compute_labels(eps)).max() > 0:
            upper_bound = _compute_information(np.bincount(labels[labels != NOISE]), len(labels))
            splits.setdefault(labels.tobytes(), (upper_bound, eps, labels))
    is_significant = partial(is_significant_gap, max((labels.max() for *_, labels in splits.values()), default=1))
    best_score, best_eps = 0.0, max_eps
    candidates = sorted(splits.values(), key=lambda split: -split[0])
    for upper_bound, eps, labels in track_steps("eps", candidates, len(candidates)):
        if upper_bound <= best_score:
            break
        gaps = DensityGapFinder(valley_distances, labels)
        if len(gaps.compute_group_sizes(is_significant)) > 1:
            sizes = gaps.compute_group_sizes(lambda valley: valley.p_value <= _RANKING_LEVEL or is_significant(valley))
            score = _compute_information(sizes, len(labels)) * len(sizes) / (labels.max() + 1)
            if score > best_score:
                best_score, best_eps = score, eps
    return best_eps


def _compute_information(sizes: np.ndarray, point_count: int) -> float:
    """Return the entropy of the group `sizes`, times the fraction of all points that the groups contain."""
    return float(entr(sizes / sizes.sum()).sum() * sizes.sum() / point_count)
