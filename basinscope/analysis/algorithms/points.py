"""The operations that differ between dense vectors and sparse codes."""

from typing import Any

import numpy as np
from scipy.sparse import get_index_dtype, issparse

type Points = Any
"""A NumPy array or a SciPy CSR array, with one row per point."""


def to_dense(values: Points) -> np.ndarray:
    return values.toarray() if issparse(values) else values


def compute_mean(points: Points) -> np.ndarray:
    return np.asarray(points.mean(axis=0, dtype=np.float64))


def compute_squared_norms(points: Points) -> np.ndarray:
    return points.multiply(points).sum(axis=1) if issparse(points) else np.einsum("ij,ij->i", points, points)


def compute_distances_to(points: Points, vector: np.ndarray) -> np.ndarray:
    if issparse(points):
        return np.sqrt(np.maximum(compute_squared_norms(points) - 2 * (points @ vector) + vector @ vector, 0))
    return np.sqrt(compute_squared_norms(points - vector))


def select_active_columns(codes: Points) -> tuple[Points, np.ndarray]:
    """Return the nonzero columns in float64, and their indices. The result is dense if it is small or 1/8 nonzero."""
    is_active = np.zeros(codes.shape[1], dtype=bool)
    is_active[codes.indices] = True
    features = np.flatnonzero(is_active)
    if not len(features):
        return np.zeros((codes.shape[0], 1)), np.zeros(1, dtype=np.int64)
    index_type = get_index_dtype(maxval=max(codes.nnz, *codes.shape))
    columns, row_starts = (np.cumsum(is_active, dtype=index_type) - 1)[codes.indices], codes.indptr.astype(index_type)
    active = type(codes)((codes.data.astype(np.float64), columns, row_starts), (codes.shape[0], len(features)))
    is_dense = min(active.shape) <= 10 or active.nnz > active.shape[0] * active.shape[1] / 8
    return (active.toarray() if is_dense else active), features
