"""The fitted transform and centroids that assign any vector to a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from basinscope.analysis.algorithms.communities.graph import NeighborGraph
from basinscope.analysis.algorithms.communities.partitions import compute_centroids, find_nearest_centroids
from basinscope.analysis.algorithms.points import Points, compute_squared_norms
from basinscope.analysis.algorithms.spaces import LinearProjection, SpaceTransform, fit_pca_transform

_FOLD_COUNT = 10
_MIN_HELD_OUT_POINTS, _MAX_REFITTED_POINTS = 200, 4_000


@dataclass(frozen=True)
class ClusterModel:
    """It is small and picklable, so Dask workers can apply it."""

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

    def to_arrays(self) -> dict[str, np.ndarray]:
        """`normalizes` has a flag for the scaling, and one for each projection."""
        scaling = self.pca_transform
        assert scaling.projection is not None
        projections = scaling.projection, *self.projections
        flags = np.array([scaling.normalizes_rows, *(step.normalizes_rows for step in projections)], np.float32)
        arrays = {"mean": scaling.mean, "inverse_std": scaling.inverse_std, "normalizes": flags}
        for index, step in enumerate(projections):
            arrays |= {f"axes{index}": step.axes, f"offset{index}": np.atleast_1d(step.offset)}
        return {name: array for name, array in arrays.items() if array is not None} | {"centroids": self.centroids}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> ClusterModel:
        flags = arrays["normalizes"].astype(bool).tolist()
        first, *others = (
            LinearProjection(arrays[f"axes{index}"], arrays[f"offset{index}"], flags[index + 1])
            for index in takewhile(lambda index: f"axes{index}" in arrays, count())
        )
        scaling = SpaceTransform(arrays.get("mean"), arrays.get("inverse_std"), flags[0], first)
        return cls(scaling, tuple(others), arrays["centroids"])


def measure_held_out_distances(
    vectors: Points, labels: np.ndarray, distinct_rows: np.ndarray, space: str, rng: np.random.Generator
) -> np.ndarray:
    """The sorted distances of `distinct_rows` to the nearest centroid of a model that was refitted without them.

    A fitted point is nearer to its centroid than a new one of the same kind, so its own distance is no reference.
    """
    order, distances = rng.permutation(distinct_rows)[:_MAX_REFITTED_POINTS], list[float]()
    for held_out in np.array_split(order, _FOLD_COUNT):
        rows = np.setdiff1d(order, held_out)
        transform = fit_pca_transform(space, training := vectors[rows])
        graph = NeighborGraph(transform(training), whiten=space == "whitened")
        centroids = compute_centroids(graph, np.unique(labels[rows], return_inverse=True)[1])
        distances.extend(ClusterModel(transform, graph.projections, centroids).assign_vectors(vectors[held_out])[1])
        if len(distances) >= _MIN_HELD_OUT_POINTS:
            break
    return np.sort(distances)
