"""`inject lens`: list the tokens that stored vectors, centroids, directions or SAE features stand for."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Unpack, get_args

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, require_at_least
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.core.types import LensMethod
from basinscope.injection.lens.curve import compute_lens_curve
from basinscope.injection.lens.head_session import HeadContext, HeadSession
from basinscope.injection.lens.inputs import (
    LOGIT_BATCH_SIZE,
    LensInput,
    VectorBlock,
    select_centroids,
    select_directions,
    select_features,
    select_vectors,
)
from basinscope.injection.lens.jacobian import JacobianLens
from basinscope.injection.metrics import TokenTexts, resolve_token_ids, to_text_list
from basinscope.injection.session import InjectionContext, InjectionSession, ModelOptions, document_injection
from basinscope.injection.session_sae import SessionSae
from basinscope.prompts.selection import RowCondition, parse_conditions
from basinscope.store.directions import DirectionSource
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result

LENS = Method(
    "lens",
    version=2,
    title="Lens",
    description="The tokens that a vector promotes: through the later blocks with the Jacobian lens, or through the "
    "final norm and output head alone with the logit lens.",
    report_order=132,
    plot="lens:draw_lens",
    command="inject lens STORE",
)

_MAX_ROWS = 2_000_000
_VECTORS_PER_BATCH = {"logit": LOGIT_BATCH_SIZE, "jacobian": 32}
_VALUE_COLUMNS = {"logit": "probability", "jacobian": "effect"}


@document_injection
def inject_lens(
    store: StoreLike,
    *,
    layer: LayerChoice = "all",
    top: int | None = None,
    target: TokenTexts = None,
    target_column: str | None = None,
    against_column: str | None = None,
    answer_prefix: str | None = None,
    method: LensMethod | None = None,
    by: str | None = None,
    direction: DirectionSource | Sequence[DirectionSource] | None = None,
    sae: str | os.PathLike[str] | None = None,
    features: int | Sequence[int] | None = None,
    reverse: bool = False,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
    allow_other_model: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """List the tokens that each stored vector, centroid, direction or SAE feature promotes.

    Parameters
    ----------
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list.
    top
        The number of tokens to list for each vector. None selects 5, or 10 with `sae`.
    target
        The text of one token, or a list of them. They are listed at any rank.
    target_column
        Instead of listing tokens, follow the first token of each prompt's answer in this column through the layers.
    against_column
        The column of the answer that it is compared with.
    answer_prefix
        The text before each answer. None selects a space where the last layer finds it likelier.
    method
        `"logit"` applies the final norm and the output head. `"jacobian"` adds the vector to neutral texts and runs
        the later blocks; it subtracts the overall mean from a stored vector or a centroid first. None selects
        `"jacobian"` with `direction` or `sae`, and otherwise `"logit"`.
    by
        Read the centroid of each value of this column, such as `"cluster"`, instead of each prompt's vector.
    direction
        Read this direction's unit vector instead: a saved name, a file or an array, or a list of those.
    sae
        Read decoder vectors of this SAE instead: a directory, or a sae-lens `release:id`.
    features
        The indices of those features. None selects those that the report shows after `sae_atlas`.
    reverse
        Negate the direction or the feature, which lists the tokens that it suppresses.
    keep_outliers
        Include rows whose norm exceeds 10 times the median in the centroids.

    Returns
    -------
    Result
        One row per vector, layer and listed token, with the columns `id` (of the prompt, the value of `by`, the
        direction or the feature), `layer`, `rank` (from 1), `token` and `token_id`; `probability` for the logit lens,
        or `effect` (the logit's change for each unit of the vector's norm) for the Jacobian lens; and `size` for
        centroids or `feature` for features. With `target_column`, one row per prompt and layer, with the columns `id`,
        `layer`, `target`, `log_probability` and `correct`, and with `against_column` also `against` and `logit_diff`.
        The summary's "each_layer" then has the mean, its 95% interval and the accuracy.

    Examples
    --------
    >>> basinscope.inject_lens("run.zarr", by="group", layer="8-11", top=3).rows
    """
    require_at_least("--top", top := (5 if sae is None else 10) if top is None else top, 1)
    conditions, targets = parse_conditions(where), to_text_list(target)
    feature_indices = list(dict.fromkeys(map(int, np.ravel([] if features is None else features))))
    reads_store = direction is None and sae is None
    if (method := method or ("logit" if reads_store else "jacobian")) not in get_args(LensMethod):
        raise InputError(f"Unknown --method {method!r}. Use jacobian or logit.")
    if direction is not None and sae is not None:
        raise InputError("Pass one of --direction and --sae.")
    if not reads_store and (by is not None or conditions or tokens is not None or site is not None):
        option = "--direction" if sae is None else "--sae"
        raise InputError(f"{option} reads no stored vector, so it takes no --by, --where, --tokens or --site.")
    if reverse and reads_store:
        raise InputError("--reverse negates a direction or a feature. Pass --direction or --sae too.")
    if feature_indices and sae is None:
        raise InputError("--feature is an index into an SAE. Pass --sae too.")
    is_jacobian = method == "jacobian"
    if target_column is None and (against_column is not None or answer_prefix is not None):
        raise InputError("--against-column and --answer-prefix need --target-column.")
    if target_column is not None and (is_jacobian or not reads_store or by is not None or targets):
        raise InputError(
            "--target-column applies the logit lens to each prompt, so it takes no --by, --direction, --sae, --target "
            "or --method jacobian."
        )
    session = (InjectionSession if is_jacobian else HeadSession)(store, **model_options)
    if direction is not None:
        inputs = select_directions(session.store, direction, layer, reverse)
    elif sae is not None:
        inputs = select_features(SessionSae(session, sae, allow_other_model), feature_indices, layer, reverse)
    else:
        keys = session.store.resolve_activation_keys(layer, tokens, site)
        if by is None:
            inputs = select_vectors(session.store, keys, conditions, center=is_jacobian)
        else:
            inputs = select_centroids(session.store, keys, conditions, by, keep_outliers, center=is_jacobian)
    if "heads" in inputs.sites and not is_jacobian:
        raise InputError(
            "The output head reads the residual stream's coordinates. Use --site resid, attn or mlp, or --method "
            "jacobian."
        )
    if target_column is not None:
        columns = [target_column] if against_column is None else [target_column, against_column]
        return compute_lens_curve(session, inputs, conditions, columns, answer_prefix)
    if (row_count := inputs.vector_count * (top + len(targets))) > _MAX_ROWS:
        raise InputError(
            f"{row_count:,} rows exceed the limit of {_MAX_ROWS:,}. Narrow --layer or --where, lower --top, or read "
            "centroids with --by."
        )

    def resolve_targets() -> list[int]:
        return resolve_token_ids(session.model, targets)

    def compute() -> Result:
        rows = _rank_tokens(session, inputs, method, top, target_ids := resolve_targets())
        summary = {"method": method, "source": inputs.kind, "vectors": rows["id"].nunique(), "target_ids": target_ids}
        return Result(LENS.name, rows, summary | {"notes": list(dict.fromkeys(inputs.notes))})

    parameters: dict[str, Any] = {"by": None, "direction": [], "where": conditions, "top": top, "target": targets}
    parameters |= {"layer": inputs.layers, "method": method, **inputs.parameters}
    context_class = InjectionContext if is_jacobian else HeadContext
    context = context_class(session.store.results, inputs.activation_keys, session, resolve_targets)
    return get_or_compute_result(LENS, context, parameters, compute, depends_on=sorted(inputs.sites))


def _rank_tokens(
    session: InjectionSession, inputs: LensInput, method: LensMethod, top: int, target_ids: list[int]
) -> pd.DataFrame:
    from basinscope.model.token_ranking import decode_tokens

    rank_block = _create_ranker(session, inputs, method, top, target_ids)
    tables, zero_count, batch_size = [], 0, _VECTORS_PER_BATCH[method]
    with track_progress("Reading", inputs.vector_count, session.show_progress) as progress_callback:
        for labels, vectors, site in inputs.read_blocks():
            rows = np.flatnonzero(vectors.any(axis=1)) if method == "jacobian" else np.arange(len(vectors))
            zero_count += len(vectors) - len(rows)
            for batch in (rows[start : start + batch_size] for start in range(0, len(rows), batch_size)):
                ranking = rank_block(VectorBlock(labels.iloc[batch], vectors[batch], site))
                token_ids, ranks, values = ranking.reshape(-1, 3).T
                columns = {"rank": ranks.astype(int), _VALUE_COLUMNS[method]: values.astype(float)}
                table = labels.iloc[batch.repeat(ranking.shape[1])]
                tables.append(table.assign(**columns, token_id=token_ids.astype(int)))
                progress_callback(len(batch))
    cause = "are zero" if inputs.kind == "features" else "equal the overall mean"
    if not tables:
        raise InputError(f"All selected {inputs.kind} {cause}, so they have no effect. Select others.")
    if zero_count:
        inputs.notes.append(f"Skipped {zero_count:,} vector(s) that {cause}.")
    rows = pd.concat(tables, ignore_index=True).drop_duplicates(["id", "layer", "token_id"])
    layer_indices = pd.Index(inputs.layers).get_indexer(rows["layer"])
    rows = rows.iloc[np.lexsort([rows["rank"], layer_indices, pd.factorize(rows["id"])[0]])]
    rows["token"] = rows["token_id"].map(decode_tokens(session.model, rows["token_id"].tolist()))
    columns_first = ["id", "layer", "rank", "token", _VALUE_COLUMNS[method], "token_id"]
    return rows[columns_first + [name for name in rows if name not in columns_first]].reset_index(drop=True)


def _create_ranker(
    session: InjectionSession, inputs: LensInput, method: LensMethod, top: int, target_ids: list[int]
) -> Callable[[VectorBlock], np.ndarray]:
    """The function returns `[vectors, top + len(target_ids), 3]`: a token's id, its rank and its value."""
    from basinscope.model.token_ranking import create_ranking_metric, rank_scores

    if method == "jacobian":
        lens = JacobianLens(session, inputs.layers)
        return lambda block: rank_scores(
            lens.compute_effects(block.vectors, block.labels["layer"].tolist(), SITE_COMPONENTS[block.site]),
            top,
            target_ids,
        )
    metric = create_ranking_metric(top, target_ids)
    return lambda block: session.model.apply_output_head(block.vectors, metric)
