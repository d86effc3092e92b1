"""Regularized linear discriminant analysis (LDA) on standardized features, with nested cross-validation.

A class's score is `x·w - m·w / 2`, where `m` is its mean and `w = (within-class covariance + penalty·I)⁻¹ m`.
Priors are equal, so the rule optimizes balanced accuracy. Only the total covariance is factorized. It does not depend
on the labels, so one factorization serves every label set: the Woodbury identity removes the between-class part.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

RELATIVE_PENALTIES = (10.0, 2.0, 0.4, 0.08, 0.016)
"""Times features / training rows. In descending order, so that a complete tie selects the strongest."""
TEST_ONLY = -1
"""The fold index of a row that is scored by the classifier fitted on every fold."""

_MIN_RELATIVE_DEVIATION = 1e-6
_MAX_BLOCK_SCORES = 1 << 20


@dataclass
class CrossValidation:
    predictions: np.ndarray
    """`[label sets, rows]` of class indices, each from a classifier that was fitted without the row's fold."""
    margins: np.ndarray
    """For the first label set, each row's score for its own class minus its highest score for another."""
    penalties: dict[int, float]
    """For each held-out fold, and for `TEST_ONLY`, the penalty that the inner cross-validation selected."""
    weights: np.ndarray
    """`[classes, features]` of the classifier fitted on every fold, in the input's own coordinates."""
    intercepts: np.ndarray


def estimate_memory(row_count: int, width: int, class_count: int) -> int:
    """The peak bytes of `cross_validate`: copies of the vectors, of their covariance, and of the classes' means."""
    rank = min(row_count, width)
    return 24 * row_count * width + 64 * rank**2 + class_count * (192 * rank + 16 * width)


def cross_validate(
    vectors: np.ndarray, label_sets: np.ndarray, folds: np.ndarray, is_training: np.ndarray
) -> CrossValidation:
    """Score every row. `label_sets` is `[label sets, rows]` of class indices, and `folds` has at least 3 folds.

    The first label set selects the penalties and gives the weights. The others are controls.
    """
    data = _FoldedData(vectors, label_sets, np.where(is_training, folds, TEST_ONLY))
    penalties, predictions, margins = _select_penalties(data), np.empty_like(label_sets), np.empty(len(folds))
    for fold, penalty in penalties.items():
        rows = np.flatnonzero(folds == fold)
        system = _LinearSystem(data, [fold], rows, len(label_sets))
        coefficients = system.solve(penalty)
        predictions[:, rows], margins[rows] = system.predict(coefficients)
    return CrossValidation(predictions, margins, penalties, *system.compute_estimator(coefficients))


def _select_penalties(data: _FoldedData) -> dict[int, float]:
    """Maximize balanced accuracy on each held-out fold's two adjacent folds, and for `TEST_ONLY` on all folds.

    A fit without folds `a` and `b` is validated on `a` to select for `b`, and on `b` to select for `a`.
    """
    fold_count = len(data.fold_rows)
    candidates = np.array(RELATIVE_PENALTIES) * data.vectors.shape[1] / data.sizes.sum()
    criteria = np.zeros((fold_count, len(candidates), 2))
    for fold in range(fold_count):
        pair = fold, (fold + 1) % fold_count
        rows = np.concatenate([data.fold_rows[index] for index in pair])
        system, labels, split = _LinearSystem(data, pair, rows, 1), data.label_sets[0, rows], data.sizes[fold]
        for index, penalty in enumerate(candidates):
            predictions, margins = system.predict(system.solve(penalty))
            for target, part in (pair[1], slice(split)), (pair[0], slice(split, None)):
                criteria[target, index] += _compute_criteria(labels[part], predictions[0, part], margins[part])
    by_fold = {**dict(enumerate(criteria)), TEST_ONLY: criteria.sum(axis=0)}
    return {fold: float(candidates[np.lexsort(-values.T[::-1].round(9))[0]]) for fold, values in by_fold.items()}


def _compute_criteria(labels: np.ndarray, predictions: np.ndarray, margins: np.ndarray) -> tuple[float, float]:
    """The balanced accuracy, and to break ties such as at 100%, the margins' mean in standard deviations."""
    margins = margins[np.isfinite(margins)]
    separation = margins.mean() / margins.std() if len(margins) and margins.std() else 0.0
    return compute_balanced_accuracy(labels, predictions), separation


