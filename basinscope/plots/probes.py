"""The figures of `analyze probe` and `analyze nearest`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import SubFigure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from basinscope.core.layers import get_layer_depth
from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.scores import draw_predictions
from basinscope.plots.style import COLORS, GRAY, add_legend_below, get_group_style, set_tick_labels

_MAX_CURVES = 7
_MAX_TICK_LABELS = 20
_MAX_LABELED_CELLS = 12
_MAX_CONFUSED_CLASSES = 16
_MAX_NEIGHBORS = 25
_MIN_DRAWN_R2 = -1


def draw_probe(panel: SubFigure, result: Result) -> None:
    """Accuracy or R² by layer, or by head. At the best layer: the transfer matrix, and the held-out predictions."""
    rows, parameters, summary = result.rows, result.parameters, result.summary
    kind = f"{len(summary['classes'])} classes" if "classes" in summary else "regression"
    title = f"Probe of “{escape_control_characters(parameters['by'], 40)}” ({kind})"
    if "head" in rows:
        _draw_head_accuracies(panel.subplots(), result, f"{title}, by head")
        return
    if "site" in parameters:
        title += f" at {parameters['site']}"
    has_predictions = "confusion" in summary or ("r2" in rows and "predicted" in result.arrays)
    all_axes = panel.subplots(1, 1 + bool(parameters["test_by"]) + has_predictions, squeeze=False)[0]
    if "confusion" in summary:
        _draw_confusion_matrix(all_axes[-1], pd.DataFrame(summary["confusion"]), summary["classes"])
    elif has_predictions:
        draw_predictions(all_axes[-1], result.arrays["actual"], result.arrays["predicted"], parameters["by"])
    if has_predictions:
        all_axes[-1].set_title(f"Held out, at layer {summary['best_layer']}")
    if not parameters["test_by"]:
        _draw_accuracy_curves(all_axes[0], {"probe": rows}, title)
        return
    curve_axes, matrix_axes = all_axes[:2]
    if parameters["train_by"] and parameters["train_by"] == parameters["test_by"]:
        is_diagonal = rows["train"] == rows["test"]
        curves = {"the same set": rows[is_diagonal], "other sets": rows[~is_diagonal]}
    else:
        curves = {str(name): part for name, part in rows.groupby("test")}
    _draw_accuracy_curves(curve_axes, {f"tested on {name}": part for name, part in curves.items() if len(part)}, title)
    _draw_transfer_matrix(matrix_axes, rows[rows["layer"] == summary["best_layer"]], summary["chance"])
    matrix_axes.set(xlabel=f"tested on ({escape_control_characters(parameters['test_by'], 30)})", ylabel="trained on")


def _get_metric(rows: pd.DataFrame) -> str:
    return "r2" if "r2" in rows else "accuracy"


def _draw_confusion_matrix(axes: Axes, cells: pd.DataFrame, classes: list[str]) -> None:
    """A cell is colored by its fraction of the actual class. Of many classes, those with the most errors are drawn."""
    errors = cells[cells["actual"] != cells["predicted"]].groupby("actual")["prompts"].sum()
    names = sorted(errors.reindex(classes, fill_value=0).nlargest(_MAX_CONFUSED_CLASSES).index)
    sizes = cells.groupby("actual")["prompts"].sum().reindex(names).to_numpy(float)
    drawn = cells[cells["actual"].isin(names) & cells["predicted"].isin(names)]
    matrix = drawn.pivot(index="actual", columns="predicted", values="prompts").reindex(index=names, columns=names)
    counts = matrix.fillna(0).to_numpy(int)
    axes.imshow(fractions := counts / sizes[:, None], cmap="Blues", vmin=0, vmax=1)
    set_tick_labels(axes.xaxis, names, 24, rotation=40, ha="right")
    set_tick_labels(axes.yaxis, names, 24)
    scope = f" ({len(names)} of {len(classes):,} classes)" if len(names) < len(classes) else ""
    axes.set(xlabel="predicted", ylabel=f"actual{scope}")
    for row, column in np.argwhere(counts):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, fontsize=7)


def _draw_head_accuracies(axes: Axes, result: Result, title: str) -> None:
    """Each cell is the mean over the training and test sets. The best head is outlined."""
    metric = _get_metric(result.rows)
    matrix = result.rows.pivot_table(index="layer", columns="head", values=metric, dropna=False)
    _draw_score_image(axes, matrix, metric, result.summary["chance"], aspect="auto", origin="lower")
    set_tick_labels(axes.xaxis, matrix.columns, 8, _MAX_TICK_LABELS)
    set_tick_labels(axes.yaxis, matrix.index, 8, _MAX_TICK_LABELS)
    corner = result.summary["best_head"] - 0.5, list(matrix.index).index(result.summary["best_layer"]) - 0.5
    axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=COLORS[1], linewidth=2, clip_on=False))
    axes.set(title=title, xlabel="head (the best is outlined)", ylabel="layer")


def _draw_score_image(axes: Axes, matrix: pd.DataFrame, name: str, chance: float, **options: Any) -> TwoSlopeNorm:
    norm = TwoSlopeNorm(chance, 0 if chance else -1, 1)
    image = axes.imshow(matrix.to_numpy(float), cmap="RdBu", norm=norm, **options)
    colorbar = axes.figure.colorbar(image, ax=axes, shrink=0.7, label=f"{name} (white is chance)")
    colorbar.ax.set_yscale("linear")
    return norm


def _draw_accuracy_curves(axes: Axes, curves: dict[str, pd.DataFrame], title: str) -> None:
    """Each curve is the mean of its rows at each layer."""
    entries, all_rows = [], pd.concat(curves.values())
    metric = _get_metric(all_rows)
    for index, (name, rows) in enumerate(list(curves.items())[:_MAX_CURVES]):
        means, style = _average_by_layer(rows), {**get_group_style(index), "linestyle": "-", "markersize": 4}
        axes.plot(means[metric], clip_on=bool(means[metric].min() < _MIN_DRAWN_R2), **style)
        if len(means) == len(rows):
            axes.errorbar(means.index, means[metric], 2 * means[f"{metric}_se"], fmt="none", color=style["color"])
        if means["text_baseline"].notna().any():
            axes.axhline(means["text_baseline"].mean(), color=style["color"], linestyle="--", linewidth=1)
        entries.append((name, style))
    if len(curves) > _MAX_CURVES:
        entries.append((f"and {len(curves) - _MAX_CURVES:,} more, not drawn", {}))
    means = _average_by_layer(all_rows)
    shuffled_style: dict[str, Any] = {"color": GRAY, "linestyle": ":", "marker": "."}
    axes.plot(means["shuffled"], **shuffled_style)
    if means["text_baseline"].notna().any():
        color = COLORS[0] if len(curves) == 1 else "black"
        entries.append(("bag-of-words baseline", {"color": color, "linestyle": "--", "linewidth": 1}))
    axes.set(title=title, xlabel="layer", ylabel="held-out balanced accuracy", ylim=(0, 1.02))
    if metric == "r2":
        lowest = np.nanmin([0, *all_rows[["r2", "shuffled", "text_baseline"]].astype(float).min()])
        axes.set(ylabel="held-out R²", ylim=(max(lowest - 0.05, _MIN_DRAWN_R2), 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda value, _: "embed" if value == -1 else f"{value:g}" if value >= 0 else "")
    add_legend_below(axes, [*entries, ("shuffled labels", shuffled_style)])


def _average_by_layer(rows: pd.DataFrame) -> pd.DataFrame:
    metric = _get_metric(rows)
    scores = rows[[metric, f"{metric}_se", "shuffled", "text_baseline"]].astype(float)
    return scores.groupby(np.array([get_layer_depth(layer) - 1 for layer in rows["layer"]])).mean()


def _draw_transfer_matrix(axes: Axes, rows: pd.DataFrame, chance: float) -> None:
    """Two classes are colored by AUC: accuracy is at chance wherever a test set shifts the scores past the cutoff."""
    metric, has_auc = _get_metric(rows), "auc" in rows and rows["auc"].notna().any()
    table = rows.pivot(index="train", columns="test", values=[metric, "auc"] if has_auc else [metric]).astype(float)
    matrix = table["auc" if has_auc else metric]
    norm = _draw_score_image(axes, matrix, "AUC" if has_auc else metric, chance)
    axes.set_title(f"Transfer at layer {rows['layer'].iloc[0]}{': AUC (accuracy)' if has_auc else ''}")
    set_tick_labels(axes.xaxis, matrix.columns, 24, _MAX_TICK_LABELS, rotation=40, ha="right")
    set_tick_labels(axes.yaxis, matrix.index, 24, _MAX_TICK_LABELS)
    if max(matrix.shape) <= _MAX_LABELED_CELLS:
        for (row, column), accuracy in np.ndenumerate(table[metric].to_numpy()):
            if not np.isnan(accuracy):
                value = matrix.iloc[row, column]
                text = ("" if np.isnan(value) else f"{value:.2f}") + (f"\n({accuracy:.2f})" if has_auc else "")
                color = "white" if abs(norm(value) - 0.5) > 0.3 else "black"
                axes.text(column, row, text, ha="center", va="center", color=color, fontsize=7)


def draw_nearest(panel: SubFigure, result: Result) -> None:
    """The first query's neighbours, by distance."""
    axes, query = panel.subplots(), result.summary["queries"][0]
    rows = result.rows[result.rows["id"] == query["id"]].head(_MAX_NEIGHBORS)
    labels = [f"{neighbor}: {text}" if text else neighbor for neighbor, text in rows[["neighbor", "text"]].to_numpy()]
    axes.barh(range(len(rows)), rows["distance"], color=COLORS[0])
    set_tick_labels(axes.yaxis, labels, 80, fontsize=8)
    axes.tick_params(axis="y", left=False, labelleft=False, labelright=True)
    axes.set(xlabel="distance", ylim=(max(len(rows), 5) - 0.4, -0.6))
    axes.set_title(
        f"Nearest to “{escape_control_characters(query['text'] or query['id'], 70)}” at layer {result.summary['layer']}"
    )
