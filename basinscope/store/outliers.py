"""Identifies the vectors that fits exclude by default, since a few of them dominate every mean and variance."""

from typing import TYPE_CHECKING

import numpy as np

from basinscope.store.schema.manifest import ActivationKey

if TYPE_CHECKING:
    from basinscope.store.reader import StoreReader

MAX_NORM_RATIO = 10
_MAX_OUTLIER_FRACTION = 0.2


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64, casting="same_kind"))


def flag_large_norms(norms: np.ndarray) -> np.ndarray:
    """True where a norm exceeds `MAX_NORM_RATIO` times the median. A median of zero defines no scale.

    If that flags over `_MAX_OUTLIER_FRACTION` of the rows, they are a cluster, and their own median is the reference.
    """
    mask = np.ones(len(norms), dtype=bool)
    while mask.sum() > _MAX_OUTLIER_FRACTION * len(norms):
        mask = norms > (MAX_NORM_RATIO * np.median(norms[mask]) or np.inf)
    return mask


def flag_outliers(store: StoreReader, key: ActivationKey, rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """A mask over the vectors of the prompts at `rows`, given their `norms`.

    With `--tokens all`, each prompt's first token is an outlier and does not count toward the median.
    """
    is_outlier = ~store.get_default_rows(key, rows)
    is_outlier[~is_outlier] = flag_large_norms(norms[~is_outlier])
    return is_outlier
