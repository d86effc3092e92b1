"""A probe's regression task, and ridge regression with nested cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.probes.folds import MAX_FOLDS, MIN_FOLDS, get_full_texts, merge_neighbor_groups
from basinscope.analysis.probes.linear_system import (
    TEST_ONLY,
    CrossValidation,
    FoldedData,
    FoldTransform,
    RidgeSystem,
    validate_penalties,
)
from basinscope.analysis.probes.task import MAX_PERMUTATIONS, ProbeTask, assign_task_folds, permute_labels
from basinscope.core.errors import InputError
from basinscope.prompts.columns import read_numbers

RELATIVE_PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01, 0.001)
"""Times features / training rows. They are equally spaced on a logarithmic scale."""

_MIN_GROUPS = 2 * MIN_FOLDS
_MAX_STRATA = 10


class RegressionTask(ProbeTask):
    """`label_sets` holds values, and `classes` is empty."""

    def cross_validate(self, vectors: np.ndarray, transform: FoldTransform | None = None) -> CrossValidation:
        data = FoldedData(vectors, self.label_sets, np.where(self.is_training, self.folds, TEST_ONLY), transform)
        candidates, predictions = data.scale_penalties(RELATIVE_PENALTIES), np.empty_like(self.label_sets)
        errors, penalties = validate_penalties(data, candidates, _compute_squared_errors, len(predictions)), {}
        for fold, fold_errors in errors.items():
            rows, penalties[fold] = (
                np.flatnonzero(self.folds == fold),
                _interpolate_minimum(candidates, fold_errors[:, 0]),
            )
            system = RidgeSystem(data, [fold], rows, len(predictions))
            coefficients = system.solve(penalties[fold])
            # The weak penalty that suits a real target would overfit the permutations, to an R² far below 0.
            control_penalty = _interpolate_minimum(candidates, fold_errors[:, 1:].sum(axis=1))
            coefficients[1:] = system.solve(control_penalty)[1:]
            predictions[:, rows] = coefficients[:, 0] @ system.test_points.T + system.target_means
        estimator = system.compute_estimator(coefficients[0], system.target_means[0])
        return CrossValidation(predictions, -np.abs(predictions[0] - self.label_sets[0]), penalties, *estimator)

    def evaluate_rows(self, validation: CrossValidation, rows: np.ndarray) -> dict[str, Any]:
        values, predictions = self.label_sets[:, rows], validation.predictions[:, rows]
        r2, *shuffled = map(compute_r2, values, predictions, strict=True)
        errors, baseline, margin_se = (predictions[0] - values[0]) ** 2, np.nan, np.nan
        if self.text_predictions is not None:
            baseline = compute_r2(values[0], self.text_predictions[rows])
            text_errors = (self.text_predictions[rows] - values[0]) ** 2
            margin_se = _compute_r2_se(text_errors - errors, values[0], self.groups[rows])
        return {
            "r2": r2,
            "mae": -validation.margins[rows].mean(),
            "shuffled": np.mean(shuffled),
            "text_baseline": baseline,
            "r2_se": _compute_r2_se(errors, values[0], self.groups[rows]),
            "text_margin_se": margin_se,
        }


def plan_regression_task(
    column: pd.Series,
    prompts: pd.DataFrame,
    groups: np.ndarray,
    is_training: np.ndarray,
    test_names: np.ndarray,
    rng: np.random.Generator,
    *,
    merge_neighbors: bool,
) -> RegressionTask:
    """Like `plan_task`. The folds are stratified by quantiles of the values."""
    values, notes = read_numbers(column), []
    if not (is_labeled := np.isfinite(values)).all():
        notes.append(f"Left out {(~is_labeled).sum():,} prompt(s) with no finite number in column {column.name!r}.")
    rows = np.flatnonzero(is_labeled)
    values, groups, is_training, test_names = values[rows], groups[rows], is_training[rows], test_names[rows]
    group_count, value_count = (len(np.unique(array[is_training])) for array in (groups, values))
    if group_count < _MIN_GROUPS or value_count < 2:
        raise InputError(
            f"A regression needs at least {_MIN_GROUPS} independent training prompts and 2 values, and column "
            f"{column.name!r} has {group_count} and {value_count}. Choose another --by, or select more prompts."
        )
    texts = get_full_texts(prompts.iloc[rows])
    if merge_neighbors:
        groups = merge_neighbor_groups(groups, texts, np.where(is_training, 0, -1))
    fold_count = min(MAX_FOLDS, group_count := len(np.unique(groups[is_training])))
    stratum_count = int(np.clip(group_count // fold_count, 1, _MAX_STRATA))
    quantiles = np.quantile(values[is_training], np.arange(1, stratum_count) / stratum_count)
    folds = assign_task_folds(np.searchsorted(quantiles, values), groups, is_training, fold_count, rng)
    value_sets = permute_labels(values, is_training, MAX_PERMUTATIONS, rng)
    return RegressionTask([], rows, value_sets, groups, folds, is_training, test_names, texts.tolist(), notes)


def compute_r2(values: np.ndarray, predictions: np.ndarray) -> float:
    """NaN if `values` is constant."""
    return float(1 - np.mean((predictions - values) ** 2) / values.var()) if np.ptp(values) else np.nan


def _compute_squared_errors(system: RidgeSystem, penalty: float, values: np.ndarray, split: int) -> np.ndarray:
    errors = (system.solve(penalty)[:, 0] @ system.test_points.T + system.target_means - values) ** 2
    return np.array([errors[:, :split].sum(axis=1), errors[:, split:].sum(axis=1)])


def _interpolate_minimum(penalties: Sequence[float] | np.ndarray, errors: np.ndarray) -> float:
    """The vertex of the parabola through the lowest error and its neighbors, on a logarithmic scale of penalties."""
    if (index := int(errors.argmin())) in (0, len(errors) - 1):
        return float(penalties[index])
    before, lowest, after = errors[index - 1 : index + 2]
    step = (before - after) / (2 * (before - lowest + after - lowest))
    return float(penalties[index] * (penalties[index + 1] / penalties[index]) ** step)


def _compute_r2_se(errors: np.ndarray, values: np.ndarray, groups: np.ndarray) -> float:
    """The delta-method standard error of `errors` over the total sum of squares. `groups` are independent samples."""
    if not np.ptp(values):
        return np.nan
    squares = (values - values.mean()) ** 2
    return float(np.linalg.norm(np.bincount(groups, errors - squares * errors.sum() / squares.sum())) / squares.sum())
