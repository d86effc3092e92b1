"""Mean silhouettes of many labelings, from one pass over the distances."""

from collections.abc import Sequence

import numpy as np

from basinscope.analysis.algorithms.distances import PairwiseDistances


def compute_silhouettes(distances: PairwiseDistances, labelings: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return scikit-learn's score for each labeling, or NaN for a single cluster. Label -1 is ignored."""
    labels = np.asarray(labelings)
    labeling_count, cluster_count = len(labels), max(1, int(labels.max()) + 1)
    one_hot = (labels.T[:, None, :] == np.arange(cluster_count)[:, None]).astype(
        np.float32
    )  # [point, cluster, labeling]
    sizes, totals = one_hot.sum(axis=0), np.zeros(labeling_count)
    for rows, block in distances.iterate_blocks():
        sums = (block @ one_hot.reshape(len(distances), -1)).reshape(len(rows), cluster_count, labeling_count)
        membership = one_hot[rows]
        cluster_sizes = np.einsum("pcl,cl->pl", membership, sizes)
        with np.errstate(divide="ignore", invalid="ignore"):  # for singletons and empty clusters, which are masked
            within = np.einsum("pcl,pcl->pl", membership, sums) / (cluster_sizes - 1)
            nearest = np.where((membership > 0) | (sizes == 0), np.inf, sums / sizes).min(axis=1)
            scores = (nearest - within) / np.maximum(nearest, within)
        totals += np.where(cluster_sizes > 1, np.nan_to_num(scores), 0).sum(axis=0, dtype=np.float64)
    return np.where((sizes > 0).sum(axis=0) > 1, totals / np.maximum(1, sizes.sum(axis=0)), np.nan)
