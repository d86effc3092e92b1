"""The figure of `analyze score`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import COLORS, GRAY, add_legend_below, draw_placeholder, slice_evenly

_MAX_CLASSES = 6
_MAX_CONVERSATIONS = 100
_MAX_POINTS = 5_000
_THRESHOLD_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def draw_score(panel: SubFigure, result: Result) -> None:
    """The scores by class, or predicted against actual values. Conversations add the score by turn."""
    rows, summary = result.rows.dropna(subset="score"), result.summary
    if rows.empty:
        draw_placeholder(panel.subplots(), "No token was scored.")
        return
    turns = pd.to_numeric(rows["turn"], errors="coerce") if "turn" in rows else pd.Series(dtype=float)
    axes, *turn_axes = panel.subplots(1, 1 + (turns.nunique() > 1), squeeze=False)[0]
    if summary.get("mae") is not None:
        draw_predictions(axes, rows["actual"].to_numpy(float), rows["score"].to_numpy(), result.parameters["by"])
    else:
        _draw_histograms(axes, rows, result)
    axes.set_title(f"“{escape_control_characters(summary['using'], 30)}” at layer {summary['layer']}")
    if turn_axes:
        _draw_turns(turn_axes[0], rows.assign(turn=turns), summary.get("threshold"))


def draw_predictions(axes: Axes, actual: np.ndarray, predicted: np.ndarray, column: str) -> None:
    points = np.column_stack([actual, predicted])
    points = points[np.isfinite(points).all(axis=1)]
    bounds, name = [points.min(), points.max()], escape_control_characters(column, 30)
    axes.plot(bounds, bounds, color=GRAY, linewidth=1)
    x, y = points[slice_evenly(len(points), _MAX_POINTS)].T
    axes.scatter(x, y, s=10, color=COLORS[0], alpha=0.6, linewidths=0, zorder=3)
    axes.set(xlabel=f"actual {name}", ylabel=f"predicted {name}")


def _draw_histograms(axes: Axes, rows: pd.DataFrame, result: Result) -> None:
    """By true class if there is one, and else by predicted class. The probe's own class is always drawn."""
    summary, bins = result.summary, np.histogram_bin_edges(rows["score"], 50).tolist()
    column = next((name for name in ("actual", "label") if name in rows and rows[name].notna().any()), None)
    classes = rows[column] if column else pd.Series("all", rows.index)
    sizes, prefix = classes.value_counts(), "predicted " if column == "label" else ""
    names = sorted(sizes.index, key=lambda name: name != summary.get("toward"))[:_MAX_CLASSES]
    groups = [(f"{prefix}{name}", classes == name, color) for name, color in zip(names, COLORS, strict=False)]
    entries = []
    for name, mask, color in [("other", ~classes.isin(names), GRAY), *groups]:
        if mask.any():
            axes.hist(rows["score"][mask], bins, color=color, alpha=0.65)
            entries.append((f"{name} ({mask.sum():,})", {"color": color, "marker": "s"}))
    if (threshold := summary.get("threshold")) is not None:
        axes.axvline(threshold, **_THRESHOLD_STYLE)
        entries.append((f"threshold for {100 * summary['fpr']:g}% false positives", _THRESHOLD_STYLE))
    label = "quantile of the distance to the centroid" if summary["kind"] == "clusters" else "score"
    label = f"highest token's {label}" if result.parameters["pool"] else label
    axes.set(xlabel=label, ylabel="tokens" if "position" in rows else "prompts")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(axes, entries)


def _draw_turns(axes: Axes, rows: pd.DataFrame, threshold: float | None) -> None:
    """A turn with a row for each token has the highest of their scores. A few conversations are named."""
    scores = rows.groupby(["conversation", "turn"])["score"].max()
    conversations = scores.index.unique("conversation")
    entries: list[tuple[str, dict[str, Any]]] = []
    if len(conversations) <= _MAX_CLASSES:
        for conversation, color in zip(conversations, COLORS, strict=False):
            entries.append((str(conversation), {"color": color, "linestyle": "-", "marker": "o"}))
            axes.plot(scores[conversation], **entries[-1][1])
    else:
        drawn = conversations[slice_evenly(len(conversations), _MAX_CONVERSATIONS)]
        for conversation in drawn:
            axes.plot(scores[conversation], color=GRAY, linewidth=0.7, marker=".", markersize=3)
        mean_style: dict[str, Any] = {"color": COLORS[0], "linestyle": "-", "marker": "o"}
        axes.plot(scores.groupby("turn").mean(), **mean_style)
        entries += [
            ("mean", mean_style),
            (f"{len(drawn):,} of {len(conversations):,} conversations", {"color": GRAY, "linestyle": "-"}),
        ]
    if threshold is not None:
        axes.axhline(threshold, **_THRESHOLD_STYLE)
    axes.set(title="By turn", xlabel="turn", ylabel="score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(axes, entries)
