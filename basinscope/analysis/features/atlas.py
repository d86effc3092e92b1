"""`sae atlas`: the tokens, prompts and groups that activate each SAE feature."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from basinscope.analysis.data.current_basins import (
    BasinOptions,
    Groups,
    resolve_column_groups,
    resolve_groups,
    resolve_optional_groups,
)
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import analyze_each_layer, load_dataset
from basinscope.analysis.data.selection import ALL_POINTS, Selection
from basinscope.analysis.features.contexts import ContextReader
from basinscope.analysis.features.entries import build_entries
from basinscope.analysis.features.featured import select_featured_rows
from basinscope.analysis.features.maxima import (
    FeatureBlock,
    find_prompt_points,
    iterate_feature_blocks,
    read_feature_block,
)
from basinscope.analysis.features.separation import find_best_separation, list_candidate_markers, select_markers
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, format_choices, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import CodeSet

ATLAS = Method(
    "atlas",
    version=4,
    title="Feature atlas",
    description="The tokens, prompts and groups that activate each SAE feature.",
    report_order=110,
    plot="features:draw_atlas",
    command="sae atlas STORE",
)


@document_parameters
def sae_atlas(
    store: StoreLike,
    *,
    layer: LayerChoice | None = None,
    sae: SaeChoice = None,
    by: str | None = None,
    top: int = 3,
    features: int | Sequence[int] | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
) -> Result:
    """List the active SAE features, with the tokens, prompts, groups and basins that activate them.

    The basins are those of the raw vectors. With `tokens="all"`, a prompt's activation is the maximum over its tokens.

    Parameters
    ----------
    by
        The column whose groups are tested beside the basins. None selects `group`.
    top
        The number of most strongly activating prompts to list per feature.
    features
        List only these features, with the columns `examples` (each token's activation in the strongest prompts, and
        in a few weaker ones) and `group_frequencies`. The report then embeds them too.

    Returns
    -------
    Result
        One row per layer and active feature, with the columns `layer`, `feature`, `top_tokens`, `frequency`, `mean`,
        `mean_when_active`, `max`, `universal`, `contexts`, `top_ids`, `top_prompts` and `link`, and where they apply
        `separates`, `auc`, `universal_in`, `marks_groups` and `marks_basins`. The highest `auc` is first, or without
        groups the highest `frequency`. `summary["featured"]` has the features that the report embeds.

    Examples
    --------
    >>> basinscope.sae_atlas("run.zarr", by="group", top=5).rows
    """
    require_at_least("--top", top, 1)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    requested = list(dict.fromkeys(np.atleast_1d([] if features is None else features).tolist()))
    store = open_store(store)

    def analyze_layer(dataset: Dataset) -> Result:
        assert dataset.codes is not None
        if invalid := [feature for feature in requested if not 0 <= feature < dataset.codes.features]:
            raise InputError(f"--feature must be from 0 to {dataset.codes.features - 1}, not {invalid[0]}.")
        groups = resolve_groups(dataset, by) if by else resolve_column_groups(dataset, None)
        key = dataset.activation_key
        raw = load_dataset(store, Selection(key.layer, key.tokens, where, keep_outliers=keep_outliers, site=key.site))
        # Assigning a million tokens to the basins of their sample would take far longer than all the rest.
        basins = resolve_optional_groups(raw, None, basin_options, fitted_only=key.tokens == "all")
        column = groups.column if groups else None
        parameters = {"by": column, "top": top, "features": requested, **raw.outlier_parameters}
        parameters |= basins.parameters if basins else {}
        compute, context = (
            partial(_build_atlas, dataset, groups, basins, top, requested),
            dataset.create_context(column),
        )
        result = get_or_compute_result(ATLAS, context, parameters, compute, depends_on=[basins, groups])
        return _add_top_prompts(result, dataset)

    selection = Selection(
        layer, tokens, where, "codes", sae, max_points=ALL_POINTS, keep_outliers=keep_outliers, site=site
    )
    return analyze_each_layer(analyze_layer, store, selection)


def _build_atlas(
    dataset: Dataset, groups: Groups | None, basins: Groups | None, top: int, requested: list[int]
) -> Result:
    assert dataset.codes is not None
    reader, prompt_points = ContextReader(dataset), find_prompt_points(dataset)
    labels = groups.labels[prompt_points] if groups else np.empty(0, int)
    basin_points, basin_labels = _find_basin_points(dataset, basins)
    tables, group_pairs, basin_pairs = [], [], []
    for block in iterate_feature_blocks(dataset):
        tables.append(_describe_features(dataset, block, reader, top, groups, labels))
        if groups:
            group_pairs.append(list_candidate_markers(block.maxima, block.features, labels, len(groups.names)))
        if basins:
            codes = block.codes[basin_points]
            basin_pairs.append(list_candidate_markers(codes, block.features, basin_labels, len(basins.names)))
    rows = pd.concat(tables, ignore_index=True)
    summary: dict[str, Any] = {"sae_fingerprint": dataset.codes.fingerprint, "features": dataset.codes.features}
    summary |= {"features_that_fire": len(rows), "universal": rows["feature"][rows["universal"]].tolist(), "notes": []}
    if groups:
        markers = select_markers(pd.concat(group_pairs), rows["feature"], labels, groups.names)
        rows["universal_in"], rows["marks_groups"], summary["each_group"] = markers
    if basins:
        markers = select_markers(pd.concat(basin_pairs), rows["feature"], basin_labels, basins.names)
        _, rows["marks_basins"], summary["each_basin"] = markers
        summary |= basins.summary
        if len(basin_points) < len(dataset):
            summary["notes"].append(f"Basins are fitted and marked on a sample of {len(basin_points):,} tokens.")
    else:
        summary["notes"].append("There are too few prompts to find basins, so none is marked.")
    rows = rows.sort_values(["auc", "frequency", "mean"][0 if "auc" in rows else 1 :], ascending=False, kind="stable")
    if requested:
        block = read_feature_block(dataset, requested)
        rows = rows.iloc[pd.Index(rows["feature"]).get_indexer(block.features)]
        rows = rows.assign(**build_entries(dataset, block, groups))
        if inactive := sorted(set(requested) - set(block.features)):
            summary["notes"].append(
                f"These features are never active, so they have no row: {format_choices(inactive)}."
            )
    summary["featured"] = (rows if requested else select_featured_rows(rows))["feature"].tolist()
    rows["link"] = [format_neuronpedia_link(dataset.codes, feature) for feature in rows["feature"]]
    return Result(ATLAS.name, rows.reset_index(drop=True), summary)


def format_neuronpedia_link(codes: CodeSet, feature: int) -> str | None:
    return codes.neuronpedia_id and f"https://neuronpedia.org/{quote(codes.neuronpedia_id)}/{feature}"


def _find_basin_points(dataset: Dataset, basins: Groups | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the inliers of `dataset` that `basins` covers, and their labels."""
    if not (basins and basins.basins):
        return np.empty(0, int), np.empty(0, int)
    indices = pd.Index(basins.basins.rows["id"]).get_indexer(dataset.full_dataset.ids)
    points = np.flatnonzero((indices >= 0) & dataset.is_inlier)
    return points, basins.basins.rows["basin"].to_numpy()[indices[points]]


