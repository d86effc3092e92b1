"""Controls for Leiden communities: a test against unimodal distributions, and stability under subsampling."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr

from basinscope.analysis.algorithms.communities.graph import NeighborGraph
from basinscope.analysis.algorithms.communities.partitions import Partition, find_partition
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.algorithms.points import Points, to_dense
from basinscope.analysis.algorithms.spaces import fit_pca_transform
from basinscope.analysis.algorithms.unimodality import compute_kmeans_p_value

MAX_TEST_POINTS = 2_000

_MIN_NULL_SAMPLES = 5
_MODULARITY_MARGIN = 0.03
"""The margin over Gaussians of unimodal distributions with dependent coordinates, such as a uniform triangle."""
_MAX_TEST_WIDTH = 8_192
_SUBSAMPLE_FRACTION = 0.8
_MAX_SUBSAMPLE_SIZE = 4_000


class StructureTest(NamedTuple):
    p_null: float
    """The smaller of the two tests' p-values, Bonferroni-corrected."""
    modularity: float
    null_modularity: float
    """The mean over the null samples."""


class Stability(NamedTuple):
    ari: float
    jaccard_indices: np.ndarray
    """Each cluster's mean Jaccard index with its best match in a subsample."""


def run_structure_test(
    vectors: Points, labels: np.ndarray, sample_count: int, rng: np.random.Generator
) -> StructureTest:
    """Test the null hypothesis that the distinct points `vectors` are one unimodal distribution.

    One test compares modularity with that of Gaussians. It finds many overlapping clusters, but not a few that lie
    along one axis, since a Gaussian with their covariance is as modular. The other finds those by a density valley.
    """
    gaussianized = _gaussianize_columns(vectors, rng)
    scores = fit_pca_transform("whitened", gaussianized)(gaussianized)
    null_samples = (_sample_null_scores(scores, rng) for _ in range(max(sample_count, _MIN_NULL_SAMPLES)))
    null = np.array([_compute_max_modularity(sample) for sample in null_samples])
    modularity = _compute_max_modularity(scores)
    # The prediction interval of one more draw from the null distribution.
    signed_margin = modularity - null.mean() - _MODULARITY_MARGIN
    t_statistic = signed_margin / max(null.std(ddof=1) * np.sqrt(1 + 1 / len(null)), 1e-12)
    p_modularity = stdtr(len(null) - 1, -t_statistic)
    p_value = np.fmin(p_modularity, compute_kmeans_p_value(PairwiseDistances(vectors), labels))
    return StructureTest(min(1.0, 2 * float(p_value)), modularity, float(null.mean()))


def _gaussianize_columns(vectors: Points, rng: np.random.Generator) -> np.ndarray:
    """Replace each column by the normal quantiles of its ranks, with ties in random order.

    Skewed, heavy-tailed and sparse coordinates would otherwise be more modular than any Gaussian.
    """
    row_count, width = vectors.shape
    if width > _MAX_TEST_WIDTH:
        vectors = vectors[:, np.argsort(-(vectors != 0).sum(axis=0), kind="stable")[:_MAX_TEST_WIDTH]]
    quantiles = ndtri((np.arange(row_count) + 0.5) / row_count).astype(np.float32)
    columns = np.ascontiguousarray(to_dense(vectors).T)
    gaussianized = np.zeros(columns.shape, dtype=np.float32)
    for column, output in zip(columns, gaussianized, strict=True):
        if column.min() < column.max():
            permutation = rng.permutation(row_count)
            output[permutation[column[permutation].argsort()]] = quantiles
    return gaussianized.T


def _sample_null_scores(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a Gaussian sample conditioned on the mean and covariance of `scores`, whose columns are orthogonal."""
    noise = rng.standard_normal(scores.shape)
    return (np.linalg.qr(noise - noise.mean(axis=0))[0] * np.linalg.norm(scores, axis=0)).astype(np.float32)


def _compute_max_modularity(scores: np.ndarray) -> float:
    graph = NeighborGraph(scores, whiten=True)
    return graph.compute_modularity(graph.run_leiden(1.0, seed=0))


def measure_stability(
    graph: NeighborGraph, partition: Partition, sample_count: int, rng: np.random.Generator
) -> Stability:
    """Rebuild the graph on subsamples of the points, and compare their partitions at the same resolution."""
    point_count, cluster_count = len(graph), partition.cluster_count
    subsample_size = min(round(_SUBSAMPLE_FRACTION * point_count), _MAX_SUBSAMPLE_SIZE)
    rand_indices, jaccard_sums, sampled_counts = [], np.zeros(cluster_count), np.zeros(cluster_count)
    for _ in range(sample_count):
        rows = np.sort(rng.choice(point_count, subsample_size, replace=False))
        subgraph = NeighborGraph(graph.scores[rows], graph.whiten)
        expected = partition.labels[rows]
        actual = find_partition(subgraph, partition.resolution, int(rng.integers(2**31))).labels
        rand_indices.append(compute_adjusted_rand_index(expected, actual))
        overlaps = np.zeros((cluster_count, actual.max() + 1))
        np.add.at(overlaps, (expected, actual), 1)
        sizes = overlaps.sum(axis=1)
        jaccard_sums += (overlaps / (sizes[:, None] + overlaps.sum(axis=0) - overlaps)).max(axis=1)
        sampled_counts += sizes > 0
    return Stability(float(np.mean(rand_indices)), jaccard_sums / np.where(sampled_counts, sampled_counts, np.nan))
