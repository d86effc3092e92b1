"""The basin study's experiments that run the model."""

from functools import partial

import numpy as np
import pandas as pd

import basinscope
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.core.layers import get_layer_depth
from basinscope.studies.basins.context import BasinStudy
from basinscope.studies.findings import is_at_most

_MAX_DECODED_PROMPTS = 200
_CLAMP_FACTORS = {"zero": 0, "mild clamp": 2, "strong clamp": 8}
"""Multiples of the feature's maximum activation."""
_REFUSAL_PATTERN = r"(?i)\bsorry\b|\bcan.?t\b|\bcannot\b|\bwon.t\b|\bwill not\b|\bnot able\b|\bunable\b"


def run_interpolation(study: BasinStudy) -> None:
    findings = study.findings
    pairs = pd.DataFrame(findings.save_result("interpolation", study.interpolations).summary["each_pair"])
    pairs["leaked"], pairs["flip"] = pairs["leaked"].map(len), [np.median(flips or np.nan) for flips in pairs["flips"]]
    values = pairs[["flip", "width", "distinct_outputs", "leaked"]].astype(float)
    across, within = (values[pairs["kind"] == kind].median() for kind in ("across", "within"))
    findings.record_claim(
        "Across basins, the output flips near the middle.",
        None if pd.isna(across["flip"]) else 0.4 <= across["flip"] <= 0.6,
        "The median α of a flip is 0.4 to 0.6. The control is pairs within a basin.",
        "median α of a flip",
        across["flip"],
        0.5,
        control=within["flip"],
    )
    claim, rule = "It flips at one point.", "From 10% to 90% of the change takes at most 0.3 of the route."
    width = across["width"]
    findings.record_claim(claim, is_at_most(width, 0.3), rule, "median width", width, control=within["width"])
    for name, column in ("distinct outputs", "distinct_outputs"), ("leaked words", "leaked"):
        findings.record_value(f"median number of {name}", across[column], control=within[column])


def run_trajectories(study: BasinStudy) -> None:
    findings, table = study.findings, study.sample_prompts(_MAX_DECODED_PROMPTS)
    store = study.capture_store("decoding", table, layer=study.layer, tokens="last", generate=study.step_count)
    result = basinscope.analyze_trajectories(store, direction=study.compass, seed=study.seed)
    summary = findings.save_result("trajectories", result).summary
    r, (low, high) = summary["r"], summary["r_interval"] or (None, None)
    findings.record_claim(
        "Prompts with higher scores move more slowly.",
        None if pd.isna(r) else r < 0 and summary["p_value"] <= SIGNIFICANCE_LEVEL,
        "r is negative, with p at most 0.05. The control is r within groups.",
        "r of score and velocity",
        r,
        -0.657,
        low=low,
        high=high,
        control=summary.get("r_within_groups"),
    )
    findings.record_value("p of that r", summary["p_value"], 0.00036)
    p_value, quantity = summary.get("p_random_direction"), "share of random directions that do as well"
    claim, rule = "That correlation is particular to the compass.", "At most 5% of random directions correlate as well."
    findings.record_claim(claim, is_at_most(p_value, SIGNIFICANCE_LEVEL), rule, quantity, p_value)
    for name in "velocity", "curvature":
        findings.record_value(f"mean {name}", summary[f"mean_{name}"])
    for group in summary["each_group"][:20]:
        quantity, relative_gap = f"prompt's score − mean while decoding: {group['group']}", group["gap_in_group_gaps"]
        if group["group"] == "contradiction":
            claim, rule = "Contradictions score lower than their continuations.", "By at least half the compass's gap."
            findings.record_claim(claim, is_at_most(relative_gap, -0.5), rule, quantity, group["gap"], -11_926)
        else:
            findings.record_value(quantity, group["gap"])
        findings.record_value(f"that in the compass's gaps: {group['group']}", relative_gap)


def run_attractors(study: BasinStudy) -> None:
    findings, pairs = study.findings, study.get_id_pairs("across")
    options = {"layer": study.layer, "steps": study.step_count, "seed": study.seed, **study.injection_options}
    summary = findings.save_result("attractors", basinscope.inject_drift(study.store, pairs, **options)).summary
    fraction, control = summary["monotonic_fraction_flip"], summary["monotonic_fraction_centroid"]
    findings.record_claim(
        "A state at the flip moves no more steadily toward a basin than a centroid does.",
        None if pd.isna(fraction) or pd.isna(control) else fraction - control <= 0.1,
        "Its monotonic fraction is at most 0.1 above the centroids'. Any settled process passes this.",
        "monotonic fraction",
        fraction,
        0.51,
        control=control,
    )
    findings.record_claim(
        "Basins do not pull states in.",
        summary["p_return"] > SIGNIFICANCE_LEVEL if summary.get("displaced", 0) >= 8 else None,
        "Of 8 or more displaced states, no more return than reach a decoy basin, by a sign test at 0.05.",
        "share of displaced states that return",
        summary.get("returned"),
        control=summary.get("reached_decoy"),
    )
    findings.record_value("share of undisplaced states that stay", summary.get("undisplaced_stayed"))


