"""Console summaries of the demo and the studies."""

import shlex
import shutil
import sys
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
    summary, clusters, layer = result.summary, result.summary["clusters"], result.summary["layer"]
    _print_section(
        "1. What is in the prompts?",
        f"{summary['model']} read {summary['prompts']} model-written prompts on eight topics.",
        f"Without the labels, its activations at layer {clusters['layer']} form {clusters['clusters']} cluster(s).",
        f"Their agreement with the topics is {clusters['ari_with_groups']:.2f} (ARI: 0 is chance, 1 is perfect).",
    )
    headings = {"cluster": "cluster", "groups": "its prompts' topics", "keywords": "its prompts' keywords"}
    print_table([{heading: row[key] for key, heading in headings.items()} for row in clusters["each_cluster"]])

    _print_section(
        "2. What does each topic mean to the model?",
        f"A topic's direction is its mean activation at layer {layer}, minus the overall mean.",
        "Added to unrelated text, it makes the model predict these tokens (the Jacobian lens).",
    )
    print_table([{"topic": topic, "tokens": _join_tokens(tokens)} for topic, tokens in summary["words"].items()])

    _print_section(
        "3. Which features does it use?",
        "A small sparse autoencoder split each token's activation into features, without the labels.",
        "This is each topic's best feature, and its AUC (0.5 is chance, 1 separates the topic perfectly).",
    )
    print_table(
        [
            {"topic": row["topic"], "feature": row["feature"], "AUC": f"{row['auc']:.2f}"}
            | {"fires most on": _join_tokens(row["top_tokens"]), "for example": row["contexts"][0]}
            for row in summary["features"]
        ]
    )

    _print_section(
        "4. Can a direction steer it?",
        f"The model continues “{result.rows['prompt'].iloc[0]}”, with a topic's direction added at layer {layer}.",
    )
    labels = result.rows["topic"].fillna("nothing")
    print_table(
        [{"added": label, "continuation": f"…{text}"} for label, text in zip(labels, result.rows["text"], strict=True)]
    )

    # After `make demo` the executable is in .venv, which is not on the PATH.
    executable = "basinscope" if shutil.which("basinscope") else shlex.quote(sys.argv[0])
    store, steering_options = (
        shlex.quote(summary["store"]),
        f"--layer {layer} --alpha {result.parameters['alpha']} --relative",
    )
    feature = summary["features"][0]["feature"]
    _print_section("The report has all of this, on one offline page", summary["report"])
    _print_section(
        "Try next",
        f"{executable} analyze nearest {store} --id cooking-0 --tokens mean",
        f"{executable} inject lens {store} --sae {shlex.quote(summary['sae'])} --feature {feature}",
        f"{executable} analyze direction {store} --name music --toward group=music --away 'group!=music' --tokens mean",
        f"{executable} inject generate {store} --direction music {steering_options} --prompt 'My favorite thing is'",
        f"{executable} report {store} --by cluster --out {shlex.quote(summary['report'])}",
        f"{executable} capture YOUR_PROMPTS.csv --model openai-community/gpt2 --out yours.zarr",
    )


def _join_tokens(tokens: list[str]) -> str:
    """Tokens that differ only in case or in surrounding spaces are listed once."""
    return ", ".join(dict.fromkeys(token.strip().lower() for token in tokens))


def _print_study_summary(result: Result) -> None:
    claims = result.rows.dropna(subset="verdict")
    print_table(claims[_CLAIM_COLUMNS].to_dict("records"), max_rows=len(claims))
    emit_result(result, as_json=False, csv=None, table=False)
    path = f"{result.summary['out']}/findings.csv"
    print(escape_control_characters(f"All {len(result.rows)} measurements, and each verdict's rule: {path}"))
