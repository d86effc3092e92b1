"""All the selected points of a layer. If there are many, they stay on disk and are processed per block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse, vstack

from basinscope.analysis.algorithms.points import Points, compute_mean, compute_squared_norms, to_dense
from basinscope.core.cluster import current_cluster

BLOCK_ROWS = 20_000
_MAX_BLOCK_PRODUCTS = 4_000_000


@dataclass
class FullDataset:
    prompts: pd.DataFrame
    """One row per point."""
    rows: np.ndarray
    """The store's row index of each point's prompt."""
    vectors: Any
    """`Points` in memory, or a Dask array."""
    transform: Callable[[Points], Points] | None = None
    """Applied to each block before any other function."""

    def __len__(self) -> int:
        return len(self.prompts)

    @cached_property
    def ids(self) -> np.ndarray:
        return self.prompts["id"].to_numpy(dtype=object)

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.vectors, "to_delayed")

    def map_blocks[T](
        self, function: Callable[..., T], *per_point: np.ndarray, mask: np.ndarray | None = None
    ) -> list[T]:
        """Call `function` on each block, and on the matching slice of each array in `per_point`.

        With `mask`, a block on disk in which no point is selected is skipped, and so is not read.
        """
        call = partial(_call_on_transformed, function, self.transform)
        if not self.is_lazy:
            slices = [slice(start, start + BLOCK_ROWS) for start in range(0, len(self), BLOCK_ROWS)]
            return [call(self.vectors[rows], *(values[rows] for values in per_point)) for rows in slices]
        import dask

        # As a separate graph node, the function's closure is serialized once, not once per task.
        shared, bounds = dask.delayed([call], traverse=False), pairwise(np.cumsum([0, *self.vectors.chunks[0]]))
        tasks = [
            dask.delayed(_call_first)(shared, block, *(values[start:stop] for values in per_point))
            for block, (start, stop) in zip(self.vectors.to_delayed().ravel(), bounds, strict=True)
            if mask is None or mask[start:stop].any()
        ]
        cluster = current_cluster.get()
        return cluster.compute(tasks) if cluster else list(dask.compute(*tasks, scheduler="threads", num_workers=2))

    def map_points(self, function: Callable[..., np.ndarray], *per_point: np.ndarray) -> np.ndarray:
        return np.concatenate(self.map_blocks(function, *per_point))

    def select_points(self, indices: np.ndarray | slice) -> Points:
        mask = np.zeros(len(self), dtype=bool)
        mask[indices] = True
        blocks = self.map_blocks(_select_masked, mask, mask=mask if mask.any() else None)
        return vstack(blocks, format="csr") if issparse(blocks[0]) else np.concatenate(blocks)

    def compute_means(self, labels: np.ndarray, label_count: int) -> np.ndarray:
        """Return the mean of each label in `range(label_count)`. Negative labels are ignored."""
        partial_sums = [item for sums in self.map_blocks(_sum_by_label, labels) for item in sums.items()]
        totals = np.zeros((label_count, len(partial_sums[0][1]) if partial_sums else self.vectors.shape[1]))
        for label, total in partial_sums:
            totals[label] += total
        return totals / np.maximum(np.bincount(labels[labels >= 0], minlength=label_count), 1)[:, None]


def group_indices_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    return {label: members for label, members in pd.Series(labels).groupby(labels).indices.items() if label >= 0}


def _call_on_transformed[T](function: Callable[..., T], transform: Any, block: Points, *arguments: np.ndarray) -> T:
    return function(block if transform is None else transform(block), *arguments)


def _call_first[T](functions: list[Callable[..., T]], *arguments: Any) -> T:
    return functions[0](*arguments)


def _select_masked(block: Points, mask: np.ndarray) -> Points:
    return block[np.flatnonzero(mask)]


def _sum_by_label(block: Points, labels: np.ndarray) -> dict[int, np.ndarray]:
    return {label: compute_mean(block[rows]) * len(rows) for label, rows in group_indices_by_label(labels).items()}


class NearestNeighborFinder:
    """Finds the nearest of the `references` for each point of a block."""

    def __init__(self, references: Points) -> None:
        self._mean = None if issparse(references) else compute_mean(references)
        self._references = self._center(references)
        self._half_norms = compute_squared_norms(self._references) / 2

    def _center(self, points: Points) -> Points:
        return points if self._mean is None else (points - self._mean).astype(np.float32)

    def __call__(self, block: Points) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the nearest references, and the distances to them."""
        block, step = self._center(block), max(1, _MAX_BLOCK_PRODUCTS // len(self._half_norms))
        nearest = np.empty(block.shape[0], dtype=np.int64)
        for start in range(0, len(nearest), step):
            products = to_dense(block[start : start + step] @ self._references.T)
            nearest[start : start + step] = np.subtract(products, self._half_norms, out=products).argmax(axis=1)
        return nearest, np.sqrt(compute_squared_norms(block - self._references[nearest]))
