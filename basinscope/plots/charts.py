"""Figures of the layer scan and of direction scores."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from basinscope.analysis.algorithms.sampling import SIGNIFICANCE_LEVEL
from basinscope.core.layers import get_layer_depth
from basinscope.core.result import Result
from basinscope.plots.style import COLORS, GRAY, add_legend_below


def draw_layers(panel: SubFigure, result: Result) -> None:
    rows = result.rows
    top, bottom = panel.subplots(2, 1, sharex=True, height_ratios=(3, 1))
    layers = np.array([get_layer_depth(layer) - 1 for layer in rows["layer"]])
    silhouettes, p_null = rows["silhouette"].to_numpy(float), rows["p_null"].to_numpy(float)
    top.plot(layers, silhouettes, color=COLORS[0], linewidth=1)
    categories = [
        (f"separate clusters (p_null ≤ {SIGNIFICANCE_LEVEL})", p_null <= SIGNIFICANCE_LEVEL, COLORS[0]),
        ("consistent with a unimodal distribution", p_null > SIGNIFICANCE_LEVEL, "white"),
        ("not tested", np.isnan(p_null), GRAY),
    ]
    for label, mask, fill in categories:
        if mask.any():
            top.scatter(layers[mask], silhouettes[mask], facecolors=fill, edgecolors=COLORS[0], zorder=3, label=label)
    top.legend(fontsize=8)
    suffix = ", in codes" if "sae" in result.parameters else ""
    top.set(title=f"Cluster quality by layer{suffix}", ylabel="k-means silhouette")
    top.set_ylim(np.nanmin([0, *silhouettes]), 1.15 * np.nanmax([0.1, *silhouettes]))
    bottom.bar(layers, rows["k"].fillna(0).to_numpy(int), color=GRAY)
    bottom.set_ylabel("k")
    bottom.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, nbins="auto"))
    set_layer_axis(bottom)


def set_layer_axis(axes: Axes) -> None:
    """Label the x axis with layers. The embedding is at -1."""
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, nbins="auto"))
    axes.xaxis.set_major_formatter(lambda value, _: "embed" if value == -1 else f"{value:g}" if value >= 0 else "")


def draw_scores(panel: SubFigure, result: Result) -> None:
    axes, rows = panel.subplots(), result.rows
    bins = np.histogram_bin_edges(rows["score"][rows["side"] != "outlier"], 50).tolist()
    names = {"other": "other prompts", **{side: " and ".join(result.parameters[side]) for side in ("away", "toward")}}
    entries = []
    for (side, name), color in zip(names.items(), (GRAY, COLORS[1], COLORS[0]), strict=True):
        if len(scores := rows["score"][rows["side"] == side]):
            axes.hist(scores, bins, color=color, alpha=0.75)
            entries.append((f"{name} ({len(scores):,})", {"color": color, "marker": "s"}))
    if outlier_count := (rows["side"] == "outlier").sum():
        entries.insert(0, (f"outliers, not drawn ({outlier_count:,})", {}))
    accuracy = result.summary["held_out_accuracy"]
    suffix = "" if accuracy is None else f"; held-out accuracy {accuracy:.0%}"
    axes.set(title=f"Scores at layer {result.summary['layer']}{suffix}", xlabel="score", ylabel="prompts")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(axes, entries[::-1])
