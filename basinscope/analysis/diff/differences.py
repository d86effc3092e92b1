"""Subtracts one stored array from another, a block of prompts at a time."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from basinscope.analysis.diff.matching import MatchedRows
from basinscope.core.ragged import compute_offsets
from basinscope.store.outliers import compute_norms, flag_outliers
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

BLOCK_VALUES = 1 << 24
"""A block spans many windows, since each block reads all windows of a store whose prompts are in another order."""


class LayerDifference(NamedTuple):
    """Except for the two means, each array has one value per vector."""

    mean: np.ndarray
    """The mean difference, without outliers."""
    half_sums: np.ndarray
    """`[2, width]`: the sum of the differences in each half, without outliers."""
    changes: np.ndarray
    """The norm of each difference after subtracting `mean`."""
    base_norms: np.ndarray
    is_outlier: np.ndarray
    """In either store."""
    is_base_outlier: np.ndarray


def compute_layer_difference(
    base: StoreReader,
    other: StoreReader,
    keys: tuple[ActivationKey, ActivationKey],
    rows: MatchedRows,
    halves: np.ndarray,
    keep_outliers: bool,
) -> LayerDifference:
    """Compute `other` minus `base` in two passes, or three if there are outliers. `halves` is 0 or 1 per prompt."""
    (key, other_key), width = keys, base.get_width(keys[0].site)
    vector_counts = base.tokens.lengths[rows.base] if key.tokens == "all" else np.ones_like(rows.base)
    offsets, halves = compute_offsets(vector_counts), halves.repeat(vector_counts)
    bounds = [0, *(np.flatnonzero(np.diff(offsets[:-1] * width // BLOCK_VALUES)) + 1).tolist(), len(rows.base)]
    blocks, norms = list(pairwise(bounds)), np.empty((2, offsets[-1]))

    @lru_cache(maxsize=1)  # an array of one block is read once
    def read_differences(start: int, stop: int) -> np.ndarray:
        base_vectors = base.read_rows(key, rows.base[start:stop])
        vectors = other.read_rows(other_key, rows.other[start:stop])
        norms[:, offsets[start] : offsets[stop]] = compute_norms(base_vectors), compute_norms(vectors)
        return np.subtract(vectors, base_vectors, out=vectors)

    def sum_halves(is_excluded: np.ndarray) -> np.ndarray:
        sums, labels = np.zeros((2, width)), np.where(is_excluded, -1, halves)
        for start, stop in blocks:
            for half in 0, 1:
                is_member = labels[offsets[start] : offsets[stop], None] == half
                sums[half] += read_differences(start, stop).sum(axis=0, dtype=np.float64, where=is_member)
        return sums

    # The first pass excludes the outliers that are known without the norms.
    is_outlier = is_base_outlier = ~base.get_default_rows(key, rows.base) & (not keep_outliers)
    half_sums = sum_halves(is_outlier)
    if not keep_outliers:
        is_base_outlier = flag_outliers(base, key, rows.base, norms[0])
        is_flagged = is_base_outlier | flag_outliers(other, other_key, rows.other, norms[1])
        if (is_flagged != is_outlier).any():
            is_outlier, half_sums = is_flagged, sum_halves(is_flagged)
    mean = half_sums.sum(axis=0) / (~is_outlier).sum()
    changes = np.concatenate([compute_norms(read_differences(*block) - mean.astype(np.float32)) for block in blocks])
    return LayerDifference(mean, half_sums, changes, norms[0], is_outlier, is_base_outlier)
