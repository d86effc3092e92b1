"""`inject boundary`: flip positions on paths across two basins or groups, compared with paths within them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.rank_tests import MIN_RANK_TEST_SIZE, compute_rank_test_p_value
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.current_basins import BasinOptions, resolve_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pairs import sample_pairs, select_two_groups
from basinscope.analysis.data.pipeline import load_dataset, merge_layer_results
from basinscope.analysis.data.selection import Selection
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod
from basinscope.injection.interpolation.comparison import PathComparison
from basinscope.injection.interpolation.layer_widths import add_width_by_layer
from basinscope.injection.interpolation.path_kinds import PathKind, PathSpec, list_statuses
from basinscope.injection.interpolation.paths import (
    ALPHA_GRID,
    TokenFlip,
    build_alpha_grid,
    locate_flips,
    measure_transitions,
    resolve_single_token_keys,
)
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.prompts.selection import RowCondition
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

BOUNDARY = Method(
    "boundary",
    version=2,
    title="Boundary",
    description="Flip positions on paths between two basins, compared with paths within them.",
    report_order=150,
    plot="boundaries:draw_boundary",
    overview_plot="boundaries:draw_width_by_layer",
    command="inject boundary STORE",
)

_MEDIAN_COLUMNS = "change", "midpoint", "width", "width_in_distance"
_COMPARED_COLUMNS = ["matched_largest_step", "linear_largest_step", "output_distance", "linear_output_distance"]


@document_injection
def inject_boundary(
    store: StoreLike,
    *,
    layer: LayerChoice | None = None,
    by: str | None = None,
    between: Sequence[object] | None = None,
    count: int = 20,
    path: PathKind = "linear",
    k: int = 8,
    steps: int = 11,
    seed: int = 0,
    tokens: str | None = None,
    where: RowCondition | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    keep_outliers: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Measure the next token's transition on paths across two basins or groups, and on paths within them.

    Parameters
    ----------
    count
        The maximum number of pairs across the two groups, and of pairs within them.
    path
        `"linear"`; `"slerp"`, which rotates about the origin; or `"geodesic"`, the shortest path in the neighbor graph.
    k
        The number of neighbors of each prompt in the graph of a geodesic path.
    steps
        The number of values of α, from 0 to 1, between which each crossing is refined.

    Returns
    -------
    Result
        One row per layer and pair, with the columns `layer`, `a`, `b`, `kind` (across or within), `distance`, `flip`
        (the α at which the top token changes), `change` (the total variation distance between the endpoints),
        `midpoint`, `width` and `width_in_distance`. The summary's "p_narrower_across" compares the widths. Several
        layers add "width_by_layer". A `path` that is not linear adds the columns `status` (measured or no path),
        `route`, `length`, `largest_step` and `output_distance`, and the straight line's values with the prefix
        `linear_`. `matched_largest_step` is `largest_step` with steps as long as the line's.

    Examples
    --------
    >>> basinscope.inject_boundary("run.zarr", by="group", between=["fact", "story"]).summary["each_kind"]
    """
    alphas, path_spec = build_alpha_grid(steps), PathSpec(path, k)
    basin_options = BasinOptions(eps, min_samples, method, basin_sample)
    session = InjectionSession(store, **model_options)
    comparison = None if path_spec.is_linear else PathComparison(session)

    def measure_layer(key: ActivationKey) -> Result:
        dataset = load_dataset(session.store, Selection(key.layer, key.tokens, where, keep_outliers=keep_outliers))
        groups = resolve_groups(dataset, by, basin_options)
        members = select_two_groups(dataset, groups, between)
        across_pairs, within_pairs = sample_pairs(members, count, create_rng(seed))
        parameters = {"layer": key.layer, "tokens": key.tokens, "where": dataset.where, **groups.parameters}
        parameters |= {"between": list(members), "count": count, "seed": seed, **dataset.outlier_parameters}
        parameters |= path_spec.parameters | ({} if steps == len(ALPHA_GRID) else {"steps": steps})

        def compute() -> Result:
            result = _measure_pairs(session, dataset, across_pairs, within_pairs, path_spec, alphas, comparison)
            summary = {"layer": dataset.layer, "between": list(members), **groups.summary, **result.summary}
            return replace(result, summary=dataset.annotate_summary(summary, groups.column))

        depends_on = [groups, dataset.rows[across_pairs], dataset.rows[within_pairs]]
        return get_or_compute_result(BOUNDARY, session.create_context(key), parameters, compute, depends_on=depends_on)

    results = list(map(measure_layer, resolve_single_token_keys(session.store, layer, tokens)))
    result = merge_layer_results(results, session.store, layer is None)
    return add_width_by_layer(result, result.rows)


