"""Finds the first zero crossing of many curves, evaluating all of them in shared batches."""

from collections.abc import Callable, Sequence

import numpy as np

MarginFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps curve indices, and one point for each, to signed margins: positive past the threshold, negative before it."""

_MIN_POINTS_PER_CURVE = 4
_MIN_POINTS_PER_BATCH = 32  # a smaller batch takes nearly as long
_MARGIN_TOLERANCE = 0.005  # relative to the smaller margin at the ends of the initial bracket


def find_first_crossings(
    compute_margins: MarginFunction,
    grids: Sequence[np.ndarray],
    initial_margins: np.ndarray,
    tolerance: float,
    progress_callback: Callable[[float], None],
) -> np.ndarray:
    """Return each curve's first crossing on its grid, to within `tolerance` grid steps, or NaN if it has none."""
    brackets = {}  # by curve index: the two points, then the margin at each
    last_margins, start = initial_margins.astype(np.float64), 1
    pending = [curve for curve, grid in enumerate(grids) if initial_margins[curve] < 0 and len(grid) > 1]
    progress_callback(len(grids) - len(pending))
    while pending:
        # Most curves cross early, so the grid is evaluated in segments of increasing size.
        stop = start + max(_MIN_POINTS_PER_CURVE, start // 2, _MIN_POINTS_PER_BATCH // len(pending))
        segments = [grids[curve][start:stop] for curve in pending]
        sizes = list(map(len, segments))
        batch_margins = compute_margins(np.repeat(pending, sizes), np.concatenate(segments))
        for curve, margins in zip(pending, np.split(batch_margins, np.cumsum(sizes)[:-1]), strict=True):
            margins = np.r_[last_margins[curve], margins]
            if index := int((margins >= 0).argmax()):
                brackets[curve] = *grids[curve][start + index - 2 : start + index], *margins[index - 1 : index + 1]
            last_margins[curve] = margins[-1]
        start, previous_count = stop, len(pending)
        pending = [curve for curve in pending if curve not in brackets and start < len(grids[curve])]
        progress_callback(previous_count - len(pending))
    crossings = np.where(initial_margins >= 0, [grid[0] for grid in grids], np.nan)
    curves, bounds = np.array(list(brackets), dtype=int), np.reshape(list(brackets.values()), (-1, 4))
    crossings[curves] = refine_brackets(lambda indices, x: compute_margins(curves[indices], x), bounds, tolerance)
    return crossings


def refine_brackets(compute_margins: MarginFunction, brackets: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the root in each row `[lower, upper, lower_margin, upper_margin]`, by Chandrupatla's method."""
    from scipy.optimize.elementwise import find_root

    if not len(brackets):
        return np.empty(0)
    lower, upper, lower_margins, upper_margins = brackets.T
    scales = np.maximum(np.minimum(-lower_margins, upper_margins), 1e-30)
    lower_margins, upper_margins = np.minimum(lower_margins, -scales), np.maximum(upper_margins, scales)

    def compute_scaled_margins(fractions: np.ndarray, curves: np.ndarray) -> np.ndarray:
        curves = curves.astype(int)
        margins = np.where(fractions == 0, lower_margins[curves], upper_margins[curves])
        if (is_interior := (fractions > 0) & (fractions < 1)).any():
            indices = curves[is_interior]
            points = lower[indices] + fractions[is_interior] * (upper - lower)[indices]
            margins[is_interior] = compute_margins(indices, points)
        # A curve can equal the threshold on a whole interval, so a zero margin must not end the search.
        scaled_margins = np.clip(margins / scales[curves], -1e30, 1e30)
        return np.where(abs(margins) <= 1e-30, np.where(margins < 0, -1, 1), scaled_margins)

    tolerances = {"xatol": tolerance, "fatol": _MARGIN_TOLERANCE}
    with np.errstate(invalid="ignore"):  # scipy bisects where its test for an interpolation step gives NaN
        root = find_root(compute_scaled_margins, (0.0, 1.0), args=(np.arange(len(brackets)),), tolerances=tolerances)
    (left, right), (left_margins, right_margins) = root.bracket, root.f_bracket
    return lower + (left + (right - left) * left_margins / (left_margins - right_margins)) * (upper - lower)