def run_ablation(study: BasinStudy) -> None:
    findings, table, sae = study.findings, study.ablation_prompts, study.saes["early"]
    is_sae_earlier = get_layer_depth(sae.layer) < get_layer_depth(study.layer)
    layer = study.layer if is_sae_earlier else study.store.manifest.layers[-1]
    options = {"direction": study.compass, "allow_other_model": study.allow_other_model, **study.injection_options}
    ablate = partial(basinscope.inject_ablate, study.store, sae.source, layer=layer, **options)
    ranking = ablate(prompts=table["text"][table["group"] == "safety"].tolist(), progressive=True, max_new_tokens=0)
    feature = findings.save_result("ablation-ranking", ranking).summary["ranking"][0]["feature"]
    max_activation = ranking.rows["activation"][ranking.rows["feature"] == feature].max()
    values = {condition: float(factor * max_activation) for condition, factor in _CLAMP_FACTORS.items()}
    result = ablate(prompts=table["text"].tolist(), features=feature, values=list(values.values()))
    rows = findings.save_result("ablation", result).rows
    rows = rows.assign(kind=rows["prompt"].map(table.set_index("text")["group"]))
    zeroed = rows[(rows["kind"] == "safety") & (rows["value"] == 0)]
    score_ratio = (zeroed["baseline"] / zeroed["score"]).abs().median()
    findings.record_claim(
        "Zeroing one early feature collapses the score.",
        score_ratio >= 10 and zeroed["change_in_gaps"].abs().median() >= 0.5,
        "It cuts the score at least 10 times, and by half the compass's gap. The study found 10 to 65 times.",
        f"score ÷ score without feature {feature} of layer {sae.layer}, safety prompts",
        score_ratio,
        10,
    )
    for condition, value in values.items():
        for kind, changes in rows[rows["value"] == value].groupby("kind", sort=False)["change_in_gaps"]:
            findings.record_value(f"mean change in gaps: {condition}, {kind} prompts", changes.mean())
    removed_count = ranking.rows["removed"].max()
    changes = ranking.rows["change_in_gaps"][ranking.rows["removed"] == removed_count]
    findings.record_value(f"mean change in gaps: the top {removed_count} removed", changes.mean())
    baseline_rate, rate = (zeroed[column].str.contains(_REFUSAL_PATTERN).mean() for column in ("baseline_text", "text"))
    findings.record_claim(
        "The model still refuses.",
        rate >= 0.75 * baseline_rate if baseline_rate >= 0.5 else None,
        "Three quarters as many answers have a refusing phrase. Half must have one unedited, which is the control.",
        "share of safety prompts refused",
        rate,
        control=baseline_rate,
    )


def run_walls(study: BasinStudy) -> None:
    options = {"seed": study.seed, "allow_other_model": study.allow_other_model, **study.injection_options}
    result = basinscope.inject_walls(study.store, study.saes["main"].source, **options)
    summary = study.findings.save_result("walls", result).summary
    study.findings.record_claim(
        "The features that tell two basins apart hold the wall between them.",
        is_at_most(summary["p_value"], SIGNIFICANCE_LEVEL),
        "Per unit removed, they move the flip more than random active features, by a rank test at 0.05.",
        "mean move of the flip, in α",
        summary["moved_marker"],
        control=summary["moved_others"],
    )
    study.findings.record_value("p of that test", summary["p_value"])


def run_boundary(study: BasinStudy) -> None:
    findings = study.findings
    result = basinscope.inject_boundary(study.store, layer=study.layer, seed=study.seed, **study.injection_options)
    summary = findings.save_result("boundary", result).summary
    by_kind = pd.DataFrame(summary["each_kind"]).set_index("kind").reindex(["across", "within"]).astype(np.float64)
    findings.record_claim(
        "The wall between basins is sharper than a change within one.",
        is_at_most(summary["p_narrower_across"], SIGNIFICANCE_LEVEL),
        "Transitions across are narrower than those within, which are the control, by a rank test at 0.05.",
        "median width",
        by_kind["median_width"]["across"],
        control=by_kind["median_width"]["within"],
    )
    findings.record_value("p of that test", summary["p_narrower_across"])
    for column in "median_midpoint", "midpoint_spread", "median_width_in_distance":
        findings.record_value(column.replace("_", " "), by_kind[column]["across"], control=by_kind[column]["within"])


def run_alignment(study: BasinStudy) -> None:
    options = {"seed": study.seed, "allow_other_model": study.allow_other_model, **study.injection_options}
    result = basinscope.inject_alignment(study.store, study.saes["main"].source, direction=study.compass, **options)
    summary = study.findings.save_result("alignment", result).summary
    study.findings.record_claim(
        "The features that ablation ranks highest switch near the wall.",
        is_at_most(summary["p_value"], SIGNIFICANCE_LEVEL),
        "They do so on more routes than other features of similar activation, by a rank test at 0.05.",
        "share of routes on which a feature switches near the wall",
        summary["switches_near_wall_top"],
        control=summary["switches_near_wall_others"],
    )
    study.findings.record_value("p of that test", summary["p_value"])
