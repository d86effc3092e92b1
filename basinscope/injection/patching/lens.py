"""`inject lens`: pass stored vectors, centroids or directions through the model's final norm and output head."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.injection.metrics import TokenTexts, resolve_token_ids, to_text_list
from basinscope.injection.patching.lens_inputs import LensInput, select_centroids, select_directions, select_vectors
from basinscope.injection.session import InjectionContext, InjectionSession, ModelOptions, document_injection
from basinscope.model.edits import ReplaceEdit
from basinscope.model.requests import LogitMetric, Request
from basinscope.prompts.selection import RowCondition, parse_conditions
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

LENS = Method(
    "lens",
    title="Logit lens",
    description="The tokens that a vector predicts through the model's final norm and output head.",
    report_order=132,
    plot="patching:draw_lens",
    command="inject lens STORE",
)

_MAX_ROWS = 2_000_000
_VECTORS_PER_BATCH = 1_024


@document_injection
def inject_lens(
    store: StoreLike,
    *,
    layer: LayerChoice = "all",
    top: int = 5,
    target: TokenTexts = None,
    by: str | None = None,
    direction: DirectionSource | Sequence[DirectionSource] | None = None,
    reverse: bool = False,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Pass each stored vector, centroid or direction through the model's final norm and output head.

    Parameters
    ----------
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list.
    top
        The number of most probable tokens to list for each vector.
    target
        The text of one token, or a list of them. They are listed at any rank.
    by
        Read the centroid of each value of this column, such as `"cluster"`, instead of each prompt's vector.
    direction
        Read this direction's unit vector instead: a saved name, a file or an array, or a list of those.
    reverse
        Negate the direction, which lists the tokens that it suppresses.
    keep_outliers
        Include rows whose norm exceeds 10 times the median in the centroids.

    Returns
    -------
    Result
        One row per vector, layer and listed token, with the columns `id` (of the prompt, the value of `by` or the
        direction), `layer`, `rank` (from 1), `token`, `token_id` and `probability`, and `size` for centroids.

    Examples
    --------
    >>> basinscope.inject_lens("run.zarr", by="group", layer="8-11", top=3).rows
    """
    require_at_least("--top", top, 1)
    conditions, targets = parse_conditions(where), to_text_list(target)
    if direction is not None and (by is not None or conditions or tokens is not None or site is not None):
        raise InputError("--direction reads no stored vector, so it takes no --by, --where, --tokens or --site.")
    if reverse and direction is None:
        raise InputError("--reverse negates a direction. Pass --direction too.")
    session = InjectionSession(store, **model_options)
    if direction is not None:
        inputs = select_directions(session.store, direction, layer, reverse)
    elif (keys := session.store.resolve_activation_keys(layer, tokens, site))[0].site == "heads":
        raise InputError("The output head reads the residual stream's coordinates. Use --site resid, attn or mlp.")
    elif by is not None:
        inputs = select_centroids(session.store, keys, conditions, by, keep_outliers)
    else:
        inputs = select_vectors(session.store, keys, conditions)
    if (row_count := inputs.vector_count * (top + len(targets))) > _MAX_ROWS:
        raise InputError(
            f"{row_count:,} rows exceed the limit of {_MAX_ROWS:,}. Narrow --layer or --where, lower --top, or read "
            "centroids with --by."
        )

    def resolve_targets() -> list[int]:
        return resolve_token_ids(session.model, targets)

    def compute() -> Result:
        rows = _rank_tokens(session, inputs, top, target_ids := resolve_targets())
        summary = {"source": inputs.kind, "vectors": rows["id"].nunique(), "target_ids": target_ids}
        return Result(LENS.name, rows, summary | {"notes": list(dict.fromkeys(inputs.notes))})

    parameters: dict[str, Any] = {"by": None, "direction": [], "where": conditions, "top": top, "target": targets}
    parameters |= {"layer": inputs.layers, **inputs.parameters}
    context = InjectionContext(session.store.results, inputs.activation_keys, session, resolve_targets)
    return get_or_compute_result(LENS, context, parameters, compute)


def _rank_tokens(session: InjectionSession, inputs: LensInput, top: int, target_ids: list[int]) -> pd.DataFrame:
    from basinscope.model.token_ranking import create_ranking_metric, decode_tokens

    metric = create_ranking_metric(min(top, session.model.engine.adapter.vocabulary_size), target_ids)
    tables = []
    with track_progress("Reading", inputs.vector_count, session.show_progress) as progress_callback:
        for labels, vectors in inputs.read_blocks():
            values = _apply_output_head(session, vectors, metric, progress_callback)
            token_ids, ranks, probabilities = values.reshape(-1, 3).T
            table = labels.iloc[np.arange(len(labels)).repeat(values.shape[1])]
            columns = {"rank": ranks.astype(int), "token_id": token_ids.astype(int)}
            tables.append(table.assign(**columns, probability=probabilities.astype(float)))
    rows = pd.concat(tables, ignore_index=True).drop_duplicates(["id", "layer", "token_id"])
    rows = rows.iloc[np.lexsort([rows["rank"], pd.factorize(rows["layer"])[0], pd.factorize(rows["id"])[0]])]
    rows["token"] = rows["token_id"].map(decode_tokens(session.model, rows["token_id"].tolist()))
    columns_first = ["id", "layer", "rank", "token", "probability", "token_id"]
    return rows[columns_first + [name for name in rows if name not in columns_first]].reset_index(drop=True)


def _apply_output_head(
    session: InjectionSession, vectors: np.ndarray, metric: LogitMetric, progress_callback: Callable[[int], None]
) -> np.ndarray:
    """Each vector replaces the last block's output, so the engine computes only the final norm and the head for it."""
    model = session.model
    requests = (Request([0], [ReplaceEdit(model.block_count - 1, vector)], metric=metric) for vector in vectors)
    batches = batched(requests, _VECTORS_PER_BATCH, strict=False)
    return np.array([response.value for batch in batches for response in model.engine.run(batch, progress_callback)])
