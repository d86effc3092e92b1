"""`analyze compare`: the similarity of two models' representations of the same prompts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.algorithms.sampling import compute_permutation_p_value, create_rng, sample_rows
from basinscope.analysis.algorithms.similarity import ProcrustesAlignment, SimilarityFunction, create_linear_cka
from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import analyze_each_layer, load_dataset
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource, find_matching_layer, get_model_name, open_source
from basinscope.analysis.probes.folds import plan_folds
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod, VectorSpace
from basinscope.prompts.columns import read_labels
from basinscope.prompts.selection import RowCondition, find_rows_by_id
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum

COMPARISON = Method(
    "comparison",
    version=5,
    title="Across models",
    description="Similarity of two models' representations of the same prompts.",
    report_order=130,
    plot="geometry:draw_comparison",
    command="analyze compare STORE OTHER",
)

_MIN_PROMPTS, _MAX_PROMPTS = 10, 2_000


class _ComparedDataset(NamedTuple):
    dataset: Dataset
    basins: Groups
    ids: list[str]
    """The compared prompts, in the same order for both datasets."""


@document_parameters
def analyze_compare(
    store: DataSource,
    other: DataSource,
    *,
    layer: LayerChoice | None = None,
    other_layer: LayerChoice | None = None,
    other_tokens: str | None = None,
    other_site: Site | None = None,
    by: str | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    other_eps: float | None = None,
    other_min_samples: int | None = None,
    other_method: ClusteringMethod | None = None,
    other_basin_sample: Sequence[int] | None = None,
    draws: int = 99,
    seed: int = 0,
    space: VectorSpace | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
) -> Result:
    """Measure how similarly two models arrange the same prompts, which are matched by id.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    other
        The second store or array.
    other_layer
        One layer of `other`. None selects the one at the nearest relative depth.
    other_tokens
        The token choice of `other`. None selects `tokens`.
    other_site
        The site of `other`. None selects `site`.
    by
        The column that the probe predicts. None selects `group`, or else the basins.
    other_eps
        `eps` for the basins of `other`.
    other_min_samples
        `min_samples` for the basins of `other`.
    other_method
        `method` for the basins of `other`.
    other_basin_sample
        `basin_sample` for the basins of `other`.
    draws
        The number of random pairings in the permutation test. 0 skips it.
    space
        The transform of both stores' vectors, which is fitted on each separately. None selects `"raw"`.

    Returns
    -------
    Result
        One row per layer and measure, with the columns `layer`, `measure`, `value`, `null` (the mean over random
        pairings) and `p_value`.

    Examples
    --------
    >>> basinscope.analyze_compare("gpt2.zarr", "pythia.zarr", space="standardized").rows
    """
    require_at_least("--draws", draws, 0)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    other_options = BasinOptions(other_eps, other_min_samples, other_method, other_basin_sample)
    source, other_source, other_tokens = open_source(store), open_source(other), other_tokens or tokens
    other_site = other_site or site
    if (
        isinstance(source, StoreReader)
        and isinstance(other_source, StoreReader)
        and isinstance(other, str | os.PathLike)
    ):
        other_source.allow_partial = source.allow_partial
    selection = Selection(
        layer, tokens, where, space, None, seed, max_points, keep_outliers, site=site
    ).require_vectors("A comparison")

    def analyze_layer(first: Dataset) -> Result:
        second_layer = other_layer
        if second_layer is None and first.store is not None and isinstance(other_source, StoreReader):
            second_layer = find_matching_layer(first.store, first.layer, other_source, other_tokens, other_site)
        other_selection = replace(selection, layer=second_layer, tokens=other_tokens, site=other_site, where=None)
        second = load_dataset(other_source, other_selection, "--other-layer")
        has_groups = "group" in first.prompts and read_labels(first.prompts["group"]).nunique() > 1
        column = by or ("group" if has_groups else None)
        matches = _match_prompts(first, second)
        if len(matches) < _MIN_PROMPTS:
            raise InputError(
                f"The stores share {len(matches)} prompt id(s), and a comparison needs {_MIN_PROMPTS}. "
                "Capture the same prompt file with both models."
            )
        ids, other_ids = matches[sample_rows(len(matches), _MAX_PROMPTS, create_rng(seed + 1))].T.tolist()
        a = _ComparedDataset(first.include_ids(ids), resolve_groups(first, None, basin_options), ids)
        b = _ComparedDataset(second.include_ids(other_ids), resolve_groups(second, None, other_options), other_ids)
        sites = first.activation_key.site, second.activation_key.site
        parameters = {
            "other_layer": second.layer,
            "other_tokens": second.activation_key.tokens,
            **({"other_site": sites[1]} if sites != ("resid", "resid") else {}),
            "by": column,
            "draws": draws,
            "seed": seed,
            **a.basins.parameters,
            **{f"other_{name}": value for name, value in b.basins.parameters.items()},
            **second.outlier_parameters,
        }
        texts = b.dataset.prompts["text"].tolist()
        inputs = [a.basins, b.basins, len(matches), *map(compute_checksum, (b.dataset.vectors, b.dataset.ids, texts))]
        compute = partial(_compare_datasets, a, b, len(matches), column, draws, seed)
        return get_or_compute_result(
            COMPARISON, a.dataset.create_context(column), parameters, compute, depends_on=inputs
        )

    return analyze_each_layer(analyze_layer, source, selection)


def _match_prompts(first: Dataset, second: Dataset) -> np.ndarray:
    """Return `[count, 2]` ids of matching inliers: by id, or by text if the stores give the same texts other ids."""
    tables = (dataset.full_dataset.prompts[["id", "text"]] for dataset in (first, second))
    left, right = (table.assign(occurrence=table.groupby("text").cumcount()) for table in tables)
    left, right = left[first.is_inlier], right[second.is_inlier]
    by_id = left.merge(right, on="id", suffixes=("", "_other"))
    moved_texts = by_id["text"][(by_id["text"] != by_id["text_other"]) & (by_id["text"] != "")]
    if moved_texts.isin(right["text"]).any() and by_id["text"].isin(right["text"]).mean() > 0.5:
        return left.merge(right, on=["text", "occurrence"])[["id_x", "id_y"]].to_numpy(dtype=object)
    return by_id[["id", "id"]].to_numpy(dtype=object)


def _compare_datasets(
    a: _ComparedDataset, b: _ComparedDataset, match_count: int, by: str | None, permutation_count: int, seed: int
) -> Result:
    first, second, rng = a.dataset, b.dataset, create_rng(seed)
    rows, other_rows = find_rows_by_id(first.prompts, a.ids), find_rows_by_id(second.prompts, b.ids)
    x, y = (v - v.mean(axis=0, dtype=np.float64) for v in (first.vectors[rows], second.vectors[other_rows]))
    if any(len(dataset.distances.distinct_indices) < 2 for dataset in (first, second)) or not x.any() or not y.any():
        raise InputError("One store's vectors are all equal at this layer. Choose another --layer or --other-layer.")
    basins, other_basins = a.basins.labels[first.point_indices][rows], b.basins.labels[second.point_indices][other_rows]
    labels = basins if by is None else resolve_groups(first, by).labels[first.point_indices][rows]
    alignment = ProcrustesAlignment(x, y, plan_folds(first.prompts.iloc[rows], x, labels, rng))
    has_classes = (np.bincount(labels[labels != NOISE]) > 1).sum() > 1
    has_basins = min(basins.max(), other_basins.max()) > 0
    measures: dict[str, SimilarityFunction | None] = {
        "cka": create_linear_cka(x, y),
        "procrustes": alignment.compute_explained_variance,
        "probe_transfer": partial(alignment.compute_probe_accuracy, labels) if has_classes else None,
        "basin_ari": (lambda order: compute_adjusted_rand_index(basins, other_basins[order])) if has_basins else None,
    }
    orders = [np.arange(len(rows)), *(rng.permutation(len(rows)) for _ in range(permutation_count))]
    records = []
    for name, measure in measures.items():
        value, *nulls = map(measure, orders) if measure else [np.nan]
        p_value = compute_permutation_p_value(value, nulls)
        records.append({"measure": name, "value": value, "null": np.mean(nulls or np.nan), "p_value": p_value})

    notes = []
    if match_count < first.is_inlier.sum():
        condition = " and an outlier in neither" if len(second.outlier_indices) else ""
        notes.append(f"Only {match_count:,} of the {len(first.full_dataset):,} prompts are in both stores{condition}.")
    texts = zip(first.prompts["text"].iloc[rows], second.prompts["text"].iloc[other_rows], strict=True)
    if mismatch_count := sum(bool(text and other and text != other) for text, other in texts):
        notes.append(f"{mismatch_count:,} prompt(s) have the same id in both stores but another text.")
    if a.ids != b.ids:
        notes.append("The stores give the same texts different ids, so prompts were matched by text.")
    if len(rows) < match_count:
        notes.append(f"The measures come from a sample of {len(rows):,} prompts.")
    if (tokens := first.activation_key.tokens) != (other_tokens := second.activation_key.tokens):
        notes.append(f"The stores were read at --tokens {tokens} and {other_tokens}.")
    if (site := first.activation_key.site) != (other_site := second.activation_key.site):
        notes.append(f"The stores were read at --site {site} and {other_site}.")
    if not has_classes:
        notes.append("A probe needs two groups or basins, so it has no value. Name a column with --by.")
    if not has_basins:
        notes.append("One of the models has a single basin, so there is no agreement to measure.")
    summary = {
        "other_model": None if second.store is None else get_model_name(second.store),
        "other_layer": second.layer,
        "matched_prompts": match_count,
        "aligned_components": alignment.component_count,
        "probe_labels": by or "basin",
        **a.basins.summary,
        "other_basins_used": b.basins.summary["basins_used"],
    }
    if len(second.outlier_indices):
        summary["other_outliers"] = second.full_dataset.ids[second.outlier_indices].tolist()
    return Result(COMPARISON.name, pd.DataFrame(records), {**summary, "notes": notes})
