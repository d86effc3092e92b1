"""Figures that draw the prompts in two dimensions, by PCA or UMAP."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import LogFormatter, MaxNLocator

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.projection import compute_main_components
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import ALL_POINTS, Selection
from basinscope.core.result import Result
from basinscope.core.text import shorten_labels
from basinscope.plots.style import (
    COLORS,
    GRAY,
    TALL_PANEL_HEIGHT,
    add_legend_below,
    get_group_style,
    set_panel_height,
    set_tick_labels,
)
from basinscope.prompts.selection import find_rows_by_id

_MAX_PAIRS = 30
_MAX_CENTROIDS = 20


def load_result_dataset(result: Result) -> Dataset:
    """Return the dataset that `result` was fitted on."""
    parameters = {"max_points": ALL_POINTS, **result.parameters, "layer": result.summary["layer"]}
    options = {field.name: parameters[field.name] for field in fields(Selection) if field.name in parameters}
    dataset = load_dataset(result.source, Selection(**options))
    return dataset.include_ids([prompt_id for pair in parameters.get("pairs", ()) for prompt_id in pair])


def scatter_groups(
    axes: Axes,
    points: np.ndarray,
    labels: np.ndarray,
    names: Sequence[object],
    sizes: Sequence[int],
    noise_name: str = "noise",
) -> list[int]:
    """Color `points` by label, with a legend of `names` and `sizes`. Return the labels in color order, largest first.

    A size exceeds the number of points with its label if `points` is a sample.
    """
    entries, names = [], shorten_labels(names, 32)
    if (is_noise := labels == NOISE).any():
        _scatter_points(axes, points[is_noise], len(points), color=GRAY)
        entries.append((f"{noise_name} ({is_noise.sum():,})", {"color": GRAY, "marker": "o"}))
    order = sorted(range(len(names)), key=lambda label: -sizes[label])
    for rank, label in enumerate(order):
        _scatter_points(axes, points[labels == label], len(points), **get_group_style(rank))
        entries.append((f"{names[label]} ({sizes[label]:,})", get_group_style(rank)))
    add_legend_below(axes, entries)
    return order


def _scatter_points(axes: Axes, points: np.ndarray, total_count: int, **style: Any) -> None:
    size = float(np.clip(5_000 / total_count, 2, 22))
    axes.scatter(points[:, 0], points[:, 1], s=size, alpha=0.8, linewidths=0, rasterized=total_count > 5_000, **style)


def _scatter_basins(
    axes: Axes, points: np.ndarray, labels: np.ndarray, basins: list[dict[str, Any]], noise_name: str = "noise"
) -> list[int]:
    """Like `scatter_groups`, but append to each basin's name the group that holds its majority, if any."""
    names = []
    for basin in basins:
        counts = basin.get("groups") or {}
        majority = next((name for name, count in counts.items() if count > basin["size"] / 2), None)
        names.append(basin["basin"] if majority in (None, basin["basin"]) else f"{basin['basin']}: {majority}")
    return scatter_groups(axes, points, labels, names, [basin["size"] for basin in basins], noise_name)


def _prepare_map(panel: SubFigure, axes: Axes, result: Result, title: str) -> tuple[Dataset, np.ndarray]:
    """Size the panel and label `axes`. Return the result's dataset and its 2-D coordinates."""
    set_panel_height(panel, TALL_PANEL_HEIGHT)
    dataset = load_result_dataset(result)
    if dataset.codes:
        title += ", in codes"
    axes.set_title(title if dataset.sample is None else f"{title}, a sample")
    if dataset.space == "umap":
        axes.set(xlabel="UMAP 1", ylabel="UMAP 2")
        return dataset, dataset.vectors
    coordinates = compute_main_components(dataset.distances.points, 2)
    fractions = (coordinates**2).sum(axis=0) / ((dataset.unprojected.distances.centroid_distances**2).sum() or 1)
    axes.set(xlabel=f"PC 1 ({fractions[0]:.0%} of variance)", ylabel=f"PC 2 ({fractions[1]:.0%})")
    return dataset, coordinates


def draw_projection(panel: SubFigure, result: Result) -> None:
    axes, rows = panel.subplots(), result.rows
    dataset, _ = _prepare_map(panel, axes, result, f"The prompts at layer {result.summary['layer']}")
    points = rows[["x", "y"]].to_numpy()[dataset.point_indices]  # with tied eigenvalues, a second PCA can differ
    if "basin" in rows and "group" not in rows:
        labels = rows["basin"].to_numpy()
        names = [f"basin {label}" for label in range(labels.max() + 1)]
        noise_name = "noise"
    else:
        labels, names = pd.factorize(rows.get("group", pd.Series("prompts", rows.index)))
        noise_name = "no label"
    sizes = np.bincount(labels[dataset.is_inlier & (labels != NOISE)], minlength=len(names))
    scatter_groups(axes, points, labels[dataset.point_indices], names, sizes.tolist(), noise_name)


