"""Tests whether trajectories converge to basins. They may come from a model or from a simulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

_RADIUS_QUANTILE = 0.95
_DISPLACEMENT_IN_RADII = 1.5


def compute_monotonic_fraction(distances: np.ndarray) -> float:
    """Return the fraction of steps that reduce the distance. It is near 0.5 for any stationary, noisy process."""
    return float((np.diff(distances) < 0).mean()) if len(distances) > 1 else np.nan


@dataclass
class BasinGeometry:
    centroids: np.ndarray
    radii: np.ndarray
    """The `_RADIUS_QUANTILE` of the members' distances to each centroid."""

    @classmethod
    def from_groups(cls, groups: Sequence[np.ndarray]) -> BasinGeometry:
        centroids = np.array([members.mean(axis=0, dtype=np.float64) for members in groups])
        distances = (np.linalg.norm(members - mean, axis=1) for members, mean in zip(groups, centroids, strict=True))
        return cls(centroids, np.array([np.quantile(values, _RADIUS_QUANTILE) for values in distances]))

    def compute_displaced_state(self, basin: int, target: np.ndarray) -> np.ndarray:
        """Return a state outside `basin`, on the ray from its centroid through `target`."""
        offset = target - self.centroids[basin]
        return self.centroids[basin] + _DISPLACEMENT_IN_RADII * self.radii[basin] * offset / (
            np.linalg.norm(offset) or 1
        )

    def contains_path(self, basin: int, path: np.ndarray, centroid: np.ndarray | None = None) -> bool:
        """Whether most of the second half of `path` is within the basin's radius, and nearest to its centroid.

        `centroid` replaces the basin's centroid, for the control.
        """
        centroids = self.centroids.copy()
        if centroid is not None:
            centroids[basin] = centroid
        distances = cdist(path[len(path) // 2 :], centroids)
        return bool(((distances[:, basin] <= self.radii[basin]) & (distances.argmin(axis=1) == basin)).mean() > 0.5)

    def run_return_test(self, source_basins: Sequence[int], paths: Sequence[np.ndarray]) -> dict[str, Any]:
        """A sign test of ending in the source basin, against ending at its reflection through the path's start."""
        from scipy.stats import binom

        outcomes = [
            (self.contains_path(basin, path), self.contains_path(basin, path, 2 * path[0] - self.centroids[basin]))
            for basin, path in zip(source_basins, paths, strict=True)
            if len(path) > 1
        ]
        if not outcomes:
            return {"displaced": 0, "returned": None, "reached_decoy": None, "p_return": None}
        in_source, in_control = np.array(outcomes).T
        return {
            "displaced": len(outcomes),
            "returned": in_source.mean(),
            "reached_decoy": in_control.mean(),
            "p_return": binom.sf((in_source & ~in_control).sum() - 1, (in_source ^ in_control).sum(), 0.5),
        }
