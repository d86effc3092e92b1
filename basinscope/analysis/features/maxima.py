"""Each prompt's maximum activation of each feature, computed for a block of features at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import ceil

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, vstack

from basinscope.analysis.data.dataset import Dataset
from basinscope.core.ragged import concatenate_ranges

_BLOCK_ENTRIES = 500_000
_PART_COUNT = 16


@dataclass
class FeatureBlock:
    """Some features of a dataset of codes. Every index of a point is into its `full_dataset`."""

    features: np.ndarray
    codes: csc_array
    """`[points, features]`, without the entries of outliers."""
    maxima: csc_array
    """`[prompts, features]`, for the prompts of `find_prompt_points`. Each column's entries are in decreasing order."""
    peak_points: np.ndarray
    """The point of each entry of `maxima`. Of equal activations, it is the first."""

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of prompts on which each feature is active."""
        return np.diff(self.maxima.indptr)

    def select_strongest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the first `count` entries of each column of `maxima`, and how many each has."""
        lengths = np.minimum(self.counts, count)
        return concatenate_ranges(self.maxima.indptr[:-1], lengths), lengths


def find_prompt_points(dataset: Dataset) -> np.ndarray:
    """Return the first inlier of each prompt that has one."""
    inliers = np.flatnonzero(dataset.is_inlier)
    return inliers[np.unique(dataset.full_dataset.rows[inliers], return_index=True)[1]]


def iterate_feature_blocks(dataset: Dataset) -> Iterator[FeatureBlock]:
    """Yield the features that are active on some inlier, in ascending order."""
    assert dataset.features is not None
    # A slice of rows is transposed within the CPU's cache, several times faster than the whole matrix.
    vectors = dataset.full_dataset.vectors
    step = ceil(vectors.shape[0] / _PART_COUNT)
    parts = [csc_array(vectors[row : row + step], dtype=np.float32) for row in range(0, vectors.shape[0], step)]
    entry_starts = np.sum([part.indptr[:-1] for part in parts], axis=0)
    starts = np.unique(entry_starts // _BLOCK_ENTRIES, return_index=True)[1]
    prompt_indices = _index_prompts(dataset)
    for start, stop in pairwise([*starts, len(dataset.features)]):
        codes = vstack([part[:, start:stop] for part in parts], format="csc")
        yield _pool_by_prompt(prompt_indices, dataset.features[start:stop], codes)


def read_feature_block(dataset: Dataset, features: Sequence[int] | np.ndarray) -> FeatureBlock:
    """Return those of the distinct `features` that are active on some inlier, in the given order."""
    assert dataset.features is not None
    columns = pd.Index(dataset.features).get_indexer(features)
    columns = columns[columns >= 0]
    codes = csc_array(dataset.full_dataset.vectors[:, columns], dtype=np.float32)
    return _pool_by_prompt(_index_prompts(dataset), dataset.features[columns], codes)


def _index_prompts(dataset: Dataset) -> np.ndarray:
    """Return each point's prompt, as an index into `find_prompt_points`, or -1 for an outlier."""
    is_first = np.bincount(find_prompt_points(dataset), minlength=len(dataset.full_dataset))
    return np.where(dataset.is_inlier, is_first.cumsum() - 1, -1).astype(np.int32)


def _pool_by_prompt(prompt_indices: np.ndarray, features: np.ndarray, codes: csc_array) -> FeatureBlock:
    """Modifies `codes`, which is positive float32. A prompt's points are consecutive."""
    codes.data[prompt_indices[codes.indices] < 0] = 0
    codes.eliminate_zeros()
    codes.sort_indices()
    is_active = np.diff(codes.indptr) > 0
    codes, features, prompt_count = codes[:, is_active], features[is_active], int(prompt_indices.max()) + 1
    columns, prompts = np.arange(len(features)).repeat(np.diff(codes.indptr)), prompt_indices[codes.indices]
    is_first = np.diff(columns * prompt_count + prompts, prepend=-1) > 0
    cells = np.cumsum(is_first) - 1
    peaks = np.flatnonzero(codes.data == np.maximum.reduceat(codes.data, np.flatnonzero(is_first))[cells])
    peaks = peaks[np.diff(cells[peaks], prepend=-1) > 0]
    # Positive floats have the order of their bits, and one integer key sorts several times faster than `lexsort`.
    columns = columns[peaks]
    peaks = peaks[np.argsort((columns << 32) - codes.data[peaks].view(np.int32), kind="stable")]
    column_starts = np.searchsorted(columns, np.arange(len(features) + 1))
    maxima = csc_array((codes.data[peaks].astype(float), prompts[peaks], column_starts), (prompt_count, len(features)))
    return FeatureBlock(features, codes, maxima, codes.indices[peaks])
