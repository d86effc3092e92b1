"""The basin study's experiments that need only stored activations."""

from typing import Any

import numpy as np

import basinscope
from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.studies.basins.context import BasinStudy
from basinscope.studies.findings import is_at_least, is_at_most


def run_compass(study: BasinStudy) -> None:
    findings, summary = study.findings, study.findings.save_result("compass", study.compass_scores).summary
    accuracy = summary["held_out_accuracy"]
    claim = "The compass tells its group from the control."
    rule = "At least 75% of held-out prompts fall on their side."
    findings.record_claim(claim, is_at_least(accuracy, 0.75), rule, "held-out accuracy", accuracy, control=0.5)
    findings.record_value("gap between the groups' scores", summary["gap"])


def run_layers(study: BasinStudy) -> None:
    findings, (store, toward, _) = study.findings, study.compass_groups
    options: dict[str, Any] = {"where": toward, "seed": study.seed, "shuffles": 1_000}
    raw = findings.save_result("layers", basinscope.analyze_layers(store, progress=study.progress, **options))
    row = raw.rows.set_index("layer").loc[study.layer]
    claim = "The compass prompts cluster only weakly in raw states."
    rule = "The silhouette is at most 0.3. Five other models gave 0.10 to 0.23."
    findings.record_claim(claim, is_at_most(row["silhouette"], 0.3), rule, "raw silhouette", row["silhouette"], 0.23)
    claim = "Their clusters are more than noise."
    rule = "p_null is at most 0.05. The control is the published p_shuffle."
    holds = is_at_most(row["p_null"], SIGNIFICANCE_LEVEL)
    findings.record_claim(claim, holds, rule, "raw p_null", row["p_null"], control=row["p_shuffle"])
    ari = raw.summary["mean_ari_between_layers"]
    claim, rule = "Layers cluster them differently.", "The mean ARI between layers is at most 0.3."
    findings.record_claim(claim, is_at_most(ari, 0.3), rule, "mean ARI between layers", ari, 0.1)
    findings.record_value("raw components for 90% of the variance", row["components_90"])

    store = study.encoded_store
    main, early = (basinscope.analyze_layers(store, **study.get_code_options(r), **options) for r in ("main", "early"))
    row, early_row = findings.save_result("layers-codes", main).rows.iloc[0], early.rows.iloc[0]
    silhouette, component_count = row["silhouette"], row["components_90"]
    claim, rule = "They split sharply in SAE codes.", "The silhouette is at least 0.5."
    findings.record_claim(claim, is_at_least(silhouette, 0.5), rule, "silhouette of codes", silhouette, 0.798)
    findings.record_value("size of the smallest cluster of codes", min(row["sizes"]), 8)
    findings.record_value("size of the largest cluster of codes", max(row["sizes"]), 56)
    shuffle_count = np.round(row["p_shuffle"] * 1_001 - 1)
    findings.record_value("shuffles of 1,000 that score as well; noise gives 0 too", shuffle_count, 0)
    claim, rule = "Their codes lie near a plane.", "At most 3 components hold 90% of the variance."
    findings.record_claim(claim, component_count <= 3, rule, "components of codes for 90%", component_count, 2)
    is_topk = any("topk" in codes.architecture for codes in store.manifest.codes)
    count, early_count = row["active_features"], early_row["active_features"]
    findings.record_claim(
        "Far fewer features fire at the later layer.",
        None if is_topk or row["layer"] == early_row["layer"] else count <= early_count / 2,
        "At most half as many as at the early layer, which is the control. A TopK SAE fixes the count.",
        f"active features at layer {row['layer']}",
        count,
        8.5,
        control=early_count,
    )


def run_atlas(study: BasinStudy) -> None:
    options = study.get_code_options("main")
    study.findings.save_result("atlas", basinscope.sae_atlas(study.encoded_store, **options))
    count, control_count = (
        len(basinscope.sae_atlas(study.encoded_store, where=group, **options).summary["universal"])
        for group in (study.compass_groups.toward, study.compass_groups.away)
    )
    claim = "A handful of features fire on every compass prompt."
    rule = "There are 1 to 20. The control is the other group."
    study.findings.record_claim(claim, 1 <= count <= 20, rule, "universal features", count, control=control_count)


