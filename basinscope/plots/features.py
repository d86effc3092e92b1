"""Figures of SAE features."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from basinscope.analysis.data.current_basins import resolve_groups
from basinscope.analysis.features.entries import count_active_prompts
from basinscope.analysis.features.maxima import read_feature_block
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.maps import load_result_dataset
from basinscope.plots.style import (
    COLORS,
    GRAY,
    TALL_PANEL_HEIGHT,
    add_legend_below,
    get_group_style,
    set_panel_height,
    set_tick_labels,
)

_MAX_GROUPS = 10
_MARKERS_PER_GROUP = 3
_MAX_FEATURES = 25
_MAX_PROMPTS = 7


def draw_atlas(panel: SubFigure, result: Result) -> None:
    set_panel_height(panel, TALL_PANEL_HEIGHT)
    rows, summary = result.rows, result.summary
    groups = [group for group in summary.get("each_group", ()) if group["best_markers"]][:_MAX_GROUPS]
    left, right = panel.subplots(1, 2) if groups else (panel.subplots(), None)
    is_marker, is_universal = rows.filter(like="marks_").map(len).sum(axis=1) > 0, rows["universal"].astype(bool)
    entries = []
    for name, mask, color in [
        ("other", ~is_marker & ~is_universal, GRAY),
        ("marks a group or basin", is_marker, COLORS[0]),
        ("active on every prompt", is_universal, COLORS[1]),
    ]:
        left.scatter("frequency", "mean_when_active", s=12, color=color, linewidths=0, rasterized=True, data=rows[mask])
        entries.append((f"{name} ({mask.sum():,})", {"color": color, "marker": "o"}))
    title = (
        f"{summary['features_that_fire']:,} of {summary['features']:,} features are active at layer {summary['layer']}"
    )
    left.set(title=title, xlabel="fraction of prompts", ylabel="mean activation when active")
    left.set_xscale("log" if len(rows) else "linear")
    left.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    add_legend_below(left, entries)
    if right is not None:
        _draw_marker_heatmap(right, result, groups)


def _draw_marker_heatmap(axes: Axes, result: Result, groups: list[dict]) -> None:
    dataset, names = load_result_dataset(result), [group["name"] for group in groups]
    features = pd.Index([feature for group in groups for feature in group["best_markers"][:_MARKERS_PER_GROUP]])
    all_groups = resolve_groups(dataset, result.parameters["by"])
    frequencies = np.divide(*count_active_prompts(dataset, read_feature_block(dataset, features.unique()), all_groups))
    image = axes.imshow(
        frequencies[:, list(map(all_groups.names.index, names))], cmap="Blues", vmin=0, vmax=1, aspect="auto"
    )
    axes.figure.colorbar(image, label="fraction of the group on which it is active")
    set_tick_labels(axes.xaxis, names, 16, rotation=35, ha="right")
    set_tick_labels(axes.yaxis, features.unique(), fontsize=8)
    axes.set(title="Each group's best markers", ylabel="feature")


def draw_ablation(panel: SubFigure, result: Result) -> None:
    set_panel_height(panel, TALL_PANEL_HEIGHT)
    rows, summary, values = result.rows, result.summary, result.parameters["values"]
    is_progressive = rows.get("removed", pd.Series(0, rows.index)) > 0
    left, right = panel.subplots(1, 2) if is_progressive.any() else (panel.subplots(), None)
    features = pd.Index([entry["feature"] for entry in summary["ranking"][:_MAX_FEATURES]])
    if rows["change_in_gaps"].notna().any():
        column, unit = "change_in_gaps", "in gaps between its groups"
    else:  # a direction from a file has no groups, and so no gap
        column, unit = "change", "in score units"
    for index, value in enumerate(values):
        value_rows = rows[~is_progressive & (rows["value"] == value) & rows["feature"].isin(features)]
        offset, height = (index + 0.5) * 0.8 / len(values) - 0.4, 0.8 / len(values)
        means = value_rows.groupby("feature")[column].mean()[features]
        left.barh(np.arange(len(features)) + offset, means, height, color=get_group_style(index)["color"])
        positions = features.get_indexer(value_rows["feature"]) + offset
        left.scatter(value_rows[column], positions, s=6, color="black", zorder=3)
    left.axvline(0, color="black", linewidth=0.6)
    set_tick_labels(left.yaxis, features)
    label = f"change in {escape_control_characters(summary['direction'], 24)} at layer {summary['layer']}, {unit}"
    title = f"Setting one feature at layer {summary['sae_layer']}"
    left.set(title=title, xlabel=label, ylabel="feature", ylim=(max(3, len(features)) - 0.4, -0.6))
    entries = [(f"set to {value:g}, mean", {**get_group_style(i), "marker": "s"}) for i, value in enumerate(values)]
    add_legend_below(left, [*entries, ("one prompt", {"color": "black", "marker": "."})])
    if right is None:
        return

    entries = []
    curves = rows[is_progressive].drop_duplicates(["prompt", "removed"]).groupby("prompt", sort=False)
    for index, (prompt, curve) in enumerate(list(curves)[:_MAX_PROMPTS]):
        right.plot([0, *curve["removed"]], [0, *curve[column]], markersize=3, **get_group_style(index))
        entries.append((escape_control_characters(prompt, 34), get_group_style(index)))
    right.set(title="Removing them in order of effect", xlabel="features removed", ylabel=f"change, {unit}")
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(right, entries)
