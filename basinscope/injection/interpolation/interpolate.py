"""`inject interpolate`: interpolate between two prompts' stored activations, and locate where the output flips."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Unpack

import numpy as np
import pandas as pd

from basinscope.analysis.data.current_basins import BasinOptions, resolve_groups
from basinscope.analysis.data.pairs import sample_contrasting_pairs
from basinscope.analysis.data.pipeline import load_dataset, merge_layer_results
from basinscope.analysis.data.selection import Selection
from basinscope.core.errors import require_at_least
from basinscope.core.layers import LayerChoice, get_layer_depth
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import ClusteringMethod
from basinscope.injection.interpolation.comparison import PathComparison
from basinscope.injection.interpolation.layer_widths import add_width_by_layer
from basinscope.injection.interpolation.path_kinds import PathKind, PathSpec, list_statuses
from basinscope.injection.interpolation.paths import (
    InterpolationPath,
    TokenFlip,
    build_alpha_grid,
    find_pair_rows,
    locate_flips,
    measure_transitions,
    resolve_single_token_keys,
)
from basinscope.injection.session import InjectionSession, ModelOptions, document_injection
from basinscope.model.requests import Request
from basinscope.prompts.selection import parse_id_pairs
from basinscope.store.opening import StoreLike
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.manifest import ActivationKey

INTERPOLATION = Method(
    "interpolation",
    version=2,
    title="Interpolations",
    description="Prompt A runs with its activation interpolated toward B's by α. Marks show where the text flips.",
    report_order=140,
    plot="boundaries:draw_interpolation",
    overview_plot="boundaries:draw_width_by_layer",
    command="inject interpolate STORE",
)


@document_injection
def inject_interpolate(
    store: StoreLike,
    pairs: Iterable[Sequence[object]] | None = None,
    *,
    layer: LayerChoice | None = None,
    path: PathKind = "linear",
    k: int = 8,
    steps: int = 11,
    max_new_tokens: int = 30,
    locate: bool = True,
    tokens: str | None = None,
    by: str | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    method: ClusteringMethod | None = None,
    basin_sample: Sequence[int] | None = None,
    keep_outliers: bool = False,
    **model_options: Unpack[ModelOptions],
) -> Result:
    """Run prompt A with one token's activation moved along a path to B's, and decode greedily, for each pair and α.

    Parameters
    ----------
    pairs
        Pairs `(A, B)` of prompt ids. None selects one pair across the two largest basins or groups, and one in each.
        Several layers share the pairs of the one nearest two thirds of the depth.
    path
        `"linear"`; `"slerp"`, which rotates about the origin; or `"geodesic"`, the shortest path in the neighbor graph.
    k
        The number of neighbors of each prompt in the graph of a geodesic path.
    steps
        The number of values of α, from 0 to 1.
    locate
        Refine each flip between grid points, and measure the transition of the next token's distribution.

    Returns
    -------
    Result
        One row per layer, pair and α, with the columns `layer`, `a`, `b`, `kind` (across or within, if `pairs` is
        None), `alpha`, `flipped`, `progress` (with `locate`), `text` and `leaked` (words specific to B). The
        summary's "each_pair" has the flips, and the transition's midpoint and width. Several layers add
        "width_by_layer". A `path` that is not linear adds the column `status` (measured or no path), and with `locate`,
        `linear_progress` and a comparison with the straight line in "each_pair".

    Examples
    --------
    >>> basinscope.inject_interpolate("run.zarr", [("fact-0", "story-0")], layer=8).summary["each_pair"]
    """
    alphas, path_spec = build_alpha_grid(steps), PathSpec(path, k)
    require_at_least("--max-new-tokens", max_new_tokens, 1)
    basin_options, given_pairs = BasinOptions(eps, min_samples, method, basin_sample), parse_id_pairs(pairs)
    session = InjectionSession(store, **model_options)
    comparison = PathComparison(session) if locate and not path_spec.is_linear else None

    keys = resolve_single_token_keys(session.store, layer, tokens)
    id_pairs, kinds, groups = given_pairs, list[str](), None
    basin_parameters, basin_summary = dict[str, Any](), dict[str, Any]()
    if path == "geodesic" and keep_outliers:
        basin_parameters["keep_outliers"] = True
    if not given_pairs:
        pair_key = min(keys, key=lambda key: abs(get_layer_depth(key.layer) - 2 * session.store.block_count / 3))
        dataset = load_dataset(session.store, Selection(pair_key.layer, pair_key.tokens, keep_outliers=keep_outliers))
        groups = resolve_groups(dataset, by, basin_options)
        id_pairs, kinds = sample_contrasting_pairs(dataset, groups, 2)
        basin_parameters = groups.parameters | dataset.outlier_parameters
        basin_summary = dataset.annotate_summary(groups.summary, groups.column)

    def interpolate_layer(key: ActivationKey) -> Result:
        summary = {"layer": key.layer, **basin_summary}
        if groups and key != pair_key:
            summary["notes"] = [*summary["notes"], f"The pairs were selected at layer {pair_key.layer}."]
        selection = Selection(key.layer, key.tokens, keep_outliers=keep_outliers)
        pair_rows = find_pair_rows(session.store, key, id_pairs)
        labels = pd.DataFrame(id_pairs, columns=["a", "b"]).assign(**{"kind": kinds} if kinds else {})

        def compute() -> Result:
            paths = path_spec.build_paths(session, key, pair_rows, partial(load_dataset, session.store, selection))
            texts = session.store.prompts["text"].to_numpy()[pair_rows]
            # The tables are indexed by pair. Those without a path get null measurements in the joins.
            rows, each_pair = _interpolate_paths(session, paths, labels, alphas, max_new_tokens, locate, comparison)
            each_pair = labels.join(each_pair).assign(a_text=texts[:, 0], b_text=texts[:, 1])
            rows = _complete_rows(rows, labels, alphas)
            rows.insert(0, "layer", key.layer)
            if not path_spec.is_linear:
                statuses = list_statuses(paths, len(labels))
                rows["status"], each_pair["status"] = np.repeat(statuses, steps), statuses
            notes = [*summary.get("notes", ()), *path_spec.describe_missing_paths(paths, id_pairs)]
            return Result(
                INTERPOLATION.name, rows, {**summary, "each_pair": each_pair.to_dict("records"), "notes": notes}
            )

        parameters = {"pairs": id_pairs, "steps": steps, "max_new_tokens": max_new_tokens, "locate": locate}
        parameters |= {"layer": key.layer, "tokens": key.tokens, "kinds": kinds, **basin_parameters}
        parameters |= path_spec.parameters
        context = session.create_context(key)
        return get_or_compute_result(INTERPOLATION, context, parameters, compute, depends_on=[groups])

    results = list(map(interpolate_layer, keys))
    transitions = pd.DataFrame(
        {"layer": result.summary["layer"], **pair} for result in results for pair in result.summary["each_pair"]
    )
    return add_width_by_layer(merge_layer_results(results, session.store, layer is None), transitions)


def _interpolate_paths(
    session: InjectionSession,
    paths_by_pair: dict[int, InterpolationPath],
    labels: pd.DataFrame,
    alphas: np.ndarray,
    max_new_tokens: int,
    locate: bool,
    comparison: PathComparison | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the measurements of each pair and α, and those of each pair, both indexed by the pair's index."""
    paths, pair_indices = list(paths_by_pair.values()), list(paths_by_pair)
    prompt_texts = session.store.prompts["text"].to_numpy()
    session.require_context(labels["a"][pair_indices].tolist(), [path.token_ids for path in paths], max_new_tokens)
    requests = [path.create_request(alpha, max_new_tokens=max_new_tokens) for path in paths for alpha in alphas]
    # Words can leak from B's continuation as well as from its prompt. In an imported store, B can lack a text.
    for path in paths:
        a, b = path.curve.store_rows[[0, -1]]
        token_ids, _ = session.get_stored_prompt(b if prompt_texts[b] else a)
        token_limit = session.model.clamp_max_new_tokens(token_ids, max_new_tokens)
        requests.append(Request(token_ids, max_new_tokens=token_limit))
    responses, texts = session.generate_texts(requests, "Interpolating")
    generated_ids = [r.new_tokens if r.end_token is None else [*r.new_tokens, r.end_token] for r in responses]

    records: list[tuple[bool, str, list[str]]] = []
    pair_records, flips = [], []
    for index, path in enumerate(paths):
        offset, (a_text, b_text) = index * len(alphas), prompt_texts[path.curve.store_rows[[0, -1]]]
        outputs = np.array(texts[offset : offset + len(alphas)], dtype=object)
        is_flipped = np.concatenate([[False], outputs[1:] != outputs[:-1]])
        b_words = _extract_words(f"{b_text} {texts[index - len(paths)]}") - _extract_words(f"{a_text} {outputs[0]}")
        leaked_words = [sorted(_extract_words(output) & b_words) for output in outputs]
        records += zip(is_flipped, outputs, leaked_words, strict=True)
        pair_records.append((len(set(outputs)), alphas[is_flipped], sorted(set().union(*leaked_words))))
        for step in np.flatnonzero(is_flipped):
            before, after = generated_ids[offset + step - 1 : offset + step + 1]
            prefix = [token for token, _ in takewhile(lambda ids: ids[0] == ids[1], zip(before, after, strict=False))]
            flips.append(TokenFlip(path, alphas[step - 1], alphas[step], prefix, before[len(prefix)]))
    rows = pd.DataFrame(records, pd.MultiIndex.from_product([pair_indices, alphas]), ["flipped", "text", "leaked"])
    each_pair = pd.DataFrame(pair_records, columns=["distinct_outputs", "flips", "leaked"], dtype=object)
    if locate:
        flip_alphas = iter(locate_flips(session, flips))
        each_pair["flips"] = each_pair["flips"].map(lambda grid_alphas: [next(flip_alphas) for _ in grid_alphas])
        transitions, progress = measure_transitions(session, paths, alphas)
        rows.insert(1, "progress", progress.ravel())
        each_pair = each_pair.join(transitions)
    if comparison:
        comparisons, line_progress = comparison.compare_paths(paths, alphas)
        rows.insert(2, "linear_progress", line_progress.ravel())
        each_pair = each_pair.join(comparisons)
    return rows, each_pair.set_axis(pair_indices)


def _complete_rows(rows: pd.DataFrame, labels: pd.DataFrame, alphas: np.ndarray) -> pd.DataFrame:
    """Return a row for every pair of `labels` and every α, with the pair's labels."""
    rows = rows.reindex(pd.MultiIndex.from_product([labels.index, alphas])).reset_index(drop=True)
    rows["flipped"] = rows["flipped"].eq(True)
    grid = labels.loc[labels.index.repeat(len(alphas))].assign(alpha=np.tile(alphas, len(labels)))
    return grid.reset_index(drop=True).join(rows)


def _extract_words(text: str) -> set[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return set(re.findall(r"\w\w+", text.casefold())) - ENGLISH_STOP_WORDS