def compute_balanced_accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean recall of the classes that occur in `labels`."""
    sizes = np.bincount(labels)
    return float((np.bincount(labels, predictions == labels)[sizes > 0] / sizes[sizes > 0]).mean())


class _FoldedData:
    """The statistics of each training fold, which add up to those of any union of folds."""

    def __init__(self, vectors: np.ndarray, label_sets: np.ndarray, folds: np.ndarray) -> None:
        self.vectors, self.label_sets, self.class_count = vectors, label_sets, int(label_sets.max()) + 1
        self.fold_rows = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
        self.sizes = np.array([len(rows) for rows in self.fold_rows])
        self.class_sizes = np.stack([self.sum_by_class(rows, np.ones(len(rows))) for rows in self.fold_rows])
        self.means = np.stack([vectors[rows].mean(axis=0, dtype=np.float64) for rows in self.fold_rows])
        self.variances = np.stack([vectors[rows].var(axis=0, dtype=np.float64) for rows in self.fold_rows])

    def sum_by_class(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`[label sets, classes, ...]`: the sums of `values`, whose first axis has an entry for each of `rows`."""
        ones, columns, shape = np.ones(len(rows)), np.arange(len(rows)), (self.class_count, len(rows))
        return np.stack([csr_array((ones, (labels, columns)), shape) @ values for labels in self.label_sets[:, rows]])

    @cached_property
    def moments(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, about its own mean: the scatter matrix, and the sums `[label sets, classes, features]`."""
        blocks = ((rows, self.vectors[rows] - mean) for rows, mean in zip(self.fold_rows, self.means, strict=True))
        return [(block.T @ block, self.sum_by_class(rows, block)) for rows, block in blocks]


class _LinearSystem:
    """The first `set_count` label sets' classifiers, fitted without the `held_out` folds and scored at `test_rows`.

    It solves in feature space, or in sample space (the dual form) if there are fewer rows than features.
    """

    def __init__(self, data: _FoldedData, held_out: Collection[int], test_rows: np.ndarray, set_count: int) -> None:
        folds = [fold for fold in range(len(data.sizes)) if fold not in held_out]
        sizes, class_sizes = data.sizes[folds], data.class_sizes[folds, :set_count].sum(axis=0)
        row_count, width = sizes.sum(), data.vectors.shape[1]
        self._mean = mean = sizes @ data.means[folds] / row_count
        offsets = data.means[folds] - mean
        deviation = np.sqrt(sizes @ (data.variances[folds] + offsets**2) / row_count)
        # A feature that varies only by float32 rounding gets weight 0.
        self._scale = 1 / np.where(deviation > _MIN_RELATIVE_DEVIATION * np.abs(mean), deviation, np.inf)
        self._fractions, divisors = class_sizes / row_count, np.maximum(class_sizes, 1)[:, :, None]
        self._basis: np.ndarray | None = None
        self._test_labels = data.label_sets[0, test_rows]
        if row_count >= width:
            between_folds = offsets * np.sqrt(sizes)[:, None]
            self._matrix = between_folds.T @ between_folds
            sums = np.einsum("fsc,fd->scd", data.class_sizes[folds, :set_count], offsets)
            for fold in folds:
                self._matrix += data.moments[fold][0]
                sums += data.moments[fold][1][:set_count]
            self._matrix *= self._scale
            self._matrix *= self._scale[:, None] / row_count
            self._means = self._targets = sums * self._scale / divisors
            self._test_points = (data.vectors[test_rows] - mean) * self._scale
        else:
            rows = np.concatenate([data.fold_rows[fold] for fold in folds])
            self._basis = self._standardize(data.vectors[rows], mean)
            kernel = (self._basis @ self._basis.T).astype(np.float64)
            indicators = data.label_sets[:set_count, None, rows] == np.arange(data.class_count)[:, None]
            self._matrix, self._targets = kernel / row_count, indicators / divisors
            self._means = self._targets @ kernel
            self._test_points = (self._standardize(data.vectors[test_rows], mean) @ self._basis.T).astype(np.float64)

    def _standardize(self, vectors: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return ((vectors - mean) * self._scale).astype(np.float32)

    def predict(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The test rows' predictions and margins, as in `CrossValidation`. A class with no training row scores -inf."""
        intercepts = self._compute_intercepts(coefficients)
        row_count, step = len(self._test_points), max(1, _MAX_BLOCK_SCORES // intercepts.size)
        predictions, margins = np.empty((len(intercepts), row_count), dtype=np.int64), np.empty(row_count)
        for start in range(0, row_count, step):
            rows = slice(start, start + step)
            scores = self._test_points[rows] @ coefficients.mT + intercepts[:, None]
            predictions[:, rows] = scores.argmax(axis=2)
            own_class = np.arange(scores.shape[1]), self._test_labels[rows]
            margins[rows] = scores[0][own_class]
            scores[0][own_class] = -np.inf
            margins[rows] -= scores[0].max(axis=1)
        return predictions, margins

    def _compute_intercepts(self, coefficients: np.ndarray) -> np.ndarray:
        return np.where(self._fractions > 0, -np.einsum("scd,scd->sc", self._means, coefficients) / 2, -np.inf)

    def compute_estimator(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first label set's weights `[classes, features]` and intercepts, in the input's own coordinates."""
        weights = (coefficients[0] if self._basis is None else coefficients[0] @ self._basis) * self._scale
        return weights, self._compute_intercepts(coefficients)[0] - weights @ self._mean

    def solve(self, penalty: float) -> np.ndarray:
        """The coefficients `[label sets, classes, features]`, or in the dual form one per training row."""
        matrix = self._matrix.copy()
        matrix[np.diag_indices_from(matrix)] += penalty
        # The transpose is Fortran-contiguous, so LAPACK factorizes it without a copy.
        factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        targets = self._targets.reshape(-1, len(matrix))
        solutions = cho_solve(factor, targets.T, check_finite=False).T.reshape(self._targets.shape)
        weighted_means = self._means.mT * self._fractions[:, None]
        class_count, rank = solutions.shape[1:]
        # (I - AB)⁻¹A = A(I - BA)⁻¹, so the smaller of the two matrices is inverted.
        if class_count <= rank:
            return np.linalg.inv(np.eye(class_count) - solutions @ weighted_means) @ solutions
        return solutions @ np.linalg.inv(np.eye(rank) - weighted_means @ solutions)
