"""Euclidean distances, computed in blocks of rows so that memory is not quadratic in the number of points."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from threadpoolctl import threadpool_limits

from basinscope.analysis.algorithms.points import (
    Points,
    compute_distances_to,
    compute_mean,
    compute_squared_norms,
    to_dense,
)
from basinscope.core.progress import track_steps

_BLOCK_VALUES = 4_000_000
_MAX_CACHED_POINTS = 10_240
"""Up to this count the distance matrix is cached, in at most 420 MB."""
_MIN_WIDE_WIDTH = 2_048
"""From this width, recomputing distances dominates the run time, so twice as many points are cached, in 1.7 GB."""
_BYTES_PER_VALUE = 16  # the float32 vectors, a centered float64 copy, and its float32 factor
_TILE_SIZE = 512
_MIN_FLOAT32_POINTS = 2_049
"""Fewer points are multiplied in float64, on one thread."""
_MIN_FLOAT32_RATIO = 0.04
"""A squared distance of at least this fraction of a squared norm has five correct digits in a float32 product."""


def _is_matrix_cached(point_count: int, width: int) -> bool:
    return point_count <= _MAX_CACHED_POINTS * (2 if width >= _MIN_WIDE_WIDTH else 1)


def estimate_distance_memory(point_count: int, width: int) -> int:
    """Return the bytes that dense vectors and their `PairwiseDistances` occupy."""
    return _BYTES_PER_VALUE * point_count * width + (4 * point_count**2 if _is_matrix_cached(point_count, width) else 0)


class PairwiseDistances:
    def __init__(self, vectors: Points) -> None:
        # In float32, or without centering, one large coordinate would cancel the differences between points.
        self.points = vectors.astype(np.float64, copy=False) if issparse(vectors) else vectors - compute_mean(vectors)
        """In float64. Centered unless they are sparse."""
        self.squared_norms = compute_squared_norms(self.points)
        self._caches_matrix = _is_matrix_cached(len(self), 0 if issparse(vectors) else vectors.shape[1])
        self._neighbors: tuple[np.ndarray, np.ndarray] = np.empty((len(self), 0), int), np.empty((len(self), 0))
        """The indices and distances of `find_neighbors`. A row that has the index -1 must be searched."""

    def __len__(self) -> int:
        return self.points.shape[0]

    @cached_property
    def centroid_distances(self) -> np.ndarray:
        if issparse(self.points):
            return compute_distances_to(self.points, compute_mean(self.points))
        return np.sqrt(self.squared_norms)

    def iterate_blocks(self, rows: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of `rows` with their float32 distances to every point. The caller may modify the block."""
        rows = np.arange(len(self)) if rows is None else rows
        return ((batch, self._get_block(batch)) for batch in self._split_rows(rows, _BLOCK_VALUES))

    def map_blocks(self, function: Callable[[np.ndarray, np.ndarray], None], rows: np.ndarray) -> None:
        """Call `function` on batches as `iterate_blocks` yields them, in parallel and in any order."""
        if len(rows):
            batches = self._split_rows(rows, _BLOCK_VALUES // 16)
            self._run_in_parallel(lambda batch: function(batch, self._get_block(batch)), batches)

    def get_matrix(self) -> np.ndarray:
        """Return all distances. Memory is quadratic in the number of points."""
        return self._matrix

    def compute_pair_distances(self, a: ArrayLike, b: ArrayLike) -> np.ndarray:
        """Return the float64 distance between points `a[i]` and `b[i]`, for each i."""
        return np.sqrt(compute_squared_norms(self.points[np.asarray(a, int)] - self.points[np.asarray(b, int)]))

    def find_neighbors(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of each point's `count` nearest other points, nearest first, and the distances."""
        indices, distances = (values[:, :count] for values in self._neighbors)
        if indices.shape[1] < count:
            indices, distances = np.full((len(self), count), -1, np.int64), np.empty((len(self), count), np.float32)

        def select_nearest(rows: np.ndarray, block: np.ndarray) -> None:
            block[np.arange(len(rows)), rows] = np.inf
            columns = find_smallest_columns(block, count)
            values = np.take_along_axis(block, columns, axis=1)
            order = np.lexsort((columns, values), axis=1)
            indices[rows], distances[rows] = (np.take_along_axis(x, order, axis=1) for x in (columns, values))

        if len(missing_rows := np.flatnonzero((indices < 0).any(axis=1))):
            self.map_blocks(select_nearest, missing_rows)
            self._neighbors = indices, distances
        return indices, distances

    @cached_property
    def first_copy(self) -> np.ndarray:
        """For each point, the index of its first duplicate. Equal prompts in different batches differ by rounding."""
        tolerance = 1e-4 * float(np.median(self.centroid_distances))
        parents = np.arange(len(self))
        if len(self) > 1:
            for rows, block in self.iterate_blocks(np.flatnonzero(self.find_neighbors(1)[1][:, 0] <= tolerance)):
                parents[rows] = (block <= tolerance).argmax(axis=1)
        return find_roots(parents)  # equality within a tolerance is not transitive

    @cached_property
    def distinct_indices(self) -> np.ndarray:
        """The points that duplicate no earlier point."""
        return np.flatnonzero(self.first_copy == np.arange(len(self)))

    def select_subset(self, rows: np.ndarray) -> PairwiseDistances:
        """Return the distances among `rows`, which must be sorted and unique."""
        if len(rows) == len(self):
            return self
        subset = PairwiseDistances(self.points[rows])
        if "_matrix" in vars(self):
            subset._matrix = self._matrix[np.ix_(rows, rows)]
        subset_indices = np.full(len(self) + 1, -1, np.int64)  # the extra item maps the index -1 to itself
        subset_indices[rows] = np.arange(len(rows))
        subset._neighbors = subset_indices[self._neighbors[0][rows]], self._neighbors[1][rows]
        return subset

    def _split_rows(self, rows: np.ndarray, block_values: int) -> list[np.ndarray]:
        step = max(32 if self._caches_matrix else 128, block_values // len(self))
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def _get_block(self, rows: np.ndarray) -> np.ndarray:
        return self._matrix[rows] if self._caches_matrix else self._compute_block(rows, slice(0, len(self)))

    def _run_in_parallel(self, function: Callable[[Any], None], items: Sequence[Any]) -> None:
        """NumPy parallelizes only matrix products, so each thread processes whole items with single-threaded BLAS."""
        function(items[0])  # initializes the cached properties that the threads share
        if len(self) < _MIN_FLOAT32_POINTS or len(items) < 8:
            list(map(function, items[1:]))
            return
        with (
            threadpool_limits(1, "blas") as limits,
            ThreadPoolExecutor(limits.get_original_num_threads()["blas"] or 1) as pool,
        ):
            list(track_steps("block", pool.map(function, items[1:]), len(items) - 1))

    @cached_property
    def _matrix(self) -> np.ndarray:
        """Computed from the tiles of one triangle."""
        matrix = np.empty((len(self), len(self)), dtype=np.float32)

        def fill_tile(tile: tuple[slice, slice]) -> None:
            matrix[tile] = block = self._compute_block(np.arange(tile[0].start, tile[0].stop), tile[1])
            matrix[tile[::-1]] = block.T

        slices = [slice(start, min(start + _TILE_SIZE, len(self))) for start in range(0, len(self), _TILE_SIZE)]
        self._run_in_parallel(fill_tile, list(combinations_with_replacement(slices, 2)))
        del self._factor
        return matrix

    @cached_property
    def _factor(self) -> np.ndarray | None:
        """Float32 rows `[y, 1, |y|²]`, whose product with `[-2x, |x|², 1]` is the squared distance."""
        if issparse(self.points) or len(self) < _MIN_FLOAT32_POINTS or not 1e-20 < self.squared_norms.max() < 1e30:
            return None
        columns = [self.points, np.ones((len(self), 1)), self.squared_norms[:, None]]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def _compute_block(self, rows: np.ndarray, columns: slice) -> np.ndarray:
        if self._factor is None:
            return self._compute_block_in_float64(rows, columns)
        left = self._factor[rows]
        left *= -2
        left[:, -2], left[:, -1] = self.squared_norms[rows], 1
        squared = left @ self._factor[columns].T
        (in_columns,) = np.nonzero((columns.start <= rows) & (rows < columns.stop))
        diagonal = in_columns, rows[in_columns] - columns.start
        squared[diagonal] = np.inf
        thresholds = (_MIN_FLOAT32_RATIO * self.squared_norms[rows]).astype(np.float32)
        close_rows = np.flatnonzero(squared.min(axis=1) < thresholds)
        is_imprecise = squared[close_rows] < thresholds[close_rows, None]
        squared[diagonal] = 0
        distances = np.sqrt(np.maximum(squared, 0, out=squared), out=squared)
        if np.count_nonzero(is_imprecise) > squared.shape[1] // 4:
            distances[close_rows] = self._compute_block_in_float64(rows[close_rows], columns)
        else:  # a few pairs read less memory than a product with every column
            a, b = np.nonzero(is_imprecise)
            distances[close_rows[a], b] = self.compute_pair_distances(rows[close_rows[a]], columns.start + b)
        return distances

    def _compute_block_in_float64(self, rows: np.ndarray, columns: slice) -> np.ndarray:
        squared = to_dense((-2 * self.points[rows]) @ self.points[columns].T)
        squared += self.squared_norms[columns]
        row_norms = self.squared_norms[rows, None]
        squared += row_norms
        squared[squared < 1e-13 * row_norms] = 0  # the rounding error of equal points
        return np.sqrt(squared, out=squared).astype(np.float32)


def find_roots(parents: np.ndarray) -> np.ndarray:
    """Return each node's root in a forest whose roots are their own parents."""
    while ((grandparents := parents[parents]) != parents).any():
        parents = grandparents
    return parents


def find_smallest_columns(block: np.ndarray, count: int) -> np.ndarray:
    """Return the column indices of each row's `count` smallest values, unordered."""
    row_count, width = block.shape
    group_size = width // max(512, 8 * count)
    if group_size < 4:
        return np.argpartition(block, max(0, count - 1), axis=1)[:, :count]
    # They lie in the `count` strided groups of columns with the smallest minima, which cost less than a partition.
    stride = width // group_size
    minima = block[:, : group_size * stride].reshape(row_count, group_size, stride).min(axis=1)
    columns = np.argpartition(minima, count, axis=1)[:, :count, None] + stride * np.arange(group_size)
    remainder = np.broadcast_to(np.arange(group_size * stride, width), (row_count, width % group_size))
    candidates = np.hstack([columns.reshape(row_count, -1), remainder])
    order = np.argpartition(np.take_along_axis(block, candidates, axis=1), count, axis=1)
    return np.take_along_axis(candidates, order[:, :count], axis=1)
