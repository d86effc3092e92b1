"""Assertions that compare the artists of a result's figure with the result's own values."""

from itertools import pairwise

import numpy as np
from matplotlib.collections import PathCollection

from basinscope.core.methods import get_method


def get_scatter_points(axes):
    """Return the finite `[n, 2]` coordinates of all scatter plots, in drawing order."""
    offsets = [artist.get_offsets() for artist in axes.collections if isinstance(artist, PathCollection)]
    points = np.concatenate([np.empty((0, 2)), *(np.ma.filled(array, np.nan) for array in offsets)])
    return points[np.isfinite(points).all(axis=1)]


def get_line_points(axes):
    """Return the `[n, 2]` vertices of each line in data coordinates, which excludes `axhline` and `axvline`."""
    return [line.get_xydata() for line in axes.lines if line.get_transform() is axes.transData]


def get_bar_widths(axes):
    return [bar.get_width() for bar in axes.patches]


def get_bar_heights(axes):
    return [bar.get_height() for bar in axes.patches]


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def assert_figure_shows(result):
    """Draw `result`, assert that its panel for the first layer shows the result's values, and return the figure."""
    figure = result.plot()
    rows, summary = result.rows, result.summary
    panel_index = 0
    if "by_layer" in summary and get_method(result.method).plots_each_layer:
        panel_index = int(get_method(result.method).overview_plot is not None)
        summary = summary["by_layer"][0]
        rows = rows[rows["layer"] == summary["layer"]]
    _CHECKS[result.method](figure.subfigs[panel_index].axes, rows, summary)
    return figure


def _assert_same_values(actual, expected):
    """Compare the finite values, ignoring order."""
    actual, expected = (np.sort(np.asarray(values, float).ravel()) for values in (actual, expected))
    np.testing.assert_allclose(actual[np.isfinite(actual)], expected[np.isfinite(expected)], rtol=1e-6, atol=1e-9)


def _count_fitted_points(summary):
    return summary.get("sample") or summary["prompts"] - len(summary.get("outliers", ()))


def _check_layers(axes, rows, summary):
    _assert_same_values(get_line_points(axes[0])[0][:, 1], rows["silhouette"])
    _assert_same_values(get_bar_heights(axes[1]), rows["k"].fillna(0))


def _check_scores(axes, rows, summary):
    assert sum(get_bar_heights(axes[0])) == (rows["side"] != "outlier").sum() > 0


def _check_score(axes, rows, summary):
    bars, scores = [bar for bar in axes[0].patches if bar.get_height()], rows["score"].dropna()
    assert sum(get_bar_heights(axes[0])) == len(scores) > 0
    edges = min(bar.get_x() for bar in bars), max(bar.get_x() + bar.get_width() for bar in bars)
    np.testing.assert_allclose(edges, [scores.min(), scores.max()], rtol=1e-5)


def _check_basins(axes, rows, summary):
    assert len(get_scatter_points(axes[0])) == _count_fitted_points(summary)
    sizes = sorted((basin["size"] for basin in summary["each_basin"]), reverse=True)[:13]
    labels = [label for label in get_legend_labels(axes[0]) if not label.startswith("noise")]
    assert [label.rpartition(" ")[2] for label in labels[:13]] == [f"({size:,})" for size in sizes]


def _check_centroids(axes, rows, summary):
    largest = rows.sort_values("size", ascending=False, kind="stable").head(20)
    assert len(get_scatter_points(axes[0])) == _count_fitted_points(summary) + len(largest)
    np.testing.assert_allclose(get_bar_widths(axes[1]), largest["radius"].to_numpy(float))


def _check_projection(axes, rows, summary):
    points = get_scatter_points(axes[0])
    assert len(points) == _count_fitted_points(summary)
    if not summary.get("approximate"):  # a principal component's sign is arbitrary
        np.testing.assert_allclose(np.sort(abs(points[:, 0])), np.sort(rows["x"].dropna().abs()), atol=1e-3)


def _check_detours(axes, rows, summary):
    rows = rows.head(30)
    assert len(get_scatter_points(axes[0])) >= _count_fitted_points(summary)  # named pairs are added to a sample
    expected_lengths = [2] * len(rows) + [len(route) for route in rows["route"] if route]
    _assert_same_values([len(line) for line in get_line_points(axes[0])], expected_lengths)
    _assert_same_values(get_bar_widths(axes[1]), rows["ratio"])


