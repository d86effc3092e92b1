"""The nearest-centroid classifier."""

import numpy as np

from basinscope.analysis.algorithms.group_statistics import build_averaging_matrix
from basinscope.analysis.algorithms.points import Points, compute_squared_norms, to_dense


def compute_squared_distances(points: Points, centroids: Points) -> np.ndarray:
    """Return `[points, centroids]`. Dense points should be centered, or the subtraction loses precision."""
    products = to_dense(points @ centroids.T)
    return compute_squared_norms(points)[:, None] - 2 * products + compute_squared_norms(centroids)


def compute_nearest_centroid_accuracy(
    points: Points, test_points: Points, labels: np.ndarray, folds: np.ndarray
) -> float:
    """Return the balanced accuracy on `test_points`, each against the centroids of the other folds' `points`.

    A row is not scored if its label is negative, or occurs in no other fold.
    """
    label_count = labels.max() + 1
    scored_counts, correct_counts = np.zeros((2, label_count))
    for fold in np.unique(folds):
        averaging = build_averaging_matrix(np.where(folds == fold, -1, labels), label_count)
        is_fitted = averaging.sum(axis=1) > 0
        rows = np.flatnonzero((folds == fold) & (labels >= 0) & is_fitted[labels])
        squared_distances = compute_squared_distances(test_points[rows], averaging @ points)
        predictions = np.where(is_fitted, squared_distances, np.inf).argmin(axis=1)
        scored_counts += np.bincount(labels[rows], minlength=label_count)
        correct_counts += np.bincount(labels[rows], predictions == labels[rows], label_count)
    is_scored = scored_counts > 0
    return float((correct_counts[is_scored] / scored_counts[is_scored]).mean()) if is_scored.any() else np.nan
