"""`analyze nearest`: a prompt's exact nearest neighbors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.points import Points, compute_distances_to, to_dense
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import FullSpace
from basinscope.prompts.columns import read_labels
from basinscope.prompts.selection import RowCondition, find_column, find_rows_by_id, parse_conditions, select_rows
from basinscope.store.codes import SaeChoice
from basinscope.store.result_cache import get_or_compute_result

NEAREST = Method("nearest", plot="probes:draw_nearest", command="analyze nearest STORE")


@document_parameters
def analyze_nearest(
    store: DataSource,
    id: str | int | Sequence[str | int],
    *,
    k: int = 10,
    by: str | None = None,
    layer: LayerChoice | None = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    space: FullSpace | None = None,
    sae: SaeChoice = None,
    max_points: int = MAX_POINTS,
    remove: str | None = None,
    keep_outliers: bool = False,
    seed: int = 0,
) -> Result:
    """Find the prompts whose vectors are nearest to a prompt's, by an exact search.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    id
        The query prompt's id, or a list of ids.
    k
        The number of neighbors for each query. The query itself is not one.
    by
        A column whose value is shown for each neighbor. None selects `group`, if the store has it.
    where
        Row filters of the form `"column=value"` for the neighbors. The query need not meet them.
    max_points
        Above this number of points, `space` is fitted on a seeded sample of half as many. The search covers all.

    Returns
    -------
    Result
        One row per layer, query and neighbor, nearest first, with the columns `layer`, `id`, `rank`, `neighbor`,
        `distance` (Euclidean, in `space`), `label` (the neighbor's value of `by`) and `text`.

    Examples
    --------
    >>> basinscope.analyze_nearest("run.zarr", "fact-0", k=5, tokens="mean", space="whitened").rows
    """
    require_at_least("--k", k, 1)
    ids = list(dict.fromkeys(map(str, np.atleast_1d(np.asarray(id, dtype=object)))))
    if not ids:
        raise InputError("--id needs at least one prompt id.")

    def analyze_layer(dataset: Dataset) -> Result:
        context = replace(dataset.create_context(exact=True), cache=None)  # the search costs no more than the read
        compute = partial(_find_neighbors, dataset, ids, k, by, where)
        result = get_or_compute_result(NEAREST, context, {"id": ids, "k": k, "by": by}, compute)
        result.parameters["where"] = parse_conditions(where)
        return result

    selection = Selection(layer, tokens, None, space, sae, seed, max_points, keep_outliers, site=site, remove=remove)
    return analyze_each_layer(analyze_layer, store, selection.require_unprojected("A neighbor search"))


def _find_neighbors(dataset: Dataset, ids: list[str], k: int, by: str | None, where: RowCondition | None) -> Result:
    points = dataset.full_dataset
    prompts, candidates = points.prompts, select_rows(points.prompts, where)
    labels = prompts[find_column(prompts.columns, by)] if by else prompts.get("group")
    query_rows = np.array(find_rows_by_id(prompts, ids))
    queries = to_dense(points.select_points(query_rows))[query_rows.argsort().argsort()]  # selected in row order
    distances, tables = points.map_points(partial(_compute_distances, queries.astype(np.float64))), []
    for query_id, row, query_distances in zip(ids, query_rows, distances.T, strict=True):
        others = candidates[candidates != row]
        if not len(others):
            raise InputError(f"No prompt but {query_id!r} is selected, so it has no neighbors. Select more prompts.")
        neighbors = others[query_distances[others].argsort(kind="stable")[:k]]
        table = {"id": query_id, "rank": np.arange(1, len(neighbors) + 1), "neighbor": points.ids[neighbors]}
        table["distance"] = query_distances[neighbors]
        if labels is not None:
            table["label"] = read_labels(labels.iloc[neighbors]).tolist()
        tables.append(pd.DataFrame({**table, "text": prompts["text"].iloc[neighbors].tolist()}))
    summary = {"queries": prompts[["id", "text"]].iloc[query_rows].to_dict("records")}
    return Result(NEAREST.name, pd.concat(tables, ignore_index=True), summary)


def _compute_distances(queries: np.ndarray, block: Points) -> np.ndarray:
    return np.column_stack([compute_distances_to(block, query) for query in queries])