def _measure_pairs(
    session: InjectionSession,
    dataset: Dataset,
    across_pairs: np.ndarray,
    within_pairs: np.ndarray,
    path_spec: PathSpec,
    alphas: np.ndarray,
    comparison: PathComparison | None,
) -> Result:
    pairs = np.vstack([across_pairs, within_pairs])
    paths_by_pair = path_spec.build_paths(session, dataset.activation_key, dataset.rows[pairs], lambda: dataset)
    paths, pair_indices = list(paths_by_pair.values()), list(paths_by_pair)
    rows = pd.DataFrame({"layer": dataset.layer, "a": dataset.ids[pairs[:, 0]], "b": dataset.ids[pairs[:, 1]]})
    rows["kind"] = ["across"] * len(across_pairs) + ["within"] * len(within_pairs)
    rows = rows.assign(distance=dataset.distances.compute_pair_distances(*pairs.T), flip=np.nan)
    progress = np.full((len(pairs), len(alphas)), np.nan)
    transitions, progress[pair_indices] = measure_transitions(session, paths, alphas)
    rows = rows.join(transitions.set_axis(pair_indices))
    flipping_paths = {index: path for index, path in paths_by_pair.items() if len(set(path.endpoint_top_tokens)) > 1}
    flips = [TokenFlip(path, 0, 1, (), path.endpoint_top_tokens[0]) for path in flipping_paths.values()]
    rows.loc[list(flipping_paths), "flip"] = locate_flips(session, flips)
    rows["width_in_distance"] = rows["width"] * rows["distance"]
    if comparison:
        rows = rows.join(comparison.compare_paths(paths, alphas)[0].set_axis(pair_indices))
        rows = rows.assign(width_in_distance=rows["width"] * rows["length"])
        rows["status"] = list_statuses(paths_by_pair, len(rows))
    summary = _summarize_kinds(rows)
    if comparison:
        summary["median_comparison"] = (
            rows.groupby("kind", as_index=False)[_COMPARED_COLUMNS].median().to_dict("records")
        )
    summary["notes"] += path_spec.describe_missing_paths(paths_by_pair, dataset.ids[pairs].tolist())
    return Result(BOUNDARY.name, rows, summary, arrays={"alphas": alphas, "progress": np.nan_to_num(progress, nan=-1)})


def _summarize_kinds(rows: pd.DataFrame) -> dict[str, Any]:
    each_kind = [
        {"kind": kind, "pairs": len(kind_rows), "flipping": kind_rows["flip"].count()}
        | {f"median_{column}": kind_rows[column].dropna().median() for column in _MEDIAN_COLUMNS}
        | {"midpoint_spread": kind_rows["midpoint"].std()}
        for kind, kind_rows in rows.groupby("kind")
    ]
    within_widths, across_widths = (rows["width"][rows["kind"] == kind].dropna() for kind in ("within", "across"))
    p_value, notes = compute_rank_test_p_value(within_widths, across_widths), []
    if p_value is None:
        notes.append(f"The rank test needs {MIN_RANK_TEST_SIZE} pairs of each kind that have a transition.")
    return {"each_kind": each_kind, "p_narrower_across": p_value, "notes": notes}
