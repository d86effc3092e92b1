"""The nearest-centroid classifier."""

import numpy as np

from basinscope.analysis.algorithms.points import Points, compute_squared_norms, to_dense


def compute_squared_distances(points: Points, centroids: Points) -> np.ndarray:
    """Return `[points, centroids]`. Dense points should be centered, or the subtraction loses precision."""
    products = to_dense(points @ centroids.T)
    return compute_squared_norms(points)[:, None] - 2 * products + compute_squared_norms(centroids)


def compute_nearest_centroid_accuracy(
    squared_distances: np.ndarray, labels: np.ndarray, *, leave_one_out: bool
) -> float:
    """Return the balanced accuracy, from each point's squared distances to the centroids. Negative labels are ignored.

    Pass `leave_one_out` if the centroids are the means of these points. Classes of one point are then not scored.
    """
    squared_distances, labels = squared_distances[labels >= 0], labels[labels >= 0]
    sizes = np.bincount(labels)
    if leave_one_out:  # removing a point from a mean of n scales its distance to that mean by n / (n - 1)
        squared_distances[np.arange(len(labels)), labels] *= (sizes / np.maximum(sizes - 1, 1))[labels] ** 2
    is_scored = sizes >= (2 if leave_one_out else 1)
    correct_counts = np.bincount(labels, squared_distances.argmin(axis=1) == labels)
    return float((correct_counts[is_scored] / sizes[is_scored]).mean()) if is_scored.any() else np.nan
