"""What figures draw. tests/report checks the figure of every method, on a store that has all of them."""

import errno
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.methods import Method
from basinscope.plots.style import slice_evenly
from tests.support.figures import assert_figure_shows, get_legend_labels, get_scatter_points


@pytest.mark.parametrize("method", ["basins", "centroids", "project", "voids"])
def test_figure_assertion_rejects_empty_axes(clusters, monkeypatch, method):
    result = getattr(basinscope, f"analyze_{method}")(clusters)
    assert_figure_shows(result)
    monkeypatch.setattr(Method, "load_plot", lambda _: lambda panel, _: panel.subplots(1, 2))
    with pytest.raises(AssertionError):
        assert_figure_shows(result)


def test_multi_layer_result_has_one_panel_per_layer(clusters):
    result = basinscope.analyze_project(clusters, layer="all")
    figure = result.plot()
    assert figure.get_figheight() == pytest.approx(2 * 5.6)
    for panel, (layer, rows) in zip(figure.subfigs, result.rows.groupby("layer"), strict=True):
        (axes,) = panel.axes
        assert axes.get_title("left") == f"The prompts at layer {layer}"
        assert np.sort(abs(get_scatter_points(axes)[:, 0])) == pytest.approx(np.sort(rows["x"].abs()), abs=1e-3)


def test_result_without_declared_plot_raises_input_error(clusters):
    for method in "info", "fold":
        with pytest.raises(basinscope.InputError, match="has no figure"):
            replace(basinscope.info(clusters), method=method).plot()


def test_slice_evenly_respects_max_count():
    for length in range(50):
        indices = range(length)[slice_evenly(length, 7)]
        assert min(length, 4) <= len(indices) <= 7 and (length > 7 or len(indices) == length)


def test_figures_exclude_outliers(tmp_path):
    points = np.random.default_rng(0).standard_normal((60, 4)) + 20 * (np.arange(60) >= 30)[:, None]
    points[0, 0] = 3_000
    basinscope.import_vectors(points, tmp_path / "s", prompts=pd.DataFrame({"text": "x", "side": [0] * 30 + [1] * 30}))
    (axes,) = basinscope.analyze_direction(tmp_path / "s", "side=1", "side=0").plot(tmp_path / "scores.png").axes
    assert axes.get_xlim()[1] < 60
    (axes,) = basinscope.analyze_project(tmp_path / "s").plot(tmp_path / "projection.png").axes
    assert get_legend_labels(axes) == ["basin 1 (30)", "basin 0 (29)"]


@pytest.mark.slow
def test_legend_labels_basin_only_with_majority_group(tmp_path):
    points = np.random.default_rng(0).standard_normal((67, 4)) + np.where(np.arange(67) < 37, -25, 25)[:, None]
    groups = ["law"] * 8 + [f"topic {index % 5}" for index in range(29)] + ["food"] * 16 + ["law"] * 14
    basinscope.import_vectors(points, tmp_path / "s", prompts=pd.DataFrame({"text": "x", "group": groups}))
    for analyze in basinscope.analyze_basins, basinscope.analyze_centroids:
        axes = analyze(tmp_path / "s").plot(tmp_path / "legend.png").axes[0]
        assert get_legend_labels(axes)[-2:] == ["0 (37)", "1: food (30)"]


def test_failed_figure_write_preserves_previous_file(tmp_path, clusters, monkeypatch):
    def write_partially(figure, file, **options):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "figure.png").write_bytes(b"previous")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", write_partially)
    with pytest.raises((OSError, basinscope.BasinscopeError), match="No space"):
        basinscope.analyze_basins(clusters, draws=0).plot(path)
    assert path.read_bytes() == b"previous" and not list(tmp_path.glob(".*"))
