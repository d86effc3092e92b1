"""Figures of interpolation paths, of their widths by layer, and of planes."""

from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import SubFigure

from basinscope.core.layers import get_layer_depth
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.charts import set_layer_axis
from basinscope.plots.style import (
    COLORS,
    GRAY,
    TALL_PANEL_HEIGHT,
    add_legend_below,
    draw_placeholder,
    get_group_style,
    set_panel_height,
    set_tick_labels,
)

_MAX_PAIRS = 6
_MAX_PAIRS_PER_LAYER = 2  # in a figure of several layers
_MAX_OUTPUT_LABELS = 14
_MAX_CURVES = 14
_EVEN_WIDTH = 0.8
_KIND_STYLES: dict[str, dict[str, Any]] = {
    "across": {"color": COLORS[0], "marker": "o"},
    "within": {"color": COLORS[1], "marker": "^"},
}
_CELL_COLORS = COLORS[:-1]  # black is reserved for the corners


def draw_interpolation(panel: SubFigure, result: Result) -> None:
    """Draw each pair's outputs, and for a path that is not linear, its progress beside the straight line's."""
    max_pairs = _MAX_PAIRS_PER_LAYER if isinstance(result.parameters["layer"], list) else _MAX_PAIRS
    pairs, step_count = result.summary["each_pair"][:max_pairs], result.parameters["steps"]
    set_panel_height(panel, 0.4 + 2.2 * len(pairs))
    noun, is_compared = "group" if result.parameters.get("by") else "basin", "linear_progress" in result.rows
    subplots = panel.subplots(len(pairs), 1 + is_compared, squeeze=False)
    for index, (pair, (axes, *_)) in enumerate(zip(pairs, subplots, strict=True)):
        rows = result.rows.iloc[index * step_count : (index + 1) * step_count]
        prefix = {"across": f"Across {noun}s, layer", "within": f"Within a {noun}, layer"}.get(
            pair.get("kind"), "Layer"
        )
        start, end = (escape_control_characters(text, 48) for text in (pair["a_text"], pair["b_text"] or pair["b"]))
        axes.set_title(f"{prefix} {result.summary['layer']}: “{start}” to “{end}”", fontsize=9)
        if pair.get("status") == "no path":
            draw_placeholder(axes, f"There is no {result.parameters['path']} path.")
            subplots[index, -1].set_axis_off()
            continue
        if is_compared:
            _draw_progress_curves(axes, rows, pair, result.parameters["path"])
        _draw_outputs(
            subplots[index, -1], rows, pair["flips"] if result.parameters["locate"] else [], 85 // (1 + is_compared)
        )
    label = "α; dotted lines mark the flips" if result.parameters["locate"] else "α"
    if omitted_count := len(result.summary["each_pair"]) - len(pairs):
        label += f" ({omitted_count:,} more pairs are not drawn)"
    subplots[-1, -1].set_xlabel(label)


def _draw_outputs(axes: Axes, rows: pd.DataFrame, flips: list[float], max_text_length: int) -> None:
    """Draw one bar per interval of α with a constant output, labeled with that output."""
    half_step = 0.5 / (len(rows) - 1)
    intervals = [(text, [row.alpha for row in run]) for text, run in groupby(rows.itertuples(), lambda row: row.text)]
    for position, (_, alphas) in enumerate(intervals):
        width = alphas[-1] - alphas[0] + 2 * half_step
        axes.barh(position, width, left=alphas[0] - half_step, color=get_group_style(position)["color"])
    for flip in flips:
        axes.axvline(flip, color="black", linewidth=0.8, linestyle=":")
    labels = [text or "(empty)" for text, _ in intervals]
    set_tick_labels(axes.yaxis, labels, max_text_length, _MAX_OUTPUT_LABELS, fontsize=8)
    axes.tick_params(axis="y", left=False, labelleft=False, labelright=True)
    axes.set(xlim=(-half_step, 1 + half_step), ylim=(max(3, len(intervals)) - 0.4, -0.6))


