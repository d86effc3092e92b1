"""`analyze score`: applies a saved probe, direction or clustering to a store's prompts or tokens."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
import pandas as pd

from basinscope.analysis.data.pipeline import merge_layer_results
from basinscope.analysis.scoring.evaluation import evaluate_scores
from basinscope.analysis.scoring.inputs import load_fit, resolve_scored_keys
from basinscope.analysis.scoring.scorer import Scorer, select_highest_tokens
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.prompts.columns import read_labels, read_numbers
from basinscope.prompts.selection import RowCondition, find_column, normalize_label, parse_conditions, select_rows
from basinscope.store.fits import Fit, FitSettings
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import ResultContext, get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

SCORE = Method(
    "score",
    title="Scores of a saved fit",
    description="A saved probe, direction or clustering, applied to these prompts.",
    report_order=27,
    plot="scores:draw_score",
    command="analyze score STORE",
    # The fit sets the defaults of these two, so the command names them.
    override_options=lambda parameters: {name: [parameters[name]] for name in ("tokens", "site") if name in parameters},
)

TURN_COLUMNS = ("conversation", "turn")


@document_parameters
def analyze_score(
    store: StoreLike,
    using: str | os.PathLike[str],
    *,
    from_store: StoreLike | None = None,
    name: str | None = None,
    pool: Literal["max"] | None = None,
    by: str | None = None,
    layer: LayerChoice | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    overwrite: bool = False,
) -> Result:
    """Apply a saved probe, direction or clustering to the prompts of any store of the same model.

    Parameters
    ----------
    using
        The name of a probe, a direction or a column of `analyze_clusters`, or a file of `direction_export`.
        `"column:NAME"` selects a column that has a direction's name.
    from_store
        The store in which `using` is saved. None selects `store`.
    name
        Save the scores as this column. Clusters, and a probe of more than 2 classes, also save `NAME_label`.
    pool
        `"max"` scores every token but the first, and gives each prompt its highest score.
    by
        The column of true labels. None selects the one that the probe predicts, if the store has it.
    layer
        None selects the layer of the fit: a probe's best.
    tokens
        None selects the tokens of the fit. `"all"` gives a row for each token but the first.
    site
        None selects the site of the fit.
    overwrite
        Replace column `name` even if it was captured or annotated.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id` and `score`. Classes and clusters add `label`, a
        threshold adds `flagged` and decides between two classes, and true labels add `actual`. Tokens add `position`
        and `token`, or with `pool`, `max_position` and `max_token`. With true labels, the summary has `recall`,
        `false_positives` and `by_length`.

    Examples
    --------
    >>> basinscope.analyze_score("new.zarr", "monitor.safetensors", pool="max").rows
    """
    opened, source = open_store(store), None if from_store is None else open_store(from_store)
    if pool not in (None, "max") or (pool and tokens not in (None, "all")):
        raise InputError("--pool takes only max, which reads --tokens all. Omit any other --tokens.")
    fit, notes = load_fit(opened, source, os.fspath(using))
    keys, settings = resolve_scored_keys(opened, fit, layer, "all" if pool else tokens, site), fit.settings
    if by is not None or (settings.by or "").casefold() in map(str.casefold, opened.prompts):
        by = find_column(opened.prompts.columns, by or settings.by or "")
    parameters: dict[str, Any] = {"using": fit.name, "pool": pool, "by": by, "where": parse_conditions(where)}
    if settings.remove is not None:
        parameters["remove"] = settings.remove
    if source is not None:
        parameters["from_store"] = PurePosixPath(source.name).name
    if keys[0].site != "resid" or settings.site != "resid":
        parameters["site"] = keys[0].site
    has_label_column = settings.kind == "clusters" or len(settings.classes) > 2
    saved_names = [] if name is None else [name, f"{name}_label"] if has_label_column else [name]
    if saved_names and (len(keys) > 1 or (keys[0].tokens == "all" and not pool)):
        raise InputError("--name saves one score per prompt: it needs one --layer, and --pool max for all tokens.")
    for column in saved_names:
        opened.catalog.check_column_name(column, parameters, overwrite=overwrite)

    def score_layer(key: ActivationKey) -> Result:
        scorer, prompts = Scorer(opened, fit, key), opened.prompts.iloc[: opened.get_readable_prompts(key)]
        layer_parameters = parameters | {"layer": key.layer, "tokens": key.tokens}
        # These inputs are not among the parameters.
        columns = [prompts[column].tolist() for column in TURN_COLUMNS if column in prompts]
        inputs = [fit.compute_checksum(), scorer.code_set and scorer.code_set.fingerprint, columns]
        compute = partial(_compute_scores, opened, prompts, fit, scorer, layer_parameters)
        context = ResultContext(opened.results, [key])
        return get_or_compute_result(SCORE, context, layer_parameters, compute, depends_on=inputs)

    result = merge_layer_results(list(map(score_layer, keys)), opened, False)
    if by is not None and source is None and fit.is_computed and settings.kind != "direction":
        notes.append(f"These prompts may include those that {fit.name!r} was fitted on, which it predicts too well.")
    result.summary["notes"][:0] = notes
    if saved_names:
        _save_columns(opened, result, keys[0], saved_names, overwrite)
    return result


def _compute_scores(
    store: StoreReader, prompts: pd.DataFrame, fit: Fit, scorer: Scorer, parameters: dict[str, Any]
) -> Result:
    settings, by, is_per_token = fit.settings, parameters["by"], parameters["tokens"] == "all"
    rows, threshold, notes = select_rows(prompts, parameters["where"]), scorer.get_threshold(), []
    actual = None if by is None else _read_actual(prompts[by].iloc[rows], settings)
    table = scorer.score_rows(rows)
    by_prompt = select_highest_tokens(table, rows) if is_per_token else table
    if unscored_count := by_prompt["score"].isna().sum():
        notes.append(f"{unscored_count:,} prompt(s) have no token to score after the first, which is left out.")
    if settings.remove and (count := np.isnan(scorer.encode_removed_column(rows)).sum()):
        notes.append(f"{count:,} prompt(s) have no known value of {settings.remove!r}, so nothing was removed there.")
    if settings.fpr is not None and threshold is None:
        notes.append(
            f"{fit.name!r} has no threshold for these vectors. A threshold for tokens needs --tokens all in the "
            "store that calibrates it."
        )

    def describe_rows(scores: pd.DataFrame) -> pd.DataFrame:
        if "label" in scores and scorer.label_names:
            labels = scores["label"].fillna(-1).to_numpy(int)
            scores = scores.assign(label=pd.array(scorer.label_names, dtype="str").take(labels, allow_fill=True))
        if threshold is not None:
            scores = scores.assign(flagged=scores["score"].to_numpy(float) > threshold)
            if len(others := [name for name in settings.classes if name != settings.toward]) == 1:
                # The threshold replaces the boundary at 0, which most prompts' highest token exceeds.
                labels_by_flag = scores["flagged"].map({True: settings.toward, False: others[0]})
                scores = scores.assign(label=labels_by_flag.where(scores["score"].notna()))
        return scores if actual is None else scores.assign(actual=actual.reindex(scores["row"]).to_numpy())

    by_prompt = describe_rows(by_prompt)
    summary: dict[str, Any] = {"using": fit.name, "kind": settings.kind, "layer": parameters["layer"]}
    summary |= {"tokens": parameters["tokens"], "prompts": len(rows), "mean_score": by_prompt["score"].mean()}
    summary |= {"toward": settings.toward} if settings.toward is not None else {}
    if threshold is not None:
        summary |= {"fpr": settings.fpr, "threshold": threshold, "flagged": by_prompt["flagged"].sum()}
    if actual is not None:
        summary |= evaluate_scores(by_prompt, settings, _measure_lengths(store, prompts).iloc[rows])
    table = describe_rows(table) if is_per_token and not parameters["pool"] else by_prompt
    if is_per_token:
        table.insert(2, "token", _read_token_texts(store, table))
    if parameters["pool"]:
        table = table.rename(columns={"position": "max_position", "token": "max_token"})
    turn_columns = TURN_COLUMNS if all(column in prompts for column in TURN_COLUMNS) else ()
    identifiers = prompts[["id", *turn_columns]].iloc[table.pop("row")].reset_index(drop=True)
    table = pd.concat([identifiers, table], axis=1)
    table.insert(0, "layer", parameters["layer"])
    return Result(SCORE.name, table, {**summary, "notes": notes})


def _read_actual(values: pd.Series, settings: FitSettings) -> pd.Series:
    """A label that differs from a class only in spelling, such as `Bank` or `1.0`, becomes that class."""
    if settings.kind != "regression":
        labels, classes = read_labels(values), {normalize_label(name): name for name in settings.classes}
        other_labels = set(labels.dropna()) - set(settings.classes)
        return labels.replace(
            {label: classes[key] for label in other_labels if (key := normalize_label(label)) in classes}
        )
    return pd.Series(numbers := read_numbers(values), values.index).where(np.isfinite(numbers))


def _measure_lengths(store: StoreReader, prompts: pd.DataFrame) -> pd.Series:
    if store.manifest.token_count:
        return pd.Series(store.tokens.lengths, name="tokens")
    return prompts["text"].str.len().rename("characters")


def _read_token_texts(store: StoreReader, table: pd.DataFrame) -> list[str | None]:
    get_texts = cache(store.tokens.get_token_texts)
    cells = zip(table["row"].tolist(), table["position"].tolist(), strict=True)
    return [None if np.isnan(position) else get_texts(row)[int(position)] for row, position in cells]


def _save_columns(
    store: StoreReader, result: Result, key: ActivationKey, names: Sequence[str], overwrite: bool
) -> None:
    origin = store.catalog.create_origin(
        SCORE.name, result.parameters | {"name": names[0]}, [key], result=result.cache_key, unused_parameters=["by"]
    )
    rows, has_clusters = result.rows.dropna(subset="score"), result.summary["kind"] == "clusters"
    for name, output in zip(names, ("score", "label"), strict=False):
        has_labels = has_clusters and output == "label"
        values = rows[output].astype(int) if has_labels else rows[output]
        result.summary["notes"] += store.catalog.save_column(
            name, rows["id"], values, origin, has_labels=has_labels, overwrite=overwrite
        )
    result.summary["columns"] = list(names)
