"""Each point's nearest neighbors, and the t-SNE coordinates that follow from them."""

from math import isqrt

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.spaces import fit_pca_transform
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import group_indices_by_label
from basinscope.core.result import Result
from basinscope.plots.clusters import compute_cluster_layout

NEIGHBOR_COUNT = 5
_SEARCHED_CELL_COUNT = 10
_LAYOUT_KERNEL_WIDTH = 0.03
"""A fraction of the layout's extent."""


def find_page_neighbors(dataset: Dataset, indices: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the neighbors of the points at `indices` as positions in `indices`, and whether the search was exact.

    Missing neighbors, such as those of an outlier, are -1.
    """
    inliers = np.flatnonzero(dataset.is_inlier[indices])
    neighbors, is_exact = np.full((len(indices), NEIGHBOR_COUNT), -1), dataset.sample is None
    if (count := min(NEIGHBOR_COUNT, len(inliers) - 1)) < 1:
        return neighbors, is_exact
    if is_exact:
        rows = np.arange(len(dataset.full_dataset))[dataset.point_indices].searchsorted(indices[inliers])
        found = dataset.distances.select_subset(rows).find_neighbors(count)[0]
    else:
        found = search_inverted_index(_compute_principal_scores(dataset)[indices[inliers]], count)
    neighbors[inliers, :count] = np.where(found < 0, -1, inliers[found])
    return neighbors, is_exact


def _compute_principal_scores(dataset: Dataset) -> np.ndarray:
    return dataset.full_dataset.map_points(fit_pca_transform("raw", dataset.vectors))


def search_inverted_index(points: np.ndarray, count: int) -> np.ndarray:
    """Partition `points` into sqrt(n) k-means cells, and search each point's nearest cells for `count` neighbors."""
    from sklearn.cluster import KMeans
    from sklearn.neighbors import NearestNeighbors

    distinct = np.unique(points[:: max(1, len(points) // 20_000)], axis=0)
    cell_count = min(isqrt(len(points)), len(distinct))
    centers = KMeans(cell_count, init="random", n_init=1, max_iter=5, random_state=0).fit(distinct).cluster_centers_
    searched_count = min(_SEARCHED_CELL_COUNT, cell_count)
    cells = NearestNeighbors(algorithm="brute").fit(centers).kneighbors(points, searched_count, return_distance=False)
    shape = cells.size, count + 1  # one more, since a point finds itself
    candidates, distances = np.full(shape, -1, np.int32), np.full(shape, np.inf, np.float32)
    searches_by_cell = group_indices_by_label(cells.ravel())
    for cell, members in group_indices_by_label(cells[:, 0]).items():
        searches, size = searches_by_cell[cell], min(count + 1, len(members))
        index = NearestNeighbors(algorithm="brute").fit(points[members])
        distances[searches, :size], found = index.kneighbors(points[searches // searched_count], size)
        candidates[searches, :size] = members[found]
    candidates, distances = candidates.reshape(len(points), -1), distances.reshape(len(points), -1)
    is_self = candidates == np.arange(len(points))[:, None]
    candidates[is_self], distances[is_self] = -1, np.inf
    return np.take_along_axis(candidates, distances.argsort(axis=1)[:, :count], axis=1)


def extend_cluster_layout(dataset: Dataset, clusters: Result) -> tuple[np.ndarray, int]:
    """Return t-SNE coordinates for the full dataset, and the number of points that t-SNE was fitted on.

    Any other point is at a weighted mean of its nearest fitted points, in the space of `dataset`. Outliers are NaN, as
    are the points that `--where` excluded from the clusters, which would hide beneath the fitted ones.
    """
    from sklearn.neighbors import NearestNeighbors

    rows, layout = compute_cluster_layout(clusters)
    ids = pd.Index(dataset.full_dataset.ids)
    fitted, is_clustered = ids.get_indexer(clusters.rows["id"].iloc[rows]), ids.isin(clusters.rows["id"])
    coordinates = np.full((len(dataset.full_dataset), 2), np.nan)
    coordinates[fitted] = layout
    if len(remaining := np.flatnonzero(np.isnan(coordinates[:, 0]) & dataset.is_inlier & is_clustered)):
        scores = _compute_principal_scores(dataset)
        index = NearestNeighbors(algorithm="brute").fit(scores[fitted])
        distances, nearest = index.kneighbors(scores[remaining], min(NEIGHBOR_COUNT, len(fitted)))
        # The kernel around the nearest one keeps a point from landing in the gap between two clusters.
        offsets = (layout[nearest] - layout[nearest[:, :1]]) / (_LAYOUT_KERNEL_WIDTH * np.ptp(layout) or 1)
        weights = 1 / (distances + 1e-12) / (1 + (offsets**2).sum(axis=2)) ** 2
        coordinates[remaining] = np.einsum("pn,pnc->pc", weights / weights.sum(axis=1, keepdims=True), layout[nearest])
    return coordinates, len(fitted)