def draw_basins(panel: SubFigure, result: Result) -> None:
    summary = result.summary
    left, right = panel.subplots(1, 2, width_ratios=(3, 2)) if summary["eps_scan"] else (panel.subplots(), None)
    title = f"{summary['basins']} basin{'' if summary['basins'] == 1 else 's'} at layer {summary['layer']}"
    dataset, points = _prepare_map(panel, left, result, title)
    _scatter_basins(left, points, result.rows["basin"].to_numpy()[dataset.point_indices], summary["each_basin"])
    if right is None:
        return

    scan, fraction_axes = pd.DataFrame(summary["eps_scan"]), right.twinx()
    right.step(scan["eps"], scan["basins"], where="post", color=COLORS[0])
    fraction_axes.step(scan["eps"], scan["clustered"], where="post", color=COLORS[1])
    right.axvline(summary["eps"], color="black", linestyle=":")
    right.set(title="Basins as a function of eps", xlabel="eps", ylabel="basins", xscale="log", ylim=(0, None))
    right.yaxis.set_major_locator(MaxNLocator(integer=True))
    right.xaxis.set_major_formatter("{x:g}")
    right.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    fraction_axes.set(ylabel="fraction of prompts in a basin", ylim=(0, 1.05))
    fraction_axes.spines.right.set_visible(True)
    lines = ("basins", COLORS[0], "-"), ("in a basin", COLORS[1], "-"), (f"eps {summary['eps']:.4g}", "black", ":")
    add_legend_below(right, [(label, {"color": color, "linestyle": linestyle}) for label, color, linestyle in lines])


def draw_centroids(panel: SubFigure, result: Result) -> None:
    left, right = panel.subplots(1, 2, width_ratios=(3, 2))
    title = f"Centroids by {result.summary.get('by', 'basin')} at layer {result.summary['layer']}"
    dataset, points = _prepare_map(panel, left, result, title)
    labels, groups = result.arrays["labels"][dataset.point_indices], result.rows.to_dict("records")
    noise_name = "no label" if "by" in result.summary else "noise"
    order = _scatter_basins(left, points, labels, groups, noise_name)[:_MAX_CENTROIDS]
    for rank, label in enumerate(order):
        color, centroid = get_group_style(rank)["color"], pd.DataFrame(points[labels == label]).mean()
        left.scatter(*centroid, marker="X", s=150, color=color, edgecolors="black", linewidths=1)
        right.barh(rank, groups[label]["radius"], color=color)
    set_tick_labels(right.yaxis, [groups[label]["basin"] for label in order], 24)
    title = f"Radius of the {len(order)} largest" if len(groups) > len(order) else "Radius"
    right.set(title=title, xlabel="mean distance to the centroid")
    right.invert_yaxis()


def draw_detours(panel: SubFigure, result: Result) -> None:
    left, right = panel.subplots(1, 2, width_ratios=(3, 2))
    title = f"Shortest paths at layer {result.summary['layer']}, k = {result.summary['k']}"
    dataset, points = _prepare_map(panel, left, result, title)
    _scatter_points(left, points, len(points), color=GRAY)
    pairs = result.rows.head(_MAX_PAIRS).to_dict("records")
    for index, pair in enumerate(pairs):
        color = get_group_style(int(pair["kind"] == "within") if "kind" in pair else index)["color"]
        endpoints = points[find_rows_by_id(dataset.prompts, [pair["a"], pair["b"]])]
        left.plot(*endpoints.T, linestyle=":", marker="o", markersize=5, linewidth=0.8, color=color)
        if pair["route"]:
            left.plot(*points[find_rows_by_id(dataset.prompts, pair["route"])].T, linewidth=1.3, color=color)
            right.bar_label(right.barh(index, pair["ratio"], color=color), fmt="%.2f", padding=2, fontsize=8)
        else:
            right.text(0, index, " no path", va="center", fontsize=8)
    lines = ("shortest path", "-"), ("straight line", ":")
    entries = [(label, {"color": "black", "linestyle": linestyle}) for label, linestyle in lines]
    if "kind" in result.rows:
        noun = "group" if result.parameters.get("by") else "basin"
        entries += [(f"across {noun}s", get_group_style(0)), (f"within a {noun}", get_group_style(1))]
    add_legend_below(left, entries)
    ends = shorten_labels((pair[end] for pair in pairs for end in "ab"), 18)
    labels = map(" to ".join, batched(ends, 2, strict=True))
    set_tick_labels(right.yaxis, labels, fontsize=8)
    title = f"Detour, first {len(pairs)} pairs" if len(result.rows) > len(pairs) else "Detour"
    right.set(title=title, xlabel="shortest path ÷ straight line", ylim=(len(pairs) - 0.4, -0.6))
    right.set_xlim(0, 1.15 * np.nanmax([1, *result.rows["ratio"].head(_MAX_PAIRS)]))
