"""The fitted transform and centroids that assign any vector to a cluster, and measure how unusual it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from basinscope.analysis.algorithms.communities.partitions import find_nearest_centroids
from basinscope.analysis.algorithms.group_statistics import build_averaging_matrix
from basinscope.analysis.algorithms.nearest_centroid import compute_squared_distances
from basinscope.analysis.algorithms.points import Points, compute_squared_norms, to_dense
from basinscope.analysis.algorithms.spaces import LinearProjection, SpaceTransform, fit_space_transform

_FOLD_COUNT = 10
_MIN_HELD_OUT_POINTS, _MAX_FITTED_POINTS = 400, 4_000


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


@dataclass(frozen=True)
class NoveltyModel:
    """Measures the distance to the nearest centroid in all coordinates.

    The embedding of `ClusterModel` drops the directions in which the fitted points hardly vary, and normalizes the
    rest, so a new kind of prompt does not stand out there.
    """

    scaling: SpaceTransform
    centroids: np.ndarray

    @classmethod
    def fit(cls, vectors: Points, labels: np.ndarray, space: str) -> NoveltyModel:
        scaling = fit_space_transform("standardized" if space == "whitened" else space, vectors)
        labels = np.unique(labels, return_inverse=True)[1]
        averaging = build_averaging_matrix(labels, int(labels.max()) + 1).astype(np.float32)
        return cls(scaling, to_dense(averaging @ scaling(vectors)))

    def compute_distances(self, vectors: Points) -> np.ndarray:
        points, centroids = self.scaling(vectors), self.centroids.astype(np.float64)
        squared_distances = compute_squared_distances(points.astype(np.float64), centroids)
        return np.sqrt(np.maximum(squared_distances.min(axis=1), 0))

    def to_arrays(self) -> dict[str, np.ndarray]:
        scaling = self.scaling
        arrays = {"mean": scaling.mean, "inverse_std": scaling.inverse_std, "centroids": self.centroids}
        arrays["normalizes"] = np.array([scaling.normalizes_rows], np.float32)
        return {f"novelty_{name}": array for name, array in arrays.items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> NoveltyModel:
        mean, inverse_std = arrays.get("novelty_mean"), arrays.get("novelty_inverse_std")
        return cls(
            SpaceTransform(mean, inverse_std, bool(arrays["novelty_normalizes"][0])), arrays["novelty_centroids"]
        )


def fit_novelty_arrays(
    vectors: Points, labels: np.ndarray, distinct_rows: np.ndarray, space: str, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the arrays of a `NoveltyModel`, and the sorted `distances` of points to models fitted without them.

    A fitted point is nearer to its centroid than a new one of the same kind, so its own distance is no reference.
    """
    order, distances = rng.permutation(distinct_rows)[:_MAX_FITTED_POINTS], list[float]()
    for held_out in np.array_split(order, _FOLD_COUNT):
        rows = np.setdiff1d(order, held_out)
        distances.extend(NoveltyModel.fit(vectors[rows], labels[rows], space).compute_distances(vectors[held_out]))
        if len(distances) >= _MIN_HELD_OUT_POINTS:
            break
    return NoveltyModel.fit(vectors[order], labels[order], space).to_arrays() | {"distances": np.sort(distances)}
