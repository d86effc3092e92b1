"""Seeded sampling, Gaussian null samples, and the p-values of Monte Carlo tests."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import qr

from basinscope.core.errors import require_at_least

SIGNIFICANCE_LEVEL = 0.05


def create_rng(seed: int) -> np.random.Generator:
    require_at_least("--seed", seed, 0)
    return np.random.default_rng(seed)


def sample_rows(row_count: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `max_count` distinct row indices, sorted."""
    return np.arange(row_count) if row_count <= max_count else np.sort(rng.choice(row_count, max_count, replace=False))


def iterate_gaussian_samples(vectors: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield Gaussian samples, without end, that have the shape, the mean and the sample covariance of `vectors`.

    Each is a uniformly random rotation of the centered rows. Gaussian `vectors` are exchangeable with these samples
    whatever their covariance, so a test is exact for any statistic that is computed from both by the same function.
    """
    row_count, width = vectors.shape
    mean = vectors.mean(axis=0, dtype=np.float64)
    centered = vectors - mean
    # The centered rows have `row_count - 1` degrees of freedom. `factor` has their scatter matrix in no more rows.
    factor = centered[1:] - centered[0] / (1 + np.sqrt(row_count))
    if len(factor) > width:
        factor = np.linalg.qr(factor, mode="r")
    factor = factor.astype(np.float32)
    while True:
        noise = rng.standard_normal((row_count, len(factor)), dtype=np.float32)
        frame, triangle = qr(noise - noise.mean(axis=0), mode="economic", check_finite=False)
        frame *= np.sign(triangle.diagonal())  # LAPACK's choice of signs is not uniform
        yield (frame @ factor + mean).astype(np.result_type(vectors.dtype, np.float32))


def compute_permutation_p_value(observed: float, null_values: ArrayLike) -> float:
    """Return the one-sided p-value, which counts `observed` as one null value. NaN if either argument is missing."""
    null_values = np.asarray(null_values)
    if not len(null_values) or np.isnan(observed):
        return np.nan
    return float((1 + (null_values >= observed).sum()) / (1 + len(null_values)))
