"""The shared-nearest-neighbor graph on which Leiden runs."""

import graspologic_native
import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csr_array

from basinscope.analysis.algorithms.distances import find_smallest_columns
from basinscope.analysis.algorithms.points import compute_squared_norms
from basinscope.analysis.algorithms.spaces import LinearProjection, compute_whitening_weights
from basinscope.core.progress import track_steps

_MIN_NEIGHBORS, _MAX_NEIGHBORS = 5, 15
_MIN_JACCARD_INDEX = 1 / 15
_SCATTER_NEIGHBORS = 10
_SCATTER_SHRINKAGE = 0.3
_MAX_SCATTER_ROWS = 4_000
_DUPLICATE_TOLERANCE = 1e-4
_QUERY_BLOCK_ROWS = 256


class NeighborGraph:
    """The weighted neighbor graph of at least 5 distinct points, given by their principal component scores.

    With `whiten`, the points are whitened twice: by their total variance, then by the scatter between neighbors.
    """

    def __init__(self, scores: np.ndarray, whiten: bool) -> None:
        self.scores, self.whiten = scores, whiten
        self.neighbor_count = int(np.clip(round(len(scores) ** 0.5), _MIN_NEIGHBORS, _MAX_NEIGHBORS))
        """Includes the point itself."""
        self.projections: tuple[LinearProjection, ...] = ()
        """Map `scores` to `coordinates`, in this order."""
        self.coordinates = scores
        if whiten:
            total_whitening = LinearProjection(np.diag(compute_whitening_weights(scores)), normalizes_rows=True)
            whitened = total_whitening(scores)
            neighbor_whitening = _fit_neighbor_whitening(whitened, min(_SCATTER_NEIGHBORS, self.neighbor_count))
            self.projections = total_whitening, neighbor_whitening
            self.coordinates = neighbor_whitening(whitened)
        self.adjacency = build_jaccard_adjacency(self.coordinates, self.neighbor_count)

    def __len__(self) -> int:
        return len(self.scores)

    def run_leiden(self, resolution: float, seed: int, iterations: int = 2) -> np.ndarray:
        """Return each point's community, by Leiden on modularity."""
        _, community_by_node = graspologic_native.leiden_csr(
            self.adjacency.indptr.astype(np.int64),
            self.adjacency.indices.astype(np.int32),
            self.adjacency.data,
            len(self),
            resolution=resolution,
            iterations=iterations,
            seed=seed,
        )
        return np.array([community_by_node[node] for node in range(len(self))])

    def sum_edge_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return the total weight between each ordered pair of communities."""
        membership = csr_array((np.ones(len(self)), labels, np.arange(len(self) + 1)))
        return (membership.T @ (self.adjacency @ membership)).toarray()

    def compute_modularity(self, labels: np.ndarray) -> float:
        """Return the modularity at resolution 1."""
        weights = self.sum_edge_weights(labels)
        weights /= weights.sum()
        return float(np.trace(weights) - (weights.sum(axis=0) ** 2).sum())


def _fit_neighbor_whitening(points: np.ndarray, neighbor_count: int) -> LinearProjection:
    """Fit a linear discriminant analysis in which each neighborhood is a class.

    It shrinks the directions along which neighbors differ, and stretches those on which they agree.
    """
    width = points.shape[1]
    rows = np.arange(0, len(points), -(-len(points) // _MAX_SCATTER_ROWS))
    differences = (points[rows, None] - points[_find_neighbors(points, rows, neighbor_count)]).reshape(-1, width)
    scatter = (differences.T @ differences).astype(np.float64)
    scatter += (_SCATTER_SHRINKAGE * np.trace(scatter) / width or 1) * np.eye(width)
    centered = points - points.mean(axis=0, dtype=np.float64)
    axes = eigh(centered.T @ centered, scatter)[1][:, ::-1]
    return LinearProjection(axes.astype(np.float32), normalizes_rows=True)


def _find_neighbors(points: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` nearest points of each of `rows`, itself included, in no order. The search is exact."""
    # One product gives |p|^2 / 2 - q.p, which orders the points p as their distances from the query q do.
    keys = np.column_stack([-points, compute_squared_norms(points) / 2]).T.copy()
    queries = np.column_stack([points[rows], np.ones(len(rows), dtype=points.dtype)])
    neighbors = np.empty((len(rows), count), dtype=np.int64)
    starts = range(0, len(rows), _QUERY_BLOCK_ROWS)
    for start in track_steps("block", starts, len(starts)):
        block = slice(start, start + _QUERY_BLOCK_ROWS)
        neighbors[block] = find_smallest_columns(queries[block] @ keys, count)
    return neighbors


def build_jaccard_adjacency(points: np.ndarray, neighbor_count: int) -> csr_array:
    """Weight each pair of points by the Jaccard index of their `neighbor_count` nearest points."""
    point_count = len(points)
    neighbors = _find_neighbors(points, np.arange(point_count), neighbor_count)
    row_starts = np.arange(0, neighbors.size + 1, neighbor_count)
    membership = csr_array((np.ones(neighbors.size), neighbors.ravel(), row_starts), shape=(point_count, point_count))
    adjacency = membership @ membership.T
    adjacency.data /= 2 * neighbor_count - adjacency.data
    adjacency.data[adjacency.data < _MIN_JACCARD_INDEX] = 0
    adjacency.setdiag(0)
    adjacency.eliminate_zeros()
    return adjacency


def find_distinct_rows(scores: np.ndarray) -> np.ndarray:
    """Return one index for each set of rows that are equal up to rounding, which would fill each other's neighborhoods.

    Equal rows are adjacent when sorted along a generic direction, so this takes O(n log n).
    """
    order = np.argsort(scores @ np.random.default_rng(0).standard_normal(scores.shape[1]), kind="stable")
    squared_tolerance = _DUPLICATE_TOLERANCE**2 * np.median(compute_squared_norms(scores))
    differs_from_previous = compute_squared_norms(np.diff(scores[order], axis=0)) > squared_tolerance
    return np.sort(order[np.append(True, differs_from_previous)])
