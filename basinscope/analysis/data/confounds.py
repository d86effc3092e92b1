"""How well a prompt's last token and its length predict its cluster."""

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.sources import read_last_tokens

_SUMMARY_KEYS = ("explained_by_last_token", "explained_by_length", "explained_by_both")
_LENGTH_BIN_COUNT = 20
_MAX_SAMPLE_SIZE = 5_000


def measure_confounds(dataset: Dataset, labels: np.ndarray) -> dict[str, float | None]:
    """Return Goodman and Kruskal's lambda for the last token, the length, and both.

    `explained_by_form` is the maximum of the three. The joint predictor has few prompts per cell, so it can score
    below either single predictor.
    """
    members, last_tokens = np.flatnonzero(labels != NOISE), None
    if dataset.store is not None and labels.max() > 0:
        members = members[:: -(-len(members) // _MAX_SAMPLE_SIZE)]
        last_tokens = read_last_tokens(
            dataset.store, dataset.activation_key, dataset.rows[members], dataset.ids[members]
        )
    if last_tokens is None:
        return dict.fromkeys((*_SUMMARY_KEYS, "explained_by_form"))
    token, positions = pd.factorize(last_tokens[0])[0], last_tokens[1]
    length = np.searchsorted(np.quantile(positions, np.linspace(0, 1, _LENGTH_BIN_COUNT + 1)), positions)
    predictor_sets = [token], [length], [token * (_LENGTH_BIN_COUNT + 1) + length, token, length]
    scores = [_compute_lambda(labels[members], predictors) for predictors in predictor_sets]
    return dict(zip(_SUMMARY_KEYS, scores, strict=True), explained_by_form=max(scores))


def _compute_lambda(labels: np.ndarray, predictors: list[np.ndarray]) -> float:
    """Predict each label by a leave-one-out vote among equal values of the first predictor. Later ones break ties.

    Without leaving the point out, a token that occurs once would predict its label perfectly.
    """
    sizes = np.bincount(labels)
    candidates = np.ones((len(labels), len(sizes)), dtype=bool)
    for predictor in predictors:
        keys = pd.factorize(predictor)[0]
        counts = np.zeros((keys.max() + 1, len(sizes)), dtype=np.int32)
        np.add.at(counts, (keys, labels), 1)
        votes = counts[keys]
        votes[np.arange(len(labels)), labels] -= 1
        votes[~candidates] = -1
        candidates = votes == votes.max(axis=1, keepdims=True)
    correct_count = ((candidates * sizes).argmax(axis=1) == labels).sum()
    return max(0.0, float(correct_count - sizes.max()) / max(1, len(labels) - int(sizes.max())))
