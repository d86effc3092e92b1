"""The p-values that relate a dataset to a model's behavior, with that behavior simulated.

Under the null, the behavior is independent of the groups. Under the alternative, it follows them.
"""

import numpy as np
import pandas as pd

import basinscope
from basinscope.analysis.algorithms.attraction import BasinGeometry
from basinscope.analysis.algorithms.rank_tests import compute_rank_test_p_value
from basinscope.analysis.data.pairs import sample_pairs
from basinscope.analysis.trajectories import measure_correlation
from basinscope.injection.ablate import select_top_features
from basinscope.injection.interpolation import feature_comparison
from basinscope.injection.steering.controls import (
    compute_control_p_value,
    sample_shuffled_directions,
    sample_unit_vectors,
)

_FEATURE_COUNT, _ACTIVE_FRACTION, _TOP_FEATURE_COUNT = 200, 0.15, 10
_PATH_COUNT = 12
_COMPARED_POINT_COUNT = 64
_COMPARE_DRAWS = 19
"""The fewest permutations that can give p = 0.05. A permutation test's level does not depend on their number."""


def simulate_direction_tests(
    points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator
) -> dict[str, float]:
    """`inject controls` with a linear readout, and `analyze trajectories` with a synthetic velocity."""
    is_toward = rng.permutation(len(points)) < len(points) // 2 if labels is None else labels == 0
    toward, away = points[is_toward], points[~is_toward]
    unit = toward.mean(axis=0) - away.mean(axis=0)
    unit /= np.linalg.norm(unit)
    scores = points @ unit
    readout, velocity = sample_unit_vectors(1, len(unit), rng)[0], rng.lognormal(0, 0.3, len(points))
    if labels is not None:
        readout, velocity = unit, velocity + scores / scores.std()
    rows = pd.DataFrame({"score": scores, "velocity": velocity})
    correlation = measure_correlation(rows, pd.Series("all", rows.index), points, 999, rng)
    controls = {
        "controls random": sample_unit_vectors(100, len(unit), rng),
        "controls shuffled": sample_shuffled_directions(toward, away, 100, rng),
    }
    return {
        **{kind: compute_control_p_value(unit @ readout, units @ readout) for kind, units in controls.items()},
        "trajectories p_value": correlation["p_value"],
        "p_random_direction": correlation["p_random_direction"],
    }


def simulate_return_test(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> float:
    """`inject drift` on a random walk, or with `labels` on a process that reverts to the first cluster's centroid."""
    members = points if labels is None else points[labels == 0]
    basins, reversion, paths = BasinGeometry.from_groups([members]), 0 if labels is None else 0.5, []
    for _ in range(24):
        path = [basins.compute_displaced_state(0, rng.choice(members))]
        for step in rng.choice(members - basins.centroids[0], 12) * rng.choice([-0.3, 0.3], (12, 1)):
            path.append(path[-1] + reversion * (basins.centroids[0] - path[-1]) + step)
        paths.append(np.array(path))
    return basins.run_return_test([0] * len(paths), paths)["p_return"]


def simulate_comparison(points: np.ndarray, is_paired: bool, rng: np.random.Generator) -> dict[str, float]:
    """`analyze compare` with a noisy copy, whose rows are permuted unless `is_paired`."""
    points = rng.permutation(points)[:_COMPARED_POINT_COUNT]
    other = points + 0.1 * points.std(axis=0) * rng.standard_normal(points.shape)
    other = other if is_paired else rng.permutation(other)
    rows = basinscope.analyze_compare(points, other, draws=_COMPARE_DRAWS).rows
    return {f"compare {row.measure}": row.p_value for row in rows.itertuples()}


def simulate_rank_tests(
    points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator
) -> dict[str, float | None]:
    """The rank tests, between the first cluster and the rest, or else two halves along a random direction."""
    points, has_effect = points - points.mean(axis=0), labels is not None
    scores = points @ rng.standard_normal(points.shape[1])
    is_first = labels == 0 if labels is not None else scores > np.median(scores)
    groups = {"a": np.flatnonzero(is_first), "b": np.flatnonzero(~is_first)}
    activations = points @ rng.standard_normal((points.shape[1], _FEATURE_COUNT))
    activations -= np.quantile(activations, 1 - _ACTIVE_FRACTION)  # the inputs of a random ReLU SAE
    ends = activations[sample_pairs(groups, _PATH_COUNT, rng)[0]]  # [path, end, feature]
    step_count = len(feature_comparison.FINE_ALPHA_GRID)
    path_codes = np.maximum(np.linspace(ends[:, 0], ends[:, 1], step_count, axis=1), 0)  # [path, alpha, feature]
    return {
        "boundary": _simulate_boundary(groups, has_effect, rng),
        "walls": _simulate_walls(np.maximum(activations, 0), is_first, path_codes, has_effect, rng),
        "alignment": _simulate_alignment(path_codes, has_effect, rng),
    }


def _simulate_boundary(groups: dict[str, np.ndarray], has_effect: bool, rng: np.random.Generator) -> float | None:
    """A width depends on both prompts, so pairs that share a prompt are dependent. The effect halves it across."""
    prompt_effects = rng.normal(0, 0.2, sum(map(len, groups.values())))
    across, within = (rng.lognormal(prompt_effects[pairs].sum(axis=1), 0.1) for pairs in sample_pairs(groups, 20, rng))
    return compute_rank_test_p_value(within, across / 2 if has_effect else across)


def _simulate_walls(
    codes: np.ndarray, is_first: np.ndarray, path_codes: np.ndarray, has_effect: bool, rng: np.random.Generator
) -> float:
    """A shift is the activation at the midpoint times a random gradient. The effect multiplies the markers' by 10.

    Too few features for a test count as p = 1.
    """
    midpoint_codes = path_codes[np.arange(len(path_codes)), rng.integers(10, 41, len(path_codes))]
    totals = midpoint_codes.sum(axis=0)
    if not len(features := np.flatnonzero(totals)):
        return 1.0
    codes = codes[:, features]
    rows = feature_comparison.rank_features_by_separation(features, codes[is_first], codes[~is_first])
    rows = feature_comparison.select_markers_and_controls(rows, totals, _TOP_FEATURE_COUNT, rng)
    edit_norms, is_marker = midpoint_codes.T[rows["feature"]], (rows["kind"] == "marker").to_numpy()
    shifts = edit_norms * rng.standard_normal(edit_norms.shape)
    if has_effect:
        shifts[is_marker] *= 10
    return feature_comparison.compute_walls_p_value(shifts, edit_norms, is_marker) or 1.0


def _simulate_alignment(path_codes: np.ndarray, has_effect: bool, rng: np.random.Generator) -> float:
    """An ablation's size is the activation times a random gradient. The effect ranks the features that switch first.

    Too few features for a test count as p = 1.
    """
    candidate_count = feature_comparison.CANDIDATES_PER_TOP_FEATURE * _TOP_FEATURE_COUNT
    codes = path_codes[:, :, select_top_features(path_codes.sum(axis=(0, 1)), candidate_count)]
    switch_rates = feature_comparison.compute_switch_rates(codes > 0, rng.uniform(0.2, 0.8, len(codes)))[1]
    activations = codes[:, [0, -1]].mean(axis=(0, 1))
    effects = switch_rates if has_effect else abs(activations * rng.standard_normal(len(activations)))
    is_top = np.argsort(-effects, kind="stable").argsort() < _TOP_FEATURE_COUNT
    return feature_comparison.compute_alignment_p_value(switch_rates, activations, is_top, rng) or 1.0