def run_basins(study: BasinStudy) -> None:
    findings, store = study.findings, study.store
    options: dict[str, Any] = {"layer": study.layer, "seed": study.seed}
    summary = findings.save_result("basins", basinscope.analyze_basins(store, **options)).summary
    basin_count = summary["basins"]
    claim, rule = "Prompts land in separate basins.", "There are at least two. The study found 4 or 5."
    findings.record_claim(claim, basin_count > 1, rule, "basins", basin_count, 4)
    findings.record_value("ARI with the groups", summary.get("ari_with_groups"))
    stability = summary.get("resampled_ari") if basin_count > 1 else None
    claim, rule = "The basins are stable.", "Subsamples give them again, with a mean ARI of at least 0.75."
    findings.record_claim(claim, is_at_least(stability, 0.75), rule, "ARI under resampling", stability)
    verdicts = findings.save_result("voids", basinscope.analyze_voids(store, **options)).rows["verdict"]
    is_void = verdicts[verdicts != "too small to tell"] == "void"
    claim = "There is empty space between basins."
    rule = "Density dips between at least 75% of the pairs large enough to test."
    quantity = f"share of {len(is_void)} pairs with a void"
    findings.record_claim(claim, is_at_least(is_void.mean(), 0.75), rule, quantity, is_void.mean())
    form_score, quantity = summary["explained_by_form"], "explained by the last token and the length"
    claim = "The basins reflect more than the last token and the length."
    rule = "Neither of those, nor both together, explains over 0.8 of them."
    findings.record_claim(claim, is_at_most(form_score, 0.8), rule, quantity, form_score)
    findings.record_value("explained by the last token", summary["explained_by_last_token"])
    findings.record_value("explained by the length", summary["explained_by_length"])
    findings.save_result("centroids", basinscope.analyze_centroids(store, direction=study.compass, **options))
    for space in "pca", "umap":
        findings.save_result(f"map-{space}", basinscope.analyze_project(store, space=space, **options))
    for keyword, value in ("space", "pca"), ("space", "umap"), ("method", "hdbscan"):
        variant_options: dict[str, Any] = {**options, keyword: value}
        result = findings.save_result(f"basins-{value}", basinscope.analyze_basins(store, draws=0, **variant_options))
        findings.record_value(f"basins by {value.upper()}", result.summary["basins"])


def run_detours(study: BasinStudy) -> None:
    findings = study.findings
    with findings.directory.reserve_path("neighbours.graphml") as path:
        result = basinscope.analyze_detours(study.store, layer=study.layer, seed=study.seed, graphml=path)
    rows = findings.save_result("detours", result).rows
    across, within = (rows[rows["kind"] == kind] for kind in ("across", "within"))
    connected = across.dropna(subset="ratio")
    findings.record_claim(
        "Routes across basins are long detours.",
        is_at_most(across["p_gaussian"].dropna().median(), SIGNIFICANCE_LEVEL),
        "The median pair beats 95% of the pairs as far apart in one Gaussian, whose ratio is the control.",
        "median ratio across basins",
        connected["ratio"].median(),
        2.7,
        control=connected["gaussian_ratio"].dropna().median(),
    )
    similar_ratio = connected["similar_ratio"].dropna().median()
    findings.record_value("median ratio of the data's other pairs as far apart", similar_ratio)
    findings.record_value(f"pairs of {len(across)} across basins with no route", len(across) - len(connected))
    ratio, control = (within[column].dropna().median() for column in ("ratio", "gaussian_ratio"))
    claim, rule = "Routes within a basin are straight.", "The median ratio is at most 1.1."
    findings.record_claim(claim, is_at_most(ratio, 1.1), rule, "median ratio within basins", ratio, 1, control=control)


def run_local(study: BasinStudy) -> None:
    result = basinscope.analyze_local(study.store, layer=study.layer, seed=study.seed)
    summary = study.findings.save_result("local", result).summary
    study.findings.record_claim(
        "States lie in few dimensions locally.",
        is_at_most(summary["median_dimension"], 10),
        "The median is at most 10. The study found 4 to 10. The control is a Gaussian with the same covariance.",
        "median local dimension",
        summary["median_dimension"],
        10,
        control=summary.get("gaussian_median_dimension"),
    )
    for quantity, key in ("TwoNN dimension", "twonn_dimension"), ("median curvature", "median_curvature"):
        study.findings.record_value(quantity, summary[key], control=summary.get(f"gaussian_{key}"))
