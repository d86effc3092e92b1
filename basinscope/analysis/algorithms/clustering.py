"""DBSCAN and HDBSCAN for basins. Unless `eps` is given, neither splits data that has no density valley."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE, DensityTree
from basinscope.analysis.algorithms.density_gaps import DensityGapFinder
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.eps_scan import choose_eps, is_significant_gap
from basinscope.core.errors import InputError

_MAX_MIN_SAMPLES = 1_000
_MAX_HDBSCAN_POINTS = 10_000


class ClusteringResult(NamedTuple):
    labels: np.ndarray
    eps: float | None = None
    tree: DensityTree | None = None


@dataclass(frozen=True)
class ClusteringConfig:
    eps: float | None = None
    min_samples: int = 5
    method: str = "dbscan"

    def __post_init__(self) -> None:
        if self.method not in ("dbscan", "hdbscan") or (self.method == "hdbscan" and self.eps is not None):
            raise InputError("--method must be dbscan or hdbscan, and --eps requires --method dbscan.")
        minimum = 2 if self.method == "hdbscan" else 1
        if not minimum <= self.min_samples <= _MAX_MIN_SAMPLES:
            raise InputError(f"--min-samples must be from {minimum} to {_MAX_MIN_SAMPLES:,}, not {self.min_samples}.")
        if self.eps is not None and not 0 < self.eps < math.inf:
            raise InputError(f"--eps must be a distance above 0, not {self.eps}. Omit it to choose it from the data.")
        if self.eps is not None:  # 5 and 5.0 get one cache key
            object.__setattr__(self, "eps", float(self.eps))

    def run(self, distances: PairwiseDistances, valley_distances: PairwiseDistances) -> ClusteringResult:
        """Cluster by `distances`, and test for density valleys in `valley_distances`, which cover the same points."""
        if self.method == "hdbscan":
            return ClusteringResult(self._run_hdbscan(distances, valley_distances))
        tree = DensityTree(distances, self.min_samples)
        eps = self.eps or choose_eps(distances, tree, self.min_samples, valley_distances)
        return ClusteringResult(tree.compute_labels(eps), eps, tree)

    def _run_hdbscan(self, distances: PairwiseDistances, valley_distances: PairwiseDistances) -> np.ndarray:
        from sklearn.cluster import HDBSCAN

        distinct, single_cluster = valley_distances.distinct_indices, np.zeros(len(distances), dtype=np.int64)
        if len(distinct) > _MAX_HDBSCAN_POINTS:
            raise InputError(f"HDBSCAN takes up to {_MAX_HDBSCAN_POINTS:,} vectors. Use --where, or --method dbscan.")
        if len(distinct) < 2 * self.min_samples:
            return single_cluster
        matrix = distances.select_subset(distinct).get_matrix()
        matrix = np.maximum(matrix, matrix.T, dtype=np.float64)  # HDBSCAN requires exact symmetry
        labels = HDBSCAN(self.min_samples, metric="precomputed", copy=False).fit_predict(matrix)
        labels[labels != NOISE] = pd.factorize(labels[labels != NOISE])[0]
        if labels.max() < 1:
            return single_cluster
        gaps = DensityGapFinder(valley_distances.select_subset(distinct), labels)
        if len(gaps.compute_group_sizes(partial(is_significant_gap, labels.max()))) < 2:
            return single_cluster
        return labels[np.searchsorted(distinct, valley_distances.first_copy)]
