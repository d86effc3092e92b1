"""Statistics of integer labels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array


class Stability(NamedTuple):
    ari: float
    """The mean over the subsamples. NaN if there are none."""
    jaccard_indices: np.ndarray
    """Each cluster's mean Jaccard index with its best match in a subsample. NaN if none contains a member."""


def measure_stability(
    labels: np.ndarray, subsamples: Iterable[tuple[np.ndarray, np.ndarray]], is_included: np.ndarray | None = None
) -> Stability:
    """Compare `labels` with each subsample's `(rows, labels)`. The ARI covers the points of the mask `is_included`.

    The label -1 is noise, which matches no cluster.
    """
    cluster_count, rand_indices = labels.max() + 1, []
    jaccard_sums, subsample_counts = np.zeros(cluster_count), np.zeros(cluster_count)
    for rows, actual in subsamples:
        expected = labels[rows]
        included = slice(None) if is_included is None else is_included[rows]
        if len(expected[included]):
            rand_indices.append(compute_adjusted_rand_index(expected[included], actual[included]))
        overlaps = np.zeros((cluster_count + 1, actual.max() + 2))  # noise indexes the last row and column
        np.add.at(overlaps, (expected, actual), 1)
        sizes = overlaps.sum(axis=1)
        jaccard_indices = overlaps / np.maximum(sizes[:, None] + overlaps.sum(axis=0) - overlaps, 1)
        jaccard_sums += jaccard_indices[:-1, :-1].max(axis=1, initial=0)
        subsample_counts += sizes[:-1] > 0
    mean_ari = float(np.mean(rand_indices)) if rand_indices else np.nan
    return Stability(mean_ari, jaccard_sums / np.where(subsample_counts, subsample_counts, np.nan))


def compute_adjusted_rand_index(a: np.ndarray, b: np.ndarray) -> float:
    """Noise counts as one more group. Faster than scikit-learn's, since scans call it thousands of times."""
    pairs_a, pairs_b, pairs_both = map(_count_same_label_pairs, (a, b, (a + 1) * (b.max() + 2) + b))
    if pairs_a == pairs_b == pairs_both:
        return 1.0
    expected = pairs_a * pairs_b / (len(a) * (len(a) - 1) // 2)
    return (pairs_both - expected) / ((pairs_a + pairs_b) / 2 - expected)


def _count_same_label_pairs(labels: np.ndarray) -> int:
    sizes = np.unique(labels, return_counts=True)[1]
    return int(sizes @ (sizes - 1)) // 2


def build_averaging_matrix(labels: np.ndarray, label_count: int) -> csr_array:
    """Return the matrix whose product with the points is each label's mean. Negative labels are ignored."""
    members = np.flatnonzero(labels >= 0)
    weights = 1 / np.bincount(labels[members])[labels[members]]
    return csr_array((weights, (labels[members], members)), shape=(label_count, len(labels)))
