"""Identifies the vectors that fits exclude by default, since a few of them dominate every mean and variance."""

from typing import TYPE_CHECKING

import numpy as np

from basinscope.store.schema.manifest import ActivationKey

if TYPE_CHECKING:
    from basinscope.store.reader import StoreReader

MAX_NORM_RATIO = 10
_MAX_OUTLIER_FRACTION = 0.05


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64, casting="same_kind"))


def flag_large_norms(norms: np.ndarray) -> np.ndarray:
    """True where a norm exceeds `MAX_NORM_RATIO` times the median, if that is rare.

    Several rows that make up over `_MAX_OUTLIER_FRACTION` are a cluster, and their own median is the reference. In
    Pythia, for example, a prompt that ends in its first period has such a norm at the early layers.
    """
    mask = _exceeds_median(norms, norms)
    while mask.sum() > max(1, _MAX_OUTLIER_FRACTION * len(norms)):
        mask = _exceeds_median(norms, norms[mask])
    return mask


def flag_outliers(store: StoreReader, key: ActivationKey, rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """A mask over the vectors of the prompts at `rows`, given their `norms`.

    With `--tokens all`, it has each prompt's first token, and every other token of large norm: that excludes no prompt.
    Otherwise a first token of large norm is an outlier however many there are, and other vectors only if they are rare.
    """
    is_outlier = ~store.get_default_rows(key, rows)
    is_large = _exceeds_median(norms, norms[~is_outlier])
    if key.tokens == "all":
        return is_outlier | is_large
    if store.manifest.token_count:
        is_outlier[is_large] = [0 in store.tokens.get_range(key.tokens, row) for row in rows[is_large]]
    is_outlier[~is_outlier] = flag_large_norms(norms[~is_outlier])
    return is_outlier


def read_outlier_mask(store: StoreReader, key: ActivationKey, rows: np.ndarray) -> np.ndarray:
    """`flag_outliers`, with one window of vectors in memory at a time."""
    step = store.manifest.window_rows
    norms = [compute_norms(store.read_rows(key, rows[start : start + step])) for start in range(0, len(rows), step)]
    return flag_outliers(store, key, rows, np.concatenate(norms))


def _exceeds_median(norms: np.ndarray, reference_norms: np.ndarray) -> np.ndarray:
    """A median of zero defines no scale."""
    return norms > (MAX_NORM_RATIO * np.median(reference_norms) or np.inf)
