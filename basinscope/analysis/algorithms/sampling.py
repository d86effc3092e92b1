"""Seeded sampling, and the p-value of a Monte Carlo test."""

import numpy as np
from numpy.typing import ArrayLike

from basinscope.core.errors import require_at_least

SIGNIFICANCE_LEVEL = 0.05


def create_rng(seed: int) -> np.random.Generator:
    require_at_least("--seed", seed, 0)
    return np.random.default_rng(seed)


def sample_rows(row_count: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `max_count` distinct row indices, sorted."""
    return np.arange(row_count) if row_count <= max_count else np.sort(rng.choice(row_count, max_count, replace=False))


def compute_permutation_p_value(observed: float, null_values: ArrayLike) -> float:
    """Return the one-sided p-value, which counts `observed` as one null value. NaN if either argument is missing."""
    null_values = np.asarray(null_values)
    if not len(null_values) or np.isnan(observed):
        return np.nan
    return float((1 + (null_values >= observed).sum()) / (1 + len(null_values)))
