"""Console summaries of the demo and the studies."""

import shlex
import shutil
import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from basinscope.commands.terminal import emit_result, print_table
from basinscope.core.progress import create_console
from basinscope.core.text import escape_control_characters

if TYPE_CHECKING:
    from basinscope import Result

_CLAIM_COLUMNS = ["experiment", "claim", "quantity", "published", "measured", "control", "verdict"]


def print_summary(result: Result, as_json: bool, csv: Path | None, plot: None) -> None:
    if as_json or csv:
        emit_result(result, as_json, csv)
    elif "verdict" in result.rows:
        _print_study_summary(result)
    else:
        _print_demo_summary(result)


def _print_section(heading: str, *lines: str) -> None:
    console = create_console()
    console.print(f"\n{heading}", style="bold")
    for line in lines:
        console.print(escape_control_characters(line), soft_wrap=True)


def _print_demo_summary(result: Result) -> None:
    import pandas as pd

    summary, clusters, console = result.summary, result.summary["clusters"], create_console()
    _print_section(
        f"1. Clusters: {clusters['clusters']} at layer {clusters['layer']}, found without labels",
        f"{summary['prompts']} model-written prompts on eight topics, run through {summary['model']}.",
        f"Agreement of the clusters of their mean vectors with the topics (ARI): {clusters['ari_with_groups']:.2f}.",
    )
    headings = {"cluster": "cluster", "size": "size", "groups": "topics", "keywords": "keywords"}
    print_table([{heading: row[key] for key, heading in headings.items()} for row in clusters["each_cluster"]])
    console.print(
        f"For comparison, the last token's states at layer {summary['layer']} form {summary['basins']} basin(s), "
        f"with an ARI of {summary['ari_with_groups']:.2f}."
    )

    _print_section("2. Detours: the geodesic distance between two prompts ÷ their Euclidean distance")
    detours = pd.DataFrame(summary["detours"])[["a", "b", "kind", "ratio", "gaussian_ratio", "p_gaussian"]]
    connected = detours.dropna(subset="ratio")
    print_table(connected.groupby("kind", sort=False).head(4).to_dict("records"))
    for kind, ratios in connected.groupby("kind", sort=False)["ratio"]:
        console.print(f"Median of {len(ratios)} pairs {kind} clusters: {ratios.median():.2f}.")
    if disconnected_count := len(detours) - len(connected):
        console.print(f"{disconnected_count} more pairs are not connected in the neighbor graph.")

    _print_section("3. Flips: run prompt A, with its last token's state interpolated toward B's by α")
    for pair in summary["each_pair"][:2]:
        heading = "Across clusters" if pair["kind"] == "across" else "Within one cluster"
        _print_section(heading, f"A: {pair['a_text']}", f"B: {pair['b_text']}")
        rows = result.rows[(result.rows["a"] == pair["a"]) & (result.rows["b"] == pair["b"])]
        for text, equal_rows in groupby(rows.itertuples(), lambda row: row.text):
            alphas = [f"{row.alpha:.1f}" for row in equal_rows]
            interval = f"{alphas[0]} to {alphas[-1]}" if len(alphas) > 1 else alphas[0]
            console.print(f"  α {interval:<11}{escape_control_characters(text, console.width - 16)}", soft_wrap=True)
    console.print("\nGreedy text changes whenever the top tokens differ, so a flip alone does not prove a boundary.")

    _print_section(
        "4. Features: a small SAE of the last token's states, and the features that mark a topic or a basin",
        f"It explains {summary['sae_explained_variance']:.0%} of the variance of held-out prompts.",
    )
    print_table(summary["markers"][:8])

    # After `make demo` the executable is in .venv, which is not on the PATH.
    executable = "basinscope" if shutil.which("basinscope") else shlex.quote(sys.argv[0])
    store = shlex.quote(summary["store"])
    _print_section("The report and the figures", summary["report"], summary["map"], summary["flips"])
    _print_section(
        "Try next",
        f"{executable} analyze nearest {store} --id cooking-0",
        f"{executable} analyze probe {store} --by group --plot probe.png",
        f"{executable} analyze direction {store} --name food --toward group=cooking --away group=astronomy",
        f"{executable} inject interpolate {store} --pair cooking-0 astronomy-0 --layer 24",
        f"{executable} inject ablate {store} --sae {shlex.quote(summary['sae'])} --direction food --layer 24 "
        "--prompt 'Stir the soup and add some'",
        f"{executable} report {store} --by cluster --out {shlex.quote(summary['report'])}",
        f"{executable} capture YOUR_PROMPTS.csv --model openai-community/gpt2 --out yours.zarr",
    )


def _print_study_summary(result: Result) -> None:
    claims = result.rows.dropna(subset="verdict")
    print_table(claims[_CLAIM_COLUMNS].to_dict("records"), max_rows=len(claims))
    emit_result(result, as_json=False, csv=None, table=False)
    path = f"{result.summary['out']}/findings.csv"
    print(escape_control_characters(f"All {len(result.rows)} measurements, and each verdict's rule: {path}"))