def _draw_progress_curves(axes: Axes, rows: pd.DataFrame, pair: dict[str, Any], path_kind: str) -> None:
    for prefix, name, color in ("", path_kind, COLORS[0]), ("linear_", "linear", GRAY):
        label = f"{name}: largest step {pair[f'{prefix}largest_step']:.2f}"
        axes.plot(rows["alpha"], rows[f"{prefix}progress"], color=color, marker=".", label=label)
    axes.set(xlabel="α", ylabel="progress", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    axes.legend(fontsize=8)


def draw_boundary(panel: SubFigure, result: Result) -> None:
    """Draw each pair's progress and transition, and for a path that is not linear, its largest step."""
    rows, path_kind = result.rows, result.parameters.get("path")
    subplots = panel.subplots(1, 3 if path_kind else 2)
    curves = np.where(result.arrays["progress"] < 0, np.nan, result.arrays["progress"])
    for kind, style in _KIND_STYLES.items():
        mask = rows["kind"].to_numpy() == kind
        subplots[0].plot(result.arrays["alphas"], curves[mask].T, color=style["color"], linewidth=0.9, alpha=0.6)
        subplots[1].scatter(rows["midpoint"][mask], rows["width"][mask], s=20, **style)
        if path_kind:
            subplots[2].scatter(rows["linear_largest_step"][mask], rows["matched_largest_step"][mask], s=20, **style)
    start, end = (escape_control_characters(name, 16) for name in result.summary["between"])
    title = f"From {start} to {end}, at layer {result.summary['layer']}"
    subplots[0].set(title=title, xlabel="α", ylabel="progress of the next token")
    subplots[1].set(title="Each pair's transition", xlabel="midpoint", ylabel="width, 10% to 90%")
    subplots[1].set(xlim=(0, 1), ylim=(0, 1))
    entries = list(_KIND_STYLES.items())
    if path_kind:
        subplots[2].axline((0, 0), slope=1, color=GRAY, linestyle=":")
        subplots[2].set(
            title="Largest change in an equally long step", xlabel="linear", ylabel=path_kind, xlim=(0, 1), ylim=(0, 1)
        )
        if missing_count := (rows["status"] == "no path").sum():
            entries.append((f"{missing_count:,} pair(s) have no path", {}))
    add_legend_below(subplots[1], entries)


def draw_width_by_layer(panel: SubFigure, result: Result) -> None:
    axes, table = panel.subplots(), pd.DataFrame(result.summary.get("width_by_layer", []))
    if table.empty or table["width"].isna().all():
        return draw_placeholder(axes, "No width was measured at any layer.")
    is_median, entries = "kind" in table, []
    curves = list(table.groupby(["kind"] if is_median else ["a", "b"], sort=False))
    for index, (names, curve) in enumerate(curves[:_MAX_CURVES]):
        style = _KIND_STYLES[names[0]] if is_median else get_group_style(index)
        axes.plot(curve["layer"].map(get_layer_depth) - 1, curve["width"].astype(float), linewidth=1.2, **style)
        entries.append((" to ".join(escape_control_characters(name, 20) for name in names), style))
    if omitted_count := len(curves) - len(entries):
        entries.append((f"{omitted_count:,} more are not drawn", {}))
    axes.axhline(_EVEN_WIDTH, color=GRAY, linestyle=":")
    label = f"{'median ' if is_median else ''}width, 10% to 90%"
    axes.set(title="Width of the transition, by the layer of the injection (dotted: an even change)")
    axes.set(ylabel=label, ylim=(0, 1))
    set_layer_axis(axes)
    axes.set_xlabel("layer", loc="right")  # in a short panel, the legend reaches the center
    add_legend_below(axes, entries)
    return None


def draw_plane(panel: SubFigure, result: Result) -> None:
    """Color each cell by its top token, and by the corner whose output is nearest."""
    set_panel_height(panel, TALL_PANEL_HEIGHT)
    rows, corners = result.rows, pd.DataFrame(result.summary["each_corner"])
    # The corners' tokens come first, so that a rare one still gets a color.
    token_ids = rows.set_index(["u", "v"])["token_id"][list(zip(corners["u"], corners["v"], strict=True))]
    token_ids = pd.Index(pd.unique(np.r_[token_ids, rows["token_id"].value_counts().index]))
    colored_ids, tokens = token_ids[: len(_CELL_COLORS)], dict(zip(rows["token_id"], rows["token"], strict=True))
    token_labels = [f"“{tokens[token_id]}”" for token_id in colored_ids]
    if other_count := len(token_ids) - len(colored_ids):
        token_labels.append(f"{other_count:,} other token(s)")
    corner_labels = [f"{name}: {row.text or row.id}" for name, row in zip("ABC", corners.itertuples(), strict=True)]
    left, right = panel.subplots(1, 2)
    _draw_cells(left, result, colored_ids.get_indexer(rows["token_id"]), token_labels)
    _draw_cells(right, result, pd.Index(corners["id"]).get_indexer(rows["nearest"]), corner_labels)
    left.set_title(f"Top token, with the state injected at layer {result.summary['layer']}")
    right.set_title("The corner whose output is nearest")


def _draw_cells(axes: Axes, result: Result, color_indices: np.ndarray, labels: list[str]) -> None:
    """Draw the grid with a color index for each row. The index -1 is gray."""
    coordinates, colors, corners = result.rows["u"].unique(), [*_CELL_COLORS, GRAY], result.summary["each_corner"]
    half_step = (coordinates[1] - coordinates[0]) / 2
    image = to_rgba_array(colors)[color_indices.reshape(len(coordinates), -1).T]
    bounds = coordinates[0] - half_step, coordinates[-1] + half_step
    axes.imshow(image, origin="lower", extent=(*bounds, *bounds), interpolation="nearest")
    for name, corner in zip("ABC", corners, strict=True):
        box = {"boxstyle": "circle,pad=0.15", "facecolor": "black"}
        axes.text(corner["u"], corner["v"], name, color="white", ha="center", va="center", bbox=box)
    x_label = f"u, from A to B (length {corners[1]['distance']:.3g})"
    y_label = f"v, from A to C (length {corners[2]['distance']:.3g}, at {result.summary['angle']:.0f}° to u)"
    axes.set(xlabel=x_label, ylabel=y_label)
    entries = [(label, {"color": color, "marker": "s"}) for label, color in zip(labels, colors, strict=False)]
    add_legend_below(axes, [(escape_control_characters(label, 34), style) for label, style in entries])
