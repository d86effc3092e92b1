"""The fold study's experiments on threshold coefficients. Literal layers and coefficients are GPT-2's."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import basinscope
from basinscope.core.result import Result
from basinscope.injection.metrics import DIGITS
from basinscope.store.schema.checksums import compute_checksum
from basinscope.studies.findings import is_at_least, is_at_most
from basinscope.studies.fold.context import DIRECTION_ROLES, FoldStudy

_CONTROL_COUNT = 100
_PUBLISHED_CONTEXT_THRESHOLDS = (13, 24, 26, 28, 29, 30)
_PUBLISHED_CONTEXT_CHECKSUM = "9751e4e9a9025fd2"
"""The checksum of the author's six prompts, to which those thresholds apply."""


def _fit_first_four_direction(study: FoldStudy) -> str:
    """Fit the direction of the published run on GPT-2 Medium, and return its label."""
    groups = [("id=" + study.get_prompt_ids(role).head(4)).tolist() for role in DIRECTION_ROLES["8+8"]]
    study.fit_direction("first-four", groups)
    return "first-four"


def _find_thresholds(study: FoldStudy, label: str, role: str, **options: object) -> Result:
    options = {"draws": study.resample_count, "seed": study.seed, **options}
    return study.run_injection(basinscope.inject_threshold, label, role, **options)


def _get_crossed_alphas(result: Result) -> pd.Series:
    return result.rows["alpha"][result.rows["status"] == "crossed"]


def run_dose(study: FoldStudy) -> None:
    rows = study.run_sweep("8+8", "probe", 3, [0, 20, 30]).rows
    study.record_rows(rows, "8+8, L{layer}, α = {alpha:g}", "value", [0.883, 0.878, 0.001])
    sweep = partial(study.run_injection, basinscope.inject_sweep)
    if study.published_model == "gpt2-medium":
        rows = sweep(_fit_first_four_direction(study), "probe", layer=6, alphas=[20, 40]).rows
        study.record_rows(rows, "first four, L{layer}, α = {alpha:g}", "value")
    curve = sweep("8+8", "probe", layer=study.scale_layer(3), alphas=np.linspace(0, study.scale_alpha(60, 3), 61))
    values, alphas = study.findings.save_result("dose-response", curve).rows[["value", "alpha"]].to_numpy().T
    relative_decrease = (values[0] - np.minimum.accumulate(values)) / (np.ptp(values) or 1)
    start, end = np.interp([0.1, 0.9], relative_decrease + 1e-9 * np.arange(len(values)), alphas)
    has_crossed = values[0] > study.metric_threshold > values.min()
    study.findings.record_claim(
        "The choice flips sharply.",
        end - start < start if has_crossed else None,
        "The push from 10% to 90% of the fall is less than the push before it. The curve must cross the line.",
        "width of the fall ÷ the push before it",
        (end - start) / start if has_crossed else None,
    )


def run_logit_gap(study: FoldStudy) -> None:
    targets = study.metric.parameters["target"] or DIGITS
    result = study.run_sweep("4+4", "probe", 3, [0, 19, 20, 25, 30], metric="margin", target=targets, against=None)
    rows = study.findings.save_result("logit-gap", result).rows
    study.record_rows(rows, "4+4, L{layer}, α = {alpha:g}", "value")
    slopes = np.abs(np.diff(rows["value"]) / np.diff(rows["alpha"]))
    ratio = slopes[2] / max(slopes[0], 1e-12)
    study.findings.record_claim(
        "The logit gap is flat, then steep.",
        ratio >= 10 if rows["value"].iloc[0] > 0 > rows["value"].iloc[-1] else None,
        "It is at least 10 times steeper. The gap must change sign within these strengths.",
        "slope from the third strength to the fourth ÷ from the first to the second",
        ratio,
        study.get_published(70),
    )


