"""Reads the top tokens of saved `inject lens` results."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from basinscope.core.layers import get_layer_depth
from basinscope.core.result import Result
from basinscope.store.schema.manifest import ActivationKey

_TOKEN_COUNT = 3


def find_group_lens(results: Sequence[Result], column: str) -> dict[str, Any] | None:
    """Return the top tokens of each value of `column`, at the deepest layer of its lens, preferably Jacobian."""
    candidates = [result for result in _list_lens_results(results, column) if not result.parameters.get("where")]
    if not candidates:
        return None
    result = max(candidates, key=lambda result: ("effect" in result.rows, result.parameters.get("tokens") == "last"))
    layer = max(result.rows["layer"].unique().tolist(), key=get_layer_depth)
    return {"layer": str(layer), "tokens": list(_collect_top_tokens(result.rows, layer).items())}


def find_point_lens(results: Sequence[Result], key: ActivationKey, ids: pd.Index) -> list[tuple[int, list[str]]]:
    """Return the index in `ids` and the top tokens of each point whose vector at `key` has a saved lens."""
    tokens: dict[str, list[str]] = {}
    for result in _list_lens_results(results, None):
        # The result of a direction or a feature has no `tokens`.
        if (result.parameters.get("tokens"), "resid") == (key.tokens, key.site):
            tokens |= _collect_top_tokens(result.rows, key.layer)
    indices = ids.get_indexer(list(tokens)).tolist()
    return [(index, top_tokens) for index, top_tokens in zip(indices, tokens.values(), strict=True) if index >= 0]


def _list_lens_results(results: Sequence[Result], by: str | None) -> Iterable[Result]:
    return (
        result
        for result in results
        if result.method == "lens"
        and result.parameters.get("by") == by
        and result.parameters.get("site") in (None, "resid")
        and {"id", "layer", "rank", "token"} <= set(result.rows)
    )


def _collect_top_tokens(rows: pd.DataFrame, layer: object) -> dict[str, list[str]]:
    rows = rows[(rows["layer"] == layer) & (rows["rank"] <= _TOKEN_COUNT)]
    return rows.groupby("id", sort=False)["token"].agg(list).to_dict()
