"""Index arithmetic for sequences of different lengths that are concatenated in one array."""

from collections.abc import Sequence

import numpy as np


def compute_offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())
