"""The scores that color the map and shade a prompt's tokens: those of saved fits, and of `analyze score` results."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.scoring.inputs import resolve_scored_keys
from basinscope.analysis.scoring.score import SCORE
from basinscope.analysis.scoring.scorer import Scorer
from basinscope.core.errors import InputError
from basinscope.core.result import Result
from basinscope.report.explorer.encoding import encode_array
from basinscope.report.explorer.points import PagePoints
from basinscope.report.saved_results import find_label_results, get_activation_key
from basinscope.store.fits import Fit, read_fit
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

MAX_SCORES = 8
"""The limit on the saved fits, and separately on the results."""
MAX_SHADED_TOKENS = 200_000
"""The total of all results, which share it equally."""
_SATURATION_QUANTILE = 0.99


@dataclass
class ScoreSources:
    fits: list[Fit]
    """They are applied at each layer of the map."""
    results: list[Result]
    left_out: list[str]

    @classmethod
    def from_store(
        cls, store: StoreReader, results: Sequence[Result], omitted_columns: Collection[str]
    ) -> ScoreSources:
        """Excludes a fit that read one of `omitted_columns`, since its scores predict that column."""
        catalog, fits = store.catalog, []
        for item in catalog.list_items("direction"):
            with suppress(InputError):  # the item is outdated or corrupt
                if set(omitted_columns).isdisjoint(catalog.list_read_columns(item.origin.parameters)):
                    fits.append(read_fit(store, catalog.get_direction(item.name)))
        results = [result for result in results if result.method == SCORE.name and result.source is store]
        column_keys = {result.cache_key for result in find_label_results(store, results).values()}
        # Of the results for one fit and array, one with tokens takes precedence, and then the largest.
        distinct: dict[object, Result] = {}
        for result in sorted(results, key=lambda result: ("position" not in result.rows, -len(result.rows))):
            if result.cache_key not in column_keys:
                distinct.setdefault((str(result.parameters.get("using")), get_activation_key(result)), result)
        results = list(distinct.values())
        left_out = [
            f"The map has the scores of the first {MAX_SCORES} of {len(sources):,} {noun}."
            for noun, sources in (("directions", fits), ("results of analyze score", results))
            if len(sources) > MAX_SCORES
        ]
        return cls(fits[:MAX_SCORES], results[:MAX_SCORES], left_out)


def encode_fit_scores(
    points: PagePoints, fits: Sequence[Fit], map_key: ActivationKey, is_inlier: np.ndarray
) -> list[dict[str, Any]]:
    """Score the array of each fit at the layer of `map_key`. `is_inlier` is a mask over `points`."""
    store, scores = points.store, []
    for fit in fits:
        with suppress(InputError):  # the fit lacks this layer, or the store lacks the fit's array
            key = _resolve_fit_key(store, fit, map_key)
            if len(rows := points.prompt_rows[points.prompt_rows < store.get_readable_prompts(key)]):
                values = _align_scores(points, Scorer(store, fit, key).score_rows(rows))
                scores.append(_describe_scores(points, fit.name, key, np.where(is_inlier, values, np.nan)))
    return scores


def encode_result_scores(
    points: PagePoints, results: Sequence[Result], fit_scores: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Omits a result that adds nothing to `fit_scores`, which are those of `encode_fit_scores`."""
    token_limit = MAX_SHADED_TOKENS // max(1, sum("position" in result.rows for result in results))
    prompt_ids, scores = pd.Index(points.prompts["id"]), []
    for result in results:
        with suppress(IndexError, KeyError, TypeError, ValueError):  # a malformed result
            indices = prompt_ids.get_indexer(result.rows["id"])
            table = result.rows.assign(row=points.prompt_rows[indices])[indices >= 0].dropna(subset="score")
            if table.empty:
                continue
            name, key = str(result.parameters["using"]), get_activation_key(result)
            encoded = _describe_scores(points, name, key, _align_scores(points, table))
            if "position" in table:
                threshold = result.summary.get("threshold")
                encoded["shading"] = encode_shading(points, table, token_limit) | _compute_shading_scale(table["score"])
                encoded["threshold"] = None if threshold is None else float(threshold)
            elif not result.parameters.get("from_store") and any(
                other | {"values": encoded["values"]} == encoded for other in fit_scores
            ):
                continue
            scores.append(encoded)
    return scores


def _resolve_fit_key(store: StoreReader, fit: Fit, map_key: ActivationKey) -> ActivationKey:
    """The fit's own tokens and site. A map of tokens scores each token, and another store's direction any vector."""
    tokens = "all" if map_key.tokens == "all" else fit.settings.tokens or map_key.tokens
    try:
        return resolve_scored_keys(store, fit, map_key.layer, tokens, None)[0]
    except InputError:
        if fit.is_computed or fit.settings.kind != "direction":
            raise
        return resolve_scored_keys(store, fit, map_key.layer, map_key.tokens, map_key.site)[0]


def _align_scores(points: PagePoints, table: pd.DataFrame) -> np.ndarray:
    """Return a score for each point. If `table` has a row for each token, a prompt gets the highest of its own."""
    rows = points.table.index
    if points.are_tokens and "position" in table:
        index = pd.MultiIndex.from_arrays([rows, points.table.groupby(level=0).cumcount()])
        return table.set_index(["row", "position"])["score"].reindex(index).to_numpy(float)
    return table.groupby("row")["score"].max().reindex(rows).to_numpy(float)


def _describe_scores(points: PagePoints, name: str, key: ActivationKey, values: np.ndarray) -> dict[str, Any]:
    tokens = "highest token" if key.tokens == "all" and not points.are_tokens else key.tokens
    return {"name": name, "layer": str(key.layer), "tokens": tokens, "site": key.site, "values": encode_array(values)}


def _compute_shading_scale(scores: pd.Series) -> dict[str, float]:
    center = scores.median()
    return {"center": float(center), "spread": float((scores - center).abs().quantile(_SATURATION_QUANTILE)) or 1}


def encode_shading(points: PagePoints, table: pd.DataFrame, token_limit: int) -> dict[str, Any]:
    """Encode the tokens of the highest-scoring prompts, as disjoint character ranges in ascending order.

    `table` has the columns `row`, `position` and `score`.
    """
    prompts = table.groupby("row")["score"].agg(["max", "size"]).sort_values("max", ascending=False, kind="stable")
    is_shaded = prompts["size"].cumsum() <= token_limit
    table = table[table["row"].isin(prompts.index[is_shaded])].sort_values(["row", "position"])
    positions = table["position"].to_numpy(int)
    ranges = [
        bounds
        for row, indices in table.groupby("row").indices.items()
        for bounds in points.find_token_ranges(row, positions[indices].tolist())
    ]
    starts, ends = np.array(ranges, int).reshape(-1, 2).T
    # The tokens of one character's bytes have the same end.
    spans = table.assign(start=starts, end=ends).groupby(["row", "end"])
    scores = spans["score"].max()
    return {
        "prompts": encode_array(points.prompt_rows.searchsorted(scores.index.get_level_values("row"))),
        "starts": encode_array(spans["start"].min()),
        "ends": encode_array(scores.index.get_level_values("end")),
        "values": encode_array(scores),
        "promptCount": int(is_shaded.sum()),
        "isComplete": bool(is_shaded.all()),
    }
