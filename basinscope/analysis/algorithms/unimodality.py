"""P-values for the null hypothesis that clustered data is unimodal along every line.

That includes Gaussian, uniform and heavy-tailed data. The labels were fitted to the same points, so each p-value is
Bonferroni-corrected for that search. The trial counts are empirical; benchmarks/error_rates.py measures their level.
"""

import numpy as np

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.density_gaps import WIDE_SEPARATION, DensityGapFinder, DensityValley
from basinscope.analysis.algorithms.distances import PairwiseDistances

_WIDE_TRIAL_COUNT = 5
"""Few, because unimodal data rarely has a valley of `WIDE_SEPARATION`."""
_EPS_SEARCH_TRIAL_COUNT = 5_000
"""With `_WIDE_TRIAL_COUNT`, makes p <= 0.05 the criterion by which `choose_eps` accepts a split."""
_KMEANS_TRIALS_PER_POINT = 2
_MIN_CLUSTER_SIZE = 5


def compute_kmeans_p_value(distances: PairwiseDistances, labels: np.ndarray) -> float:
    """Tests for a density valley that separates some k-means clusters from the rest."""
    return _compute_p_value(distances, labels, int(labels.max()), _KMEANS_TRIALS_PER_POINT * len(distances))


def compute_basin_p_value(distances: PairwiseDistances, labels: np.ndarray, max_basin_count: int) -> float:
    """Tests for a density valley that separates some basins from the rest. `eps` may be tuned on the same points.

    `distances` are the dataset's `valley_distances`.
    `max_basin_count` is the largest number of basins that any `eps` gives.
    """
    return _compute_p_value(distances, labels, max(max_basin_count - 1, int(labels.max())), _EPS_SEARCH_TRIAL_COUNT)


def _compute_p_value(
    distances: PairwiseDistances, labels: np.ndarray, cut_count: int, narrow_trial_count: int
) -> float:
    """NaN for fewer than two clusters. Duplicate points count once, because they are density spikes."""
    labels = labels[distances.distinct_indices]
    # A tiny cluster shows no valley toward any neighbor, so it would connect clusters that are separate.
    large_clusters = np.flatnonzero(np.bincount(labels[labels != NOISE]) >= _MIN_CLUSTER_SIZE)
    if len(large_clusters) > 1:
        labels[~np.isin(labels, large_clusters)] = NOISE
    is_clustered = labels != NOISE
    labels[is_clustered] = np.unique(labels[is_clustered], return_inverse=True)[1]
    if labels.max() < 1:
        return np.nan

    def correct_p_value(valley: DensityValley) -> float:
        trial_count = _WIDE_TRIAL_COUNT if valley.separation >= WIDE_SEPARATION else narrow_trial_count
        return min(1.0, valley.p_value * cut_count * trial_count)

    gaps = DensityGapFinder(distances.select_subset(distances.distinct_indices), labels)
    return gaps.find_split_threshold(correct_p_value)
