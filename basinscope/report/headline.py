"""The summary at the top of the report: a title, the test results as sentences, and a card for each group."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.analysis.centroids import analyze_centroids
from basinscope.analysis.data.current_basins import analyze_current_basins, describe_clustering
from basinscope.analysis.detours import analyze_detours
from basinscope.analysis.voids import analyze_voids
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.report.formatting import format_count
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

_MIN_PROMPTS = 10
_MAX_CARDS = 12
_MAX_VOID_GROUPS = 200
_SELECTION_PARAMETERS = ("layer", "tokens", "site", "space", "sae", "where", "seed", "max_points", "keep_outliers")
_CLUSTER_TEST_FINDINGS = {
    "modularity": "Their modularity is higher than that of unstructured data",
    "valley": "A valley in density separates some of these clusters from the rest",
}


@dataclass
class Card:
    value: str
    """The basin's number or the column's value."""
    size: int
    central_ids: list[str]


@dataclass
class Headline:
    title: str
    sentences: list[str]
    cards: list[Card] = field(default_factory=list)
    cards_title: str = ""


def build_headline(
    store: StoreReader, key: ActivationKey, seed: int, by: str | None = None, basin_space: str = "raw"
) -> Headline:
    """Describe the current basins in `basin_space`, or the groups of column `by`. It caches analyses in `store`."""
    if len(store) < _MIN_PROMPTS:
        return Headline(format_count(len(store), "prompt"), [f"The analyses require at least {_MIN_PROMPTS} prompts."])
    options: dict[str, Any] = {"layer": key.layer, "tokens": key.tokens, "site": key.site, "seed": seed}
    unit = "tokens" if key.tokens == "all" else "prompts"
    if by is not None:
        return _build_column_headline(store, by, unit, options)
    options["space"] = basin_space
    summary = analyze_current_basins(store, **options).summary
    title = f"{format_count(summary['basins'], 'basin')} at layer {key.layer}"
    outlier_count = len(summary.get("outliers", ()))
    sentences = [
        f"{summary.get('points', summary['prompts']) - outlier_count:,} {unit} were clustered without labels, "
        f"and {summary['noise']:,} {'is' if summary['noise'] == 1 else 'are'} in no basin.",
        f"Basins used: {describe_clustering(summary)}, in {basin_space} space.",
    ]
    if outlier_count:
        sentences.append(f"Outliers excluded from the fit: {outlier_count:,}.")
    if summary["basins"] == 0:
        return Headline(title, sentences)
    if summary["basins"] > 1:
        sentences += _describe_valley_test(summary.get("p_valley"))
        sentences += _describe_voids(store, summary["basins"], "basins", options)
        sentences += _describe_controls(summary.get("resampled_ari"), summary["explained_by_form"], "basins")
    elif summary["eps_chosen"] or summary["method"] == "hdbscan":
        sentences.append("No valley in density was found, so they are one cluster.")
    sentences += _describe_detours(store, "basins", options)
    if summary.get("approximate"):
        sentences.append(f"These results are approximate: they were fitted on a sample of {summary['sample']:,}.")
    return Headline(title, sentences, *_build_cards(analyze_centroids(store, **options).rows, "basin"))


def build_cluster_headline(clusters: Result, column: str) -> Headline:
    """Describe the result of `analyze_clusters` that wrote `column`."""
    summary, groups = clusters.summary, pd.DataFrame(clusters.summary["each_cluster"])
    sentences = [
        f"{groups['size'].sum():,} prompts were clustered without labels, by their {summary['tokens']} vectors."
    ]
    if (p_null := summary["p_null"]) is None:
        sentences.append("The clusters were not tested against a null distribution.")
    elif len(groups) == 1:
        sentences.append(f"No split of them is better than one of unstructured data ({_format_p_value(p_null)}).")
    else:
        sentences.append(f"{_CLUSTER_TEST_FINDINGS[summary['p_null_test']]} ({_format_p_value(p_null)}).")
        sentences += _describe_controls(summary["resampled_ari"], summary["explained_by_form"], "clusters")
    if (ari := summary.get("ari_with_groups")) is not None:
        compared = escape_control_characters(summary.get("by") or "group", 60)
        sentences.append(f"Their agreement with the column {compared} is {ari:.2f} (ARI).")
    options = {name: clusters.parameters[name] for name in _SELECTION_PARAMETERS if name in clusters.parameters}
    sentences += _describe_detours(clusters.source, "clusters", {**options, "by": column})
    cards = _build_cards(groups.rename(columns={"cluster": "basin"}), "cluster")
    return Headline(f"{format_count(len(groups), 'cluster')} at layer {summary['layer']}", sentences, *cards)


def _build_column_headline(store: StoreReader, by: str, unit: str, options: dict[str, Any]) -> Headline:
    options = {**options, "by": by}
    centroids, column = analyze_centroids(store, **options), escape_control_characters(by, 60)
    rows, silhouette = centroids.rows, centroids.summary["silhouette"]
    sentences = [f"{rows['size'].sum():,} {unit} are grouped by the column {column}."]
    if pd.notna(silhouette):
        sentences.append(f"The groups' silhouette is {silhouette:.2f}.")
    if len(rows) > 1:
        sentences += _describe_voids(store, len(rows), "groups", options)
        sentences += _describe_detours(store, "groups", options)
    title = f"{format_count(len(rows), 'group')} by {column} at layer {options['layer']}"
    return Headline(title, sentences, *_build_cards(rows, "group"))


def _build_cards(groups: pd.DataFrame, noun: str) -> tuple[list[Card], str]:
    """Return a card for the largest of `groups`, which has the columns of `analyze_centroids`, and their title."""
    largest = groups.sort_values("size", ascending=False, kind="stable").head(_MAX_CARDS)
    cards = [Card(str(row["basin"]), row["size"], row["central_ids"]) for row in largest.to_dict("records")]
    count = format_count(len(groups), noun)
    return cards, f"The {len(cards)} largest of {count}" if len(cards) < len(groups) else f"The {count}"


def _format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _describe_valley_test(p_value: float | None) -> list[str]:
    if p_value is None:
        return []
    qualifier = f"({_format_p_value(p_value)}, corrected for finding the basins in the same data)"
    if p_value <= SIGNIFICANCE_LEVEL:
        return [f"A valley in density separates some of these basins from the rest {qualifier}."]
    return [f"These basins may be fragments of one cluster: no valley is significant {qualifier}."]


def _describe_voids(store: StoreReader, group_count: int, noun: str, options: dict[str, Any]) -> list[str]:
    if group_count > _MAX_VOID_GROUPS:
        return []
    summary = analyze_voids(store, **options).summary
    tested_count, untested_count = summary["tested_pairs"], summary["pairs"] - summary["tested_pairs"]
    if not tested_count:
        return [f"The {noun} are too small to test for voids between them."]
    finding = f"There is a void between {summary['voids']:,} of the {format_count(tested_count, 'pair')} of {noun}"
    if untested_count:
        finding += f" that could be tested. The {noun} are too small in {format_count(untested_count, 'other pair')}"
    return [f"{finding}."]


def _describe_detours(store: StoreReader, noun: str, options: dict[str, Any]) -> list[str]:
    ratios = analyze_detours(store, **options).rows.query("kind == 'across'")["ratio"]
    if ratios.isna().all():
        return [f"No route through nearest neighbors joins two of the largest {noun}."] if len(ratios) else []
    return [
        f"Routes between the largest {noun} are a median {ratios.median():.1f} times the straight line: see Detour."
    ]


def _describe_controls(resampled_ari: float | None, form_score: float | None, noun: str) -> list[str]:
    """Describe the stability under subsampling, and the fraction that the last token and the length explain."""
    if resampled_ari is None:
        sentences = ["Their stability was not measured: subsamples retain too few members of each."]
    else:
        outcome = f"the same {noun}" if resampled_ari >= 0.75 else f"other {noun}, so these are unstable"
        sentences = [f"Subsamples give {outcome} (ARI {resampled_ari:.2f})."]
    if form_score is not None:
        caveat = ", so they may reflect form and not meaning" if form_score >= 0.8 else ""
        sentences.append(f"A prompt's last token, its length or both explain {form_score:.0%} of the {noun}{caveat}.")
    return sentences
