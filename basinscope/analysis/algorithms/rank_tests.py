"""The Mann-Whitney test that compares two kinds of interpolation paths or features."""

import numpy as np
from numpy.typing import ArrayLike

MIN_RANK_TEST_SIZE = 4


def compute_rank_test_p_value(greater: ArrayLike, smaller: ArrayLike) -> float | None:
    """Test whether `greater` tends to exceed `smaller`. None if either has under `MIN_RANK_TEST_SIZE` values."""
    from scipy.stats import mannwhitneyu

    if min(np.size(greater), np.size(smaller)) < MIN_RANK_TEST_SIZE:
        return None
    return (
        float(mannwhitneyu(greater, smaller, alternative="greater").pvalue) if np.ptp(np.r_[greater, smaller]) else 1.0
    )
