"""Turns the measured patches of all pairs into the rows and the summary of `inject patch`."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.injection.patching.alignment import JointAlignment, RoleAlignment
from basinscope.injection.patching.grid import PairMeasurement, PatchGrid

_LARGEST_EFFECT_COUNT = 10
_SMALL_GAP_FRACTION = 0.1
_EXCLUSION_REASONS = {
    "same_metric": "whose source and target have the same metric",
    "not_aligned": "in which --position is the first token of only one prompt",
}


def summarize_measurements(
    grid: PatchGrid, measurements: Sequence[PairMeasurement], is_aligned_at_ends: bool
) -> tuple[pd.DataFrame, dict[str, Any]]:
    patched = [measurement for measurement in measurements if measurement.values is not None]
    if not patched:
        first = next(measurement for measurement in measurements if measurement.status == "same_metric")
        pair_text = f"Source {first.pair.source.id!r} and target {first.pair.target.id!r}"
        raise InputError(
            f"{pair_text} have the same {grid.metric_name} up to rounding ({first.source_value:.6g} and "
            f"{first.target_value:.6g}){', as do all other pairs' if len(measurements) > 1 else ''}, so recovery is "
            "undefined. Choose prompts, or a --target and --against, on which they differ."
        )
    rows = _build_rows(grid, patched)
    # One pair with a small difference can dominate the plain mean of several.
    ranked_by = "pooled_recovery" if len(patched) > 1 else "recovery"
    effects, is_by_role = rows[ranked_by].abs(), isinstance(grid.alignment, RoleAlignment)
    largest = (
        rows.loc[effects.groupby(rows["position"], sort=False).idxmax()]
        if is_by_role and grid.site != "heads"
        else rows.loc[effects.nlargest(_LARGEST_EFFECT_COUNT).index]
    )
    summary = {
        "site": grid.site,
        "metric": grid.metric_name,
        "pairs": len(patched),
        "source_value": np.mean([measurement.source_value for measurement in patched]),
        "target_value": np.mean([measurement.target_value for measurement in patched]),
        "aligned_at_ends": is_aligned_at_ends,
        "aligned_by_role": is_by_role,
        "stored_states": sum(measurement.stored_state_count for measurement in patched),
        "ranked_by": ranked_by,
        "largest_effects": largest.to_dict("records"),
        "each_pair": list(map(_describe_pair, measurements)),
        "notes": _collect_notes(measurements, patched, is_aligned_at_ends),
    }
    return rows, summary


def _build_rows(grid: PatchGrid, patched: Sequence[PairMeasurement]) -> pd.DataFrame:
    levels = [grid.layers, grid.alignment.labels, range(grid.head_count)]
    rows = pd.MultiIndex.from_product(levels, names=["layer", "position", "head"]).to_frame(index=False)
    values = np.array([np.ravel(measurement.values) for measurement in patched if measurement.values is not None])
    is_measured = ~np.isnan(values).all(axis=0)
    rows, values = rows[is_measured].reset_index(drop=True), values[:, is_measured]
    if grid.site != "heads":
        rows = rows.drop(columns="head")
    if not isinstance(grid.alignment, JointAlignment):
        for column, texts in _get_common_tokens(grid, patched).items():
            rows[column] = rows["position"].map(texts)

    target_values = np.array([[measurement.target_value] for measurement in patched])
    gaps = np.array([[measurement.source_value] for measurement in patched]) - target_values
    recoveries = pd.DataFrame((values - target_values) / gaps + 0.0)  # adding 0.0 turns -0.0 into 0.0
    rows = rows.assign(value=np.nanmean(values, axis=0), recovery=recoveries.mean())
    if len(patched) == 1:
        return rows
    weights = recoveries.notna() * np.abs(gaps)
    pooled = (recoveries * weights).sum() / weights.sum()
    return rows.assign(recovery_se=recoveries.sem(), pooled_recovery=pooled, pairs=recoveries.count())


def _get_common_tokens(grid: PatchGrid, patched: Sequence[PairMeasurement]) -> dict[str, dict[int | str, str]]:
    """For the targets and for the sources, the text at each label. It is empty where there are several."""
    from basinscope.model.token_ranking import decode_tokens

    columns: dict[str, dict[int | str, str]] = {"token": {}, "source_token": {}}
    for index, label in enumerate(grid.alignment.labels):
        matches = [(item.pair, match) for item in patched for patch in item.patches_by_label[index] for match in patch]
        target_ids = {pair.target.token_ids[match.target] for pair, match in matches}
        source_ids = {pair.source.token_ids[match.source] for pair, match in matches}
        for texts, ids in zip(columns.values(), (target_ids, source_ids), strict=True):
            texts[label] = decode_tokens(grid.session.model, ids)[ids.pop()] if len(ids) == 1 else ""
    return columns


def _describe_pair(measurement: PairMeasurement) -> dict[str, Any]:
    pair = measurement.pair
    return {
        "source": pair.source.id,
        "target": pair.target.id,
        "target_tokens": pair.answers["target"],
        "against_tokens": pair.answers["against"],
        "source_value": measurement.source_value,
        "target_value": measurement.target_value,
        "source_length": len(pair.source.token_ids),
        "target_length": len(pair.target.token_ids),
        "status": measurement.status,
    }


def _collect_notes(
    measurements: Sequence[PairMeasurement], patched: Sequence[PairMeasurement], is_aligned: bool
) -> list[str]:
    def format_pairs(selected: Sequence[PairMeasurement]) -> str:
        return format_choices((f"{item.pair.source.id} {item.pair.target.id}" for item in selected), 3)

    notes = []
    if is_aligned:
        notes.append(
            f"The prompts have different lengths, so they are aligned at their ends. Positions count from 0 in the "
            f"{'longest ' if len(measurements) > 1 else ''}target, and those up to the shorter prompt's first token "
            "are not patched. --position span:COLUMN aligns them at a span."
        )
    for status, reason in _EXCLUSION_REASONS.items():
        if skipped := [measurement for measurement in measurements if measurement.status == status]:
            notes.append(f"Excluded {len(skipped):,} pair(s) {reason}: {format_pairs(skipped)}.")
    gaps = np.abs([measurement.source_value - measurement.target_value for measurement in patched])
    if small_gaps := list(compress(patched, gaps < _SMALL_GAP_FRACTION * np.median(gaps))):
        notes.append(
            f"In {len(small_gaps):,} pair(s), source and target differ by under {_SMALL_GAP_FRACTION:.0%} of the "
            f"median difference, which can dominate recovery but not pooled_recovery: {format_pairs(small_gaps)}."
        )
    return notes