def _check_voids(axes, rows, summary):
    assert len(get_scatter_points(axes[0])) == len(rows)
    if len(rows):
        assert len(axes[0].collections[0].get_offsets()) == (rows["verdict"] == "void").sum()
    else:
        assert "no pair" in axes[0].texts[0].get_text()


def _check_local(axes, rows, summary):
    for histogram, column in zip(axes, ("dimension", "curvature"), strict=True):
        assert sum(get_bar_heights(histogram)) == rows[column].count()


def _check_trajectories(axes, rows, summary):
    is_drawn = rows["score" if "score" in rows else "curvature"].notna()
    _assert_same_values(get_scatter_points(axes[0])[:, 1], rows["velocity"][is_drawn])
    assert len(axes[1].patches) == min(30, len(summary["each_group"]))


def _check_comparison(axes, rows, summary):
    _assert_same_values(get_bar_widths(axes[0]), rows[["value", "null"]].astype(float).fillna(0))


def _check_diff(axes, rows, summary):
    axes_by_name, layers = {each.get_label(): each for each in axes}, summary.get("by_layer", [summary])
    for name, key in ("norm", "relative_norm"), ("cosine", "split_half_cosine"):
        _assert_same_values(get_line_points(axes_by_name[name])[0][:, 1], [layer[key] for layer in layers])
    changes = rows["change"][rows["layer"] == summary["layer"]].nlargest(len(summary["most_changed"]))
    _assert_same_values(get_bar_widths(axes_by_name["prompts"]), changes)


def _check_atlas(axes, rows, summary):
    expected = rows[["frequency", "mean_when_active"]].to_numpy(float)
    assert set(map(tuple, get_scatter_points(axes[0]))) == set(map(tuple, expected))


def _check_ablation(axes, rows, summary):
    features = [entry["feature"] for entry in summary["ranking"][:25]]
    rows = rows[rows["feature"].isin(features) & (rows.get("removed", 0) == 0)]
    column = "change_in_gaps" if rows["change_in_gaps"].notna().any() else "change"
    _assert_same_values(get_scatter_points(axes[0])[:, 0], rows[column])
    _assert_same_values(get_bar_widths(axes[0]), rows.groupby(["feature", "value"])[column].mean())


def _check_interpolation(axes, rows, summary):
    step_count = len(rows) // len(summary["each_pair"])
    texts = rows["text"].tolist()[:step_count]
    assert len(axes[0].patches) == 1 + sum(a != b for a, b in pairwise(texts))
    assert np.isclose(sum(get_bar_widths(axes[0])), step_count / (step_count - 1))


def _check_boundary(axes, rows, summary):
    assert len(get_line_points(axes[0])) == len(rows)
    _assert_same_values(get_scatter_points(axes[1]), rows[["midpoint", "width"]].dropna())


def _check_drift(axes, rows, summary):
    first_start = rows[(rows[["a", "b", "start"]] == rows[["a", "b", "start"]].iloc[0]).all(axis=1)]
    for line, distances in zip(get_line_points(axes[0]), first_start["distances"], strict=True):
        np.testing.assert_allclose(line[:, 1], distances)


def _create_bar_check(column):
    return lambda axes, rows, summary: _assert_same_values(get_bar_heights(axes[0]), rows[column])


def _check_curves(axes, rows, summary, column="value"):
    """Up to 14 curves are all drawn."""
    lines = get_line_points(axes[0])
    assert 0 < len(lines) <= 14
    _assert_same_values(np.concatenate(lines)[:, 1], rows[column])


def _check_threshold(axes, rows, summary):
    if rows["layer"].nunique() == 1:
        _assert_same_values(get_bar_widths(axes[0]), rows["alpha"].head(30).fillna(0))
    else:
        _check_curves(axes, rows[rows["status"] == "crossed"], summary, "alpha")


def _check_controls(axes, rows, summary):
    _assert_same_values(get_scatter_points(axes[0]), rows[["cosine", "value"]].dropna())


