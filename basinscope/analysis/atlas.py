"""`sae atlas`: the prompts and groups that activate each SAE feature."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, csr_array

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_column_groups, resolve_optional_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import analyze_each_layer, load_dataset
from basinscope.analysis.data.selection import ALL_POINTS, Selection
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import RELEASES_BEFORE_0_3, Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod
from basinscope.prompts.selection import RowCondition
from basinscope.store.codes import SaeChoice
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.result_cache import get_or_compute_result

ATLAS = Method(
    "atlas",
    version=3,
    faulty_releases=(*RELEASES_BEFORE_0_3, "0.3.0"),
    title="Feature atlas",
    description="The prompts and groups that activate each SAE feature.",
    report_order=110,
    plot="features:draw_atlas",
    command="sae atlas STORE",
)

_MIN_GROUP_SIZE = 3
_MIN_FREQUENCY_DIFFERENCE = 0.5
_LISTED_MARKER_COUNT = 5


@document_parameters
def sae_atlas(
    store: StoreLike,
    *,
    layer: LayerChoice | None = None,
    sae: SaeChoice = None,
    by: str | None = None,
    top: int = 3,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
) -> Result:
    """List the active SAE features, with the prompts, groups and basins that activate them.

    The basins are those of the raw vectors. With `tokens="all"`, a prompt's activation is the maximum over its tokens.

    Parameters
    ----------
    by
        The column whose groups are tested beside the basins. None selects `group`.
    top
        The number of most strongly activating prompts to list per feature.

    Returns
    -------
    Result
        One row per layer and active feature, most frequent first, with the columns `layer`, `feature`, `frequency`,
        `mean`, `mean_when_active`, `max`, `universal`, `top_ids`, `top_prompts` and `link`, and where they apply
        `universal_in`, `marks_groups` and `marks_basins`.

    Examples
    --------
    >>> basinscope.sae_atlas("run.zarr", by="group", top=5).rows
    """
    require_at_least("--top", top, 1)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    store = open_store(store)

    def analyze_layer(dataset: Dataset) -> Result:
        groups = resolve_column_groups(dataset, by)
        key = dataset.activation_key
        raw = load_dataset(store, Selection(key.layer, key.tokens, where, keep_outliers=keep_outliers, site=key.site))
        basins, column = resolve_optional_groups(raw, None, basin_options), groups.column if groups else None
        parameters = {"by": column, "top": top, **raw.outlier_parameters, **(basins.parameters if basins else {})}
        compute = partial(_build_atlas, dataset, groups, top, basins, raw.full_dataset.ids)
        return get_or_compute_result(
            ATLAS, dataset.create_context(column), parameters, compute, depends_on=[basins, groups]
        )

    selection = Selection(
        layer, tokens, where, "codes", sae, max_points=ALL_POINTS, keep_outliers=keep_outliers, site=site
    )
    return analyze_each_layer(analyze_layer, store, selection)


def _build_atlas(
    dataset: Dataset, groups: Groups | None, top: int, basins: Groups | None, raw_ids: np.ndarray
) -> Result:
    assert dataset.codes is not None and dataset.features is not None
    point_codes = csc_array(dataset.vectors)
    active_columns = np.flatnonzero(np.diff(point_codes.indptr))
    point_codes, features = point_codes[:, active_columns], dataset.features[active_columns]
    codes, peak_points, first_points = pool_by_prompt(point_codes, dataset.rows)
    prompt_count = len(first_points)
    counts, sums = np.diff(codes.indptr), codes.sum(axis=0)
    order = np.lexsort((-codes.data, np.arange(len(features)).repeat(counts)))  # by feature, then by activation
    top_rows = [peak_points[order[start : start + min(top, n)]] for start, n in zip(codes.indptr, counts, strict=False)]
    texts, sae_id = dataset.prompts["text"].to_numpy(dtype=object), dataset.codes.neuronpedia_id
    rows = pd.DataFrame(
        {
            "feature": features,
            "frequency": counts / prompt_count,
            "mean": sums / prompt_count,
            "mean_when_active": sums / counts,
            "max": codes.data[order[codes.indptr[:-1]]],
            "universal": counts == prompt_count,
        }
    )
    summary: dict[str, Any] = {"features": dataset.codes.features, "features_that_fire": len(features)}
    summary |= {"universal": features[rows["universal"]], "notes": []}
    if groups:
        markers = _find_markers(codes, features, groups.labels[dataset.point_indices][first_points], groups.names)
        rows["universal_in"], rows["marks_groups"], summary["each_group"] = markers
    if basins:
        labels = basins.labels[pd.Index(raw_ids).get_indexer(dataset.ids)]
        _, rows["marks_basins"], summary["each_basin"] = _find_markers(point_codes, features, labels, basins.names)
        summary |= basins.summary
    else:
        summary["notes"].append("There are too few prompts to find basins, so none is marked.")
    rows["top_ids"] = [dataset.ids[indices].tolist() for indices in top_rows]
    rows["top_prompts"] = [texts[indices].tolist() for indices in top_rows]
    rows["link"] = [sae_id and f"https://neuronpedia.org/{quote(sae_id)}/{feature}" for feature in features]
    rows = rows.sort_values(["frequency", "mean"], ascending=False, kind="stable", ignore_index=True)
    return Result(ATLAS.name, rows, summary)


def pool_by_prompt(codes: csc_array, prompt_rows: np.ndarray) -> tuple[csc_array, np.ndarray, np.ndarray]:
    """Return the maximum nonzero activations `[prompts, features]`, the point of each, and each prompt's first point.

    `prompt_rows` is ascending, and has the prompt of each row of `codes`.
    """
    _, first_points, prompt_indices = np.unique(prompt_rows, return_index=True, return_inverse=True)
    entries = codes.sorted_indices().tocoo()
    cells = entries.col.astype(np.int64) * len(first_points) + prompt_indices[entries.row]
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    peaks = np.lexsort((-entries.data, cells))[starts]
    points, column_starts = entries.row[peaks], np.searchsorted(entries.col[peaks], np.arange(codes.shape[1] + 1))
    shape = len(first_points), codes.shape[1]
    return csc_array((entries.data[peaks], prompt_indices[points], column_starts), shape), points, first_points


def _find_markers(
    codes: csc_array, features: np.ndarray, labels: np.ndarray, names: Sequence[object]
) -> tuple[list[list[object]], list[list[object]], list[dict[str, object]]]:
    """Return, per feature, the groups in which it is always active and those that it marks; and a record per group.

    A feature marks a group if its frequency there exceeds that elsewhere by `_MIN_FREQUENCY_DIFFERENCE`, and Fisher's
    exact test is significant after Bonferroni correction for all features and groups.
    """
    from scipy.stats import hypergeom

    members = np.flatnonzero(labels != NOISE)
    sizes, point_count = np.bincount(labels[members], minlength=len(names)), len(labels)
    membership = csr_array((np.ones(len(members)), (labels[members], members)), (len(names), point_count))
    counts = (membership @ (codes != 0).astype(np.float64)).tocoo()
    group, column, group_count = counts.row, counts.col, counts.data
    size, total_count = sizes[group], np.diff(codes.indptr)[column]
    difference = group_count / size - (total_count - group_count) / np.maximum(point_count - size, 1)
    is_marker = (difference >= _MIN_FREQUENCY_DIFFERENCE) & (size >= _MIN_GROUP_SIZE)
    p_values = hypergeom.sf(group_count[is_marker] - 1, point_count, total_count[is_marker], size[is_marker])
    is_marker[is_marker] = p_values * len(features) * len(names) <= SIGNIFICANCE_LEVEL
    is_universal = (group_count == size) & (size >= _MIN_GROUP_SIZE)

    universal_in: list[list[object]] = [[] for _ in features]
    marked_groups: list[list[object]] = [[] for _ in features]
    markers: list[list[int]] = [[] for _ in names]
    for index in np.flatnonzero(is_universal):
        universal_in[column[index]].append(names[group[index]])
    for index in np.flatnonzero(is_marker)[np.argsort(-difference[is_marker], kind="stable")]:
        marked_groups[column[index]].append(names[group[index]])
        markers[group[index]].append(int(features[column[index]]))
    universal_counts = np.bincount(group[is_universal], minlength=len(names))
    records = [
        {"name": name, "size": sizes[i], "universal": universal_counts[i], "marking": len(markers[i])}
        | {"best_markers": markers[i][:_LISTED_MARKER_COUNT]}
        for i, name in enumerate(names)
    ]
    return universal_in, marked_groups, records
