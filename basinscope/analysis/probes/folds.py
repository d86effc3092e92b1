"""Stratified cross-validation folds that keep related rows together."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from basinscope.analysis.algorithms.points import Points, to_dense
from basinscope.analysis.algorithms.text.neighbors import find_mutual_neighbors
from basinscope.prompts.columns import read_labels
from basinscope.store.schema.checksums import compute_checksum

MAX_FOLDS = 5
MIN_FOLDS = 3
"""One to test, one to select the penalty, and one to fit."""


def get_full_texts(prompts: pd.DataFrame) -> pd.Series:
    """Each prompt's text, followed by its conversation if it has one."""
    return prompts["text"] + prompts.get("messages", "")


def compute_row_checksums(points: Points) -> np.ndarray:
    return np.array([compute_checksum(to_dense(point)) for point in points], dtype=object)


def find_dependent_rows(
    prompts: pd.DataFrame, group_by: str | None, compute_vector_checksums: Callable[[], np.ndarray]
) -> np.ndarray:
    """Group the rows that share a `group_by` value or a text, ignoring case and whitespace, or else a vector."""
    codes, unique_texts = pd.factorize(get_full_texts(prompts))
    texts = np.array([" ".join(text.casefold().split()) for text in unique_texts], dtype=object)[codes]
    if (is_blank := texts == "").any():
        texts[is_blank] = compute_vector_checksums()[is_blank]
    key_columns = [texts.tolist()]
    if group_by:
        key_columns.append(read_labels(prompts[group_by]).tolist())
    return find_groups(key_columns)


def merge_neighbor_groups(groups: np.ndarray, texts: pd.Series, labels: np.ndarray) -> np.ndarray:
    """Merge the `groups` whose texts are mutual nearest neighbors among the training rows: those with `labels` >= 0.

    A classifier that was fitted on one member of a contrast pair gives the other member that label, and scores below
    chance. The groups of a class that would be left with fewer than `MIN_FOLDS` are not merged.
    """
    training_rows = np.flatnonzero(labels >= 0)
    first_rows = training_rows[np.unique(groups[training_rows], return_index=True)[1]]
    keys = find_mutual_neighbors(texts.iloc[first_rows].tolist())
    unmerged = np.arange(groups.max() + 1)
    merged = unmerged.copy()
    merged[groups[first_rows[keys >= 0]]] = groups[first_rows[keys[keys >= 0]]]
    group_counts = pd.Series(merged[groups[training_rows]]).groupby(labels[training_rows]).transform("nunique")
    is_reverted = np.isin(merged, merged[groups[training_rows[group_counts < MIN_FOLDS]]])
    return np.where(is_reverted, unmerged, merged)[groups]


def plan_folds(prompts: pd.DataFrame, points: Points, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold by a probe's default rules, stratified by `labels`. Negative labels form one more stratum.

    With too few distinct texts to fill `MIN_FOLDS`, as in a store with a placeholder text, rows are independent.
    """
    strata = np.unique(labels, return_inverse=True)[1]
    groups = find_dependent_rows(prompts, None, partial(compute_row_checksums, points))
    if groups.max() + 1 < MIN_FOLDS:
        return assign_folds(strata, np.arange(len(strata)), MAX_FOLDS, rng)
    return assign_folds(strata, merge_neighbor_groups(groups, get_full_texts(prompts), strata), MAX_FOLDS, rng)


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
