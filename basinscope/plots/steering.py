"""Figures of steering interventions along a direction."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from basinscope.core.layers import get_layer_depth
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import (
    COLORS,
    GRAY,
    TALL_PANEL_HEIGHT,
    add_legend_below,
    draw_placeholder,
    get_group_style,
    set_panel_height,
    set_tick_labels,
    slice_evenly,
)

_MAX_CURVES = 14
_MAX_BARS = 30
_METRIC_LABELS = {"digits": "digit mass", "prob": "probability", "kl": "KL, in nats", "logit-diff": "logit difference"}


def format_metric(result: Result) -> str:
    metric, targets = result.parameters["metric"], result.parameters["target"]
    label = escape_control_characters(_METRIC_LABELS.get(metric, metric))
    if column := result.parameters.get("target_column"):
        label += f" of column {escape_control_characters(column, 30)}"
    elif 0 < len(targets) < 10:
        label += f" of {escape_control_characters(', '.join(map(repr, targets)), 30)}"
    return label


def _format_title(result: Result, subject: str) -> str:
    layers = result.rows["layer"].unique()
    title = f"{subject}: {escape_control_characters(result.summary['direction'], 30)}"
    return f"{title}, layer {layers[0]}" if len(layers) == 1 else title


def _format_alpha_label(rows: pd.DataFrame) -> str:
    return "α, with its 95% interval" if "low" in rows else "α"


def _draw_curves(axes: Axes, rows: pd.DataFrame, x: str, y: str, *extra_keys: str, legend: bool = True) -> None:
    """Draw column `y` against `x` for each layer, prompt and value of `extra_keys`, or for an even sample of them."""
    keys = [key for key in ("layer", "prompt", *extra_keys) if key != x]
    keys = [key for key in keys if rows[key].nunique() > 1] or ["prompt"]
    curves, entries = list(rows.groupby(keys, sort=False)), []
    for index, (values, curve) in enumerate(curves[slice_evenly(len(curves), _MAX_CURVES)]):
        curve, style = curve.sort_values(x), get_group_style(index)
        axes.plot(curve[x], curve[y], linewidth=1.2, markersize=3, **style)
        if y in ("alpha", "mean_change") and "low" in curve:
            low, high = curve[["low", "high"]].to_numpy(float).T
            axes.fill_between(curve[x], low, high, color=style["color"], alpha=0.15, linewidth=0)
        labels = (f"layer {value}" if key == "layer" else str(value) for key, value in zip(keys, values, strict=True))
        entries.append((", ".join(labels), style))
    if x == "layer":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel(x.replace("_", " ").replace("alpha", "α"))
    if omitted_count := len(curves) - len(entries):
        entries.append((f"{omitted_count:,} more are not drawn", {}))
    if legend:
        add_legend_below(axes, entries)


def _draw_baselines(axes: Axes, result: Result, subject: str) -> None:
    for baseline in result.rows["baseline"].unique()[:_MAX_CURVES]:
        axes.axhline(baseline, color=GRAY, linestyle=":", linewidth=1)
    axes.set(title=_format_title(result, subject), ylabel=f"{format_metric(result)} (dotted: baseline)")


def _add_threshold_title(panel: SubFigure, result: Result) -> None:
    below, above, fraction = (result.parameters.get(name) for name in ("below", "above", "fraction"))
    if fraction is not None:
        condition = f"past {fraction:g} × its baseline"
    else:
        condition = f"above {above:g}" if below is None else f"below {below:g}"
    panel.suptitle(f"Threshold: {format_metric(result)} {condition}", x=0.01, ha="left")


def draw_sweep(panel: SubFigure, result: Result) -> None:
    if "ablated" in result.rows and (result.rows["ablated"] != "").all():
        return _draw_ablation(panel.subplots(), result)
    effects, ablation = _split_ablation(pd.DataFrame(result.summary.get("each_alpha", [])))
    x, metric = "relative_alpha" if result.parameters["relative"] else "alpha", format_metric(result)
    labels = {
        "mean_change": "Mean change, with its 95% interval",
        "accuracy": "Accuracy",
        "kl": "KL on other prompts, in nats",
    }
    columns = [column for column in labels if column in effects]
    if len(columns) == len(labels):
        set_panel_height(panel, TALL_PANEL_HEIGHT)
    all_axes = panel.subplot_mosaic([["curves", column] for column in columns] or [["curves"]])
    _draw_curves(all_axes["curves"], _split_ablation(result.rows)[0], x, "value")
    all_axes["curves"].set(title=_format_title(result, "Dose and response"), ylabel=metric)
    for column in columns:
        axes = all_axes[column]
        _draw_curves(axes, effects.assign(prompt="mean"), x, column, legend=column == columns[-1])
        for value in ablation[column]:
            axes.axhline(value, color="black", linestyle="--", linewidth=1)
        axes.set_title(labels[column] + (" (dashed: ablated)" if len(ablation) else ""))
        if column != columns[-1]:
            axes.set_xlabel("")
        if column == "accuracy":
            axes.set_ylim(-0.08, 1.08)
        if legend := axes.get_legend():
            legend.set_visible(effects["layer"].nunique() > 1)
            legend.set_bbox_to_anchor((0.5, -0.15 * len(columns)))  # the anchor is relative to a shorter axes
    return None


def _split_ablation(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a sweep's rows that have a coefficient, and those of its ablation."""
    is_ablated = table.get("ablated", pd.Series("", table.index)) != ""
    return table[~is_ablated], table[is_ablated]


