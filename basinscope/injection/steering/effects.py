"""The summary of a sweep: the mean effect of each coefficient, and its cost on unrelated prompts."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from basinscope.injection.metrics import MetricSpec
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.injection.steering.trials import TrialRunner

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


def summarize_changes(changes: np.ndarray, coefficients: np.ndarray) -> pd.DataFrame:
    """Summarize `changes` of shape `[trials, prompts]`, where each row has the coefficient in `coefficients`.

    `low` and `high` bound Student's 95% interval for the mean, and are NaN for one prompt. `wrong_way` is the fraction
    of changes whose sign is opposite to the coefficient's, and is NaN if that is 0.
    """
    from scipy.special import stdtrit

    changes = np.where(coefficients[:, None], changes, 0)  # at 0, a measured change is rounding error
    prompt_count, means, margins = changes.shape[1], changes.mean(axis=1), np.full(len(changes), np.nan)
    if prompt_count > 1:
        margins = stdtrit(prompt_count - 1, 0.975) * changes.std(axis=1, ddof=1) / np.sqrt(prompt_count)
    wrong_way = np.where(coefficients, (changes * coefficients[:, None] < 0).mean(axis=1), np.nan)
    return pd.DataFrame({"mean_change": means, "low": means - margins, "high": means + margins, "wrong_way": wrong_way})


def measure_divergences(
    trials: TrialRunner, prompts: SteeringPrompts, vectors: Mapping[int, np.ndarray], coefficients: Sequence[float]
) -> np.ndarray:
    """Steer `prompts` as `trials` does. Return the mean KL(baseline ‖ steered) for each layer and coefficient."""
    kl_trials = TrialRunner(prompts, MetricSpec("kl", None, None), trials.relative, trials.at, trials.component)
    rows = kl_trials.add_coefficients(kl_trials.build_grid(vectors, alpha=coefficients))
    rows = kl_trials.measure_rows(rows, lambda row: [kl_trials.create_edit(row.layer, row.alpha * vectors[row.layer])])
    divergences = rows["value"].to_numpy().reshape(len(vectors), -1, len(coefficients)).mean(axis=1)
    return np.where(coefficients, divergences, 0).ravel()  # at 0, the measured value is rounding error
