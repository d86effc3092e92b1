"""A probe's classification task: its classes, folds, test sets and controls, which do not depend on the layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.probes.bag_of_words import predict_from_text
from basinscope.analysis.probes.discriminant import compute_balanced_accuracy, cross_validate
from basinscope.analysis.probes.folds import MAX_FOLDS, MIN_FOLDS, assign_folds, get_full_texts, merge_neighbor_groups
from basinscope.analysis.probes.linear_system import TEST_ONLY, CrossValidation, FoldTransform
from basinscope.core.errors import InputError, format_choices

MAX_PERMUTATIONS = 5
_MAX_PERMUTED_CLASSES = 16
"""Limits permutations × classes. One permutation suffices for many classes, since its accuracy varies little."""


@dataclass
class ProbeTask:
    classes: list[str]
    rows: np.ndarray
    """The indices of the points that have one of `classes`. The other arrays have an entry for each."""
    label_sets: np.ndarray
    """`[1 + permutations, rows]`: the class indices, then their permutations."""
    groups: np.ndarray
    folds: np.ndarray
    is_training: np.ndarray
    test_names: np.ndarray
    """The test set of each row, or "" for none."""
    texts: list[str]
    notes: list[str]

    def __post_init__(self) -> None:
        if np.all(self.test_names == ""):
            raise InputError("No labelled prompt has a value in the --test-by column. Choose another column.")

    @cached_property
    def text_predictions(self) -> np.ndarray | None:
        return predict_from_text(self.texts, self.label_sets[0], self.folds, self.is_training)

    def cross_validate(self, vectors: np.ndarray, transform: FoldTransform | None = None) -> CrossValidation:
        return cross_validate(vectors, self.label_sets, self.folds, self.is_training, transform)

    def evaluate(self, validation: CrossValidation, prompt_rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """A record for each test set. `prompt_rows` identifies each point's prompt, which several tokens share."""
        for name, rows in pd.Series(self.test_names).groupby(self.test_names).indices.items():
            if name:
                prompt_count = len(np.unique(prompt_rows[self.rows[rows]]))
                yield {"test": name, **self.evaluate_rows(validation, rows), "prompts": prompt_count}

    def evaluate_rows(self, validation: CrossValidation, rows: np.ndarray) -> dict[str, Any]:
        labels, groups, predictions = self.label_sets[0, rows], self.groups[rows], validation.predictions[:, rows]
        accuracies = list(map(compute_balanced_accuracy, self.label_sets[:, rows], predictions, strict=True))
        is_correct = (predictions[0] == labels).astype(float)
        record = {
            "accuracy": accuracies[0],
            "auc": np.nan,
            "shuffled": np.mean(accuracies[1:]),
            "text_baseline": np.nan,
            "accuracy_se": _compute_balanced_mean_se(is_correct, labels, groups),
            "text_margin_se": np.nan,
        }
        if len(self.classes) == 2:
            record["auc"] = compute_auc(validation.margins[rows] * (2 * labels - 1), labels, self.folds[rows])
        if self.text_predictions is not None:
            margins = is_correct - (self.text_predictions[rows] == labels)
            record["text_baseline"] = compute_balanced_accuracy(labels, self.text_predictions[rows])
            record["text_margin_se"] = _compute_balanced_mean_se(margins, labels, groups)
        return record