def _describe_features(
    dataset: Dataset, block: FeatureBlock, reader: ContextReader, top: int, groups: Groups | None, labels: np.ndarray
) -> pd.DataFrame:
    """`labels` has the group of each prompt."""
    maxima, prompt_count = block.maxima, block.maxima.shape[0]
    table, sums = pd.DataFrame({"feature": block.features}), np.add.reduceat(maxima.data, maxima.indptr[:-1])
    table["top_tokens"] = reader.list_top_tokens(block)
    if groups and len(groups.names) > 1:
        best_groups, aucs = find_best_separation(maxima, labels, len(groups.names))
        table["separates"], table["auc"] = np.array([*groups.names, None], object)[best_groups], aucs
    entries, lengths = block.select_strongest(top)
    points = block.peak_points[entries]
    return table.assign(
        frequency=block.counts / prompt_count,
        mean=sums / prompt_count,
        mean_when_active=sums / block.counts,
        max=maxima.data[maxima.indptr[:-1]],
        universal=block.counts == prompt_count,
        contexts=_split_list(reader.format_contexts(points), lengths),
        top_ids=_split_list(dataset.full_dataset.ids[points].tolist(), lengths),
    )


def _split_list(items: list[str], lengths: np.ndarray) -> list[list[str]]:
    return [items[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]


def _add_top_prompts(result: Result, dataset: Dataset) -> Result:
    """They are not cached, since a cache file would repeat each long prompt for thousands of features."""
    assert dataset.store is not None
    texts = np.array(dataset.store.prompts["text"].tolist(), object)[dataset.full_dataset.rows]
    texts_by_id, rows = dict(zip(dataset.full_dataset.ids, texts, strict=True)), result.rows
    top_prompts = [[texts_by_id[point_id] for point_id in ids] for ids in rows["top_ids"]]
    rows.insert(list(rows).index("top_ids") + 1, "top_prompts", top_prompts)
    return result
