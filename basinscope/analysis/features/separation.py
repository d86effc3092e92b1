"""How well each feature separates a group from the others. `labels` index the groups, and are `NOISE` for no group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, csr_array

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL

MIN_GROUP_SIZE = 3
_MIN_FREQUENCY_DIFFERENCE = 0.5
_LISTED_MARKER_COUNT = 5


def count_members(labels: np.ndarray, group_count: int) -> np.ndarray:
    return np.bincount(labels[labels != NOISE], minlength=group_count)


def sum_by_group(values: np.ndarray, structure: csc_array, labels: np.ndarray, group_count: int) -> csr_array:
    """Return `[features, groups]` sums of `values`, which has an item for each entry of `structure`."""
    members = np.flatnonzero(labels != NOISE)
    membership = csr_array((np.ones(len(members)), (members, labels[members])), (len(labels), group_count))
    return csr_array((values, structure.indices, structure.indptr), structure.shape[::-1]) @ membership


def find_best_separation(maxima: csc_array, labels: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's group of highest AUC against the other labeled prompts, and that AUC.

    Each column of `maxima` is positive and in decreasing order. A feature whose AUC exceeds 0.5 for no group of
    `MIN_GROUP_SIZE` prompts gets `NOISE` and 0.5.
    """
    sizes, feature_count = count_members(labels, group_count), maxima.shape[1]
    is_labeled, total = labels[maxima.indices] != NOISE, sizes.sum()
    columns, values = np.arange(feature_count).repeat(np.diff(maxima.indptr))[is_labeled], maxima.data[is_labeled]
    counts = np.bincount(columns, minlength=feature_count)
    ties = np.flatnonzero((np.diff(columns, prepend=-1) != 0) | (np.diff(values, prepend=np.inf) != 0))
    tie_lengths = np.diff(ties, append=len(values))
    # The number of prompts above each entry, where a tie counts as half, and likewise for an inactive prompt.
    above = (ties + tie_lengths / 2).repeat(tie_lengths) - (np.cumsum(counts) - counts)[columns]
    above_inactive, rank_gains = (counts + total) / 2, np.zeros(maxima.nnz)
    rank_gains[is_labeled] = above_inactive[columns] - above
    sums = sum_by_group(rank_gains, maxima, labels, group_count).tocoo()
    is_tested = ((sizes >= MIN_GROUP_SIZE) & (sizes < total))[sums.col]
    column, group, size = sums.row[is_tested], sums.col[is_tested], sizes[sums.col[is_tested]]
    aucs = 0.5 + (sums.data[is_tested] - size * counts[column] / 2) / (size * (total - size))
    best_aucs, best_groups = np.full(feature_count, 0.5), np.full(feature_count, group_count)
    np.maximum.at(best_aucs, column, aucs)
    is_best = aucs == best_aucs[column]
    np.minimum.at(best_groups, column[is_best], group[is_best])
    return np.where(best_aucs > 0.5, best_groups, NOISE), best_aucs


def list_candidate_markers(
    codes: csc_array, features: np.ndarray, labels: np.ndarray, group_count: int
) -> pd.DataFrame:
    """Return the pairs of a feature and a group in which it is always active, or much more often than elsewhere."""
    from scipy.stats import hypergeom

    counts, sizes = (
        sum_by_group(np.ones(codes.nnz), codes, labels, group_count).tocoo(),
        count_members(labels, group_count),
    )
    size, total_count = sizes[counts.col], np.diff(codes.indptr)[counts.row]
    difference = counts.data / size - (total_count - counts.data) / np.maximum(len(labels) - size, 1)
    is_candidate = ((difference >= _MIN_FREQUENCY_DIFFERENCE) | (counts.data == size)) & (size >= MIN_GROUP_SIZE)
    count, size, total_count = counts.data[is_candidate], size[is_candidate], total_count[is_candidate]
    pairs = {"feature": features[counts.row[is_candidate]], "group": counts.col[is_candidate]}
    return pd.DataFrame(pairs).assign(
        difference=difference[is_candidate],
        is_universal=count == size,
        p_value=hypergeom.sf(count - 1, len(labels), total_count, size),
    )


def select_markers(
    candidates: pd.DataFrame, features: pd.Series, labels: np.ndarray, names: Sequence[object]
) -> tuple[list[list[object]], list[list[object]], list[dict[str, Any]]]:
    """Return, per feature, the groups in which it is always active and those that it marks; and a record per group.

    A feature marks a group if its frequency there exceeds that elsewhere by `_MIN_FREQUENCY_DIFFERENCE`, and Fisher's
    exact test is significant after Bonferroni correction for all features and groups.
    """
    candidates = candidates.sort_values(["feature", "group"])
    is_significant = candidates["p_value"] * len(features) * len(names) <= SIGNIFICANCE_LEVEL
    markers = candidates[is_significant & (candidates["difference"] >= _MIN_FREQUENCY_DIFFERENCE)]
    markers = markers.sort_values("difference", ascending=False, kind="stable")
    universal = candidates[candidates["is_universal"]]

    def list_names(pairs: pd.DataFrame) -> list[list[object]]:
        lists: list[list[object]] = [[] for _ in features]
        for index, group in zip(features.searchsorted(pairs["feature"]), pairs["group"], strict=True):
            lists[index].append(names[group])
        return lists

    sizes, universal_counts, marker_counts = (
        count_members(np.asarray(values), len(names)) for values in (labels, universal["group"], markers["group"])
    )
    best_markers = markers.groupby("group").head(_LISTED_MARKER_COUNT).groupby("group")["feature"].agg(list)
    records = [
        {"name": name, "size": sizes[i], "universal": universal_counts[i], "marking": marker_counts[i]}
        | {"best_markers": best_markers.get(i, [])}
        for i, name in enumerate(names)
    ]
    return list_names(universal), list_names(markers), records
