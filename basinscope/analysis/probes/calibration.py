"""`analyze probe --calibrate`: a split-conformal threshold for a stated false-positive rate."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.scoring.scorer import Scorer, select_highest_tokens
from basinscope.core.errors import InputError
from basinscope.prompts.columns import read_labels
from basinscope.prompts.selection import select_rows
from basinscope.store.fits import Fit, add_layer
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

DEFAULT_FPR = 0.01


def compute_threshold(negative_scores: np.ndarray, fpr: float) -> float:
    """A new negative's score exceeds it with a probability of at most `fpr`, if it is exchangeable with these."""
    rank = math.ceil((len(negative_scores) + 1) * (1 - Fraction(str(fpr))))
    return float(np.sort(negative_scores)[rank - 1])


def select_calibration_labels(prompts: pd.DataFrame, parameters: dict[str, Any]) -> pd.Series:
    """The labels of the selected prompts that meet `calibrate` and have one, indexed by row."""
    rows = np.intersect1d(select_rows(prompts, parameters["where"]), select_rows(prompts, parameters["calibrate"]))
    return read_labels(prompts[parameters["by"]].iloc[rows]).dropna()


def require_negatives(labels: pd.Series, toward: str | None, fpr: float) -> None:
    if toward is None:
        raise InputError("--calibrate with more than 2 classes needs the class to flag. Pass --toward.")
    if (count := (labels != toward).sum()) < (required_count := math.ceil(1 / Fraction(str(fpr))) - 1):
        raise InputError(
            f"--fpr {fpr:g} needs at least {required_count:,} calibration prompts of a class other than {toward!r}, "
            f"and the selected prompts have {count:,}. Add prompts to --calibrate, or raise --fpr."
        )


def calibrate_fit(store: StoreReader, fit: Fit, labels: pd.Series, fpr: float) -> dict[str, Any]:
    """Add each layer's thresholds to `fit`, and return the summary entries of its default layer."""
    settings, rows = fit.settings, labels.index.to_numpy()
    assert settings.tokens is not None
    require_negatives(labels, settings.toward, fpr)
    is_positive, settings.fpr = (labels == settings.toward).to_numpy(), fpr
    summary = {"fpr": fpr, "calibration_negatives": int((~is_positive).sum())}
    choices = {"": settings.tokens, "max_": "all"} if settings.tokens != "all" else {"max_": "all"}
    for layer in fit.layers:
        for prefix, tokens in choices.items():
            if (key := ActivationKey(tokens, layer, settings.site)) not in store.manifest.activation_keys:
                continue
            table = Scorer(store, fit, key).score_rows(rows)
            # A prompt with no token to score is never flagged.
            scores = (select_highest_tokens(table, rows) if prefix else table)["score"].fillna(-np.inf).to_numpy()
            threshold = compute_threshold(scores[~is_positive], fpr)
            fit.estimator |= add_layer({f"{prefix}threshold": np.array([threshold])}, layer)
            if layer == settings.layer:
                summary[f"{prefix}threshold"] = threshold
                if is_positive.any():
                    summary[f"{prefix}calibration_recall"] = float((scores[is_positive] > threshold).mean())
    return summary
