"""Principal components and UMAP."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import issparse

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.points import Points, compute_mean, to_dense
from basinscope.core.errors import InputError

if TYPE_CHECKING:
    from sklearn.decomposition import PCA

_EXPLAINED_VARIANCE = 0.9
_MAX_GRAM_POINTS = 3_000
_UMAP_NEIGHBOR_COUNT = 15
_MIN_UMAP_POINTS = 5


def fit_truncated_pca(points: Points, count: int) -> PCA:
    """Fit the first `count` axes: exactly if `points` is sparse, and otherwise approximately, in O(n d `count`)."""
    from sklearn.decomposition import PCA

    # The randomized solver centers its input. The covariance solver does not, and loses float32 precision.
    pca = PCA(count, svd_solver="arpack" if issparse(points) else "randomized", iterated_power=3, random_state=0)
    with np.errstate(invalid="ignore", divide="ignore"):  # `explained_variance_ratio_` of identical rows is 0 / 0
        return pca.fit(points)


def compute_principal_coordinates(points: Points, count: int | None = None) -> np.ndarray:
    """Project centered or sparse `points` on their first `count` principal axes. All axes preserve every distance."""
    if issparse(points) and count and count < min(points.shape):
        coordinates = fit_truncated_pca(points, count).transform(points)
    else:
        matrix, is_gram = _compute_scatter_matrix(points)
        size = len(matrix)
        variances, axes = eigh(matrix, subset_by_index=(max(0, size - count), size - 1) if count else None)
        coordinates = (axes * np.sqrt(np.maximum(variances, 0)) if is_gram else points @ axes)[:, ::-1]
    # An eigenvector's sign is arbitrary. Positive skewness makes it the same on every machine.
    return coordinates * np.where((coordinates**3).sum(axis=0) < 0, -1, 1)


def _compute_scatter_matrix(points: Points) -> tuple[np.ndarray, bool]:
    """Return the smaller of the Gram matrix and the scatter matrix, and whether it is the Gram matrix."""
    is_gram = points.shape[0] <= points.shape[1] or issparse(points)
    matrix = to_dense(points @ points.T) if is_gram else points.T @ points
    if issparse(points):  # double centering
        matrix += matrix.mean() - matrix.mean(axis=0) - matrix.mean(axis=1)[:, None]
    return matrix, is_gram


def compute_principal_variances(points: Points) -> np.ndarray:
    """In descending order. Sparse points are subsampled with a stride, to at most `_MAX_GRAM_POINTS`."""
    if issparse(points):
        points = points[:: -(-points.shape[0] // _MAX_GRAM_POINTS)]
    return np.maximum(np.linalg.eigvalsh(_compute_scatter_matrix(points)[0])[::-1], 0) / max(1, points.shape[0] - 1)


def count_main_components(points: Points) -> int:
    """Return the number of principal components that explain 90% of the variance."""
    explained = compute_principal_variances(points).cumsum()
    return int(np.searchsorted(explained, _EXPLAINED_VARIANCE * explained[-1]) + 1) if explained[-1] else 0


def compute_main_components(points: Points, count: int | None = None) -> np.ndarray:
    """Return `count` principal coordinates, zero-padded. The default is at least 2, for 90% of the variance."""
    count = count or max(2, count_main_components(points))
    coordinates = compute_principal_coordinates(points, count)
    return np.pad(coordinates, ((0, 0), (0, count - coordinates.shape[1])))


def create_projector(points: Points, coordinates: np.ndarray) -> Callable[[Points], np.ndarray]:
    """Return the affine map that takes `points` to their principal `coordinates`."""
    axes = points.T @ coordinates / np.maximum((coordinates**2).sum(axis=0), 1e-300)
    return partial(_project_points, axes, compute_mean(points) @ axes)


def _project_points(axes: np.ndarray, origin: np.ndarray, points: Points) -> np.ndarray:
    return points @ axes - origin


def compute_umap_layout(distances: PairwiseDistances, rng: np.random.Generator) -> np.ndarray:
    """Return two coordinates per point. Duplicate points are embedded once."""
    distinct = distances.select_subset(distances.distinct_indices)
    if len(distinct) < _MIN_UMAP_POINTS:
        raise InputError(
            f"UMAP needs at least {_MIN_UMAP_POINTS} distinct vectors, not {len(distinct)}. Use --space pca."
        )
    neighbor_count = min(_UMAP_NEIGHBOR_COUNT, len(distinct) - 1)
    indices, lengths = distinct.find_neighbors(neighbor_count - 1)
    # UMAP counts each point as its own first neighbor.
    neighbors = np.column_stack([np.arange(len(distinct)), indices]), np.pad(lengths, ((0, 0), (1, 0)))
    with warnings.catch_warnings():
        # Without TensorFlow and a search index, only ParametricUMAP and `transform` are unavailable.
        warnings.filterwarnings("ignore", r"Tensorflow not installed|precomputed_knn\[2\]")
        from umap import UMAP

        # The layout of umap-learn 0.5, which is still the default. Changing it requires a new version of the method.
        seed = int(rng.integers(2**31))
        umap = UMAP(neighbor_count, precomputed_knn=neighbors, random_state=seed, n_jobs=1, compatibility_layout=True)
        layout = umap.fit_transform(distinct.points)
    return layout[np.searchsorted(distances.distinct_indices, distances.first_copy)].astype(np.float64)
