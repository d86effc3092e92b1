"""Tests for density valleys between clusters. DBSCAN also splits unimodal data, wherever it is sparse by chance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import betainc

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.group_statistics import build_averaging_matrix
from basinscope.analysis.algorithms.points import to_dense

WIDE_SEPARATION = 7
"""In standard deviations. Adjacent halves of a uniform distribution are 3.5 apart."""
_NEIGHBOR_CLUSTER_COUNT = 4
_VALLEY_SIZES, _FLANK_SIZES = (np.unique(np.round(minimum * 1.3 ** np.arange(40)).astype(int)) for minimum in (1, 3))


class DensityValley(NamedTuple):
    p_value: float
    """Under the null hypothesis of uniform density."""
    separation: float
    """The distance between the two clusters along the line, in their pooled standard deviation."""


class DensityGapFinder:
    """Tests for a valley on the line between the centroids of each pair of adjacent clusters."""

    def __init__(self, distances: PairwiseDistances, labels: np.ndarray) -> None:
        self._labels = labels
        members = np.flatnonzero(labels != NOISE)
        member_labels = labels[members]
        self._sizes = sizes = np.bincount(member_labels)
        averaging = build_averaging_matrix(labels, len(sizes))
        centroids = averaging @ distances.points
        # The leave-one-out mean squared distance of each point to each cluster's members. Including the point itself
        # would separate the clusters of high-dimensional noise.
        mean_squared = distances.squared_norms[:, None] - 2 * to_dense(distances.points @ centroids.T)
        mean_squared += averaging @ distances.squared_norms
        mean_squared[members, member_labels] *= (sizes / np.maximum(sizes - 1, 1))[member_labels]
        between = averaging @ mean_squared
        self._centroid_distances = mean_squared - between.diagonal() / 2
        # Noise is assigned to the nearest cluster. Dropping it would create a valley.
        self._assignments = np.where(labels == NOISE, self._centroid_distances.argmin(axis=1), labels)
        self._pairs = _find_adjacent_pairs(between - (between.diagonal() + between.diagonal()[:, None]) / 2)
        self._valleys: dict[tuple[int, int], DensityValley] = {}

    def compute_group_sizes(self, is_gap: Callable[[DensityValley], bool]) -> np.ndarray:
        """Merge the clusters whose valley is not a gap, and return the size of each resulting group."""
        groups = DisjointSet(range(len(self._sizes)))
        for a, b in self._pairs:
            if not groups.connected(a, b) and not is_gap(self._measure_valley(a, b)):
                groups.merge(a, b)
        return np.array([self._sizes[list(group)].sum() for group in groups.subsets()])

    def find_split_threshold(self, score_valley: Callable[[DensityValley], float]) -> float:
        """Return the lowest threshold that disconnects the clusters, if valleys that score at most that are gaps.

        One valley is not enough: a third cluster may lie between two, and their line excludes it.
        """
        groups, threshold = DisjointSet(range(len(self._sizes))), np.inf
        scored_pairs = ((score_valley(self._measure_valley(a, b)), a, b) for a, b in self._pairs)
        for score, a, b in sorted(scored_pairs, reverse=True):
            if groups.merge(a, b):
                threshold = score
        return threshold

    def _measure_valley(self, a: int, b: int) -> DensityValley:
        if (a, b) not in self._valleys:
            rows = np.flatnonzero((self._assignments == a) | (self._assignments == b))
            positions = self._centroid_distances[rows, a] - self._centroid_distances[rows, b]
            low, high = (np.median(positions[self._labels[rows] == label]) for label in (a, b))
            std = np.sqrt(np.mean([positions[self._assignments[rows] == label].var() for label in (a, b)]))
            p_value = compute_valley_p_value(np.sort(positions), low, high)
            self._valleys[a, b] = DensityValley(p_value, (high - low) / max(std, 1e-30))
        return self._valleys[a, b]


def _find_adjacent_pairs(distances: np.ndarray) -> list[list[int]]:
    """Nearest first. The pairs include a spanning tree, so every split of the clusters is tested."""
    ranks = distances.ravel().argsort().argsort().reshape(distances.shape) + 1.0
    np.fill_diagonal(ranks, 0)
    is_adjacent = ranks.argsort(axis=1).argsort(axis=1) <= _NEIGHBOR_CLUSTER_COUNT
    is_adjacent |= minimum_spanning_tree(ranks).toarray() > 0
    pairs = np.argwhere(np.triu(is_adjacent | is_adjacent.T, 1))
    return pairs[ranks[pairs[:, 0], pairs[:, 1]].argsort()].tolist()


def compute_valley_p_value(positions: np.ndarray, low: float, high: float) -> float:
    """Test the deepest valley of the sorted `positions` between `low` and `high` against uniform density.

    In a unimodal density, an interval is at least as dense as the sparser of any two intervals that flank it. With
    uniform density, the fraction of their joint width that `m` spacings take beside `s` others follows Beta(m, s).
    """
    first, last = np.searchsorted(positions, low), np.searchsorted(positions, high, side="right") - 1
    valley_sizes, flank_sizes = (
        _VALLEY_SIZES[last - first >= _VALLEY_SIZES],
        _FLANK_SIZES[len(positions) - 2 >= _FLANK_SIZES],
    )
    if not len(valley_sizes) or not len(flank_sizes):
        return 1.0
    widths = _compute_interval_widths(positions[first : last + 1], valley_sizes, fill_value=-np.inf)
    starts, valley_widths = first + widths.argmax(axis=1), widths.max(axis=1)
    # The narrowest flank of each scale that starts at or before, and at or after, each point.
    widths = _compute_interval_widths(positions, flank_sizes, fill_value=np.inf)
    before, after = np.minimum.accumulate(widths, axis=1), np.minimum.accumulate(widths[:, ::-1], axis=1)[:, ::-1]
    last_starts, ends = starts - flank_sizes[:, None], starts + valley_sizes
    left = np.where(last_starts >= 0, np.take_along_axis(before, np.maximum(last_starts, 0), axis=1), np.inf)
    p_values = []
    for flank_widths, spacing_count in (left, starts), (after[:, ends], len(positions) - 1 - ends):
        with np.errstate(invalid="ignore"):  # an absent flank or tied points give NaN, which becomes a p-value of 1
            p_value = betainc(flank_sizes[:, None], valley_sizes, flank_widths / (flank_widths + valley_widths))
        # Bonferroni correction: each flank is the narrowest of about `spacing_count / flank_size` intervals.
        p_values.append(np.nan_to_num(p_value * spacing_count / flank_sizes[:, None], nan=1).min(axis=0))
    location_counts = (high - low) / np.maximum(valley_widths, 1e-30)  # the same correction for the valley's location
    return float(np.where(valley_widths > 0, np.maximum(*p_values) * location_counts, 1).min())


def _compute_interval_widths(positions: np.ndarray, spacing_counts: np.ndarray, fill_value: float) -> np.ndarray:
    """Return `[spacing_counts, positions]`: the width of the interval of that many spacings from each position.

    It is `fill_value`, an infinity, where the interval would pass the last position.
    """
    padded = np.concatenate([positions, np.full(spacing_counts[-1], fill_value)])
    return sliding_window_view(padded, len(positions))[spacing_counts] - positions
