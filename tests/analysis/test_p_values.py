"""The shared p-values, against exact counts."""

from math import comb

import numpy as np
import pytest

from basinscope.analysis.algorithms.rank_tests import compute_rank_test_p_value
from basinscope.analysis.algorithms.sampling import compute_permutation_p_value


def test_permutation_p_value_counts_the_observation_and_ties():
    assert compute_permutation_p_value(2, [0, 1, 2, 3]) == 3 / 5
    assert compute_permutation_p_value(9, [0, 1, 2, 3]) == 1 / 5
    assert np.isnan([compute_permutation_p_value(1, []), compute_permutation_p_value(np.nan, [0])]).all()


def test_rank_test_is_one_sided_and_handles_small_or_constant_samples():
    low, high = [0, 1, 2, 3], [4, 5, 6, 7]
    assert compute_rank_test_p_value(high, low) == pytest.approx(1 / comb(8, 4))
    assert compute_rank_test_p_value(low, high) == compute_rank_test_p_value([1] * 4, [1] * 5) == 1
    assert compute_rank_test_p_value(high[:3], low) is None
