"""Stratified cross-validation folds that keep related rows together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components


def find_groups(key_columns: Sequence[Sequence[object]]) -> np.ndarray:
    """Each row's group index. Rows are in one group if a chain of equal keys connects them. None matches no key."""
    row_count, sources, targets = len(key_columns[0]), [], []
    for keys in key_columns:
        codes = pd.factorize(pd.Series(keys, dtype=object))[0]
        rows = np.flatnonzero(codes >= 0)
        sources.append(rows)
        targets.append(rows[np.unique(codes[rows], return_index=True)[1]][codes[rows]])
    edges = np.concatenate(sources), np.concatenate(targets)
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1]


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold. Largest first, each group joins the fold that has the smallest fraction of its classes.

    No fold is empty if there are at least `fold_count` groups.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    fractions = csr_array((1 / np.bincount(labels)[labels], (groups, labels)))
    group_sizes, order = np.bincount(groups), rng.permutation(fractions.shape[0])
    fold_fractions, fold_sizes = np.zeros((fold_count, fractions.shape[1])), np.zeros(fold_count)
    fold_of_group = np.empty(len(order), dtype=np.int64)
    for group in order[np.argsort(-group_sizes[order], kind="stable")]:
        entries = slice(fractions.indptr[group], fractions.indptr[group + 1])
        classes, values = fractions.indices[entries], fractions.data[entries]
        fold = fold_of_group[group] = np.lexsort((fold_sizes, fold_fractions[:, classes] @ values))[0]
        fold_fractions[fold, classes] += values
        fold_sizes[fold] += group_sizes[group]
    return fold_of_group[groups]
