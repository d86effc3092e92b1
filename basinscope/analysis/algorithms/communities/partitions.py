"""Partitions of a neighbor graph, and the choice of their resolution from the data."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from basinscope.analysis.algorithms.communities.graph import NeighborGraph
from basinscope.analysis.algorithms.group_statistics import build_averaging_matrix, compute_adjusted_rand_index
from basinscope.analysis.algorithms.points import compute_squared_norms
from basinscope.analysis.algorithms.spaces import normalize_rows

RESOLUTIONS = (0.125, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0)

_MAX_DIRECT_SCAN_POINTS = 4_000
_AGGREGATION_RESOLUTION = 16.0
_REFINEMENT_ITERATIONS = 10
_MIN_RELATIVE_MODULARITY = 0.9
_ENTROPY_PENALTY = 0.04
"""Silhouette per nat of label entropy. On text, the silhouette alone keeps rising down to sets of paraphrases."""


class Partition(NamedTuple):
    resolution: float
    labels: np.ndarray
    """The index of each point's nearest centroid."""
    centroids: np.ndarray
    silhouette: float
    modularity: float

    @property
    def cluster_count(self) -> int:
        return len(self.centroids)

    @property
    def penalized_silhouette(self) -> float:
        return self.silhouette - _ENTROPY_PENALTY * float(entr(np.bincount(self.labels) / len(self.labels)).sum())


def find_partition(graph: NeighborGraph, resolution: float, seed: int) -> Partition:
    return _refine_communities(graph, graph.run_leiden(resolution, seed), resolution)


def scan_resolutions(graph: NeighborGraph, seed: int) -> list[Partition]:
    """Return a partition for each of `RESOLUTIONS`. A large graph is first aggregated into fine communities."""
    if len(graph) <= _MAX_DIRECT_SCAN_POINTS:
        return [find_partition(graph, resolution, seed) for resolution in RESOLUTIONS]
    import networkx as nx  # graspologic-native miscounts the self-loops of an aggregated graph

    fine_labels = graph.run_leiden(_AGGREGATION_RESOLUTION, seed, iterations=1)
    weights = graph.sum_edge_weights(fine_labels)
    np.fill_diagonal(weights, weights.diagonal() / 2)  # networkx counts a self-loop twice in a degree
    aggregated, partitions = nx.from_numpy_array(weights), []
    for resolution in RESOLUTIONS:
        coarse_labels = np.empty(len(weights), dtype=np.int64)
        for label, nodes in enumerate(nx.community.louvain_communities(aggregated, resolution=resolution, seed=seed)):
            coarse_labels[list(nodes)] = label
        partitions.append(_refine_communities(graph, coarse_labels[fine_labels], resolution))
    return partitions


def select_partition(graph: NeighborGraph, partitions: list[Partition]) -> Partition:
    """Return the best partition that has at least 2 clusters, whose mean size is at least one neighborhood.

    Modularity is nearly flat over a range of resolutions, so the penalized silhouette decides within that range.
    Modularity also rewards splitting a dominant cluster, so a coarser partition with a higher silhouette overrides it.
    """
    max_cluster_count = max(2, len(graph) // graph.neighbor_count)
    candidates = [partition for partition in partitions if 2 <= partition.cluster_count <= max_cluster_count]
    if not candidates:
        return partitions[0]
    max_modularity = max(partition.modularity for partition in candidates)
    min_modularity = min(max_modularity, _MIN_RELATIVE_MODULARITY * max_modularity)
    modular = (partition for partition in candidates if partition.modularity >= min_modularity)
    best = max(modular, key=lambda partition: partition.penalized_silhouette)
    coarser = (partition for partition in candidates if partition.cluster_count <= best.cluster_count)
    best = max(coarser, key=lambda partition: partition.silhouette)
    # Of the resolutions that give these clusters, the median is the likeliest to give them in a subsample too.
    equal = [partition for partition in candidates if compute_adjusted_rand_index(partition.labels, best.labels) == 1]
    return equal[len(equal) // 2]


def _refine_communities(graph: NeighborGraph, labels: np.ndarray, resolution: float) -> Partition:
    """Run Lloyd iterations from `labels`, which reassign the points whose nearest neighbors are in another cluster."""
    for _ in range(_REFINEMENT_ITERATIONS):
        labels = np.unique(labels, return_inverse=True)[1]
        centroids = compute_centroids(graph, labels)
        previous_labels, labels = labels, find_nearest_centroids(graph.coordinates, centroids)
        if np.array_equal(labels, previous_labels):
            break
    nonempty_clusters, labels = np.unique(labels, return_inverse=True)
    silhouette = compute_squared_silhouette(graph.coordinates, labels)
    return Partition(resolution, labels, centroids[nonempty_clusters], silhouette, graph.compute_modularity(labels))


def compute_centroids(graph: NeighborGraph, labels: np.ndarray) -> np.ndarray:
    """Return each cluster's mean, scaled to length 1 if the points are."""
    centroids = build_averaging_matrix(labels, labels.max() + 1).astype(np.float32) @ graph.coordinates
    return normalize_rows(centroids) if graph.whiten else centroids


def find_nearest_centroids(coordinates: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return (coordinates @ centroids.T - compute_squared_norms(centroids) / 2).argmax(axis=1)


def compute_squared_silhouette(points: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean silhouette by squared Euclidean distance, which takes O(points x clusters)."""
    sizes, rows = np.bincount(labels), np.arange(len(labels))
    if len(sizes) < 2:
        return 0.0
    averaging, norms = build_averaging_matrix(labels, len(sizes)).astype(np.float32), compute_squared_norms(points)
    mean_distances = norms[:, None] - 2 * (points @ (averaging @ points).T) + averaging @ norms
    within = mean_distances[rows, labels] * (sizes / np.maximum(sizes - 1, 1))[labels]
    mean_distances[rows, labels] = np.inf
    between = mean_distances.min(axis=1)
    return float(np.where(sizes[labels] > 1, (between - within) / np.maximum(within, between), 0).mean())
