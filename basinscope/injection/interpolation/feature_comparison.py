"""The feature selection and the p-values of `inject walls` and `inject alignment`, on arrays.

An ablation's effect grows with the activation that it removes, and the selected features differ from their controls in
activation. Both tests therefore adjust for activation. Both assume that features' effects per unit are independent.
"""

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.rank_tests import MIN_RANK_TEST_SIZE, compute_rank_test_p_value
from basinscope.analysis.algorithms.sampling import compute_permutation_p_value

FINE_ALPHA_GRID = np.linspace(0, 1, 51)
CANDIDATES_PER_TOP_FEATURE = 4
_BOUNDARY_HALF_WIDTH = 0.1  # in units of α
_STRATUM_SIZE = 5
_PERMUTATION_COUNT = 999


def rank_features_by_separation(features: np.ndarray, codes_a: np.ndarray, codes_b: np.ndarray) -> pd.DataFrame:
    """Sort by the magnitude of `separation`, which is 1 for a feature that is always higher in `codes_a`."""
    from scipy.stats import mannwhitneyu

    with np.errstate(divide="ignore", invalid="ignore"):  # the unused p-value of a constant feature is 0 / 0
        auc = mannwhitneyu(codes_a, codes_b, method="asymptotic").statistic / (len(codes_a) * len(codes_b))
    separation, mean_a, mean_b = 2 * auc - 1, codes_a.mean(axis=0), codes_b.mean(axis=0)
    rows = pd.DataFrame({"feature": features, "separation": separation, "mean_a": mean_a, "mean_b": mean_b})
    return rows.iloc[np.lexsort((-np.abs(mean_a - mean_b), -np.abs(separation)))]


def select_markers_and_controls(
    ranked_rows: pd.DataFrame, total_activations: np.ndarray, top: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the first `top` of `ranked_rows` and `top` random others, with a `kind` column.

    `total_activations[feature]` must be positive in every row. Under 2 × `top` rows are divided equally.
    """
    marker_count = min(top, (len(ranked_rows) + 1) // 2)
    markers, others = ranked_rows.iloc[:marker_count], ranked_rows.iloc[marker_count:]
    # Sample without replacement, weighted by activation, so that the controls' shifts are large enough to measure.
    sort_keys = rng.exponential(size=len(others)) / total_activations[others["feature"].to_numpy()]
    controls = others.iloc[sort_keys.argsort()[:top]]
    return pd.concat([markers.assign(kind="marker"), controls.assign(kind="random")], ignore_index=True)


def compute_walls_p_value(shifts: np.ndarray, edit_norms: np.ndarray, is_marker: np.ndarray) -> float | None:
    """Test whether markers shift the midpoint further per unit of edit norm. Both arrays are `[features, paths]`."""
    shifts_per_unit = (np.abs(shifts) * (edit_norms > 0)).sum(axis=1) / edit_norms.sum(axis=1)
    return compute_rank_test_p_value(shifts_per_unit[is_marker], shifts_per_unit[~is_marker])


def compute_switch_rates(is_active: np.ndarray, midpoints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of paths on which each feature switches anywhere, and near the path's midpoint.

    `is_active` is `[paths, FINE_ALPHA_GRID, features]`.
    """
    is_switch = is_active[:, 1:] != is_active[:, :-1]
    step_centers = (FINE_ALPHA_GRID[1:] + FINE_ALPHA_GRID[:-1]) / 2
    is_near_boundary = np.abs(step_centers - midpoints[:, None]) <= _BOUNDARY_HALF_WIDTH
    return is_switch.any(axis=1).mean(axis=0), (is_switch & is_near_boundary[..., None]).any(axis=1).mean(axis=0)


def compute_alignment_p_value(
    switch_rates: np.ndarray, activations: np.ndarray, is_top: np.ndarray, rng: np.random.Generator
) -> float | None:
    """Test whether the top features have higher `switch_rates`, by permuting ranks within strata of `activations`.

    None if either kind has under `MIN_RANK_TEST_SIZE` features.
    """
    from scipy.stats import rankdata

    if min(is_top.sum(), (~is_top).sum()) < MIN_RANK_TEST_SIZE:
        return None
    # Ties are broken at random, because the features arrive in order of effect.
    order = np.lexsort((rng.random(len(activations)), -activations))
    ranks, is_top, strata = rankdata(switch_rates)[order], is_top[order], np.arange(len(order)) // _STRATUM_SIZE
    permutations = (strata + rng.random((_PERMUTATION_COUNT, len(order)))).argsort(axis=1)
    return compute_permutation_p_value(ranks @ is_top, ranks[permutations] @ is_top)
