"""The ridge system that both kinds of probe solve, on standardized features, and its nested cross-validation.

The total covariance does not depend on the targets, so one factorization serves the targets and their permutations.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

TEST_ONLY = -1
"""The fold index of a row that is scored by the probe fitted on every fold."""

_MIN_RELATIVE_DEVIATION = 1e-6

FoldTransform = Callable[[np.ndarray], np.ndarray]
"""Returns all the vectors, after a transform that is fitted on the rows of a mask."""


@dataclass
class CrossValidation:
    predictions: np.ndarray
    """`[label sets, rows]` of class indices or values, each from a probe that was fitted without the row's fold."""
    margins: np.ndarray
    """For the first label set: the own class's score minus the highest other one, or minus the absolute error."""
    penalties: dict[int, float]
    """For each held-out fold, and for `TEST_ONLY`, the penalty that the inner cross-validation selected."""
    weights: np.ndarray
    """`[outputs, features]` of the probe fitted on every fold, in the input's own coordinates."""
    intercepts: np.ndarray


class FoldedData:
    """The statistics of each training fold, which add up to those of any union of folds.

    `label_sets` is `[label sets, rows]`. Integers are class indices, whose targets are one-hot. Floats are one target.
    """

    def __init__(
        self, vectors: np.ndarray, label_sets: np.ndarray, folds: np.ndarray, transform: FoldTransform | None = None
    ) -> None:
        self.vectors, self.label_sets, self.folds, self._transform = vectors, label_sets, folds, transform
        self.is_numeric = label_sets.dtype.kind == "f"
        self.output_count = 1 if self.is_numeric else int(label_sets.max()) + 1
        self.fold_rows = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
        self.sizes = np.array([len(rows) for rows in self.fold_rows])
        self.target_sums = np.stack([self._sum_by_target(rows, np.ones(len(rows))) for rows in self.fold_rows])
        self.means = np.stack([vectors[rows].mean(axis=0, dtype=np.float64) for rows in self.fold_rows])
        self.variances = np.stack([vectors[rows].var(axis=0, dtype=np.float64) for rows in self.fold_rows])

    def refit_transform(self, held_out: Collection[int]) -> FoldedData:
        if self._transform is None:
            return self
        return FoldedData(self._transform(~np.isin(self.folds, [*held_out, TEST_ONLY])), self.label_sets, self.folds)

    def get_targets(self, rows: np.ndarray, set_count: int) -> np.ndarray:
        """`[label sets, outputs, rows]`"""
        labels = self.label_sets[:set_count, None, rows]
        return labels if self.is_numeric else labels == np.arange(self.output_count)[:, None]

    def scale_penalties(self, relative_penalties: Sequence[float]) -> np.ndarray:
        return np.array(relative_penalties) * self.vectors.shape[1] / self.sizes.sum()

    @cached_property
    def moments(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, about its own mean: the scatter matrix, and the sums `[label sets, outputs, features]`."""
        blocks = ((rows, self.vectors[rows] - mean) for rows, mean in zip(self.fold_rows, self.means, strict=True))
        return [(block.T @ block, self._sum_by_target(rows, block)) for rows, block in blocks]

    def _sum_by_target(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`[label sets, outputs, ...]`: the sums of `values` times the targets. `values` has an entry for each row."""
        if self.is_numeric:
            return (self.label_sets[:, rows] @ values)[:, None]
        ones, columns, shape = np.ones(len(rows)), np.arange(len(rows)), (self.output_count, len(rows))
        return np.stack([csr_array((ones, (labels, columns)), shape) @ values for labels in self.label_sets[:, rows]])


class RidgeSystem:
    """The first `set_count` label sets' regressions, fitted without the `held_out` folds and scored at `test_rows`.

    It solves in feature space, or in sample space (the dual form) if there are fewer rows than features.
    """

    def __init__(self, data: FoldedData, held_out: Collection[int], test_rows: np.ndarray, set_count: int) -> None:
        data = data.refit_transform(held_out)
        folds = [fold for fold in range(len(data.sizes)) if fold not in held_out]
        sizes, target_sums = data.sizes[folds], data.target_sums[folds, :set_count]
        self.row_count, width = sizes.sum(), data.vectors.shape[1]
        self._mean = mean = sizes @ data.means[folds] / self.row_count
        offsets = data.means[folds] - mean
        deviation = np.sqrt(sizes @ (data.variances[folds] + offsets**2) / self.row_count)
        # A feature that varies only by float32 rounding gets weight 0.
        self._scale = 1 / np.where(deviation > _MIN_RELATIVE_DEVIATION * np.abs(mean), deviation, np.inf)
        self.target_means = target_sums.sum(axis=0) / self.row_count
        """`[label sets, outputs]`. For classes, their fractions."""
        self._basis: np.ndarray | None = None
        if self.row_count >= width:
            between_folds = offsets * np.sqrt(sizes)[:, None]
            self._matrix = between_folds.T @ between_folds
            sums = np.einsum("fsc,fd->scd", target_sums, offsets)
            for fold in folds:
                self._matrix += data.moments[fold][0]
                sums += data.moments[fold][1][:set_count]
            self._matrix *= self._scale
            self._matrix *= self._scale[:, None] / self.row_count
            self.covariances = self._targets = sums * self._scale / self.row_count
            """Of the targets with the coordinates of `test_points`."""
            self.test_points = (data.vectors[test_rows] - mean) * self._scale
        else:
            rows = np.concatenate([data.fold_rows[fold] for fold in folds])
            self._basis = self._standardize(data.vectors[rows])
            kernel = (self._basis @ self._basis.T).astype(np.float64)
            self._matrix = kernel / self.row_count
            self._targets = (data.get_targets(rows, set_count) - self.target_means[:, :, None]) / self.row_count
            self.covariances = self._targets @ kernel
            self.test_points = (self._standardize(data.vectors[test_rows]) @ self._basis.T).astype(np.float64)

    def solve(self, penalty: float) -> np.ndarray:
        """The coefficients `[label sets, outputs, features]`, or in the dual form one per training row."""
        matrix = self._matrix.copy()
        matrix[np.diag_indices_from(matrix)] += penalty
        # The transpose is Fortran-contiguous, so LAPACK factorizes it without a copy.
        factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        targets = self._targets.reshape(-1, len(matrix))
        return cho_solve(factor, targets.T, check_finite=False).T.reshape(self._targets.shape)

    def compute_estimator(self, coefficients: np.ndarray, intercepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert one label set's `coefficients` and `intercepts` to the input's own coordinates."""
        weights = (coefficients if self._basis is None else coefficients @ self._basis) * self._scale
        return weights, intercepts - weights @ self._mean

    def _standardize(self, vectors: np.ndarray) -> np.ndarray:
        return ((vectors - self._mean) * self._scale).astype(np.float32)


def validate_penalties(
    data: FoldedData,
    penalties: np.ndarray,
    evaluate: Callable[[RidgeSystem, float, np.ndarray, int], np.ndarray],
    set_count: int = 1,
) -> dict[int, np.ndarray]:
    """Each penalty's criteria, summed over each held-out fold's two adjacent folds, and for `TEST_ONLY` over all.

    A fit without folds `a` and `b` is validated on `a` to select for `b`, and on `b` to select for `a`. `evaluate`
    takes the system, a penalty, the test rows' label sets and the size of `a`. It returns both folds' criteria.
    """
    fold_count, criteria = len(data.fold_rows), []
    for fold in range(fold_count):
        pair = fold, (fold + 1) % fold_count
        rows = np.concatenate([data.fold_rows[index] for index in pair])
        system, labels = RidgeSystem(data, pair, rows, set_count), data.label_sets[:set_count, rows]
        criteria.append([evaluate(system, penalty, labels, data.sizes[fold]) for penalty in penalties])
    by_pair = np.array(criteria)
    by_fold = np.roll(by_pair[:, :, 0], 1, axis=0) + by_pair[:, :, 1]
    return {**dict(enumerate(by_fold)), TEST_ONLY: by_fold.sum(axis=0)}
