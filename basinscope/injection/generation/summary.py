"""The measures of generated text by condition, and the coefficient that they suggest."""

from typing import Any

import numpy as np
import pandas as pd

from basinscope.injection.steering.effects import estimate_means

BASELINE_LABEL = "none"
MEASURES = ("match", "score", "fluency", "repetition")
# A condition is degraded if one of its means is worse than the baseline's by more than these.
_MAX_FLUENCY_LOSS = 1.0
_MAX_REPETITION_GAIN = 0.15
_MAX_EMPTY_GAIN = 0.15
_NORMAL_QUANTILE = 1.959964


def summarize_conditions(rows: pd.DataFrame, relative: bool) -> dict[str, Any]:
    """`rows` are indexed by prompt. Its samples are averaged first, since they are not independent of each other."""
    measures, alpha_column = [name for name in MEASURES if name in rows], "relative_alpha" if relative else "alpha"
    prompt_means = rows.groupby(["pushes", rows.index])[measures].mean()
    by_condition = rows.assign(empty=rows["fluency"].isna()).groupby("pushes", sort=False)
    table = by_condition[[alpha_column] if alpha_column in rows else []].first()
    if "relative_alpha" in table:  # the absolute coefficient differs between prompts, and an exported vector needs one
        table["alpha"] = by_condition["alpha"].mean()
    tables = {name: prompt_means[name].unstack().loc[table.index] for name in measures}
    for name, values in tables.items():
        estimates = _estimate_proportions(values) if name == "match" else estimate_means(values)
        table[[name, f"{name}_low", f"{name}_high"]] = estimates.clip(0, 1) if name == "repetition" else estimates
    empty_fractions, summary, notes = by_condition["empty"].mean(), dict[str, Any](), []
    if empty_fractions.any():
        table["empty"] = empty_fractions
        notes.append("An empty continuation has no score, fluency or repetition. empty is the fraction of those.")
    if BASELINE_LABEL in table.index:
        baseline = table.loc[BASELINE_LABEL]
        summary["min_fluency"] = baseline["fluency"] - _MAX_FLUENCY_LOSS
        table["degraded"] = (
            (table["fluency"] < summary["min_fluency"])
            | (table["repetition"] > baseline["repetition"] + _MAX_REPETITION_GAIN)
            | (empty_fractions > empty_fractions[BASELINE_LABEL] + _MAX_EMPTY_GAIN)
        )
        effects = {name: values for name, values in tables.items() if name in ("match", "score")}
        if alpha_column in table and (suggestion := _suggest_condition(table, alpha_column, effects)):
            summary |= suggestion
        elif alpha_column in table and rows.index.nunique() == 1:
            notes.append("Intervals are over prompts, so a suggested coefficient needs at least 2 prompts.")
        elif alpha_column in table:
            notes.append(
                f"No coefficient clearly changes {' or '.join(effects)} without degrading the text. Try other "
                "--alphas, another --layer or more prompts."
            )
    return {"each_condition": table.reset_index().to_dict("records"), **summary, "notes": notes}


def _estimate_proportions(values: pd.DataFrame) -> pd.DataFrame:
    """Like `estimate_means`, with Wilson's interval, which keeps its width when every prompt has the same outcome."""
    means, weight = values.mean(axis=1), _NORMAL_QUANTILE**2 / values.shape[1]
    centers = (means + weight / 2) / (1 + weight)
    margins = np.sqrt(weight * means * (1 - means) + weight**2 / 4) / (1 + weight)
    return pd.DataFrame({"mean": means, "low": centers - margins, "high": centers + margins}).round(12)


def _suggest_condition(table: pd.DataFrame, alpha_column: str, effects: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Find the largest change that is not degraded and whose paired interval excludes 0, in the first effect with one.

    Each of `effects` is `[conditions, prompts]`. Of equal changes, the smallest coefficient wins.
    """
    sizes = table[alpha_column].abs()
    for name, values in effects.items():
        changes = estimate_means(values - values.loc[BASELINE_LABEL])
        if (is_candidate := (sizes > 0) & ~table["degraded"] & (changes["low"] * changes["high"] > 0)).any():
            label = changes["mean"].abs()[sizes[is_candidate].sort_values(kind="stable").index].idxmax()
            return {"suggested": label, "suggested_alpha": table["alpha"][label], "suggested_by": name}
    return {}
