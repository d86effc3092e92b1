"""Similarity measures between two centered representations `x` and `y` of the same prompts."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import orthogonal_procrustes

from basinscope.analysis.algorithms.nearest_centroid import compute_nearest_centroid_accuracy
from basinscope.analysis.algorithms.projection import compute_main_components

_MAX_COMPONENTS = 32

SimilarityFunction = Callable[[np.ndarray], float]
"""Takes `order`, which pairs row i of `x` with row `order[i]` of `y`."""


def create_linear_cka(x: np.ndarray, y: np.ndarray) -> SimilarityFunction:
    x_gram, y_gram = (gram / np.linalg.norm(gram) for gram in (x @ x.T, y @ y.T))
    return lambda order: float(np.vdot(x_gram, y_gram[order].take(order, axis=1)))


class ProcrustesAlignment:
    """Rotates and scales the principal components of `y` onto those of `x`, with cross-validation."""

    def __init__(self, x: np.ndarray, y: np.ndarray, folds: np.ndarray) -> None:
        # With as many dimensions as prompts, a rotation fits any pairing.
        self.component_count = min(_MAX_COMPONENTS, len(x) // 4, x.shape[1], y.shape[1])
        self._x, self._y = (compute_main_components(points, self.component_count) for points in (x, y))
        self._folds, self._test_masks = folds, [folds == fold for fold in np.unique(folds)]

    def compute_explained_variance(self, order: np.ndarray) -> float:
        """Return the fraction of the held-out variance of `x` that the aligned `y` explains."""
        return float(1 - ((self._align_rows(order) - self._x) ** 2).sum() / (self._x**2).sum())

    def compute_probe_accuracy(self, labels: np.ndarray, order: np.ndarray) -> float:
        """Return the balanced accuracy of a nearest-centroid classifier of `x` on the aligned, held-out `y`."""
        aligned = self._align_rows(order, match_variance=True)
        return compute_nearest_centroid_accuracy(self._x, aligned, labels, self._folds)

    def _align_rows(self, order: np.ndarray, *, match_variance: bool = False) -> np.ndarray:
        aligned = np.empty_like(self._x)
        for is_test in self._test_masks:
            x, y = self._x[~is_test], self._y[order[~is_test]]
            x_mean, y_mean = x.mean(axis=0), y.mean(axis=0)
            rotation, singular_value_sum = orthogonal_procrustes(y - y_mean, x - x_mean)
            y_norm = np.linalg.norm(y - y_mean) or 1
            scale = np.linalg.norm(x - x_mean) / y_norm if match_variance else singular_value_sum / y_norm**2
            aligned[is_test] = x_mean + scale * (self._y[order[is_test]] - y_mean) @ rotation
        return aligned
