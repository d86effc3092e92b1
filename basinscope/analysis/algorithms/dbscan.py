"""DBSCAN at any `eps`, in memory that does not depend on `eps`.

Two core points share a cluster exactly when the minimum spanning tree of mutual reachability, max(distance, both core
distances), joins them by edges of at most `eps`. So one tree gives scikit-learn's labels for every `eps`.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, minimum_spanning_tree

from basinscope.analysis.algorithms.distances import PairwiseDistances, find_roots

NOISE = -1
_MIN_NEIGHBOR_COUNT = 16


class DensityTree:
    def __init__(self, distances: PairwiseDistances, min_samples: int) -> None:
        self._distances, point_count = distances, len(distances)
        neighbor_count = min(point_count - 1, max(_MIN_NEIGHBOR_COUNT, min_samples - 1))
        self._neighbors, self._neighbor_distances = distances.find_neighbors(neighbor_count)
        # As in scikit-learn, a point counts as one of its own `min_samples`.
        self._core_distances = (
            self._neighbor_distances[:, min_samples - 2] if min_samples > 1 else np.zeros(point_count)
        )
        sources, targets, self.weights = self._build_spanning_tree()
        tree = coo_array((np.ones(len(sources)), (sources, targets)), shape=(point_count, point_count))
        self._parents = breadth_first_order(tree, 0, directed=False)[1].clip(0)  # the root is its own parent
        self._parent_weights = np.full(point_count, np.inf)
        self._parent_weights[np.where(self._parents[sources] == targets, sources, targets)] = self.weights

    def compute_labels(self, eps: float) -> np.ndarray:
        count, is_core = len(self._parents), self._core_distances <= np.float64(eps)
        components = find_roots(np.where(self._parent_weights <= np.float64(eps), self._parents, np.arange(count)))
        labels = np.full(count, count)
        labels[is_core] = pd.factorize(components[is_core])[0]
        # A border point joins the first cluster within eps. It has under `min_samples` such neighbors, all cached.
        is_within_eps = self._neighbor_distances[~is_core] <= np.float64(eps)
        labels[~is_core] = np.where(is_within_eps, labels[self._neighbors[~is_core]], count).min(axis=1, initial=count)
        return np.where(labels == count, NOISE, labels)

    def _build_spanning_tree(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Boruvka's algorithm. A point is searched exhaustively only if that could improve its component's edge."""
        core, neighbors, count = self._core_distances, self._neighbors, len(self._distances)
        points = np.arange(count)
        reachability = np.maximum(self._neighbor_distances, np.maximum(core[:, None], core[neighbors]))
        lower_bounds = self._neighbor_distances[:, -1].astype(np.float64)  # of outgoing edges to uncached neighbors
        searched_targets, searched_weights = points.copy(), np.full(count, np.inf)
        components, edges = points, list[tuple[np.ndarray, np.ndarray, np.ndarray]]()
        while (components != components[0]).any():
            outgoing = np.where(components[neighbors] != components[:, None], reachability, np.inf)
            nearest, is_search_valid = outgoing.argmin(axis=1), components[searched_targets] != components
            weights = np.where(is_search_valid, searched_weights, outgoing[points, nearest])
            targets = np.where(is_search_valid, searched_targets, neighbors[points, nearest])
            component_minima = np.full(count, np.inf)
            np.minimum.at(component_minima, components, weights)
            is_active = components != np.bincount(components).argmax()  # the largest component need not be searched
            rows = np.flatnonzero(is_active & (lower_bounds < component_minima[components]))
            search = partial(_find_min_outgoing_edges, core, components, searched_targets, searched_weights)
            self._distances.map_blocks(search, rows)
            targets[rows] = searched_targets[rows]
            weights[rows] = lower_bounds[rows] = searched_weights[rows]
            by_weight = points[is_active][weights[is_active].argsort(kind="stable")]
            sources = by_weight[np.sort(np.unique(components[by_weight], return_index=True)[1])]
            # Edges of equal weight can form a cycle, which a spanning forest of their ranks removes.
            ranks = np.arange(1.0, len(sources) + 1)
            candidates = coo_array((ranks, (components[sources], components[targets[sources]])), shape=(count, count))
            forest = minimum_spanning_tree(candidates)
            sources = sources[forest.data.astype(np.int64) - 1]
            edges.append((sources, targets[sources], weights[sources]))
            components = connected_components(forest, directed=False)[1].astype(np.int64)[components]
        sources, targets, weights = map(np.concatenate, zip(*edges, strict=True))
        return sources, targets, weights


def _find_min_outgoing_edges(
    core: np.ndarray,
    components: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    block: np.ndarray,
) -> None:
    """Write each row's minimum edge to another component into `targets` and `weights`."""
    row_components, inverse = np.unique(components[rows], return_inverse=True)
    min_weights = np.where(row_components[:, None] == components, np.float32(np.inf), core)
    np.maximum(block, min_weights[inverse], out=block, casting="same_kind")
    targets[rows] = block.argmin(axis=1)
    weights[rows] = np.maximum(block[np.arange(len(rows)), targets[rows]], core[rows])
