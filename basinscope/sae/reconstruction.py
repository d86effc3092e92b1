"""Measures an SAE's reconstruction error on stored vectors."""

from typing import TYPE_CHECKING

import numpy as np

from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey, ReconstructionMetrics

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MIN_COSINE = 0.8
_MAX_RELATIVE_ERROR = 0.6


def measure_reconstruction(
    store: StoreReader,
    key: ActivationKey,
    prompts: np.ndarray,
    is_included: np.ndarray,
    is_centered: bool,
    codes: csr_array,
    row_metrics: np.ndarray,
) -> ReconstructionMetrics:
    """Measure the vectors of `prompts` where `is_included`. They are read one window at a time.

    `row_metrics` holds each vector's squared error and cosine.
    """
    width = store.get_width(key.site)
    vector_sum, square_sum, offset, step = np.zeros(width), 0.0, 0, store.manifest.window_rows
    for start in range(0, len(prompts), step):
        window = store.read_rows(key, prompts[start : start + step])
        vectors, offset = window[is_included[offset : offset + len(window)]], offset + len(window)
        vectors -= vectors.mean(axis=1, keepdims=True) if is_centered else 0
        vector_sum += vectors.sum(axis=0, dtype=np.float64)
        square_sum += np.einsum("ij,ij->", vectors, vectors, dtype=np.float64)
    error, cosine = row_metrics[is_included].sum(axis=0, dtype=np.float64) / [1, is_included.sum()]
    variance, active_count = (
        square_sum - vector_sum @ vector_sum / is_included.sum(),
        np.diff(codes.indptr)[is_included].mean(),
    )
    relative_error = np.sqrt(error / (square_sum or 1))
    # Explained variance is not a criterion: on similar prompts it is low for any SAE.
    is_poor = cosine < _MIN_COSINE or relative_error > _MAX_RELATIVE_ERROR or not 1 <= active_count <= width
    return ReconstructionMetrics(
        explained_variance=1 - error / variance if variance > 1e-10 * square_sum else None,
        cosine=cosine,
        relative_error=relative_error,
        active_features=active_count,
        poor=bool(is_poor),
    )
