"""The figure of `analyze clusters`: a t-SNE map, and each cluster's keywords and size."""

from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.figure import SubFigure
from matplotlib.patheffects import withStroke
from scipy.spatial.distance import cdist

from basinscope.core.result import Result
from basinscope.core.text import escape_control_characters
from basinscope.plots.style import TALL_PANEL_HEIGHT, get_group_style, set_panel_height

_MAX_LISTED_CLUSTERS = 30
_MAX_PERPLEXITY = 30


def compute_cluster_layout(result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into `result.rows`, and their t-SNE coordinates. The layout does not depend on the labels."""
    rows, coordinates = result.arrays["map_rows"].astype(np.int64), result.arrays["map_coordinates"]
    if coordinates.shape[1] <= 2:
        return rows, np.pad(coordinates, ((0, 0), (0, 2 - coordinates.shape[1])))
    return rows, _fit_tsne(coordinates.astype(np.float32).tobytes(), len(rows)).copy()


@lru_cache(maxsize=16)
def _fit_tsne(coordinate_bytes: bytes, row_count: int) -> np.ndarray:
    """Cached by content, since a report's map and its figure show the same layout."""
    from sklearn.manifold import TSNE

    coordinates = np.frombuffer(coordinate_bytes, np.float32).reshape(row_count, -1).copy()
    perplexity = min(_MAX_PERPLEXITY, row_count / 4)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(coordinates)


def format_cluster_label(cluster: dict[str, Any]) -> str:
    """Format an entry of `each_cluster`, such as `3: court, judge, trial`."""
    keywords = ", ".join(cluster["keywords"][:3])
    return f"{cluster['cluster']}: {keywords}" if keywords else f"cluster {cluster['cluster']}"


def draw_clusters(panel: SubFigure, result: Result) -> None:
    set_panel_height(panel, TALL_PANEL_HEIGHT)
    map_axes, size_axes = panel.subplots(1, 2, width_ratios=(3, 1))
    clusters = result.summary["each_cluster"]
    listed_clusters = clusters[:_MAX_LISTED_CLUSTERS]
    rows, layout = compute_cluster_layout(result)
    labels = result.rows["cluster"].to_numpy()[rows]
    marker_area = float(np.clip(8_000 / len(rows), 6, 26))
    for label in np.unique(labels):
        points = layout[labels == label]
        map_axes.scatter(*points.T, s=marker_area, alpha=0.8, linewidths=0, **get_group_style(label))
        if len(clusters) > 1 and label < len(listed_clusters):
            x, y = points[cdist(points, points).sum(axis=1).argmin()]
            style: dict[str, Any] = {"weight": "bold", "path_effects": [withStroke(linewidth=2, foreground="white")]}
            map_axes.annotate(str(label), (x, y), (0, 5), textcoords="offset points", ha="center", **style)
    title = f"{len(clusters)} {'cluster' if len(clusters) == 1 else 'clusters'} at layer {result.summary['layer']}"
    if len(rows) < sum(cluster["size"] for cluster in clusters):
        title += f", a sample of {len(rows):,} prompts"
    axis_name = "t-SNE" if result.arrays["map_coordinates"].shape[1] > 2 else "coordinate"
    map_axes.set(title=title, xlabel=f"{axis_name} 1", ylabel=f"{axis_name} 2", xticks=[], yticks=[])

    bars = size_axes.barh(
        range(len(listed_clusters)),
        [cluster["size"] for cluster in listed_clusters],
        color=[get_group_style(cluster["cluster"])["color"] for cluster in listed_clusters],
        tick_label=[escape_control_characters(format_cluster_label(cluster), 40) for cluster in listed_clusters],
    )
    if result.summary["resampled_ari"] is not None:
        stabilities = [cluster["stability"] for cluster in listed_clusters]
        size_axes.bar_label(bars, ["" if value is None else f"{value:.2f}" for value in stabilities], padding=2, size=7)
    title = "Size" if result.summary["resampled_ari"] is None else "Size and stability"
    if len(listed_clusters) < len(clusters):
        title += f", largest {len(listed_clusters)}"
    size_axes.set(title=title, xlabel="prompts", ylim=(max(len(listed_clusters), 6) - 0.4, -0.6))
    size_axes.margins(x=0.2)
    size_axes.tick_params(axis="y", labelsize=8)
