"""The summary of an intervention over prompts: its mean effect, its accuracy and its cost on unrelated prompts."""

import numpy as np
import pandas as pd

UNRELATED_PROMPTS = (
    "Water boils at about",
    "def read_file(path):\n    with",
    "The treaty was signed in",
    "Can you explain how tides work?",
    "Preheat the oven, then add",
    "Shares fell sharply on Monday",
    "Write a short poem about snow.",
    "She looked up and said,",
)
"""The default prompts of the KL divergence. They are model-written, and short, since each runs at every coefficient."""


def estimate_means(values: pd.DataFrame) -> pd.DataFrame:
    """Return each row's `mean`, and Student's 95% interval from `low` to `high`, which is NaN for one value.

    `values` has a column for each prompt. Missing values are skipped.
    """
    from scipy.special import stdtrit

    means, margins = values.mean(axis=1), stdtrit(values.count(axis=1) - 1, 0.975) * values.sem(axis=1)
    return pd.DataFrame({"mean": means, "low": means - margins, "high": means + margins})


def summarize_changes(changes: np.ndarray, coefficients: np.ndarray) -> pd.DataFrame:
    """Summarize `changes` of shape `[conditions, prompts]`. `coefficients` has NaN for an ablation.

    `wrong_way` is the fraction of changes whose sign is opposite to the coefficient's, and is NaN if that has none.
    """
    changes = np.where(coefficients[:, None], changes, 0)  # at 0, a measured change is rounding error
    wrong_way = np.where(np.abs(coefficients) > 0, (changes * coefficients[:, None] < 0).mean(axis=1), np.nan)
    return estimate_means(pd.DataFrame(changes)).rename(columns={"mean": "mean_change"}).assign(wrong_way=wrong_way)


def summarize_accuracy(correct: np.ndarray, baseline_correct: np.ndarray, coefficients: np.ndarray) -> pd.DataFrame:
    """`correct` has the shape `[conditions, prompts]`. `flip_rate` counts changes in either direction."""
    correct = np.where(coefficients[:, None], correct, baseline_correct)  # at 0, only rounding can flip a tie
    return pd.DataFrame({"accuracy": correct.mean(axis=1), "flip_rate": (correct != baseline_correct).mean(axis=1)})
