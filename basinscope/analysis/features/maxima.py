"""Each prompt's maximum activation of each feature, computed for a block of features at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from basinscope.analysis.data.dataset import Dataset
from basinscope.store.schema.tokens import concatenate_ranges

_BLOCK_ENTRIES = 2_000_000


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
    codes = csc_array(dataset.full_dataset.vectors)
    starts = np.unique(codes.indptr[:-1] // _BLOCK_ENTRIES, return_index=True)[1]
    prompt_points = find_prompt_points(dataset)
    for start, stop in pairwise([*starts, codes.shape[1]]):
        yield _pool_by_prompt(dataset, prompt_points, dataset.features[start:stop], codes[:, start:stop])


def read_feature_block(dataset: Dataset, features: Sequence[int] | np.ndarray) -> FeatureBlock:
    """Return those of the distinct `features` that are active on some inlier, in the given order."""
    assert dataset.features is not None
    columns = pd.Index(dataset.features).get_indexer(features)
    columns = columns[columns >= 0]
    codes = csc_array(dataset.full_dataset.vectors[:, columns])
    return _pool_by_prompt(dataset, find_prompt_points(dataset), dataset.features[columns], codes)


def _pool_by_prompt(
    dataset: Dataset, prompt_points: np.ndarray, features: np.ndarray, codes: csc_array
) -> FeatureBlock:
    """Modifies `codes`. A prompt's points are consecutive, and so are its entries in a column."""
    codes.data[~dataset.is_inlier[codes.indices]] = 0
    codes.eliminate_zeros()
    is_active = np.diff(codes.indptr) > 0
    codes, features = codes[:, is_active].sorted_indices(), features[is_active]
    columns = np.arange(len(features)).repeat(np.diff(codes.indptr))
    prompt_indices = np.cumsum(np.bincount(prompt_points, minlength=codes.shape[0]))[codes.indices] - 1
    is_first = np.diff(columns * len(prompt_points) + prompt_indices, prepend=-1) > 0
    cells = np.cumsum(is_first) - 1
    peaks = np.flatnonzero(codes.data == np.maximum.reduceat(codes.data, np.flatnonzero(is_first))[cells])
    peaks = peaks[np.diff(cells[peaks], prepend=-1) > 0]
    # Complex numbers sort by their real and then their imaginary parts, several times faster than `lexsort`.
    peaks = peaks[np.argsort(columns[peaks] - 1j * codes.data[peaks], kind="stable")]
    column_starts = np.searchsorted(columns[peaks], np.arange(len(features) + 1))
    maxima = csc_array((codes.data[peaks], prompt_indices[peaks], column_starts), (len(prompt_points), len(features)))
    return FeatureBlock(features, codes, maxima, codes.indices[peaks])
