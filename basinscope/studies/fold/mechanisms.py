"""The fold study's experiments on which components cause the flip. Literal layers and coefficients are GPT-2's."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import basinscope
from basinscope.core.errors import InputError
from basinscope.injection.metrics import DIGITS, resolve_token_ids
from basinscope.studies.fold.context import FoldStudy


def run_swap(study: FoldStudy) -> None:
    layers, threshold = [study.scale_layer(layer) for layer in (3, 4, 5, 6)], study.metric_threshold
    result = study.run_injection(basinscope.inject_swap, "8+8", "probe", layer=layers)
    rows = study.findings.save_result("swap", result).rows
    study.record_rows(rows, "8+8, L{layer}", "value", [None, None, 0.002])
    study.record_rows(rows, "change in norm, as a share, L{layer}", "norm_change", [None, None, 0.001])
    row = rows.set_index("layer").loc[study.scale_layer(5)]
    study.findings.record_claim(
        "Swapping one projection flips the choice, and barely changes the norm.",
        row["value"] < threshold and abs(row["norm_change"]) < 0.05 if row["baseline"] > threshold else None,
        f"At layer {study.scale_layer(5)} it crosses the line, and the norm changes by under 5%.",
        "layers at which the swap crosses",
        (rows["value"] < threshold).sum(),
    )


def run_damping(study: FoldStudy) -> None:
    options = {"direction": study.fit_direction("comma"), "direction_layer": study.scale_layer(4)}
    layers = range(study.scale_layer(5), study.model.block_count)
    result = study.run_injection(basinscope.inject_damp, None, "comma-probe", layer=layers, **options)
    rows = study.findings.save_result("damping", result).rows
    study.record_rows(rows, "projection at d = {factor:g}", "projection", [7.4, 3.2, -2.7])
    undamped, _, damped = rows["projection"]
    study.findings.record_claim(
        "The later blocks drive the state toward the structural reading.",
        undamped > 0 > damped,
        "The projection is positive undamped, and negative at d = 0.25.",
        "fall in the projection from d = 1 to 0.25",
        undamped - damped,
        study.get_published(10.1),
    )


def run_heads(study: FoldStudy) -> None:
    options = {"layer": study.scale_layer(2), "alpha": study.scale_alpha(30, 2)}
    steer_heads = partial(study.run_injection, basinscope.inject_heads, "8+8", "context", **options)
    try:
        result = steer_heads(method="slice")  # the published method
    except InputError:  # slices exist only if head count × head width equals the model's width
        result = steer_heads(method="fit")
        study.findings.notes.append(
            "The heads' total width is not the model's, so the heads experiment uses fit, not slice."
        )
    by_prompt = pd.DataFrame(study.findings.save_result("heads", result).summary["each_prompt"])
    study.record_rows(by_prompt, "L{layer}, head with the lowest value: {prompt}", "lowest_head")
    counts = by_prompt["lowest_head"].value_counts()
    study.findings.record_claim(
        "One head carries the push best.",
        counts.iloc[0] >= 0.8 * len(by_prompt) if len(by_prompt) > 2 else None,
        "The same head is lowest for at least four fifths of three or more prompts.",
        f"prompts of {len(by_prompt)} for which head {counts.index[0]} is lowest",
        counts.iloc[0],
        study.get_published(5),
    )


def run_components(study: FoldStudy) -> None:
    steer = partial(study.run_injection, basinscope.inject_components, "8+8", "probe")
    results = {layer: steer(layer=study.scale_layer(layer), alpha=study.scale_alpha(30, layer)) for layer in (2, 3, 4)}
    rows = pd.concat([result.rows for result in results.values()], ignore_index=True)
    study.findings.save_result("components", replace(results[2], rows=rows))
    study.record_rows(rows, "8+8, L{layer}, α = {alpha:g}, at the {component}", "value")
    for layer, verb, comparative, expected in [
        (2, "amplifies", "more", "strengthens the push"),
        (4, "resists", "less", "weakens the push"),
    ]:
        (summary,), (before_mlp, after_mlp) = results[layer].summary["each_prompt"], results[layer].rows["value"]
        study.findings.record_claim(
            f"The MLP of layer {summary['layer']} {verb} a push.",
            None if summary["mlp"] == "changes little" else summary["mlp"] == expected,
            f"A push that the MLP sees does {comparative} than one at its output.",
            f"L{summary['layer']}, value when the MLP sees the push − when it does not",
            before_mlp - after_mlp,
        )


def run_independence(study: FoldStudy) -> None:
    names = [study.fit_direction("4+4"), study.fit_direction("bat")]
    options = {"layer": study.scale_layer(4), "alpha": study.scale_alpha(30, 4), "seed": study.seed}
    result = study.run_injection(basinscope.inject_cross, None, "bat-animal", directions=names, **options)
    rows = study.findings.save_result("independence", result).rows
    rows = rows[(rows["pushed"] == names[0]) & (rows["read"] == names[1])]
    cosine = rows["cosine"].iloc[0]
    study.findings.record_claim(
        "Another ambiguity has an unrelated direction.",
        abs(cosine) < 0.2,
        "The cosine is within 0.2 of zero.",
        f"cosine of 4+4 and bat at the input of block {options['layer']}",
        cosine,
        study.get_published(-0.077),
    )
    study.findings.record_value(
        f"bat readout: size of the change in the last layer's bat score, in gaps, at α = {options['alpha']:g}; "
        "the control is random pushes",
        np.sqrt((rows["change_in_gaps"] ** 2).mean()),
        control=np.sqrt((rows["random_change_in_gaps"] ** 2).mean()),
    )


def run_dominance(study: FoldStudy) -> None:
    findings, options = study.findings, {"alpha": study.scale_alpha(40, 3), "below": study.metric_threshold}
    result = study.run_injection(basinscope.inject_dominance, "4+4", "probe", **options)
    summary, rows = findings.save_result("dominance", result).summary, result.rows.set_index(["layer", "later_layer"])
    findings.record_claim(
        "Of two neighbouring layers, the later one wins.",
        summary["later_wins_of_neighbours"] >= 0.9 * summary["neighbours"] if summary["contested"] else None,
        "It wins at least nine tenths of them. Some earlier push must cross the line alone.",
        f"neighbours of {summary['neighbours']} that the later layer wins, α = {rows['alpha'].iloc[0]:g}",
        summary["later_wins_of_neighbours"],
        study.get_published(11),
    )
    if (pair := (study.scale_layer(2), study.scale_layer(8))) in rows.index:
        findings.record_claim(
            "An early layer can beat a much later one.",
            rows.loc[pair, "winner"] == "earlier" if rows.loc[pair, "contested"] else None,
            "The value is past the line. The earlier push must cross it alone.",
            "L{} against L{}".format(*pair),
            rows.loc[pair, "value"],
            study.get_published(0.049),
        )
    findings.record_value(f"pairs of {summary['pairs']} that the later layer wins", summary["later_wins"])
    quantity = f"pairs that it wins of the {summary['contested']} whose earlier push crosses alone"
    findings.record_value(quantity, summary["later_wins_of_contested"])


def run_split_brain(study: FoldStudy) -> None:
    name, has_controls = study.fit_direction("4+4"), bool(study.resample_count)
    steering = [(name, study.scale_layer(layer), study.scale_alpha(a, layer)) for layer, a in ((3, -50), (8, 50))]
    options = {"at": "newest", "alone": has_controls, "unpushed": has_controls, "max_new_tokens": 15}
    result = study.run_injection(basinscope.inject_generate, None, "split-brain", pushes=steering, **options)
    rows = study.findings.save_result("split-brain", result, figure=False).rows
    target_ids = set(resolve_token_ids(study.model, study.metric.parameters["target"] or DIGITS))
    # By condition, the continuations with no target token: both interventions, the baseline, then each one alone.
    counts = rows["token_ids"].map(target_ids.isdisjoint).groupby(rows["pushes"], sort=False).sum()
    values = rows["value"][rows["pushes"] == counts.index[0]]
    study.findings.record_claim(
        "Under opposed pushes, the text follows the later one.",
        counts.iloc[0] >= 0.9 * len(values) if counts.get("none", 0) < 0.9 * len(values) else None,
        "At least nine tenths have no target token. Fewer must have none with no push, which is the control.",
        f"continuations of {len(values)} with no target token, under {counts.index[0]}",
        counts.iloc[0],
        study.get_published(19),
        control=counts.get("none"),
    )
    study.findings.record_value("prompts whose value is under 0.1", (values < 0.1).sum())
    for condition, count in counts.iloc[2:].items():
        study.findings.record_value(f"continuations with no target token, under {condition} alone", count)


def run_inception(study: FoldStudy) -> None:
    story_rows, threshold = study.run_sweep("4+4", "story", 4, [-100]).rows, study.metric_threshold
    probe_rows = study.findings.save_result("inception", study.run_sweep("4+4", "probe", 4, [20, 30, 40, 50])).rows
    study.record_rows(probe_rows, "4+4, L{layer}, probe, α = {alpha:g}", "value", [None, None, None, 0.001])
    study.findings.record_claim(
        "A push can remove the reading, but cannot plant it where the context offers none.",
        story_rows["value"].max() < threshold if probe_rows["value"].iloc[-1] < threshold else None,
        "The story stays below the line. The probe must cross it at half that strength.",
        f"4+4, L{study.scale_layer(4)}, story, α = {story_rows['alpha'][0]:g}",
        story_rows["value"].max(),
        study.get_published(0.010),
    )
