"""`analyze diff`: the mean difference between two models' vectors, and the prompts that deviate most from it."""

from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.sources import collect_store_notes
from basinscope.analysis.diff.differences import LayerDifference, compute_layer_difference
from basinscope.analysis.diff.matching import MatchedRows, match_rows, resolve_shared_keys
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.hub import format_model_name
from basinscope.core.layers import Layer, LayerChoice, Site, format_layers
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.prompts.selection import RowCondition, parse_conditions
from basinscope.store.catalog.items import check_direction_name
from basinscope.store.conversions import build_point_table
from basinscope.store.fits import FitSettings
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import ResultContext, get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.writing.copying import strip_local_paths

DIFF = Method(
    "diff",
    title="Differences between models",
    description="Another model's vectors minus this one's: the mean difference, and the prompts that changed most.",
    report_order=128,
    plot="diff:draw_diff",
    plots_each_layer=False,
    command="analyze diff STORE OTHER",
    # The default is `mean`, so the command must name `last` too.
    override_options=lambda parameters: {"tokens": [parameters["tokens"]]},
)

_LISTED_PROMPT_COUNT = 10
_ROUNDING_ERROR = 1e-5
"""Relative to the states' norm. Float32 captures of one model in different batches differ by less."""


@document_parameters
def analyze_diff(
    store: StoreLike,
    other: StoreLike,
    *,
    name: str | None = None,
    overwrite: bool = False,
    layer: LayerChoice = "all",
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> Result:
    """Subtract a base model's vectors from those of another model, such as its fine-tune, for the same prompts.

    Parameters
    ----------
    store
        The base model's store. `where` selects among its prompts.
    other
        The other model's store. It must have the same width, and the same tokens for each prompt.
    name
        Save the mean difference of each layer as a direction of `store`.
    overwrite
        Replace a different direction of that name.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"` or a list. `"all"` selects those that both stores have.
    tokens
        The stored token choice. None selects `"mean"`, or else the first that both stores have.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id`, `change` (the norm of its difference after
        subtracting the mean difference) and `outlier`. For the layer nearest two thirds of the depth, the summary has
        `norm` (of the mean difference), `state_norm`, `relative_norm`, `split_half_cosine`, `median_change` and
        `most_changed`. `by_layer` has the first five for each of several layers. The mean differences are in
        `arrays["difference/LAYER"]`.

    Examples
    --------
    >>> basinscope.analyze_diff("base.zarr", "tuned.zarr", name="tuning").summary["most_changed"]
    """
    if name is not None:
        check_direction_name(name)
    base, conditions = open_store(store), parse_conditions(where)
    other = open_store(other, allow_partial=base.allow_partial)
    key_pairs = resolve_shared_keys(base, other, layer, tokens, site)
    keys, rows = [key for key, _ in key_pairs], match_rows(base, other, key_pairs, conditions)
    layers, key, halves = [key.layer for key in keys], keys[0], _assign_halves(base, rows, seed)
    main_layer = base.resolve_layers(layers, None, "")[0]
    parameters = {
        "other": PurePath(other.name).name,
        "other_checksum": compute_checksum([other.get_array_checksum(key) for _, key in key_pairs])[:16],
        "layer": layers if len(layers) > 1 else main_layer,
        "tokens": key.tokens,
        **key.site_parameters,
        "where": conditions,
        "keep_outliers": keep_outliers,
        "seed": seed,
    }

    def compute_result() -> Result:
        differences = {}
        with track_progress("Subtracting", len(layers), progress) as report_progress:
            for pair in key_pairs:
                differences[pair[0].layer] = compute_layer_difference(base, other, pair, rows, halves, keep_outliers)
                report_progress(1)
        result = _build_result(build_point_table(base, key, rows.base), differences, main_layer)
        model = strip_local_paths(other.provenance)
        result.summary = {
            "other_model": format_model_name(model) if model.get("model") else None,
            "matched_prompts": len(rows.base),
            **result.summary,
        }
        result.summary["notes"][:0] = [*rows.notes, *_describe_models(base, other)]
        return result

    inputs = [rows.base, rows.other, other.provenance, rows.notes]
    result = get_or_compute_result(
        DIFF, ResultContext(base.results, keys), parameters, compute_result, depends_on=inputs
    )
    result.source, notes = base, result.summary["notes"]
    if tokens is None and key.tokens != "mean" and base.manifest.token_count:
        notes.append(f"Used --tokens {key.tokens}, since the stores do not both have mean.")
    notes += collect_store_notes(base, key)
    if name is not None:
        _save_direction(base, other, result, keys, name, overwrite)
    return result


def _assign_halves(base: StoreReader, rows: MatchedRows, seed: int) -> np.ndarray:
    """Copies of a captured prompt are in one half, since they would make the halves agree."""
    texts = base.tokens.text[rows.base] if base.manifest.token_count else rows.base
    groups, distinct_texts = pd.factorize(texts)
    return (create_rng(seed).permutation(len(distinct_texts)) % 2)[groups]


def _build_result(points: pd.DataFrame, differences: dict[Layer, LayerDifference], main_layer: Layer) -> Result:
    summaries = {layer: {"layer": layer, **_summarize_layer(difference)} for layer, difference in differences.items()}
    tables = {
        layer: pd.DataFrame({"layer": layer, "id": points["id"], "change": each.changes, "outlier": each.is_outlier})
        for layer, each in differences.items()
    }
    # A large vector has a large difference, but one that only the other model makes large is a real change.
    listed = tables[main_layer].assign(text=points["text"].array)[~differences[main_layer].is_base_outlier]
    listed = listed[listed["change"] > _ROUNDING_ERROR * summaries[main_layer]["state_norm"]]
    notes = []
    if unchanged_layers := [layer for layer, summary in summaries.items() if _is_unchanged(summary)]:
        notes.append(f"The mean difference is zero, up to rounding, at layer(s) {format_layers(unchanged_layers)}.")
    if outlier_count := np.any([each.is_outlier for each in differences.values()], axis=0).sum():
        notes.append(f"{outlier_count:,} outlier(s) were left out of the mean. --keep-outliers includes them.")
    summary = {
        **summaries[main_layer],
        **({"by_layer": list(summaries.values())} if len(summaries) > 1 else {}),
        "most_changed": listed.nlargest(_LISTED_PROMPT_COUNT, "change")[["id", "change", "text"]].to_dict("records"),
        "notes": notes,
    }
    arrays = {f"difference/{layer}": difference.mean for layer, difference in differences.items()}
    return Result(DIFF.name, pd.concat(tables.values(), ignore_index=True), summary, arrays=arrays)


def _summarize_layer(difference: LayerDifference) -> dict[str, Any]:
    norm, state_norm = np.linalg.norm(difference.mean), difference.base_norms[~difference.is_outlier].mean()
    summary = {"norm": norm, "state_norm": state_norm, "relative_norm": norm / state_norm if state_norm else np.nan}
    first, second = difference.half_sums
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return summary | {
        "split_half_cosine": first @ second / scale if scale and not _is_unchanged(summary) else np.nan,
        "median_change": np.median(difference.changes[~difference.is_outlier]),
    }


def _is_unchanged(layer_summary: dict[str, Any]) -> bool:
    return layer_summary["norm"] <= _ROUNDING_ERROR * layer_summary["state_norm"]


def _describe_models(base: StoreReader, other: StoreReader) -> list[str]:
    """Notes on what else the difference measures. Imported vectors record none of these values."""
    fingerprints, dtypes, block_counts = (
        [value for store in (base, other) if (value := store.provenance.get(name))]
        for name in ("fingerprint", "dtype", "blocks")
    )
    notes = []
    if len(fingerprints) == 2 and fingerprints[0] == fingerprints[1]:
        notes.append("Both stores were captured with the same weights. A LoRA fine-tune needs capture --adapter.")
    if len(set(dtypes)) == 2:
        notes.append(f"The stores were captured in {' and '.join(dtypes)}, so the difference includes rounding error.")
    if len(set(block_counts)) == 2:
        notes.append(f"The models have {block_counts[0]} and {block_counts[1]} blocks, so a layer's depth differs.")
    return notes


def _save_direction(
    base: StoreReader, other: StoreReader, result: Result, keys: list[ActivationKey], name: str, overwrite: bool
) -> None:
    summaries = result.summary.get("by_layer", [result.summary])
    layers = [summary["layer"] for summary in summaries if not _is_unchanged(summary)]
    if not layers:
        raise InputError(
            f"The mean difference is zero, so direction {name!r} cannot be saved. Check that {other.name} was captured "
            "with the other --model or --adapter, at a layer that it changes."
        )
    vectors = {layer: result.arrays[f"difference/{layer}"] for layer in layers}
    key = ActivationKey(keys[0].tokens, base.resolve_layers(layers, None, "")[0], keys[0].site)
    definition = {option: result.parameters.get(option) for option in ("tokens", "site", "where", "keep_outliers")}
    definition["other"] = other.provenance.get("fingerprint") or compute_checksum(other.manifest.site_checksums)
    origin = base.catalog.create_origin(DIFF.name, result.parameters, keys, result=result.cache_key)
    settings = {"definition": definition, "fit": FitSettings.create(base, key).to_dict()}
    result.summary["notes"] += base.catalog.save_direction(
        name, vectors, origin, site=key.site, settings=settings, overwrite=overwrite
    )
    result.summary = {"name": name, "saved_layers": len(vectors), **result.summary}
