"""A fit on data with a few rows of huge norm equals the fit on the same data without them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import basinscope
from basinscope.store.outliers import compute_norms, flag_large_norms
from tests.support.figures import assert_figure_shows

OUTLIER_ROWS = [3, 77, 200]
OUTLIER_IDS = list(map(str, OUTLIER_ROWS))
GROUPS = np.repeat(["a", "b"], 150)


@pytest.fixture
def vectors():
    """Two layers. Only layer 1 has outliers."""
    values = np.random.default_rng(0).standard_normal((300, 2, 16)).astype(np.float32)
    values[:150, :, 0] += 6
    values[150:, :, 0] -= 6
    values[OUTLIER_ROWS, 1, 5] += 3_000
    return values


@pytest.fixture
def stores(tmp_path, vectors):
    """With the outliers, and without their rows."""
    table = pd.DataFrame({"id": np.arange(300).astype(str), "text": np.arange(300).astype(str), "group": GROUPS})
    basinscope.import_vectors(vectors, tmp_path / "all", prompts=table)
    basinscope.import_vectors(np.delete(vectors, OUTLIER_ROWS, 0), tmp_path / "clean", prompts=table.drop(OUTLIER_ROWS))
    return tmp_path / "all", tmp_path / "clean"


@given(st.integers(0, 10_000), st.integers(1, 64), st.floats(1e-20, 1e20))
def test_a_gaussian_has_no_outliers_at_any_scale(seed, width, scale):
    points = (scale * np.random.default_rng(seed).standard_normal((500, width))).astype(np.float32)
    assert not flag_large_norms(compute_norms(points)).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("layers", {"shuffles": 10, "draws": 0}),
        ("basins", {}),
        ("basins", {"space": "pca"}),
        ("centroids", {}),
        ("centroids", {"by": "group"}),
        ("voids", {}),
        ("detours", {"draws": 5}),
        ("local", {"draws": 0}),
        ("project", {}),
        ("direction", {"toward": "group=a", "away": "group=b"}),
    ],
)
def test_results_equal_those_of_the_data_without_outliers(stores, method, options):
    result, expected = (getattr(basinscope, f"analyze_{method}")(store, layer=1, **options) for store in stores)
    rows = result.rows[~result.rows["id"].isin(OUTLIER_IDS)] if "id" in result.rows else result.rows
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), expected.rows, atol=1e-4)
    assert result.summary["outliers"] == OUTLIER_IDS and "outliers" not in expected.summary
    assert any("--keep-outliers" in note for note in result.summary["notes"])
    assert_figure_shows(result)


def test_a_large_cluster_far_from_the_origin_is_not_excluded():
    points = np.random.default_rng(0).standard_normal((68, 4)) + 50 * (np.arange(68) >= 37)[:, None]
    points[67] *= 100
    summary = basinscope.analyze_basins(points, draws=0).summary
    assert (summary["basins"], summary["outliers"]) == (2, ["67"])


def test_a_saved_direction_excludes_each_layers_outliers(stores, vectors):
    result = basinscope.analyze_direction(stores[0], "group=a", "group=b", name="d", layer=1)
    assert result.summary["held_out_accuracy"] == 1 and set(result.rows["side"][OUTLIER_ROWS]) == {"outlier"}
    for layer, excluded_rows in (0, []), (1, OUTLIER_ROWS):
        means = pd.DataFrame(vectors[:, layer]).drop(excluded_rows).groupby(np.delete(GROUPS, excluded_rows)).mean()
        difference = means.loc["a"] - means.loc["b"]
        expected = difference / np.linalg.norm(difference)
        assert np.allclose(basinscope.open(stores[0]).direction("d", layer), expected, atol=1e-5)


def test_keep_outliers_fits_on_every_row(stores, vectors, cli):
    basinscope.analyze_project(stores[0], layer=1)
    summary = cli("analyze", "project", stores[0], "--layer", 1, "--keep-outliers", "--json").json["summary"]
    expected = PCA(2).fit(vectors[:, 1].astype(np.float64)).explained_variance_ratio_
    assert summary["shares_of_variance"] == pytest.approx(expected, abs=1e-5) and "outliers" not in summary
    for method in "layers", "local":
        output = cli("analyze", method, stores[0], "--layer", 1, "--draws", 0, "--keep-outliers", "--json").json
        assert output["parameters"]["keep_outliers"] and "outliers" not in output["summary"]


def test_layers_with_different_outliers_are_compared_on_their_common_rows(stores):
    result = basinscope.analyze_layers(stores[0], shuffles=0, draws=0)
    assert result.rows["ari_with_previous"][1] == 1 and result.rows["sizes"][1] == [149, 148]
    comparison = basinscope.analyze_compare(stores[0], stores[0], layer=0, other_layer=1, draws=0).summary
    assert (comparison["matched_prompts"], comparison["other_outliers"]) == (297, OUTLIER_IDS)


@pytest.mark.slow
@pytest.mark.parametrize("space", ["raw", "pca"])
def test_outliers_are_found_inside_and_outside_the_sample_of_a_lazy_store(stores, space):
    result = basinscope.analyze_basins(stores[0], layer=1, max_points=290, space=space, draws=0)
    labels = result.rows["basin"]
    assert result.summary["outliers"] == OUTLIER_IDS and result.summary["approximate"]
    assert set(labels[OUTLIER_ROWS]) == {-1} and adjusted_rand_score(GROUPS, labels) > 0.9


def test_a_pair_or_a_group_of_outliers_is_rejected(stores):
    with pytest.raises(basinscope.InputError, match="'77' is an outlier"):
        basinscope.analyze_detours(stores[0], [(0, 77)], layer=1)
    with pytest.raises(basinscope.InputError, match="`toward` is an outlier"):
        basinscope.analyze_direction(stores[0], "id=3", "group=b", layer=1)


@pytest.mark.slow
def test_the_report_lists_outliers(stores, tmp_path):
    notes = basinscope.write_report(stores[0], tmp_path / "page.html").summary["notes"]
    assert notes == ["The map omits outliers: 3 at layer 1. Color by basin to list them."]


def test_first_tokens_are_outliers_of_tokens_all(tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "run.zarr", layer=1, tokens="all")
    result = basinscope.analyze_project(tmp_path / "run.zarr")
    assert result.summary["outliers"] == [f"{prompt_id}:0" for prompt_id in prompts["id"]]
    is_first = result.rows["id"].str.endswith(":0").to_numpy()
    expected = PCA(2).fit_transform(basinscope.open(tmp_path / "run.zarr").vectors()[~is_first].astype(np.float64))
    assert np.allclose(abs(result.rows[["x", "y"]][~is_first]), abs(expected), atol=1e-4)
