"""The figure of the distance to the decision boundary."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from basinscope.core.result import Result
from basinscope.plots.charts import set_layer_axis
from basinscope.plots.style import COLORS, GRAY, add_legend_below, get_group_style, set_tick_labels, slice_evenly

_MAX_CURVES = 12
_MAX_BARS = 30
_DISTANCE_LABEL = "distance (an upper bound)"


def draw_distance(panel: SubFigure, result: Result) -> None:
    """Draw one bar per prompt for a single layer, or else one curve per prompt over the layers."""
    rows = result.rows
    if rows["layer"].nunique() == 1:
        return _draw_bars(panel.subplots(), rows)
    (left, right), entries = panel.subplots(1, 2), []
    curves = list(rows.groupby(rows.groupby("layer").cumcount()))  # by position, since texts can repeat
    for index, (_, curve) in enumerate(curves[slice_evenly(len(curves), _MAX_CURVES)]):
        for axes, column in (left, "distance"), (right, "relative_distance"):
            values = curve[column].where(curve["status"] == "crossed")
            axes.plot(curve["layer"], values, linewidth=1.2, markersize=3, **get_group_style(index))
        entries.append((curve["prompt"].iloc[0], get_group_style(index)))
    if omitted_count := len(curves) - len(entries):
        entries.append((f"{omitted_count:,} more are not drawn", {}))
    status_entries = []
    for status, y, marker in ("never", 0.98, "^"), ("already", 0.02, "v"):
        if len(layers := rows["layer"][rows["status"] == status].unique()):
            for axes in left, right:
                axes.plot(layers, [y] * len(layers), marker, color=GRAY, transform=axes.get_xaxis_transform())
            status_entries.append((status, {"color": GRAY, "marker": marker}))
    left.set(title="Distance to the decision boundary", ylabel=_DISTANCE_LABEL, ylim=(0, None))
    right.set(title="Relative to the residual's norm", ylabel="distance ÷ norm", ylim=(0, None))
    for axes, axes_entries in (left, entries), (right, status_entries):
        set_layer_axis(axes)
        add_legend_below(axes, axes_entries)
    return None


def _draw_bars(axes: Axes, all_rows: pd.DataFrame) -> None:
    rows = all_rows.head(_MAX_BARS)
    labels = [
        {"crossed": f"{row.distance:.3g}", "already": "already crossed"}.get(row.status, "no crossing found")
        for row in rows.itertuples()
    ]
    axes.bar_label(axes.barh(range(len(rows)), rows["distance"].fillna(0), color=COLORS[0]), labels, padding=4, size=8)
    set_tick_labels(axes.yaxis, rows["prompt"], 44)
    title = f"Distance to the decision boundary, layer {rows['layer'].iloc[0]}"
    if len(rows) < len(all_rows):
        title += f", first {len(rows)} prompts"
    x_max = 1.1 * (rows["distance"].fillna(0).max() or 1)
    axes.set(title=title, xlabel=_DISTANCE_LABEL, xlim=(0, x_max), ylim=(max(3, len(rows)) - 0.4, -0.6))
