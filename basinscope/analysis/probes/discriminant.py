"""Regularized linear discriminant analysis (LDA) on standardized features, with nested cross-validation.

A class's score is `x·w - m·w / 2`, where `m` is its mean and `w = (within-class covariance + penalty·I)⁻¹ m`.
Priors are equal, so the rule optimizes balanced accuracy. Only the total covariance is factorized: the Woodbury
identity removes the between-class part.
"""

import numpy as np

from basinscope.analysis.probes.linear_system import (
    TEST_ONLY,
    CrossValidation,
    FoldedData,
    FoldTransform,
    RidgeSystem,
    validate_penalties,
)

RELATIVE_PENALTIES = (10.0, 2.0, 0.4, 0.08, 0.016)
"""Times features / training rows. In descending order, so that a complete tie selects the strongest."""

_MAX_BLOCK_SCORES = 1 << 20


def estimate_memory(row_count: int, width: int, class_count: int) -> int:
    """The peak bytes of `cross_validate`: copies of the vectors, of their covariance, and of the classes' means."""
    rank = min(row_count, width)
    return 24 * row_count * width + 64 * rank**2 + class_count * (192 * rank + 16 * width)


def cross_validate(
    vectors: np.ndarray,
    label_sets: np.ndarray,
    folds: np.ndarray,
    is_training: np.ndarray,
    transform: FoldTransform | None = None,
) -> CrossValidation:
    """Score every row. `label_sets` is `[label sets, rows]` of class indices, and `folds` has at least 3 folds.

    The first label set selects the penalties and gives the weights. The others are controls.
    """
    data = FoldedData(vectors, label_sets, np.where(is_training, folds, TEST_ONLY), transform)
    candidates = data.scale_penalties(RELATIVE_PENALTIES)
    penalties = {
        fold: float(candidates[np.lexsort(-criteria.T[::-1].round(9))[0]])
        for fold, criteria in validate_penalties(data, candidates, _evaluate_penalty).items()
    }
    predictions, margins = np.empty_like(label_sets), np.empty(len(folds))
    for fold, penalty in penalties.items():
        rows = np.flatnonzero(folds == fold)
        system = RidgeSystem(data, [fold], rows, len(label_sets))
        coefficients, intercepts = _fit_classifiers(system, penalty)
        predictions[:, rows], margins[rows] = _predict(system, coefficients, intercepts, label_sets[0, rows])
    return CrossValidation(predictions, margins, penalties, *system.compute_estimator(coefficients[0], intercepts[0]))


def compute_balanced_accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean recall of the classes that occur in `labels`."""
    sizes = np.bincount(labels)
    return float((np.bincount(labels, predictions == labels)[sizes > 0] / sizes[sizes > 0]).mean())


def _evaluate_penalty(system: RidgeSystem, penalty: float, label_sets: np.ndarray, split: int) -> np.ndarray:
    (labels,) = label_sets
    predictions, margins = _predict(system, *_fit_classifiers(system, penalty), labels)
    parts = slice(split), slice(split, None)
    return np.array([_compute_criteria(labels[part], predictions[0, part], margins[part]) for part in parts])


def _compute_criteria(labels: np.ndarray, predictions: np.ndarray, margins: np.ndarray) -> tuple[float, float]:
    """The balanced accuracy, and to break ties such as at 100%, the margins' mean in standard deviations."""
    margins = margins[np.isfinite(margins)]
    separation = margins.mean() / margins.std() if len(margins) and margins.std() else 0.0
    return compute_balanced_accuracy(labels, predictions), separation


def _fit_classifiers(system: RidgeSystem, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Each label set's coefficients and intercepts. A class with no training row scores -inf."""
    fractions = system.target_means
    divisors = np.maximum(fractions, 1 / system.row_count)[:, :, None]
    solutions, weighted_means = system.solve(penalty) / divisors, system.covariances.mT
    class_count, rank = solutions.shape[1:]
    # (I - AB)⁻¹A = A(I - BA)⁻¹, so the smaller of the two matrices is inverted.
    if class_count <= rank:
        coefficients = np.linalg.inv(np.eye(class_count) - solutions @ weighted_means) @ solutions
    else:
        coefficients = solutions @ np.linalg.inv(np.eye(rank) - weighted_means @ solutions)
    products = np.einsum("scd,scd->sc", system.covariances, coefficients) / divisors[:, :, 0]
    return coefficients, np.where(fractions > 0, -products / 2, -np.inf)


def _predict(
    system: RidgeSystem, coefficients: np.ndarray, intercepts: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The test rows' predictions and margins, as in `CrossValidation`."""
    row_count, step = len(labels), max(1, _MAX_BLOCK_SCORES // intercepts.size)
    predictions, margins = np.empty((len(intercepts), row_count), dtype=np.int64), np.empty(row_count)
    for start in range(0, row_count, step):
        rows = slice(start, start + step)
        scores = system.test_points[rows] @ coefficients.mT + intercepts[:, None]
        predictions[:, rows], margins[rows] = scores.argmax(axis=2), compute_margins(scores[0], labels[rows])
    return predictions, margins


def compute_margins(scores: np.ndarray, classes: np.ndarray | int) -> np.ndarray:
    """Each row's score for its entry of `classes`, minus its highest other score. It overwrites `scores`."""
    cells = np.arange(len(scores)), classes
    own_scores = scores[cells]
    scores[cells] = -np.inf
    return own_scores - scores.max(axis=1)
