"""The figure of `inject generate`: each condition's effect against the fluency of its text."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.steering import format_metric
from basinscope.plots.style import COLORS, GRAY, add_legend_below, set_tick_labels

_MAX_CONDITIONS = 30
_POINT_STYLES: dict[str, dict[str, Any]] = {
    "suggested": {"color": COLORS[5], "marker": "*", "markersize": 15},
    "steered": {"color": COLORS[0], "marker": "o"},
    "unsteered": {"color": "black", "marker": "s"},
    "degraded text": {"color": GRAY, "marker": "X", "markersize": 8},
}


def draw_generation(panel: SubFigure, result: Result) -> None:
    if not (conditions := result.summary.get("each_condition")):
        return _draw_values(panel.subplots(), result)
    table, parameters = pd.DataFrame(conditions), result.parameters
    alpha_column = "relative_alpha" if parameters["relative"] else "alpha"
    table["coefficient"] = table.get(alpha_column, pd.Series(index=table.index)).astype(float)
    table["kind"] = pd.Series("steered", table.index).case_when(
        [
            (table["pushes"] == result.summary.get("suggested"), "suggested"),
            (table["pushes"] == "none", "unsteered"),
            (table.get("degraded", pd.Series(False, table.index)), "degraded text"),
        ]
    )
    labels = {"match": "fraction that matches “{}”", "score": "score of {}"}
    effects = [name for name in labels if name in table]
    for axes, effect in zip(panel.subplots(1, len(effects), squeeze=False)[0], effects, strict=True):
        _draw_tradeoff(axes, table, effect)
        axes.set_ylabel(labels[effect].format(escape_control_characters(parameters[effect], 24)))
    entries = [(kind, style) for kind, style in _POINT_STYLES.items() if kind in table["kind"].to_numpy()]
    if (limit := result.summary.get("min_fluency")) is not None and (table["fluency"] < limit).any():
        entries.append(("lowest accepted fluency", {"color": GRAY, "linestyle": ":"}))
        for axes in panel.axes:
            axes.axvline(limit, **entries[-1][1])
    add_legend_below(panel.axes[0], entries)
    direction = escape_control_characters(result.summary["direction"], 30)
    title = f"Effect against fluency: {direction}"
    if (alpha := result.summary.get("suggested_alpha")) is not None:
        title += f", suggested α = {alpha:.3g}"
    unit = "α ÷ norm" if parameters["relative"] else "α"
    panel.suptitle(f"{title}. Labels are {unit}, and bars 95% intervals over prompts.", x=0.01, ha="left")
    return None


def _draw_tradeoff(axes: Axes, table: pd.DataFrame, effect: str) -> None:
    table = table.astype({f"{name}{suffix}": float for name in ("fluency", effect) for suffix in ("", "_low", "_high")})
    has_coefficient = table["coefficient"].notna() & ~table["coefficient"].duplicated(keep=False)
    path = table[has_coefficient].sort_values("coefficient")
    axes.plot(path["fluency"], path[effect], color=GRAY, linewidth=1)
    for index, row in table.dropna(subset=["fluency", effect]).iterrows():
        x, y, style = row["fluency"], row[effect], _POINT_STYLES[row["kind"]]
        axes.hlines(y, row["fluency_low"], row["fluency_high"], color=style["color"], alpha=0.35, linewidth=1)
        axes.vlines(x, row[f"{effect}_low"], row[f"{effect}_high"], color=style["color"], alpha=0.35, linewidth=1)
        axes.plot(x, y, linestyle="", **style)
        label = f"{row['coefficient']:g}" if has_coefficient[index] else row["pushes"]
        label = "" if row["kind"] == "unsteered" else label
        if row["repetition"] >= 0.1:
            label += f"\n{row['repetition']:.0%} repeats"
        text = "\n".join(escape_control_characters(line, 30) for line in label.rsplit("\n", 1))
        axes.annotate(text, (x, y), xytext=(6, 5), textcoords="offset points", fontsize=8)
    axes.margins(0.12)
    axes.set_xlabel("fluency: mean log-probability in the unsteered model")


def _draw_values(axes: Axes, result: Result) -> None:
    """Without `--match` or `--score`, the only number is the metric after each steered prompt."""
    indices, labels = pd.factorize(result.rows["pushes"])
    is_drawn = indices < _MAX_CONDITIONS
    axes.scatter(result.rows["value"][is_drawn], indices[is_drawn], color=COLORS[0], alpha=0.6, linewidths=0)
    set_tick_labels(axes.yaxis, labels[:_MAX_CONDITIONS], 44)
    title = "The metric of each prompt. --match or --score draws effect against fluency."
    axes.set(title=title, xlabel=format_metric(result), ylim=(indices[is_drawn].max() + 0.6, -0.6))
