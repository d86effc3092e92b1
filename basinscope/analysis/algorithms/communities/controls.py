"""Controls for Leiden communities: a test against unimodal distributions, and stability under subsampling."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr

from basinscope.analysis.algorithms.communities.graph import NeighborGraph
from basinscope.analysis.algorithms.communities.partitions import RESOLUTIONS, Partition, find_partition
from basinscope.analysis.algorithms.group_statistics import Stability, measure_stability
from basinscope.analysis.algorithms.points import Points, to_dense
from basinscope.analysis.algorithms.sampling import iterate_gaussian_samples, sample_rows
from basinscope.analysis.algorithms.spaces import fit_pca_transform
from basinscope.core.progress import track_steps

MAX_MODULARITY_POINTS = 1_000

_MIN_NULL_SAMPLES = 5
_MODULARITY_MARGIN = 0.03
"""The margin over Gaussians of unimodal distributions with dependent coordinates, such as a uniform ball."""
_MAX_TEST_WIDTH = 8_192
_SUBSAMPLE_FRACTION = 0.8
_MAX_SUBSAMPLE_SIZE = 4_000


class ModularityTest(NamedTuple):
    p_value: float
    modularity: float
    null_modularity: float
    """The mean over the null samples that were drawn."""


def run_modularity_test(vectors: Points, sample_count: int, rng: np.random.Generator) -> ModularityTest:
    """Test whether the distinct points `vectors` are more modular than Gaussians with their covariance.

    It finds many overlapping clusters, but not a few that lie along one axis, since those Gaussians are as modular.
    """
    vectors = vectors[sample_rows(vectors.shape[0], MAX_MODULARITY_POINTS, rng)]
    if vectors.shape[1] > _MAX_TEST_WIDTH:
        vectors = vectors[:, np.argsort(-(vectors != 0).sum(axis=0), kind="stable")[:_MAX_TEST_WIDTH]]
    vectors = to_dense(vectors)
    modularity, null_values = _compute_max_modularity(vectors, rng), []
    sample_count = max(sample_count, _MIN_NULL_SAMPLES)
    samples = islice(iterate_gaussian_samples(vectors, rng), sample_count)
    for sample in track_steps("null sample", samples, sample_count):
        null_values.append(_compute_max_modularity(sample, rng))
        if null_values[-1] >= modularity - _MODULARITY_MARGIN:  # Besag and Clifford's sequential p-value
            return ModularityTest(1 / len(null_values), modularity, float(np.mean(null_values)))
    # The prediction interval of one more draw from the null distribution.
    null_mean, null_count = float(np.mean(null_values)), len(null_values)
    standard_error = max(np.std(null_values, ddof=1) * np.sqrt(1 + 1 / null_count), 1e-12)
    p_value = stdtr(null_count - 1, (null_mean + _MODULARITY_MARGIN - modularity) / standard_error)
    return ModularityTest(float(p_value), modularity, null_mean)


def _compute_max_modularity(vectors: np.ndarray, rng: np.random.Generator) -> float:
    """The test statistic, from untransformed vectors. The data and every null sample go through all of it."""
    gaussianized = _gaussianize_columns(vectors, rng)
    graph = NeighborGraph(fit_pca_transform("whitened", gaussianized)(gaussianized), whiten=True)
    return graph.compute_modularity(graph.run_leiden(1.0, seed=0))


def _gaussianize_columns(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace each column by the normal quantiles of its ranks, with ties in random order.

    Skewed, heavy-tailed and sparse coordinates would otherwise be more modular than any Gaussian.
    """
    row_count = len(vectors)
    quantiles = ndtri((np.arange(row_count) + 0.5) / row_count).astype(np.float32)
    columns = np.ascontiguousarray(vectors.T)
    order = columns.argsort(axis=1)
    tie_counts = (np.diff(np.take_along_axis(columns, order, axis=1), axis=1) == 0).sum(axis=1)
    for index in np.flatnonzero(tie_counts):
        permutation = rng.permutation(row_count)
        order[index] = permutation[columns[index, permutation].argsort()]
    gaussianized = np.empty(columns.shape, dtype=np.float32)
    np.put_along_axis(gaussianized, order, quantiles[None], axis=1)
    gaussianized[tie_counts == row_count - 1] = 0
    return gaussianized.T


def measure_partition_stability(
    graph: NeighborGraph, partition: Partition, sample_count: int, rng: np.random.Generator
) -> Stability:
    """Rebuild the graph on subsamples of the points, and compare their partitions with `partition`."""
    subsample_size = min(round(_SUBSAMPLE_FRACTION * len(graph)), _MAX_SUBSAMPLE_SIZE)

    def cluster_subsample(rows: np.ndarray) -> np.ndarray:
        subgraph, seed = NeighborGraph(graph.scores[rows], graph.whiten), int(rng.integers(2**31))
        actual = find_partition(subgraph, partition.resolution, seed)
        # At the resolution that just splits the data, a subsample can be one community although the split is real.
        for resolution in RESOLUTIONS:
            if actual.cluster_count == 1 and resolution > partition.resolution:
                actual = find_partition(subgraph, resolution, seed)
        return actual.labels

    steps = track_steps("subsample", range(sample_count), sample_count)
    subsamples = (sample_rows(len(graph), subsample_size, rng) for _ in steps)
    return measure_stability(partition.labels, ((rows, cluster_subsample(rows)) for rows in subsamples))
