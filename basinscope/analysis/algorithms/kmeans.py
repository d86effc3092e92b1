"""k-means batched over every k and every initialization, so that each iteration is one matrix product."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from basinscope.analysis.algorithms.points import (
    Points,
    compute_distances_to,
    compute_mean,
    compute_squared_norms,
    to_dense,
)

_INIT_COUNT = 10
_MAX_ITERATIONS = 300
_TOLERANCE = 1e-4
_MAX_BATCH_VALUES = 20_000_000


def fit_kmeans(points: Points, ks: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Return, for each k, the labels of the best of `_INIT_COUNT` greedy k-means++ initializations."""
    points = (points / (abs(points).max() or 1)).astype(np.float32)
    # The first k centers of a k-means++ initialization are an initialization for k.
    initial_rows = _choose_initial_rows(points, max(ks), rng)
    step = max(1, _MAX_BATCH_VALUES // (max(points.shape) * max(ks) * _INIT_COUNT))
    return np.concatenate(
        [_run_lloyd(points, initial_rows, ks[start : start + step]) for start in range(0, len(ks), step)]
    )


def _choose_initial_rows(points: Points, center_count: int, rng: np.random.Generator) -> np.ndarray:
    norms, inits, trial_count = compute_squared_norms(points), np.arange(_INIT_COUNT), 2 + int(np.log(center_count))

    def compute_squared_distances(rows: np.ndarray) -> np.ndarray:
        products = to_dense(points[rows.ravel()] @ points.T).reshape(*rows.shape, -1)
        return np.maximum(norms[rows][..., None] - 2 * products + norms, 0)

    rows = [rng.integers(len(norms), size=_INIT_COUNT)]
    min_distances = compute_squared_distances(rows[0])
    for _ in range(1, center_count):
        cumulative = min_distances.cumsum(axis=1, dtype=np.float64)
        thresholds = rng.random((_INIT_COUNT, trial_count)) * cumulative[:, -1:]
        candidates = np.minimum((cumulative[:, None] <= thresholds[..., None]).sum(axis=2), len(norms) - 1)
        candidate_distances = np.minimum(compute_squared_distances(candidates), min_distances[:, None])
        best = candidate_distances.sum(axis=2).argmin(axis=1)
        rows.append(candidates[inits, best])
        min_distances = candidate_distances[inits, best]
    return np.stack(rows, axis=1)


def _run_lloyd(points: Points, initial_rows: np.ndarray, ks: Sequence[int]) -> np.ndarray:
    """Center `cluster * run_count + run` is updated, with its costs, only when a point joins or leaves it."""
    point_count, max_k, run_count = points.shape[0], max(ks), len(ks) * _INIT_COUNT
    centers = to_dense(points[np.tile(initial_rows[:, :max_k], (len(ks), 1)).T.ravel()])
    sums, sizes = np.zeros_like(centers), np.zeros(len(centers))
    costs = np.full((len(centers), point_count), np.inf, dtype=np.float32)
    labels, inertia = np.full((run_count, point_count), -1), np.zeros(run_count)
    min_shift = _TOLERANCE * np.mean(compute_distances_to(points, compute_mean(points)) ** 2) / points.shape[1]
    active, moved = np.arange(run_count), np.flatnonzero(np.arange(max_k)[:, None] < np.repeat(ks, _INIT_COUNT))
    for _ in range(_MAX_ITERATIONS):
        moved_centers = centers[moved]
        costs[moved] = compute_squared_norms(moved_centers)[:, None] / 2 - moved_centers @ points.T
        active_costs = costs.reshape(max_k, run_count, point_count).take(active, axis=1)
        min_costs, nearest = active_costs.min(axis=0), np.zeros((len(active), point_count), dtype=np.int64)
        for cluster in range(max_k - 1, 0, -1):  # much faster than argmin along the first axis
            nearest[active_costs[cluster] == min_costs] = cluster
        inertia[active] = min_costs.sum(axis=1, dtype=np.float64)

        # The sums are updated incrementally, from the points whose label changed.
        row, point = np.nonzero(nearest != labels[active])
        run = active[row]
        previous = labels[run, point]
        had_label = previous >= 0
        cells = np.r_[nearest[row, point], previous[had_label]] * run_count + np.r_[run, run[had_label]]
        moved, update_rows = np.unique(cells, return_inverse=True)
        signs = np.concatenate([np.ones(len(run), np.float32), -np.ones(had_label.sum(), np.float32)])
        updates = csr_array((signs, (update_rows, np.r_[point, point[had_label]])), shape=(len(moved), point_count))
        labels[active] = nearest
        sums[moved] += to_dense(updates @ points)
        sizes[moved] += np.bincount(update_rows, signs, len(moved))
        moved = moved[sizes[moved] > 0]  # an empty cluster keeps its center
        new_centers = sums[moved] / sizes[moved, None].astype(np.float32)
        shifts = np.bincount(moved % run_count, compute_squared_norms(centers[moved] - new_centers), run_count)
        centers[moved] = new_centers
        if not len(active := np.flatnonzero(shifts > min_shift)):
            break
    return labels[inertia.reshape(len(ks), _INIT_COUNT).argmin(axis=1) + _INIT_COUNT * np.arange(len(ks))]