def run_random(study: FoldStudy) -> None:
    layer, alpha, threshold = study.scale_layer(3), study.scale_alpha(30, 3), study.metric_threshold
    options = {"below": threshold, "draws": _CONTROL_COUNT, "seed": study.seed}
    options |= dict.fromkeys(("shuffled", "covariance"), bool(study.resample_count))
    result = study.run_injection(basinscope.inject_controls, "8+8", "probe", layer=layer, alpha=alpha, **options)
    rows = study.findings.save_result("random", result).rows
    has_crossed = rows["crossed"][0] and rows["baseline"][0] > threshold
    controls = [
        ("random", "random", 0),
        ("shuffled", "shuffled-label", None),
        ("covariance", "covariance-matched", None),
    ]
    for kind, name, published in controls if study.resample_count else controls[:1]:
        count = rows["crossed"][rows["kind"] == kind].sum()
        study.findings.record_claim(
            f"The direction flips the choice, and {name} directions do not.",
            count <= 5 if has_crossed else None,
            "At most 5 of 100 cross the line. The direction itself must cross it at this strength.",
            f"{name} directions of {_CONTROL_COUNT} that cross, L{layer}, α = {alpha:g}",
            count,
            study.get_published(published),
        )
    for control in result.summary["each_control"]:
        study.findings.record_value(f"p of as large a change from {control['kind']} directions", control["p_value"])


def run_context(study: FoldStudy) -> None:
    result = _find_thresholds(study, "8+8", "context", layer=study.scale_layer(3), fraction=0.5)
    rows, alphas = study.findings.save_result("context", result).rows, _get_crossed_alphas(result)
    is_published = compute_checksum(rows["prompt"].tolist()).startswith(_PUBLISHED_CONTEXT_CHECKSUM)
    published = _PUBLISHED_CONTEXT_THRESHOLDS if is_published else ()
    study.record_rows(rows, "8+8, L{layer}, halving threshold: {prompt}", "alpha", published)
    study.record_rows(rows, "baseline: {prompt}", "baseline")
    ratio = alphas.max() / alphas.min()
    claim, rule = "The threshold depends on the context.", "The largest is at least 1.5 times the smallest."
    holds = ratio >= 1.5 if len(alphas) > 1 else None
    study.findings.record_claim(claim, holds, rule, "largest threshold ÷ smallest", ratio, study.get_published(2.3))


def run_asymmetry(study: FoldStudy) -> None:
    layer, threshold = study.scale_layer(3), study.metric_threshold
    create = _find_thresholds(study, "4+4", "create", layer=layer, below=threshold)
    destroy = _find_thresholds(study, "4+4", "destroy", layer=layer, above=threshold, reverse=True)
    for role, result, published in ("create", create, 24), ("destroy", destroy, 100):
        study.record_rows(result.rows, f"4+4, L{{layer}}, {role} threshold: {{prompt}}", "alpha")
        quantity = f"mean {role} threshold, of those that crossed"
        study.findings.record_value(quantity, _get_crossed_alphas(result).mean(), study.get_published(published))
    rows = pd.concat([create.rows.assign(way="create"), destroy.rows.assign(way="destroy")], ignore_index=True)
    study.findings.save_result("asymmetry", replace(create, rows=rows))
    ratio = _get_crossed_alphas(destroy).mean() / _get_crossed_alphas(create).mean()
    is_irreversible = len(_get_crossed_alphas(create)) and (destroy.rows["status"] == "never").all()
    study.findings.record_claim(
        "The flip is easier one way than the other.",
        True if is_irreversible else is_at_least(ratio, 2),
        "The mean threshold back is at least twice the mean forward, or only the forward push ever crosses.",
        "destroy ÷ create",
        ratio,
        study.get_published(4.1),
    )


def run_both_signs(study: FoldStudy) -> None:
    rows = study.run_sweep("8+8", "probe", 3, [40, -40]).rows
    study.record_rows(rows, "8+8, L{layer}, α = {alpha:+g}", "value", [0.01, 0.90])


def _record_easiest_layer(study: FoldStudy, layer: int | None, qualifier: str, published: float | None = None) -> None:
    first, last = study.scale_layer(2), max(study.scale_layer(2), study.scale_layer(4) - 1)
    study.findings.record_claim(
        f"The flip is easiest at GPT-2's layers 2 and 3{qualifier}.",
        None if layer is None else first <= layer <= last,
        f"The lowest threshold is at layers {first} to {last}.",
        f"easiest layer{qualifier}",
        layer,
        study.get_published(published),
    )


def run_depth(study: FoldStudy) -> None:
    result = _find_thresholds(study, "4+4", "probe", layer="all", below=study.metric_threshold)
    rows = study.findings.save_result("depth", result).rows
    study.record_rows(rows, "4+4, threshold at L{layer}", "alpha", [51, 42, 27, 25, 32, 33, *[None] * 5, 101])
    _record_easiest_layer(study, result.summary.get("easiest_layer"), "", 3)
    rows = rows.drop(columns=["low", "high"], errors="ignore")
    study.record_rows(rows, "4+4, threshold ÷ norm at L{layer}", "relative_alpha")
    _record_easiest_layer(study, result.summary.get("easiest_layer_for_its_norm"), ", relative to the norm")


