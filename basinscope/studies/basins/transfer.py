"""The basin study's experiments on two models."""

import pandas as pd

import basinscope
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.studies.basins.context import BasinStudy
from basinscope.studies.findings import is_at_least, is_at_most

_CLAIMS = {
    "cka": "Both models arrange the prompts alike.",
    "procrustes": "A rotation maps one model's states on to the other's.",
    "probe_transfer": "A probe transfers between the models.",
    "basin_ari": "The models agree on the basins.",
}


def run_compare(study: BasinStudy) -> None:
    findings, pairs, other_store = study.findings, study.get_id_pairs(), study.transfer_stores.other
    comparison = basinscope.analyze_compare(study.store, other_store, seed=study.seed)
    for row in findings.save_result("compare", comparison).rows.itertuples():
        rule = "It beats at least 95% of shuffled pairings, whose mean is the control."
        holds = is_at_most(row.p_value, SIGNIFICANCE_LEVEL)
        findings.record_claim(_CLAIMS[row.measure], holds, rule, row.measure, row.value, control=row.null)

    detours, other_detours = (basinscope.analyze_detours(store, pairs, draws=0) for store in (study.store, other_store))
    differences = detours.rows["ratio"] - findings.save_result("detours-other", other_detours).rows["ratio"]
    findings.record_value(f"mean difference in the detour ratios of {len(pairs)} pairs", differences.abs().mean())
    other_interpolations = study.interpolate_pairs(other_store, study.other_model)
    midpoints, other_midpoints = (
        pd.DataFrame(result.summary["each_pair"])["midpoint"].astype(float)
        for result in (study.interpolations, findings.save_result("interpolation-other", other_interpolations))
    )
    mean_error = (midpoints - other_midpoints).abs().mean()
    baseline_error = (midpoints[other_midpoints.notna()] - 0.5).abs().mean()
    findings.record_claim(
        "The same pairs flip at the same points in both models.",
        is_at_most(mean_error, min(0.1, baseline_error)),
        "The midpoints differ by at most 0.1, and by no more than from a guess of 0.5, which is the control.",
        "mean difference of the midpoints",
        mean_error,
        control=baseline_error,
    )


def run_control(study: BasinStudy) -> None:
    findings, stores = study.findings, study.transfer_stores
    control = basinscope.analyze_compare(stores.control, stores.other_control, seed=study.seed)
    control_rows = findings.save_result("control", control).rows.set_index("measure")
    sample = [f"id={prompt_id}" for prompt_id in study.sample_prompts(len(stores.control))["id"]]
    comparison = basinscope.analyze_compare(study.store, stores.other, where=sample, draws=0, seed=study.seed)
    for measure in "cka", "procrustes":
        value, control_value = comparison.rows.set_index("measure")["value"][measure], control_rows["value"][measure]
        findings.record_claim(
            f"By {measure}, these prompts transfer better than unrelated ones.",
            is_at_least(value - control_value, 0.05),
            "By at least 0.05, on as many prompts. The control is the bundled everyday sentences.",
            f"{measure} on {len(stores.control)} prompts",
            value,
            control=control_value,
        )
        findings.record_value(
            f"{measure} of the unrelated prompts", control_value, control=control_rows["null"][measure]
        )
