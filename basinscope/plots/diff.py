"""The figure of `analyze diff`."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from basinscope.core.layers import get_layer_depth
from basinscope.core.result import Result
from basinscope.plots.charts import set_layer_axis
from basinscope.plots.style import COLORS, add_legend_below, draw_placeholder, set_tick_labels

_MEDIAN_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def draw_diff(panel: SubFigure, result: Result) -> None:
    """The mean difference's size and split-half cosine by layer, beside the prompts that changed most."""
    axes = panel.subplot_mosaic([["norm", "prompts"], ["cosine", "prompts"]], width_ratios=(3, 2))
    layers = pd.DataFrame(result.summary.get("by_layer", [result.summary]))
    depths = [get_layer_depth(layer) - 1 for layer in layers["layer"]]
    for name, column in ("norm", "relative_norm"), ("cosine", "split_half_cosine"):
        axes[name].plot(depths, layers[column].to_numpy(float), color=COLORS[0], marker="o", markersize=4)
        axes[name].set_xlim(depths[0] - 0.5, depths[-1] + 0.5)
        set_layer_axis(axes[name])
    axes["norm"].set(title="Norm of the mean difference", xlabel="", ylabel="fraction of the states' norm")
    axes["norm"].set_ylim(0, 1.15 * layers["relative_norm"].astype(float).fillna(0).max() or 1)
    axes["cosine"].set(title="Agreement between two random halves of the prompts", ylabel="cosine")
    axes["cosine"].set_ylim(min(0, layers["split_half_cosine"].astype(float).min() - 0.1), 1.1)
    _draw_most_changed(axes["prompts"], result)


def _draw_most_changed(axes: Axes, result: Result) -> None:
    if not (prompts := result.summary["most_changed"]):
        draw_placeholder(axes, "Every prompt has the same difference.")
        return
    axes.barh(range(len(prompts)), [prompt["change"] for prompt in prompts], color=COLORS[0])
    set_tick_labels(axes.yaxis, [prompt["text"] or prompt["id"] for prompt in prompts], 44, fontsize=8)
    axes.invert_yaxis()
    axes.axvline(result.summary["median_change"], **_MEDIAN_STYLE)
    axes.set(title=f"Changed most at layer {result.summary['layer']}", xlabel="change beyond the mean difference")
    add_legend_below(axes, [("median prompt", _MEDIAN_STYLE)])
