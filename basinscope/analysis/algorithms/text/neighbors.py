"""Finds contrast pairs and paraphrases: texts that are mutual nearest neighbors by TF-IDF."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array

from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.algorithms.text.words import count_words

_MAX_EXACT_TEXTS = 4_096
_BLOCK_TEXTS = 64
_ROUND_COUNT = 4
_HASH_COUNT = 4
_MAX_TIED_TEXTS = 8
"""More equally near texts than this are the instances of a template, not a contrast set."""
_SIMILARITY_DECIMALS = 9


def find_mutual_neighbors(texts: Sequence[str]) -> np.ndarray:
    """For each text, an index that it shares with its mutual nearest neighbors, ties included, or else -1."""
    from sklearn.feature_extraction.text import TfidfTransformer

    counts, words = count_words(texts)
    if not words:
        return np.full(len(texts), -1)
    transformer = TfidfTransformer()
    features = csr_array(transformer.fit_transform(counts))
    indices = np.arange(len(texts))
    nearest, similarities = indices.copy(), np.zeros(len(texts))
    for rows, candidates in _iterate_blocks(features, transformer.idf_):
        row_features = features[rows]
        block = (
            (row_features @ (row_features if candidates is rows else features[candidates]).T)
            .toarray()
            .round(_SIMILARITY_DECIMALS)
        )
        block[rows[:, None] == candidates] = 0
        # `candidates` is sorted, so a tie selects the lowest index, and tied texts agree on it.
        best, values = candidates[block.argmax(axis=1)], block.max(axis=1)
        is_nearer = (values > similarities[rows]) | ((values == similarities[rows]) & (best < nearest[rows]))
        nearest[rows[is_nearer]], similarities[rows[is_nearer]] = best[is_nearer], values[is_nearer]
    is_mutual = (similarities > 0) & (similarities == similarities[nearest])
    keys = np.where(is_mutual, np.minimum(indices, nearest), indices)
    sizes = np.bincount(keys)[keys]
    return np.where((sizes > 1) & (sizes <= _MAX_TIED_TEXTS), keys, -1)


def _iterate_blocks(features: csr_array, idf: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield rows, and the sorted rows to compare them with: all, or above `_MAX_EXACT_TEXTS` those in their block.

    Each round sorts the rows by a weighted MinHash signature, which makes texts with the same rare words adjacent.
    """
    rows = np.flatnonzero(np.diff(features.indptr))
    boundaries = np.arange(_BLOCK_TEXTS, len(rows), _BLOCK_TEXTS)
    if len(rows) <= _MAX_EXACT_TEXTS:
        yield from ((block, rows) for block in np.split(rows, boundaries))
        return
    rng = create_rng(0)
    for _ in range(_ROUND_COUNT):
        hashes = rng.exponential(size=(_HASH_COUNT, len(idf))) / idf**2
        signatures = [np.minimum.reduceat(values[features.indices], features.indptr[rows]) for values in hashes]
        for block in map(np.sort, np.split(rows[np.lexsort(signatures)], boundaries)):
            yield block, block
