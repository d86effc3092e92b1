"""Figures of the tests of basin geometry and of the decision boundaries between basins."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import COLORS, GRAY, add_legend_below, draw_placeholder, get_group_style, set_tick_labels

_MAX_GROUP_LABELS = 30
_MAX_ANNOTATED_GROUPS = 12
_MAX_STARTS = 3


def draw_voids(panel: SubFigure, result: Result) -> None:
    axes, rows = panel.subplots(), result.rows
    axes.set_title(f"Voids at layer {result.summary['layer']}: {result.summary['voids']} of {len(rows)} pairs")
    if not len(rows):
        return draw_placeholder(axes, "There is only one group, so no pair to test.")
    names = pd.Index(pd.unique(rows[["a", "b"]].to_numpy().ravel()))
    x, y = names.get_indexer(rows["a"]), names.get_indexer(rows["b"])
    styles = {"void": (COLORS[0], "s"), "no void": (COLORS[1], "X"), "too small to tell": (GRAY, "o")}
    for verdict, (color, marker) in styles.items():
        mask = rows["verdict"] == verdict
        axes.scatter(x[mask], y[mask], s=min(700, 30_000 / len(names) ** 2), color=color, marker=marker, linewidths=0)
    for column, row, separation in zip(x, y, rows["separation"], strict=True):
        if len(names) <= _MAX_ANNOTATED_GROUPS and np.isfinite(separation):
            axes.text(column, row, f"{separation:.0f}", ha="center", va="center", color="white", size=8, weight="bold")
    rotation = 30 if max(len(str(name)) for name in names) > 3 else 0
    set_tick_labels(axes.xaxis, names, 18, _MAX_GROUP_LABELS, rotation=rotation, ha="right")
    set_tick_labels(axes.yaxis, names, 18, _MAX_GROUP_LABELS)
    label = escape_control_characters(result.summary["by"] or "basin")
    axes.set(xlim=(-0.6, len(names) - 1.4), ylim=(len(names) - 0.4, 0.4), ylabel=label)
    handles = [axes.scatter([], [], color=color, marker=marker) for color, marker in styles.values()]
    axes.legend(handles, styles, loc="upper right", title="numbers: separation in standard deviations")
    return None


def draw_local(panel: SubFigure, result: Result) -> None:
    for axes, column in zip(panel.subplots(1, 2), ("dimension", "curvature"), strict=True):
        axes.hist(result.rows[column].dropna().round(9), 40, color=COLORS[0])
        entries = []
        for label, key, linestyle in ("median", "median", "-"), ("median of a Gaussian null", "gaussian_median", ":"):
            if (value := result.summary.get(f"{key}_{column}")) is not None:
                axes.axvline(value, color="black", linestyle=linestyle)
                entries.append((f"{label}: {value:.3g}", {"color": "black", "linestyle": linestyle}))
        axes.set(title=f"Local {column} at layer {result.summary['layer']}", xlabel=column, ylabel="prompts")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        add_legend_below(axes, entries)


def draw_trajectories(panel: SubFigure, result: Result) -> None:
    rows, summary = result.rows, result.summary
    left, right = panel.subplots(1, 2, width_ratios=(3, 2))
    x_column, bar_column = ("score", "gap") if "score" in rows else ("curvature", "velocity")
    entries = []
    for index, (name, group) in enumerate(rows.groupby(rows.get("group", pd.Series("all", rows.index)), sort=False)):
        left.scatter(group[x_column], group["velocity"], s=16, linewidths=0, alpha=0.8, **get_group_style(index))
        entries.append((str(name), get_group_style(index)))
    correlation = "" if summary.get("r") is None else f": r = {summary['r']:.2f}, p = {summary['p_value']:.2g}"
    left.set(title=f"Decoding at layer {summary['layer']}{correlation}", xlabel=x_column, ylabel="velocity")
    add_legend_below(left, entries)
    groups = pd.DataFrame(summary["each_group"]).head(_MAX_GROUP_LABELS)
    colors = [get_group_style(index)["color"] for index in groups.index]
    right.barh(groups.index, groups[bar_column].astype(float), color=colors)
    set_tick_labels(right.yaxis, groups["group"], 20)
    label = "prompt's score − mean while decoding" if bar_column == "gap" else bar_column
    right.set(title=f"Mean {bar_column}", xlabel=label)
    right.invert_yaxis()


def draw_comparison(panel: SubFigure, result: Result) -> None:
    axes, rows, summary = panel.subplots(), result.rows.reset_index(drop=True), result.summary
    entries = []
    for offset, column, color, name in (
        (-0.2, "value", COLORS[0], "matched pairs"),
        (0.2, "null", GRAY, "shuffled pairs"),
    ):
        bars = axes.barh(rows.index + offset, rows[column].fillna(0), 0.4, color=color)
        labels = ["not measured" if np.isnan(value) else f"{value:.2f}" for value in rows[column]]
        axes.bar_label(bars, labels, padding=2, fontsize=8)
        entries.append((name, {"color": color, "marker": "s"}))
    set_tick_labels(axes.yaxis, rows["measure"])
    other_model = escape_control_characters(summary["other_model"] or "the other model", 50)
    axes.set(title=f"Layer {summary['layer']} against layer {summary['other_layer']} of {other_model}")
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(np.nanmin([0, *rows["value"], *rows["null"]]) - 0.07, 1.07))
    add_legend_below(axes, entries)


def draw_drift(panel: SubFigure, result: Result) -> None:
    """Draw the first pair, with one subplot per injected state."""
    pair, rows = next(iter(result.rows.groupby(["a", "b"], sort=False, dropna=False)))
    starts = list(rows.groupby("start", sort=False))[:_MAX_STARTS]
    subplots = panel.subplots(1, len(starts), sharey=True, squeeze=False)[0]
    for axes, (start, start_rows) in zip(subplots, starts, strict=True):
        for index, distances in enumerate(start_rows["distances"]):
            axes.plot(distances, linewidth=1, markersize=2.5, **get_group_style(index))
        axes.set(title=f"Injected: {escape_control_characters(start, 28)}", xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    subplots[0].set(ylabel="distance to each centroid", ylim=(0, None))
    entries = [(str(name), get_group_style(index)) for index, name in enumerate(starts[0][1]["basin"])]
    add_legend_below(subplots[len(starts) // 2], entries)
    endpoints = " to ".join(escape_control_characters(name, 30) for name in pair)
    panel.suptitle(f"{endpoints}, layer {result.summary['layer']}")


def draw_walls(panel: SubFigure, result: Result) -> None:
    _draw_feature_bars(panel.subplots(), result, "moved", "mean shift of the flip when it is removed, in α")


def draw_alignment(panel: SubFigure, result: Result) -> None:
    label = "fraction of paths on which it switches near the flip"
    _draw_feature_bars(panel.subplots(), result, "switches_near_wall", label)


def _draw_feature_bars(axes: Axes, result: Result, column: str, label: str) -> None:
    rows, summary = result.rows, result.summary
    kinds = rows["kind"].unique()
    axes.bar(range(len(rows)), rows[column], color=np.where(rows["kind"] == kinds[0], COLORS[0], GRAY))
    set_tick_labels(axes.xaxis, rows["feature"], max_count=40, rotation=90, fontsize=7)
    groups = " and ".join(escape_control_characters(name, 16) for name in summary["between"])
    p_value = "" if summary["p_value"] is None else f" (p = {summary['p_value']:.2g})"
    axes.set(title=f"Features of layer {summary['layer']}, between {groups}: {label}{p_value}", xlabel="feature")
    axes.legend([axes.scatter([], [], color=color, marker="s") for color in (COLORS[0], GRAY)[: len(kinds)]], kinds)
