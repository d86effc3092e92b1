"""Controls of the basin study's interpolations: injection at earlier layers, and along geodesic paths."""

import networkx as nx
import numpy as np
import pandas as pd

import basinscope
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.core.errors import InputError
from basinscope.studies.basins.context import BasinStudy
from basinscope.studies.findings import is_at_most

_PAIRS_PER_KIND = 10
_MIN_SIGNED_RANK_PAIRS = 5  # with fewer, no outcome reaches the significance level
_LAYER_COUNT = 4
_PUBLISHED_NEIGHBOR_COUNT = 8
_GEODESIC_STEP_COUNT = 21


def _select_pairs(study: BasinStudy) -> pd.DataFrame:
    """Return the first pairs of each kind of the `boundary` experiment, whose result is cached."""
    rows = basinscope.inject_boundary(study.store, layer=study.layer, seed=study.seed, **study.injection_options).rows
    return rows[["a", "b", "kind"]].groupby("kind").head(_PAIRS_PER_KIND).reset_index(drop=True)


def _compute_signed_rank_p_value(smaller: pd.Series, greater: pd.Series) -> float | None:
    """Test whether `smaller` tends to be below `greater`, over the pairs that have both. None if those are too few."""
    from scipy.stats import wilcoxon

    if len(differences := (greater - smaller).dropna()) < _MIN_SIGNED_RANK_PAIRS:
        return None
    return float(wilcoxon(differences, alternative="greater").pvalue) if differences.any() else 1.0


def run_sharpness(study: BasinStudy) -> None:
    findings, pairs = study.findings, _select_pairs(study)
    candidates = [layer for layer in study.store.layers if isinstance(study.layer, int) and layer <= study.layer]
    if len(candidates) < 2:
        raise InputError(f"The store has no block before layer {study.layer}. Capture an earlier one with --layer.")
    layers = np.unique(np.quantile(candidates, np.linspace(0, 1, _LAYER_COUNT), method="nearest")).tolist()
    id_pairs = pairs[["a", "b"]].to_numpy().tolist()
    result = basinscope.inject_interpolate(
        study.store, id_pairs, layer=layers, max_new_tokens=1, **study.injection_options
    )
    summaries = findings.save_result("sharpness", result).summary["by_layer"]
    widths = pd.DataFrame({s["layer"]: [pair["width"] for pair in s["each_pair"]] for s in summaries}, dtype=float)
    across, within = (widths[pairs["kind"] == kind] for kind in ("across", "within"))
    first, last = layers[0], layers[-1]
    p_value = _compute_signed_rank_p_value(across[first], across[last])
    findings.record_claim(
        "Flips sharpen when the state is injected at an earlier layer.",
        is_at_most(p_value, SIGNIFICANCE_LEVEL),
        f"Transitions across basins are narrower at layer {first} than at layer {last}, which is the control, by a "
        f"signed-rank test of {_MIN_SIGNED_RANK_PAIRS} or more pairs at 0.05.",
        f"median width at layer {first}",
        across[first].dropna().median(),
        control=across[last].dropna().median(),
    )
    findings.record_value("p of that test", p_value)
    for layer in layers:
        quantity = f"median width across basins, beside within, at layer {layer}"
        findings.record_value(quantity, across[layer].dropna().median(), control=within[layer].dropna().median())


def _find_connecting_neighbor_count(study: BasinStudy, pairs: pd.DataFrame) -> int:
    """Double the published number of neighbors until every pair has a path."""
    neighbor_count = _PUBLISHED_NEIGHBOR_COUNT
    while True:
        graph = basinscope.neighbour_graph(study.store, layer=study.layer, k=neighbor_count)
        if all(nx.has_path(graph, pair.a, pair.b) for pair in pairs.itertuples()):
            return neighbor_count
        neighbor_count = min(2 * neighbor_count, len(graph) - 1)


def run_geodesic(study: BasinStudy) -> None:
    findings, neighbor_count = study.findings, _find_connecting_neighbor_count(study, _select_pairs(study))
    options = {"layer": study.layer, "count": _PAIRS_PER_KIND, "seed": study.seed, **study.injection_options}
    result = basinscope.inject_boundary(
        study.store, path="geodesic", k=neighbor_count, steps=_GEODESIC_STEP_COUNT, **options
    )
    rows = findings.save_result("geodesic", result).rows.query("kind == 'across'")
    rows = rows[rows["route"].map(len) > 2]  # a geodesic of one edge is the straight line, so it tests nothing
    steps, line_steps = rows["matched_largest_step"], rows["linear_largest_step"]
    p_value = _compute_signed_rank_p_value(steps, line_steps)
    test = f"by a signed-rank test of {_MIN_SIGNED_RANK_PAIRS} or more pairs across basins that share no edge, at 0.05"
    findings.record_claim(
        "The geodesic path avoids the flip.",
        None if p_value is None else p_value <= SIGNIFICANCE_LEVEL and steps.median() <= line_steps.median() / 2,
        f"The median is at most half the straight line's, which is the control, and it is lower {test}.",
        "median largest change of the output in one step, with steps of equal length",
        steps.median(),
        control=line_steps.median(),
    )
    findings.record_value("p of that test", p_value)
    quantity = "median largest change of the output in one step, with equally many steps"
    findings.record_value(quantity, rows["largest_step"].median(), control=line_steps.median())
    p_value = _compute_signed_rank_p_value(rows["output_distance"], rows["linear_output_distance"])
    findings.record_claim(
        "Outputs on the geodesic path stay nearer those of real prompts.",
        is_at_most(p_value, SIGNIFICANCE_LEVEL),
        f"They are nearer than on the straight line, which is the control, {test}.",
        "median distance to the nearest real output",
        rows["output_distance"].median(),
        control=rows["linear_output_distance"].median(),
    )
    findings.record_value("p of that test", p_value)
    findings.record_value("median length ÷ the straight line's", (rows["length"] / rows["linear_length"]).median())
    findings.record_value("neighbors that connect every pair", neighbor_count, _PUBLISHED_NEIGHBOR_COUNT)
