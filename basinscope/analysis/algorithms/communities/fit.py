"""The whole procedure on an array: embedding, partition and controls."""

from dataclasses import dataclass

import numpy as np

from basinscope.analysis.algorithms.communities.controls import (
    MAX_TEST_POINTS,
    Stability,
    StructureTest,
    measure_stability,
    run_structure_test,
)
from basinscope.analysis.algorithms.communities.graph import NeighborGraph, find_distinct_rows
from basinscope.analysis.algorithms.communities.partitions import (
    Partition,
    compute_centroids,
    find_nearest_centroids,
    find_partition,
    scan_resolutions,
    select_partition,
)
from basinscope.analysis.algorithms.points import Points, compute_squared_norms
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL, create_rng, sample_rows
from basinscope.analysis.algorithms.spaces import LinearProjection, SpaceTransform, fit_pca_transform
from basinscope.core.errors import InputError

MIN_DISTINCT_POINTS = 10


@dataclass(frozen=True)
class ClusterModel:
    """Assigns any vector to a cluster. It is small and picklable, so Dask workers can apply it."""

    pca_transform: SpaceTransform
    projections: tuple[LinearProjection, ...]
    centroids: np.ndarray

    def embed_scores(self, scores: np.ndarray) -> np.ndarray:
        for projection in self.projections:
            scores = projection(scores)
        return scores

    def assign_coordinates(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each point's nearest centroid, and the distance to it."""
        labels = find_nearest_centroids(coordinates, self.centroids)
        return labels, np.sqrt(compute_squared_norms(coordinates - self.centroids[labels]))

    def assign_vectors(self, vectors: Points) -> tuple[np.ndarray, np.ndarray]:
        return self.assign_coordinates(self.embed_scores(self.pca_transform(vectors)))


@dataclass(frozen=True)
class ClusterFit:
    model: ClusterModel
    """Has one centroid if `test` finds no structure."""
    coordinates: np.ndarray
    """The embedding of the fitted vectors."""
    partition: Partition
    """Leiden's communities of the distinct vectors, whatever the outcome of `test`."""
    test: StructureTest | None
    stability: Stability | None


def fit_clusters(vectors: Points, space: str, resolution: float | None, sample_count: int, seed: int) -> ClusterFit:
    """Cluster `vectors`. `sample_count` applies to each control, and 0 disables them."""
    rng = create_rng(seed)
    pca_transform = fit_pca_transform(space, vectors)
    scores = pca_transform(vectors)
    distinct_rows = find_distinct_rows(scores)
    if len(distinct_rows) < MIN_DISTINCT_POINTS:
        raise InputError(
            f"Finding clusters needs at least {MIN_DISTINCT_POINTS} distinct vectors, and there are "
            f"{len(distinct_rows)}. Add prompts, or choose another --layer or --tokens."
        )
    graph, leiden_seed = NeighborGraph(scores[distinct_rows], whiten=space == "whitened"), int(rng.integers(2**31))
    if resolution is None:
        partition = select_partition(graph, scan_resolutions(graph, leiden_seed))
    else:
        partition = find_partition(graph, resolution, leiden_seed)

    centroids, test, stability = partition.centroids, None, None
    if sample_count and partition.cluster_count > 1:
        test_rows = sample_rows(len(graph), MAX_TEST_POINTS, rng)
        test = run_structure_test(vectors[distinct_rows[test_rows]], partition.labels[test_rows], sample_count, rng)
        if test.p_null <= SIGNIFICANCE_LEVEL:
            stability = measure_stability(graph, partition, sample_count, rng)
        else:
            centroids = compute_centroids(graph, np.zeros(len(graph), dtype=np.int64))
    model = ClusterModel(pca_transform, graph.projections, centroids)
    return ClusterFit(model, model.embed_scores(scores), partition, test, stability)
