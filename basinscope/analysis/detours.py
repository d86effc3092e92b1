"""`analyze detours`: the ratio of the shortest path in the neighbor graph to the Euclidean distance."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.current_basins import BasinOptions, Groups, resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.inheritance import inherit_from_column
from basinscope.analysis.data.pairs import sample_contrasting_pairs
from basinscope.analysis.data.pipeline import analyze_each_layer
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.data.sources import DataSource, open_source
from basinscope.analysis.detour_controls import compute_detour_controls, list_neighbor_counts
from basinscope.analysis.graph import build_graph, find_shortest_path, require_neighbors
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError, require_at_least
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.outputs import check_output_paths
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod, Space
from basinscope.prompts.selection import RowCondition, find_rows_by_id, parse_id_pairs
from basinscope.store.codes import SaeChoice
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result

DETOURS = Method(
    "detours",
    version=4,
    title="Detours",
    description="Geodesic distance ÷ Euclidean distance. p_gaussian tests the ratio against a Gaussian null.",
    report_order=70,
    plot="maps:draw_detours",
    command="analyze detours STORE",
)

_PAIRED_GROUP_COUNT = 6


@document_parameters
def analyze_detours(
    store: DataSource,
    pairs: Iterable[Sequence[object]] | None = None,
    *,
    layer: LayerChoice | None = None,
    k: int = 8,
    draws: int = 50,
    graphml: str | os.PathLike[str] | None = None,
    by: str | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    seed: int = 0,
    space: Space | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
) -> Result:
    """Compare the geodesic distance between two prompts with their Euclidean distance.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    k
        The number of neighbors of each prompt in the graph.
    draws
        The number of prompts whose shortest paths form the controls. 0 skips the controls.
    graphml
        Also write the graph to this file. It requires one layer.

    Returns
    -------
    Result
        One row per layer and pair, with the columns `layer`, `a`, `b`, `linear`, `geodesic`, `ratio` and `route`, and
        the controls `similar_ratio`, `p_similar`, `gaussian_ratio`, `p_gaussian` and `ratio_by_k`. Default pairs also
        have `kind`.

    Examples
    --------
    >>> basinscope.analyze_detours("run.zarr", [("fact-0", "story-3")], layer=8).rows["ratio"]
    """
    require_at_least("--draws", draws, 0)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    source, id_pairs = open_source(store), parse_id_pairs(pairs)
    check_output_paths({"--graphml": graphml}, [source])
    selection = Selection(layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site)
    selection = inherit_from_column(source, selection, None if id_pairs else by)
    if graphml is not None and isinstance(source, StoreReader) and len(selection.resolve_activation_keys(source)) > 1:
        raise InputError("--graphml writes the graph of one layer. Pass one --layer.")

    def analyze_layer(dataset: Dataset) -> Result:
        require_neighbors(dataset, k)
        groups = None if id_pairs else resolve_groups(dataset, by, basin_options)
        dataset = dataset.include_ids([prompt_id for pair in id_pairs for prompt_id in pair])
        if graphml is not None:
            from basinscope.analysis.graph_export import build_labeled_graph, write_graphml

            write_graphml(build_labeled_graph(dataset, k), graphml)
        parameters = {"pairs": id_pairs, "k": k, "draws": draws, "seed": seed, **(groups.parameters if groups else {})}
        context = dataset.create_context(groups.column if groups else None)
        compute = partial(_measure_detours, dataset, id_pairs, groups, k, draws, seed)
        return get_or_compute_result(DETOURS, context, parameters, compute, depends_on=[groups])

    result = analyze_each_layer(analyze_layer, source, selection)
    if graphml is not None:
        result.summary["notes"].append(f"Wrote {graphml}")
    return result


def _measure_detours(
    dataset: Dataset, id_pairs: list[list[str]], groups: Groups | None, k: int, source_count: int, seed: int
) -> Result:
    id_pairs, kinds = sample_contrasting_pairs(dataset, groups, _PAIRED_GROUP_COUNT) if groups else (id_pairs, [])
    if source_count:  # one search caches the neighbors for every k
        dataset.distances.find_neighbors(list_neighbor_counts(k, len(dataset))[-1])
    graph = build_graph(dataset.distances, k)
    pairs = np.reshape(
        find_rows_by_id(dataset.prompts, [prompt_id for pair in id_pairs for prompt_id in pair]), (-1, 2)
    )
    rows = pd.DataFrame(_measure_pair(dataset, graph, a, b) for a, b in pairs.tolist())
    if source_count:
        controls = compute_detour_controls(dataset, pairs, rows["ratio"].to_numpy(), k, source_count, create_rng(seed))
        rows = pd.concat([rows.drop(columns="route"), controls, rows["route"]], axis=1)
    component_count, notes = int(connected_components(graph, directed=False)[0]), []
    summary = {"k": k, "components": component_count, "split": component_count > 1}
    summary["unreachable"] = int(rows["ratio"].isna().sum())
    if groups:
        summary |= groups.summary
        rows.insert(2, "kind", kinds)
        summary |= {f"median_ratio_{kind}": ratios.dropna().median() for kind, ratios in rows.groupby("kind")["ratio"]}
    if component_count > 1:
        notes.append(
            f"The graph is split into {component_count} components, and a pair in two of them has no ratio. "
            "A larger --k may connect them."
        )
    return Result(DETOURS.name, rows, {**summary, "notes": notes})


def _measure_pair(dataset: Dataset, graph: csr_array, a: int, b: int) -> dict[str, Any]:
    distances, path = dataset.distances, find_shortest_path(graph, a, b)
    linear = float(distances.compute_pair_distances([a], [b])[0])
    geodesic = float(distances.compute_pair_distances(path[:-1], path[1:]).sum()) if path else np.nan
    is_duplicate = distances.first_copy[a] == distances.first_copy[b] or linear == 0
    return {
        "a": dataset.ids[a],
        "b": dataset.ids[b],
        "linear": linear,
        "geodesic": geodesic,
        "ratio": 1.0 if is_duplicate else geodesic / linear,
        "route": path and dataset.ids[path].tolist(),
    }
