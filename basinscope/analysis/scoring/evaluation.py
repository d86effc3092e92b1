"""Compares scores with the labels that the scored store has."""

from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.probes.regression import compute_r2
from basinscope.analysis.probes.task import compute_auc
from basinscope.store.fits import FitSettings

_LENGTH_BIN_COUNT = 4


def evaluate_scores(table: pd.DataFrame, settings: FitSettings, lengths: pd.Series) -> dict[str, Any]:
    """Return summary entries. `table` has a row per prompt, with `actual`. The name of `lengths` is their unit."""
    table = table.assign(length=lengths.to_numpy()).dropna(subset=["actual", "score"])
    actual = table["actual"]
    if table.empty or settings.kind == "direction":
        return {}
    if settings.kind == "regression":
        return {
            "r2": compute_r2(actual.to_numpy(), table["score"].to_numpy()),
            "mae": (actual - table["score"]).abs().mean(),
        }
    if settings.kind == "clusters":
        return {"ari": compute_adjusted_rand_index(table["label"].to_numpy(int), pd.factorize(actual)[0])}
    if not (is_known := actual.isin(settings.classes)).any():
        return {}
    accuracy = (table["label"] == actual)[is_known].groupby(actual).mean().mean()
    summary = {} if "position" in table else {"accuracy": accuracy}  # one token's class is not the prompt's
    if settings.toward is None:
        return summary
    is_positive = (actual == settings.toward).to_numpy()
    outcomes = pd.DataFrame(
        {"is_positive": is_positive, "is_flagged": table.get("flagged", table["score"] > 0), "length": table["length"]}
    )
    edges = np.unique(np.quantile(outcomes["length"], np.arange(1, _LENGTH_BIN_COUNT) / _LENGTH_BIN_COUNT))
    by_length = [
        {lengths.name: f"{part['length'].min()}-{part['length'].max()}", **_count_outcomes(part)}
        for _, part in outcomes.groupby(np.searchsorted(edges, outcomes["length"]))
    ]
    auc = compute_auc(table["score"].to_numpy(), is_positive, np.zeros(len(table), int))
    return {**summary, "auc": auc, **_count_outcomes(outcomes), "by_length": by_length}


def _count_outcomes(outcomes: pd.DataFrame) -> dict[str, Any]:
    positives, negatives = (outcomes["is_flagged"][outcomes["is_positive"] == value] for value in (True, False))
    return {
        "positives": len(positives),
        "recall": positives.mean(),
        "negatives": len(negatives),
        "false_positives": negatives.sum(),
        "false_positive_rate": negatives.mean(),
    }