def _check_generation(axes, rows, summary):
    if "each_condition" not in summary:
        return _assert_same_values(get_scatter_points(axes[0])[:, 0], rows["value"])
    for effect_axes, effect in zip(axes, [name for name in ("match", "score") if name in rows], strict=True):
        expected = np.array(
            [[condition["fluency"], condition[effect]] for condition in summary["each_condition"]], float
        )
        _assert_same_values(get_line_points(effect_axes)[1:], expected[np.isfinite(expected).all(axis=1)])
    return None


def _check_damping(axes, rows, summary):
    _check_curves(axes, rows, summary, "projection" if "projection" in rows else "value")


def _check_heads(axes, rows, summary):
    _assert_same_values(axes[0].images[0].get_array(), rows["change"].head(30 * rows["head"].nunique()))


def _check_cross(axes, rows, summary):
    _assert_same_values(get_bar_widths(axes[0]), rows.groupby(["pushed", "read"])["score_change"].mean())


def _check_dominance(axes, rows, summary):
    rows = rows[rows["prompt"] == rows["prompt"].iloc[0]]
    _assert_same_values(axes[0].images[0].get_array().compressed(), rows["value"])
    assert len(get_scatter_points(axes[0])) == (rows["winner"] == "earlier").sum()


def _check_temperature(axes, rows, summary):
    _assert_same_values(get_scatter_points(axes[0]), rows.loc[rows["status"] == "crossed", ["temperature", "alpha"]])
    assert len(get_legend_labels(axes[0])) == len(summary["fits"])


def _check_lens(axes, rows, summary):
    drawn_rows = rows if rows["id"].nunique() == 1 else rows[rows["rank"] == 1]
    _assert_same_values(axes[0].images[0].get_array(), drawn_rows.get("effect", drawn_rows.get("probability")))


def _check_lens_curve(axes, rows, summary):
    means = rows.groupby("layer", sort=False)[[summary["metric"], "correct"]].mean()
    for panel_axes, name in zip(axes, means, strict=True):
        np.testing.assert_allclose(get_line_points(panel_axes)[0][:, 1], means[name])


def _check_patching(axes, rows, summary):
    _assert_same_values(axes[0].images[0].get_array(), rows.get("pooled_recovery", rows["recovery"]))


def _check_plane(axes, rows, summary):
    for panel_axes in axes:
        assert panel_axes.images[0].get_array().shape[:2] == (rows["v"].nunique(), rows["u"].nunique())


def _check_distance(axes, rows, summary):
    if rows["layer"].nunique() == 1:
        _assert_same_values(get_bar_widths(axes[0]), rows["distance"].head(30).fillna(0))
    else:
        _check_curves(axes, rows[rows["status"] == "crossed"], summary, "distance")


def _check_probe(axes, rows, summary):
    _assert_same_values(get_line_points(axes[0])[0][:, 1], rows["accuracy"])


_CHECKS = {
    "ablation": _check_ablation,
    "alignment": _create_bar_check("switches_near_wall"),
    "atlas": _check_atlas,
    "basins": _check_basins,
    "boundary": _check_boundary,
    "centroids": _check_centroids,
    "comparison": _check_comparison,
    "components": _check_curves,
    "controls": _check_controls,
    "cosines": lambda *arguments: _check_curves(*arguments, "cosine"),
    "cross": _check_cross,
    "damping": _check_damping,
    "detours": _check_detours,
    "diff": _check_diff,
    "distance": _check_distance,
    "dominance": _check_dominance,
    "drift": _check_drift,
    "generation": _check_generation,
    "heads": _check_heads,
    "interpolation": _check_interpolation,
    "layers": _check_layers,
    "lens": _check_lens,
    "lenscurve": _check_lens_curve,
    "local": _check_local,
    "patching": _check_patching,
    "plane": _check_plane,
    "probe": _check_probe,
    "projection": _check_projection,
    "score": _check_score,
    "scores": _check_scores,
    "swap": _check_curves,
    "sweep": _check_curves,
    "temperature": _check_temperature,
    "threshold": _check_threshold,
    "trajectories": _check_trajectories,
    "voids": _check_voids,
    "walls": _create_bar_check("moved"),
}