def run_depth_controls(study: FoldStudy) -> None:
    findings = study.findings
    if study.resample_count:
        rows = study.run_sweep("8+8", "probe", 3, [20, 30], read_at="output").rows
        study.record_rows(rows, "8+8, same site, L{layer}, α = {alpha:g}", "value")
        options = {"layer": "all", "below": study.metric_threshold, "read_at": "output", "draws": 0}
        result = findings.save_result("depth-same-site", _find_thresholds(study, "8+8", "probe", **options))
        study.record_rows(result.rows, "8+8, same site, threshold at L{layer}", "alpha")
        _record_easiest_layer(study, result.summary.get("easiest_layer"), ", with the direction read where it is added")
    if study.published_model == "pythia-160m":
        result = findings.save_result(
            "depth-halving", _find_thresholds(study, "8+8", "probe", layer="1-6", fraction=0.5)
        )
        study.record_rows(result.rows, "8+8, halving threshold at L{layer}", "alpha")
        layer, quantity = result.summary["easiest_layer"], "easiest layer for halving"
        claim, rule = "In Pythia the flip is easiest at layers 3 and 4.", "The lowest of layers 1 to 6 is 3 or 4."
        findings.record_claim(claim, None if layer is None else layer in (3, 4), rule, quantity, layer, 3)


def run_distance(study: FoldStudy) -> None:
    findings, direction, layer = study.findings, study.fit_direction("8+8"), study.scale_layer(3)
    options = {"layer": "all", "below": study.metric_threshold, "read_at": "output"}
    result = study.run_injection(basinscope.inject_distance, None, "probe", direction=direction, **options)
    rows = findings.save_result("distance", result).rows.set_index("layer")
    thresholds = _find_thresholds(study, "8+8", "probe", draws=0, **options).rows.set_index("layer")
    distances = rows["distance"].where(rows["status"] == "crossed")
    alphas = thresholds["alpha"].where(thresholds["status"] == "crossed")
    for index, status in rows["status"].items():
        quantity = f"shortest distance, beside the 8+8 same-site threshold, at L{index}"
        findings.record_value(quantity, distances[index], control=alphas[index], status=status)
    ratios = alphas / distances
    findings.record_claim(
        "The threshold along the direction is the depth of the basin.",
        is_at_most(ratios[layer], 2),
        "It is at most twice the shortest distance found in any direction, which is an upper bound. Both must cross.",
        f"8+8 same-site threshold ÷ shortest distance, L{layer}",
        ratios[layer],
    )
    findings.record_value("median of that ratio over the layers", ratios.dropna().median())
    findings.record_value(f"cosine of the shortest perturbation with the direction, L{layer}", rows["cosine"][layer])
    _record_easiest_layer(study, result.summary.get("nearest_layer"), ", in any direction")


def run_exponent(study: FoldStudy) -> None:
    label, published = "4+4", study.get_published(0.45)
    options: dict[str, object] = {"layer": study.scale_layer(4)}
    if study.published_model == "gpt2-medium" and study.has_roles(*DIRECTION_ROLES["8+8"]):
        label, options, published = _fit_first_four_direction(study), {"layer": 6, "temperatures": "1:3:0.5"}, 0.57
    scan = partial(study.run_injection, basinscope.inject_temperature, label, "probe", below=study.metric_threshold)
    result = study.findings.save_result("exponent", scan(**options))
    study.record_rows(result.rows, f"{label}, L{{layer}}, threshold at T = {{temperature:g}}", "alpha")
    study.record_rows(result.rows, "no push, T = {temperature:g}", "baseline")
    if study.resample_count and study.published_model == "gpt2":
        study.record_rows(scan(temperatures=[3, 5], **options).rows, "no push, T = {temperature:g}", "baseline")
    (fit,) = result.summary["fits"]
    low, high = fit["exponent_low"], fit["exponent_high"]
    study.findings.record_claim(
        "The threshold falls with temperature by a fold's exponent, a half.",
        None if low is None else False if not low <= 0.5 <= high else True if low > 0.25 and high < 0.75 else None,
        "The 95% interval holds 0.5 and lies within 0.25 to 0.75. It does not hold if the interval excludes 0.5.",
        "δ",
        fit["exponent"],
        published,
        low=low,
        high=high,
    )
    study.findings.record_value("δ without the lowest temperature", fit["exponent_without_coldest"])
