"""Turns the measured patches of all pairs into the rows and the summary of `inject patch`."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.injection.patching.grid import PairMeasurement, PatchGrid

_LARGEST_EFFECT_COUNT = 10
_SMALL_GAP_FRACTION = 0.1


def summarize_measurements(
    grid: PatchGrid, measurements: Sequence[PairMeasurement], position_choice: str, target_length: int
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """`target_length` is that of the longest target, in which positions count from 0."""
    patched = [measurement for measurement in measurements if measurement.values is not None]
    first = measurements[0]
    if not patched:
        pair_text = f"Source {first.pair.source_id!r} and target {first.pair.target_id!r}"
        raise InputError(
            f"{pair_text} have the same {first.pair.metric.name} up to rounding ({first.source_value:.6g} and "
            f"{first.target_value:.6g}){', as do all other pairs' if len(measurements) > 1 else ''}, so recovery is "
            "undefined. Choose prompts, or a --target and --against, on which they differ."
        )
    rows = _build_rows(grid, patched, position_choice, target_length)
    # One pair with a small difference can dominate the plain mean of several.
    ranked_by = "pooled_recovery" if len(patched) > 1 else "recovery"
    largest = rows.iloc[np.argsort(-rows[ranked_by].abs().to_numpy(), kind="stable")[:_LARGEST_EFFECT_COUNT]]
    is_aligned = any(
        len(m.pair.source_tokens) != target_length or len(m.pair.target_tokens) != target_length for m in patched
    )
    summary = {
        "site": grid.site,
        "metric": first.pair.metric.name,
        "pairs": len(patched),
        "source_value": np.mean([measurement.source_value for measurement in patched]),
        "target_value": np.mean([measurement.target_value for measurement in patched]),
        "aligned_at_ends": is_aligned,
        "stored_states": sum(measurement.stored_state_count for measurement in patched),
        "ranked_by": ranked_by,
        "largest_effects": largest.to_dict("records"),
        "each_pair": list(map(_describe_pair, measurements)),
        "notes": _collect_notes(measurements, patched, is_aligned),
    }
    return rows, summary


def _build_rows(
    grid: PatchGrid, patched: Sequence[PairMeasurement], position_choice: str, target_length: int
) -> pd.DataFrame:
    levels = [grid.layers, [0] if grid.joint else grid.offsets, range(grid.shape[2])]
    rows = pd.MultiIndex.from_product(levels, names=["layer", "position", "head"]).to_frame(index=False)
    values = np.array([np.ravel(measurement.values) for measurement in patched if measurement.values is not None])
    is_measured = ~np.isnan(values).all(axis=0)
    rows, values = rows[is_measured].reset_index(drop=True), values[:, is_measured]
    if grid.site != "heads":
        rows = rows.drop(columns="head")
    if grid.joint:
        rows["position"] = position_choice
    else:
        for column, texts in _get_common_tokens(grid, patched).items():
            rows[column] = rows["position"].map(texts)
        rows["position"] += target_length

    target_values = np.array([[measurement.target_value] for measurement in patched])
    gaps = np.array([[measurement.source_value] for measurement in patched]) - target_values
    recoveries = pd.DataFrame((values - target_values) / gaps + 0.0)  # adding 0.0 turns -0.0 into 0.0
    rows = rows.assign(value=np.nanmean(values, axis=0), recovery=recoveries.mean())
    if len(patched) == 1:
        return rows
    weights = recoveries.notna() * np.abs(gaps)
    pooled = (recoveries * weights).sum() / weights.sum()
    return rows.assign(recovery_se=recoveries.sem(), pooled_recovery=pooled, pairs=recoveries.count())


def _get_common_tokens(grid: PatchGrid, patched: Sequence[PairMeasurement]) -> dict[str, dict[int, str]]:
    """For the targets and for the sources, the text at each offset. It is empty where the pairs differ."""
    from basinscope.model.token_ranking import decode_tokens

    columns: dict[str, dict[int, str]] = {"token": {}, "source_token": {}}
    for offset in grid.offsets:
        pairs = [measurement.pair for measurement in patched if -offset <= measurement.pair.aligned_length]
        target_ids, source_ids = {p.target_tokens[offset] for p in pairs}, {p.source_tokens[offset] for p in pairs}
        for texts, ids in zip(columns.values(), (target_ids, source_ids), strict=True):
            texts[offset] = decode_tokens(grid.session.model, ids)[ids.pop()] if len(ids) == 1 else ""
    return columns


def _describe_pair(measurement: PairMeasurement) -> dict[str, Any]:
    pair = measurement.pair
    return {
        "source": pair.source_id,
        "target": pair.target_id,
        "target_tokens": pair.metric.parameters["target"],
        "against_tokens": pair.metric.parameters["against"],
        "source_value": measurement.source_value,
        "target_value": measurement.target_value,
        "source_length": len(pair.source_tokens),
        "target_length": len(pair.target_tokens),
        "status": "same_metric" if measurement.values is None else "patched",
    }


def _collect_notes(
    measurements: Sequence[PairMeasurement], patched: Sequence[PairMeasurement], is_aligned: bool
) -> list[str]:
    def format_pairs(selected: Sequence[PairMeasurement]) -> str:
        return format_choices((f"{item.pair.source_id} {item.pair.target_id}" for item in selected), 3)

    notes = []
    if is_aligned:
        notes.append(
            f"The prompts have different lengths, so they are aligned at their ends. Positions count from 0 in the "
            f"{'longest ' if len(measurements) > 1 else ''}target, and those up to the shorter prompt's first token "
            "are not patched."
        )
    if skipped := [measurement for measurement in measurements if measurement.values is None]:
        notes.append(
            f"Excluded {len(skipped):,} pair(s) whose source and target have the same metric: {format_pairs(skipped)}."
        )
    gaps = np.abs([measurement.source_value - measurement.target_value for measurement in patched])
    if small_gaps := list(compress(patched, gaps < _SMALL_GAP_FRACTION * np.median(gaps))):
        notes.append(
            f"In {len(small_gaps):,} pair(s), source and target differ by under {_SMALL_GAP_FRACTION:.0%} of the "
            f"median difference, which can dominate recovery but not pooled_recovery: {format_pairs(small_gaps)}."
        )
    return notes
