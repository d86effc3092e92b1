"""The k-nearest-neighbor graph, and shortest paths in it."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.data.dataset import Dataset
from basinscope.core.errors import require_at_least


def require_neighbors(dataset: Dataset, k: int) -> None:
    require_at_least("--k", k, 1)
    dataset.require_points(k + 1, f"A graph of {k} neighbors", ", or lower --k")


def compute_edges(distances: PairwiseDistances, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sources, targets and lengths: each point to its `k` nearest, and each duplicate to its first copy."""
    (neighbors, lengths), first_copy = distances.find_neighbors(k), distances.first_copy
    points = np.arange(len(distances))
    duplicates = np.flatnonzero((first_copy != points) & (neighbors != first_copy[:, None]).all(axis=1))
    return (
        np.r_[points.repeat(k), duplicates],
        np.r_[neighbors.ravel(), first_copy[duplicates]],
        np.r_[lengths.ravel(), distances.compute_pair_distances(duplicates, first_copy[duplicates])],
    )


def build_graph(distances: PairwiseDistances, k: int) -> csr_array:
    """Return the edges' lengths. An edge may be stored in one direction only."""
    sources, targets, lengths = compute_edges(distances, k)
    # A sparse matrix does not distinguish an edge of length 0 from a missing edge.
    return csr_array((np.maximum(lengths, 1e-300), (sources, targets)), shape=(len(distances), len(distances)))


def compute_geodesics(distances: PairwiseDistances, k: int, sources: np.ndarray) -> np.ndarray:
    """Return `[sources, points]`, infinite where there is no path."""
    return dijkstra(build_graph(distances, k), directed=False, indices=sources)


def find_shortest_path(graph: csr_array, source: int, target: int) -> list[int] | None:
    """Return the points from `source` to `target`, or None if no path joins them."""
    successors, path = dijkstra(graph, directed=False, indices=target, return_predecessors=True)[1], [source]
    while path[-1] != target:
        if successors[path[-1]] < 0:
            return None
        path.append(int(successors[path[-1]]))
    return path
