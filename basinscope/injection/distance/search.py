"""Finds the nearest zero of many functions of a vector at once, from their values and gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

GradientFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps search indices, and a point for each, to signed margins (positive past the threshold) and their gradients."""
CrossingFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps search indices, and a point for each, to whether the point is past the threshold."""

_OVERSHOOT = 0.001  # each step aims this far past the boundary, as a fraction of the distance
_TOLERANCE = 0.03  # the sine of the angle between a converged point and its gradient
_MAX_STEP_REDUCTION = 1e-3
_CONFIRMATION_SCALES = (1, 1.01, 1.1, 1.5, 2, 4)
_BISECTION_COUNT = 11


class SearchOutcome(NamedTuple):
    points: np.ndarray
    """`[searches, width]`: the shortest point past the threshold, or else the one with the largest margin."""
    step_counts: np.ndarray
    is_converged: np.ndarray
    """Whether the search ended at a stationary point, before `max_steps`."""


def find_nearest_crossings(
    compute_gradients: GradientFunction,
    initial_points: np.ndarray,
    initial_radii: np.ndarray,
    max_distances: np.ndarray,
    max_steps: int,
) -> SearchOutcome:
    """Linearize each margin, step toward the point of its zero plane that is nearest the origin, and repeat.

    A step is at most its search's trust radius, which follows how well the linearization predicted the last step. Its
    component along the plane is damped whenever it reverses, since an undamped one diverges on a curved boundary.
    """
    count = len(initial_points)
    points, radii, damping = initial_points.astype(np.float64), initial_radii.astype(np.float64), np.ones(count)
    best_points, best_scores = points.copy(), np.full(count, -np.inf)
    last_steps, last_tangents, last_margins = np.zeros_like(points), np.zeros_like(points), np.zeros(count)
    predicted_changes, step_counts, is_converged = np.zeros(count), np.zeros(count, int), np.zeros(count, bool)
    active: np.ndarray = np.arange(count)
    for step_index in range(max_steps + 1):
        margins, gradients = compute_gradients(active, points[active])
        lengths, slopes = np.linalg.norm(points[active], axis=1), np.linalg.norm(gradients, axis=1)
        # Points past the threshold have positive scores, so they outrank all others.
        scores = np.where(margins > 0, 1 / np.maximum(lengths, 1e-300), margins)
        improved = active[is_better := scores > best_scores[active]]
        best_points[improved], best_scores[improved] = points[improved], scores[is_better]
        step_counts[active] = step_index
        # A zero or non-finite gradient gives no direction, so that search ends with its best point.
        is_usable = np.isfinite(margins) & np.isfinite(slopes) & (slopes > 0)
        active, margins, lengths, slopes = active[is_usable], margins[is_usable], lengths[is_usable], slopes[is_usable]
        normals, current = gradients[is_usable] / slopes[:, None], points[active]

        if step_index:
            errors, last_lengths = (
                abs(margins - last_margins[active] - predicted_changes[active]),
                np.linalg.norm(last_steps[active], axis=1),
            )
            is_accurate = errors <= 0.25 * abs(predicted_changes[active])
            # An error matters only if it left the point far from the boundary, and no nearer than it was.
            is_worse = (abs(margins) >= abs(last_margins[active])) & (errors > 0.25 * slopes * last_lengths)
            radii[active] = np.select(
                [is_worse, is_accurate], [last_lengths / 2, np.maximum(radii[active], 2 * last_lengths)], radii[active]
            )
        heights = np.vecdot(current, normals)
        tangents = current - heights[:, None] * normals
        is_reversed = np.vecdot(tangents, last_tangents[active]) < 0
        damping[active] = np.where(is_reversed, damping[active] / 2, np.minimum(1, 1.25 * damping[active]))
        targets = np.minimum((heights - margins / slopes) * (1 + _OVERSHOOT), max_distances[active])
        steps = (targets - heights)[:, None] * normals - damping[active, None] * tangents
        steps = _clip_norms(current + _clip_norms(steps, radii[active]), max_distances[active]) - current

        is_aligned = np.linalg.norm(tangents, axis=1) <= _TOLERANCE * heights
        is_on_boundary = (margins > 0) & (margins <= 3 * _OVERSHOOT * slopes * lengths)
        is_at_limit = (margins <= 0) & (lengths >= (1 - _OVERSHOOT) * max_distances[active])
        is_converged[active] = is_aligned & (is_on_boundary | is_at_limit)
        is_stalled = radii[active] < _MAX_STEP_REDUCTION * lengths
        last_steps[active], last_tangents[active], last_margins[active] = steps, tangents, margins
        predicted_changes[active] = slopes * np.vecdot(normals, steps)
        points[active] += steps
        if not len(active := active[~is_converged[active] & ~is_stalled]):
            break
    return SearchOutcome(best_points, step_counts, is_converged)


def confirm_crossings(
    is_past_threshold: CrossingFunction, points: np.ndarray, max_distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rescale each point to where its ray crosses the threshold, and return the points and whether each crosses.

    Every crossing point is one that `is_past_threshold` accepted. The others are returned unchanged.
    """
    max_scales = max_distances / np.maximum(np.linalg.norm(points, axis=1), 1e-300)
    lower, upper = np.zeros(len(points)), np.full(len(points), np.inf)

    def test_scales(indices: np.ndarray, scales: np.ndarray) -> None:
        if len(indices):
            is_past = is_past_threshold(indices, scales[:, None] * points[indices])
            upper[indices[is_past]], lower[indices[~is_past]] = scales[is_past], scales[~is_past]

    for scale in _CONFIRMATION_SCALES:
        pending = np.flatnonzero(np.isinf(upper) & (lower < max_scales) & points.any(axis=1))
        test_scales(pending, np.minimum(scale, max_scales[pending]))
    # A converged point is just past the boundary, so one test below it saves most of the bisection.
    pending = np.flatnonzero(np.isfinite(upper) & (lower == 0))
    test_scales(pending, (1 - 4 * _OVERSHOOT) * upper[pending])
    for _ in range(_BISECTION_COUNT):
        pending = np.flatnonzero(np.isfinite(upper) & (lower < (1 - _OVERSHOOT) * upper))
        test_scales(pending, (lower[pending] + upper[pending]) / 2)
    is_crossed = np.isfinite(upper)
    return np.where(is_crossed, upper, 1)[:, None] * points, is_crossed


def _clip_norms(vectors: np.ndarray, max_norms: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=1)
    return vectors * (np.minimum(norms, max_norms) / np.maximum(norms, 1e-300))[:, None]
