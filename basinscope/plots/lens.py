"""Figures of `inject lens`."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.patching import SITE_NAMES, format_token, pivot_in_order
from basinscope.plots.style import (
    COLORS,
    GRAY,
    add_legend_below,
    get_group_style,
    set_panel_height,
    set_tick_labels,
    slice_evenly,
)

_MAX_ROWS = 30
_MAX_COLUMNS = 13
_MAX_TARGET_CURVES = 14
_MAX_PROMPT_CURVES = 40


def draw_lens(panel: SubFigure, result: Result) -> None:
    """One layer gives ids by ranks, one id gives ranks by layers, and otherwise each cell is the top token."""
    rows, parameters = result.rows, result.parameters
    ids, layers = rows["id"].unique(), rows["layer"].unique()
    top_rows = rows[rows["rank"] <= parameters["top"]].drop_duplicates(["id", "layer", "rank"])
    subject = escape_control_characters(parameters["by"] or result.summary["source"].removesuffix("s"), 30)
    name, value = ("Jacobian lens", "effect") if "effect" in rows else ("Logit lens", "probability")
    if len(layers) == 1:
        index, column, title = "id", "rank", f"{name} at layer {layers[0]}"
    elif len(ids) == 1:
        index, column, title = "rank", "layer", f"{name} of {subject} {escape_control_characters(ids[0], 40)}"
    else:
        index, column, title = "id", "layer", f"{name}: the top token"
        top_rows = top_rows[top_rows["rank"] == 1]
    if parameters.get("site", "resid") != "resid":
        title += f", of {SITE_NAMES[parameters['site']]}"
    if parameters.get("reverse"):
        title += ", reversed"
    if len(ids) > _MAX_ROWS:
        title += f", for the first {_MAX_ROWS} of {len(ids):,}"
    top_rows = top_rows[top_rows[index].isin(top_rows[index].unique()[:_MAX_ROWS])]
    # Counted from the last layer, which is the model's output and is always drawn.
    drawn_columns = (
        layers[::-1][slice_evenly(len(layers), _MAX_COLUMNS)] if column == "layer" else range(1, _MAX_COLUMNS + 1)
    )
    top_rows = top_rows[top_rows[column].isin(drawn_columns)]

    target_rows = rows[rows["token_id"].isin(result.summary["target_ids"])]
    heights = [1.3 + 0.28 * top_rows[index].nunique(), *([3.2] if len(target_rows) and len(layers) > 1 else [])]
    set_panel_height(panel, sum(heights))
    axes, *curve_axes = panel.subplots(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    _draw_token_cells(panel, axes, top_rows, index, column, value)
    axes.set(title=title, xlabel=column, ylabel=subject if index == "id" else index)
    if curve_axes:
        _draw_target_curves(curve_axes[0], target_rows, value)


def _draw_token_cells(panel: SubFigure, axes: Axes, rows: pd.DataFrame, index: str, column: str, value: str) -> None:
    values, tokens = (pivot_in_order(rows, index, column, name) for name in (value, "token"))
    limit = float(rows[value].max())
    image = axes.imshow(values.to_numpy(float), cmap="Blues", vmin=0, vmax=limit, aspect="auto")
    max_length = 120 // tokens.shape[1]
    for row in rows.itertuples():
        x, y = tokens.columns.get_loc(getattr(row, column)), tokens.index.get_loc(getattr(row, index))
        color = "white" if getattr(row, value) > 0.6 * limit else "black"
        axes.text(x, y, format_token(row.token, max_length), ha="center", va="center", color=color, size=7)
    set_tick_labels(axes.xaxis, tokens.columns)
    set_tick_labels(axes.yaxis, tokens.index, 24)
    panel.colorbar(image, ax=axes, label=value, pad=0.01)


def _draw_target_curves(axes: Axes, rows: pd.DataFrame, value: str) -> None:
    curves, entries = list(rows.groupby(["id", "token_id"], sort=False)), []
    for index, (_, curve) in enumerate(curves[:_MAX_TARGET_CURVES]):
        axes.plot(curve[value].to_numpy(), linewidth=1.2, markersize=3, **get_group_style(index))
        entries.append((f"{curve['id'].iloc[0]}: {curve['token'].iloc[0]!r}", get_group_style(index)))
    if omitted_count := len(curves) - len(entries):
        entries.append((f"{omitted_count:,} more are not drawn", {}))
    set_tick_labels(axes.xaxis, rows["layer"].unique(), max_count=32)
    axes.set(xlabel="layer", ylabel=f"{value} of --target", ylim=(0 if value == "probability" else None, None))
    add_legend_below(axes, entries)


def draw_lens_curve(panel: SubFigure, result: Result) -> None:
    rows, summary, metric = result.rows, result.summary, result.summary["metric"]
    means = pd.DataFrame(summary["each_layer"]).astype({"low": float, "high": float})
    axes, accuracy_axes = panel.subplots(1, 2, width_ratios=[3, 2])
    curves = pivot_in_order(rows, "layer", "id", metric)
    curves = curves.iloc[:, slice_evenly(curves.shape[1], _MAX_PROMPT_CURVES)]
    axes.plot(means["mean"].to_numpy(), marker="o", markersize=3, color=COLORS[0], zorder=3)
    axes.fill_between(means.index, means["low"], means["high"], color=COLORS[0], alpha=0.25, linewidth=0, zorder=2)
    axes.plot(curves.to_numpy(float), color=GRAY, linewidth=0.5, alpha=0.6, zorder=1)
    is_difference = metric == "logit_diff"
    if is_difference:
        axes.axhline(0, color="black", linewidth=0.6)
        accuracy_axes.axhline(0.5, color=GRAY, linewidth=0.8, linestyle="--")
    names = [escape_control_characters(result.parameters.get(f"{side}_column"), 24) for side in ("target", "against")]
    axes.set_ylabel("logit of {} − logit of {}".format(*names) if is_difference else f"log-probability of {names[0]}")
    axes.set_title(f"Logit lens of {summary['prompts']:,} prompts")
    entries: list[tuple[str, dict[str, Any]]] = [
        ("mean and 95% interval", {"color": COLORS[0], "linestyle": "-"}),
        (f"{curves.shape[1]:,} of the prompts", {"color": GRAY, "linestyle": "-"}),
    ]
    add_legend_below(axes, entries)
    accuracy_axes.plot(means["accuracy"].to_numpy(), marker="o", markersize=3, color=COLORS[0])
    accuracy_axes.set(ylabel="fraction of prompts", ylim=(-0.02, 1.02))
    accuracy_axes.set_title("The target is likelier" if is_difference else "The target is the top token")
    for panel_axes in axes, accuracy_axes:
        set_tick_labels(panel_axes.xaxis, means["layer"], max_count=13)
        panel_axes.set_xlabel("layer")
