"""The whole procedure on an array: embedding, partition and controls.

1. Keep the leading principal components of the space. Repeated vectors count once from here on.
2. In `whitened`, also whiten by the scatter between each point and its neighbors, as linear discriminant analysis does
   with classes. This shrinks the directions along which similar prompts differ.
3. Run Leiden on the shared-nearest-neighbor graph at several resolutions, and refine each partition with k-means, so
   that a label is the nearest centroid.
4. Leiden splits any dataset, so test for structure: modularity finds many overlapping clusters, and a density valley a
   few separate ones. The tests run until one rejects, with a Bonferroni correction for their number.

The constants were tuned on synthetic data and on the sets of benchmarks/clusters.py that are not marked as held out.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from basinscope.analysis.algorithms.communities.controls import measure_partition_stability, run_modularity_test
from basinscope.analysis.algorithms.communities.graph import NeighborGraph, find_distinct_rows
from basinscope.analysis.algorithms.communities.model import ClusterModel
from basinscope.analysis.algorithms.communities.partitions import (
    Partition,
    compute_centroids,
    find_partition,
    scan_resolutions,
    select_partition,
)
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.group_statistics import Stability
from basinscope.analysis.algorithms.points import Points
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL, create_rng, sample_rows
from basinscope.analysis.algorithms.spaces import fit_pca_transform
from basinscope.analysis.algorithms.unimodality import compute_kmeans_p_value
from basinscope.core.errors import InputError

MIN_DISTINCT_POINTS = 10

_MAX_VALLEY_POINTS = 2_000


class StructureTest(NamedTuple):
    """The test of the null hypothesis that the points are one unimodal distribution."""

    p_null: float
    """The p-value of `p_null_test`, Bonferroni-corrected for the other tests."""
    p_null_test: str
    """`modularity` or `valley`."""
    modularity: float
    null_modularity: float


@dataclass(frozen=True)
class ClusterFit:
    space: str
    """The space of `model`: the requested one, or `raw` if whitening hides a density valley."""
    model: ClusterModel
    """Has one centroid if `test` finds no structure."""
    coordinates: np.ndarray
    """The embedding of the fitted vectors."""
    graph: NeighborGraph
    distinct_rows: np.ndarray
    """The row of each node of `graph`."""
    partition: Partition
    """Leiden's communities of `graph`, whatever the outcome of `test`."""
    test: StructureTest | None = None
    stability: Stability | None = None


def fit_clusters(
    vectors: Points,
    space: str,
    resolution: float | None,
    sample_count: int,
    seed: int,
    sae_inputs: np.ndarray | None = None,
) -> ClusterFit:
    """Cluster `vectors`. `sample_count` applies to each control, and 0 disables them.

    If `vectors` are SAE codes, `sae_inputs` is a sample of the vectors that they encode. Modularity is tested on those,
    because a null sample of codes would need the SAE, and the ranks of sparse columns are mostly ties.
    """
    rng = create_rng(seed)
    leiden_seed = int(rng.integers(2**31))
    fit = _fit_partition(vectors, space, resolution, leiden_seed)
    if not sample_count or fit.partition.cluster_count == 1:
        return fit

    test_count = 3 if space == "whitened" else 2
    if sae_inputs is None:
        modularity = run_modularity_test(vectors[fit.distinct_rows], sample_count, rng)
    else:
        modularity = run_modularity_test(sae_inputs[find_distinct_rows(sae_inputs)], sample_count, rng)
    p_value, test_name, level = modularity.p_value, "modularity", SIGNIFICANCE_LEVEL / test_count
    if p_value > level and (valley_p_value := _compute_valley_p_value(vectors, fit, rng)) < p_value:
        p_value, test_name = valley_p_value, "valley"
    if p_value > level and space == "whitened":
        # Standardization shrinks a valley that lies along a few coordinates, so the raw vectors are partitioned too.
        with suppress(InputError):  # one huge coordinate can leave too few distinct raw vectors
            raw_fit = _fit_partition(vectors, "raw", resolution, leiden_seed)
            if (valley_p_value := _compute_valley_p_value(vectors, raw_fit, rng)) <= level:
                fit, p_value, test_name = raw_fit, valley_p_value, "valley"

    test = StructureTest(min(1.0, test_count * p_value), test_name, modularity.modularity, modularity.null_modularity)
    if test.p_null <= SIGNIFICANCE_LEVEL:
        stability = measure_partition_stability(fit.graph, fit.partition, sample_count, rng)
        return replace(fit, test=test, stability=stability)
    centroids = compute_centroids(fit.graph, np.zeros(len(fit.graph), dtype=np.int64))
    return replace(fit, test=test, model=replace(fit.model, centroids=centroids))


def _fit_partition(vectors: Points, space: str, resolution: float | None, leiden_seed: int) -> ClusterFit:
    pca_transform = fit_pca_transform(space, vectors)
    scores = pca_transform(vectors)
    distinct_rows = find_distinct_rows(scores)
    if len(distinct_rows) < MIN_DISTINCT_POINTS:
        raise InputError(
            f"Finding clusters needs at least {MIN_DISTINCT_POINTS} distinct vectors, and there are "
            f"{len(distinct_rows)}. Add prompts, or choose another --layer or --tokens."
        )
    graph = NeighborGraph(scores[distinct_rows], whiten=space == "whitened")
    if resolution is None:
        partition = select_partition(graph, scan_resolutions(graph, leiden_seed))
    else:
        partition = find_partition(graph, resolution, leiden_seed)
    model = ClusterModel(pca_transform, graph.projections, partition.centroids)
    return ClusterFit(space, model, model.embed_scores(scores), graph, distinct_rows, partition)


def _compute_valley_p_value(vectors: Points, fit: ClusterFit, rng: np.random.Generator) -> float:
    """Test for a density valley between the clusters of `fit`. It is 1 for one cluster."""
    nodes = sample_rows(len(fit.graph), _MAX_VALLEY_POINTS, rng)
    # Normalizing centered rows would map the two ends of an elongated cluster to two modes.
    scaling = replace(fit.model.pca_transform, projection=None, normalizes_rows=fit.space == "cosine")
    distances = PairwiseDistances(scaling(vectors[fit.distinct_rows[nodes]]))
    return float(np.nan_to_num(compute_kmeans_p_value(distances, fit.partition.labels[nodes]), nan=1))