def _draw_ablation(axes: Axes, result: Result) -> None:
    rows, metric = result.rows, format_metric(result)
    axes.axline((rows["baseline"].mean(),) * 2, slope=1, color=GRAY, linewidth=1)
    axes.scatter(rows["baseline"], rows["value"], color=COLORS[0], alpha=0.7, linewidths=0)
    direction = escape_control_characters(result.summary["direction"], 30)
    title = f"Ablation of {direction} at layer(s) {escape_control_characters(rows['ablated'].iloc[0], 30)}"
    axes.set(title=f"{title}: a point for each prompt", xlabel=f"baseline {metric}", ylabel="ablated (gray: unchanged)")


def draw_threshold(panel: SubFigure, result: Result) -> None:
    rows = result.rows
    _add_threshold_title(panel, result)
    if rows["layer"].nunique() == 1:
        return _draw_threshold_bars(panel.subplots(), result)
    crossed = rows.assign(**rows[["alpha", "relative_alpha"]].where(rows["status"] == "crossed"))
    left, right = panel.subplots(1, 2)
    _draw_curves(left, crossed, "layer", "alpha")
    _draw_curves(right, crossed, "layer", "relative_alpha", legend=False)
    left.set(title=_format_title(result, "Threshold by depth"), ylabel=_format_alpha_label(rows))
    right.set(title="Relative to the residual's norm", ylabel="α ÷ norm")
    for axes in left, right:
        axes.set_ylim(0, None)
        for status, y, marker in ("never", 0.98, "^"), ("already", 0.02, "v"):
            if len(x := rows["layer"][rows["status"] == status].unique()):
                axes.plot(x, [y] * len(x), marker, color=GRAY, transform=axes.get_xaxis_transform(), label=status)
    if (rows["status"] != "crossed").any():
        right.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2)
    return None


def _draw_threshold_bars(axes: Axes, result: Result) -> None:
    rows = result.rows.head(_MAX_BARS)
    color_indices, names = pd.factorize(rows.get("way", pd.Series("", rows.index)))
    axes.barh(rows.index, rows["alpha"].fillna(0), color=np.take(COLORS, color_indices))
    for row in rows.itertuples():
        label = {"crossed": f"{row.alpha:.3g}", "already": "already crossed"}.get(row.status)
        label = label or f"{row.status} by {row.max_alpha:.3g}"
        axes.text(np.nanmax([0, row.alpha]), row.Index, f"  {label}", va="center", fontsize=8)
    if "low" in rows:  # an interval with no upper bound extends past the axis limit
        x_max = 1.2 * np.nanmax([1e-6, *rows["alpha"], *rows["high"]])
        axes.hlines(rows.index + 0.25, rows["low"], rows["high"].fillna(2 * x_max), color="black", linewidth=1)
    else:
        x_max = 1.1 * max(axes.get_xlim()[1], 1e-6)
    set_tick_labels(axes.yaxis, rows["prompt"], 44)
    title = _format_title(result, "Thresholds")
    if len(rows) < len(result.rows):
        title += f", first {len(rows)} prompts"
    axes.set(title=title, xlabel=_format_alpha_label(rows), xlim=(0, x_max), ylim=(max(3, len(rows)) - 0.4, -0.6))
    if len(names) > 1:
        add_legend_below(axes, [(name, {**get_group_style(index), "marker": "s"}) for index, name in enumerate(names)])


def draw_controls(panel: SubFigure, result: Result) -> None:
    axes, entries = panel.subplots(), []
    for kind, color in ("random", GRAY), ("shuffled", COLORS[1]), ("covariance", COLORS[2]), ("direction", COLORS[0]):
        if len(rows := result.rows[result.rows["kind"] == kind]):
            axes.scatter(rows["cosine"], rows["value"], color=color, s=70 if kind == "direction" else 16, linewidths=0)
            entries.append((kind, {"color": color, "marker": "o"}))
    axes.set(title=_format_title(result, "Controls"), xlabel="cosine with the direction", ylabel=format_metric(result))
    add_legend_below(axes, entries)


def draw_swap(panel: SubFigure, result: Result) -> None:
    left, right = panel.subplots(1, 2)
    _draw_curves(left, result.rows, "layer", "value")
    _draw_curves(right, result.rows, "layer", "norm_change", legend=False)
    _draw_baselines(left, result, "Swap")
    right.set(title="Change in the norm", ylabel="fraction of the norm")


def draw_damping(panel: SubFigure, result: Result) -> None:
    axes, column, label = panel.subplots(), "value", format_metric(result)
    if "projection" in result.rows:
        column = "projection"
        label = f"final state's projection on {escape_control_characters(result.summary['direction'], 30)}"
    _draw_curves(axes, result.rows, "factor", column)
    axes.set(title=f"Damping blocks {result.summary['blocks']}", ylabel=label)