def plan_task(
    labels: pd.Series,
    prompts: pd.DataFrame,
    groups: np.ndarray,
    is_training: np.ndarray,
    test_names: np.ndarray,
    rng: np.random.Generator,
    *,
    merge_neighbors: bool,
) -> ProbeTask:
    """`labels` is the named column to predict, with "" for none. No group is split between folds.

    With `merge_neighbors`, neither are training prompts whose texts are mutual nearest neighbors.
    """
    is_labeled = (labels != "").to_numpy()
    group_counts = pd.Series(groups)[is_training & is_labeled].groupby(labels).nunique()
    classes = sorted(group_counts.index[group_counts >= MIN_FOLDS])
    if len(group_counts) < 2:
        actual = format_choices(group_counts.index) or "none"
        raise InputError(
            f"A probe needs at least 2 classes, and the training prompts have {actual} "
            f"in column {labels.name!r}. Choose another --by, or select more prompts."
        )
    if len(classes) < 2:
        sizes = ", ".join(f"{name[:40]!r} has {count}" for name, count in group_counts.nlargest(3).items())
        raise InputError(
            f"A probe needs 2 classes with at least {MIN_FOLDS} independent training prompts each, and in column "
            f"{labels.name!r} {sizes}. Prompts that share a text or a --group-by value count as one. Add prompts."
        )
    class_indices, notes = pd.Index(classes).get_indexer(labels), []
    if not is_labeled.all():
        notes.append(f"Left out {(~is_labeled).sum():,} prompt(s) with no label in column {labels.name!r}.")
    if len(omitted := labels[is_labeled & (class_indices < 0)]):
        notes.append(
            f"Left out {len(omitted):,} prompt(s) of classes with fewer than {MIN_FOLDS} independent training prompts: "
            f"{format_choices(omitted.unique(), 5)}."
        )
    rows = np.flatnonzero(class_indices >= 0)
    class_indices, groups, is_training = class_indices[rows], groups[rows], is_training[rows]
    texts = get_full_texts(prompts.iloc[rows])
    if merge_neighbors:
        groups = merge_neighbor_groups(groups, texts, np.where(is_training, class_indices, -1))
        group_counts = pd.Series(groups[is_training]).groupby(class_indices[is_training]).nunique()

    fold_count = min(MAX_FOLDS, int(group_counts.nlargest(2).iloc[1]))
    folds = assign_task_folds(class_indices, groups, is_training, fold_count, rng)
    permutation_count = np.clip(_MAX_PERMUTED_CLASSES // len(classes), 1, MAX_PERMUTATIONS)
    label_sets = permute_labels(class_indices, is_training, permutation_count, rng)

    test_names = test_names[rows]
    class_counts = pd.Series(class_indices).groupby(test_names).nunique().drop("", errors="ignore")
    if len(incomplete := class_counts.index[class_counts < len(classes)]):
        notes.append(
            f"Test set(s) {format_choices(incomplete, 5)} lack some classes: accuracy averages over the others."
        )
    return ProbeTask(classes, rows, label_sets, groups, folds, is_training, test_names, texts.tolist(), notes)


def assign_task_folds(
    strata: np.ndarray, groups: np.ndarray, is_training: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """A test row that shares a group with training rows is scored by the probe that was fitted without them."""
    fold_of_group = np.full(groups.max() + 1, TEST_ONLY)
    fold_of_group[groups[is_training]] = assign_folds(strata[is_training], groups[is_training], fold_count, rng)
    return fold_of_group[groups]


def permute_labels(labels: np.ndarray, is_training: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `labels`, followed by `count` permutations within the training rows and within the others."""
    label_sets = np.tile(labels, (1 + count, 1))
    for subset in is_training, ~is_training:
        label_sets[1:, subset] = rng.permuted(label_sets[1:, subset], axis=1)
    return label_sets


def compute_auc(scores: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    """The fraction of (positive, negative) pairs in the right order, among pairs that one classifier scored.

    Scores from different folds differ in scale, so pooling them would bias the AUC.
    """
    folds, is_positive = folds - TEST_ONLY, labels == 1
    ranks = pd.Series(scores).groupby(folds).rank().to_numpy()
    positives = np.bincount(folds, is_positive)
    pair_count = positives @ np.bincount(folds, ~is_positive)
    return (ranks[is_positive].sum() - positives @ (positives + 1) / 2) / pair_count if pair_count else np.nan


def _compute_balanced_mean_se(values: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    """The standard error of the class-balanced mean of `values`, with `groups` as the independent samples."""
    sizes = np.bincount(labels)
    residuals = values - np.bincount(labels, values)[labels] / sizes[labels]
    return float(np.linalg.norm(np.bincount(groups, residuals / sizes[labels])) / np.count_nonzero(sizes))