def draw_heads(panel: SubFigure, result: Result) -> None:
    axes, rows = panel.subplots(), result.rows
    head_count = rows["head"].nunique()
    changes = rows["change"].to_numpy().reshape(-1, head_count)[:_MAX_BARS]
    limit = np.abs(changes).max() or 1
    image = axes.imshow(changes, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    panel.colorbar(image, label=f"change in {format_metric(result)}")
    labels = rows["prompt"] if rows["layer"].nunique() == 1 else "L" + rows["layer"].astype(str) + ": " + rows["prompt"]
    set_tick_labels(axes.yaxis, labels.iloc[::head_count].head(_MAX_BARS), 44, fontsize=8)
    set_tick_labels(axes.xaxis, range(head_count), max_count=24)
    axes.set(title=_format_title(result, "One head at a time"), xlabel="head")


def draw_components(panel: SubFigure, result: Result) -> None:
    axes = panel.subplots()
    _draw_curves(axes, result.rows, "layer", "value", "component")
    _draw_baselines(axes, result, "Steering each component's output")


def draw_cross(panel: SubFigure, result: Result) -> None:
    axes, pairs = panel.subplots(), result.rows.groupby(["pushed", "read"], sort=False)
    means = pairs[["score_change", "random_score_change"]].mean().head(_MAX_BARS)
    positions = np.arange(len(means))
    axes.barh(positions, means["score_change"], 0.6, color=COLORS[0])
    axes.errorbar(0 * positions, positions, xerr=means["random_score_change"], fmt="none", color="black", capsize=4)
    names = ([escape_control_characters(name, 20) for name in pair] for pair in means.index)
    set_tick_labels(axes.yaxis, [f"steer {steered}, measure {measured}" for steered, measured in names])
    label = f"mean change in the score at layer {result.summary['read_layer']}; error bars are random directions"
    axes.set(title="Cross-effects", xlabel=label, ylim=(len(means) - 0.4, -0.6))


def draw_cosines(panel: SubFigure, result: Result) -> None:
    axes, rows, spread = panel.subplots(), result.rows, 2 * result.summary["random_cosine_spread"]
    axes.axhspan(-spread, spread, color=GRAY, alpha=0.3, linewidth=0)
    rows = rows.assign(layer=rows["layer"].map(get_layer_depth) - 1, prompt=rows["a"] + " and " + rows["b"])
    _draw_curves(axes, rows, "layer", "cosine")
    axes.set(title="Cosines between directions", ylabel="cosine (gray: 95% of random pairs)", ylim=(-1.05, 1.05))


def draw_dominance(panel: SubFigure, result: Result) -> None:
    axes, prompt = panel.subplots(), result.rows["prompt"].iloc[0]
    rows = result.rows[result.rows["prompt"] == prompt]
    table = rows.pivot_table("value", "layer", "later_layer")
    panel.colorbar(axes.imshow(table, cmap="cividis", aspect="auto"), label=format_metric(result))
    earlier_wins = rows[rows["winner"] == "earlier"]
    x, y = table.columns.get_indexer(earlier_wins["later_layer"]), table.index.get_indexer(earlier_wins["layer"])
    axes.scatter(x, y, color="white", edgecolors="black", s=min(30, 6_000 / len(table) ** 2))
    set_tick_labels(axes.xaxis, table.columns, max_count=16)
    set_tick_labels(axes.yaxis, table.index, max_count=16)
    title = f"Opposite interventions on “{escape_control_characters(prompt, 40)}”; a dot where the earlier dominates"
    axes.set(title=title, xlabel="later layer, steered by −α", ylabel="earlier layer, steered by +α")


def draw_temperature(panel: SubFigure, result: Result) -> None:
    axes, entries, temperature_count = panel.subplots(), [], len(result.parameters["temperatures"])
    _add_threshold_title(panel, result)
    for index, fit in enumerate(result.summary["fits"][:_MAX_CURVES]):
        rows = result.rows.iloc[index * temperature_count : (index + 1) * temperature_count].query(
            "status == 'crossed'"
        )
        temperatures, style, label = rows["temperature"], get_group_style(index), "no fit"
        axes.scatter(temperatures, rows["alpha"], **style)
        if fit["exponent"] is not None:
            x_max = min(fit["critical_temperature"], temperatures.max() + np.ptp(temperatures) / 2)
            x = np.linspace(temperatures.min(), x_max, 200)
            axes.plot(x, fit["scale"] * (fit["critical_temperature"] - x) ** fit["exponent"], color=style["color"])
            label = f"δ = {fit['exponent']:.2f} ({fit['exponent_low']:.2f} to {fit['exponent_high']:.2f})"
        entries.append((f"{label}: {fit['prompt']}", style))
    title = _format_title(result, "Threshold, and the fit k(Tc − T)^δ")
    axes.set(title=title, xlabel="attention temperature T", ylabel="α", ylim=(0, None))
    add_legend_below(axes, entries)
    if not result.summary["crossed"]:
        draw_placeholder(axes, "No search crossed the metric threshold.")
