"""Each analysis against scikit-learn, SciPy or a shape with a known answer."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path
from sklearn.cluster import DBSCAN, KMeans
from sklearn.datasets import make_blobs, make_moons
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, pairwise_distances, silhouette_score
from sklearn.neighbors import kneighbors_graph

import basinscope
from basinscope import InputError
from basinscope.analysis.algorithms import distances
from basinscope.analysis.algorithms.dbscan import DensityTree
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.kmeans import fit_kmeans
from basinscope.analysis.algorithms.projection import compute_principal_coordinates
from basinscope.analysis.algorithms.silhouette import compute_silhouettes
from basinscope.analysis.data import basin_fit
from tests.support.figures import assert_figure_shows

seeds = st.integers(0, 10_000)


def make_clusters(seed, count=120, width=6, std=2.0):
    return make_blobs(count, width, centers=4, cluster_std=std, random_state=seed)


@given(seeds, st.integers(1, 25), st.floats(0.005, 0.4), st.booleans(), st.booleans())
def test_basins_match_sklearn_dbscan(seed, min_samples, quantile, has_duplicates, caches_matrix):
    points = make_clusters(seed, width=2 + seed % 5)[0]
    points = np.concatenate([points, points[: 30 * has_duplicates], points[: 5 * has_duplicates]])
    unique_distances = np.unique(pairwise_distances(points))
    eps = max(1e-3, unique_distances[int(quantile * len(unique_distances)) :][:2].mean())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "_MAX_CACHED_POINTS", 1_000 * caches_matrix)
        actual = basinscope.analyze_basins(points, eps=eps, min_samples=min_samples, draws=0).rows["basin"]
    assert actual.tolist() == DBSCAN(eps, min_samples=min_samples).fit_predict(points).tolist()


@given(st.integers(0, 10_000), st.integers(1, 6), st.sampled_from([0.5, 1.2, 1.7, 2.1, 2.5]))
def test_basins_with_tied_distances_match_sklearn_dbscan(seed, min_samples, eps):
    points = np.random.default_rng(seed).integers(0, 16, (90, 2))
    actual = DensityTree(distances.PairwiseDistances(points.astype(np.float32)), min_samples).compute_labels(eps)
    assert actual.tolist() == DBSCAN(eps, min_samples=min_samples).fit_predict(points).tolist()


@pytest.mark.slow
def test_memory_does_not_depend_on_eps():
    points = np.random.default_rng(0).standard_normal((15_000, 8))
    tracemalloc.start()
    summary = basinscope.analyze_basins(points, eps=1e6, draws=0).summary
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary["basins"], summary["noise"]) == (1, 0)
    assert peak < 200e6  # every neighborhood at once would be 1.8 GB


@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
def test_default_eps_is_scale_invariant(scale):
    points, labels = make_blobs([60, 40, 25, 9], 300, random_state=1)
    assert adjusted_rand_score(labels, basinscope.analyze_basins(scale * points, draws=0).rows["basin"]) > 0.95


@pytest.mark.slow
def test_default_eps_recovers_curved_clusters():
    points, labels = make_moons(400, noise=0.04, random_state=0)
    points[labels == 1, 1] -= 0.7
    assert adjusted_rand_score(labels, basinscope.analyze_basins(points, draws=0).rows["basin"]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("scales", [np.ones(768), np.ones(2), np.r_[12, np.ones(49)], 1 / np.arange(1, 301)], ids=len)
def test_single_gaussian_gives_one_basin(scales):
    for seed in range(10):
        points = np.random.default_rng(seed).standard_normal((207, len(scales))) * scales
        assert basinscope.analyze_basins(points, draws=0).summary["basins"] == 1


def test_duplicate_points_do_not_split_a_gaussian():
    points = np.random.default_rng(0).standard_normal((100, 40))
    assert basinscope.analyze_basins(np.concatenate([points, *[points[:4]] * 12]), draws=0).summary["basins"] == 1


def test_large_coordinate_offset_preserves_distance_precision():
    points = make_clusters(0, width=50)[0].astype(np.float32)
    points[:, 0] += 5e4
    assert np.allclose(PairwiseDistances(points).get_matrix(), pairwise_distances(points.astype(np.float64)), rtol=1e-5)


@given(seeds, st.integers(2, 12))
def test_silhouettes_match_sklearn(seed, clusters):
    points = make_clusters(seed, count=30)[0]
    labellings = np.random.default_rng(seed).integers(clusters, size=(3, 30))
    expected = [silhouette_score(points, labels) for labels in labellings]
    assert np.allclose(compute_silhouettes(PairwiseDistances(points), labellings), expected, atol=1e-5)


def test_kmeans_inertia_matches_sklearn():
    ratios = []
    for seed in range(5):
        points = make_clusters(seed, count=300, std=4)[0]
        actual = fit_kmeans(points - points.mean(axis=0), range(2, 11), np.random.default_rng(seed))
        for k, labels in enumerate(actual, start=2):
            inertia = sum(((points[labels == c] - points[labels == c].mean(axis=0)) ** 2).sum() for c in range(k))
            ratios.append(inertia / KMeans(k, n_init=10, random_state=seed).fit(points).inertia_)
    assert max(ratios) < 1.03 and abs(np.mean(ratios) - 1) < 0.004


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_principal_coordinates_match_sklearn(shape):
    points = np.random.default_rng(0).standard_normal(shape)
    assert np.allclose(
        abs(compute_principal_coordinates(points - points.mean(axis=0), 2)), abs(PCA(2).fit_transform(points))
    )


@pytest.mark.slow
def test_p_null_rejects_only_for_clusters_but_p_shuffle_also_for_noise():
    clustered, labels = make_clusters(3, width=200, std=4)
    noise = np.random.default_rng(0).standard_normal(clustered.shape)
    result = basinscope.analyze_layers(np.stack([noise, clustered], axis=1), shuffles=1_000)
    noise_row, cluster_row = result.rows.to_dict("records")
    assert (cluster_row["k"], result.summary["best_layer"]) == (4, 1)
    assert cluster_row["silhouette"] == pytest.approx(silhouette_score(clustered, labels), abs=1e-5)
    assert cluster_row["p_shuffle"] == 1 / 1_001 and noise_row["p_shuffle"] < 0.01
    assert cluster_row["p_null"] <= 0.05 < noise_row["p_null"]


def test_layer_scan_is_deterministic_and_zero_draws_skips_p_null():
    first, second = (basinscope.analyze_layers(make_clusters(0, std=9)[0], k=7, draws=0, seed=4).rows for _ in range(2))
    assert first.equals(second) and first["k"][0] == 7 and np.isnan(first["p_null"][0])


@given(seeds, st.integers(1, 10))
def test_detours_match_shortest_paths_in_sklearn_graph(seed, k):
    points = make_clusters(seed, count=60, std=3)[0]
    expected = shortest_path(kneighbors_graph(points, k, mode="distance"), directed=False)[0, 1:]
    rows = basinscope.analyze_detours(points, [(0, b) for b in range(1, 60)], k=k, draws=0).rows
    assert np.allclose(rows["geodesic"], np.where(np.isinf(expected), np.nan, expected), equal_nan=True)
    assert np.allclose(rows["ratio"], rows["geodesic"] / np.linalg.norm(points[1:] - points[0], axis=1), equal_nan=True)


def test_semicircle_detour_ratio_is_half_pi():
    angles = np.linspace(0, np.pi, 200)
    (row,) = basinscope.analyze_detours(np.c_[np.cos(angles), np.sin(angles)], [(0, 199)], k=2).rows.to_dict("records")
    assert row["ratio"] == pytest.approx(np.pi / 2, rel=1e-4)
    assert (row["route"][0], row["route"][-1]) == ("0", "199")


def test_unreachable_points_have_no_ratio_and_duplicates_stay_connected():
    points = np.concatenate([np.zeros((30, 3)), 100 + np.random.default_rng(0).random((20, 3))])
    result = basinscope.analyze_detours(points, [(0, 29), (12, 28), (0, 40)], k=3)
    assert result.rows["geodesic"].tolist()[:2] == [0, 0] and result.rows["ratio"].tolist()[:2] == [1, 1]
    assert result.rows.loc[2, ["geodesic", "ratio"]].isna().all()
    assert (result.summary["split"], result.summary["unreachable"]) == (True, 1)


def test_centroids_equal_group_means(clusters):
    store = basinscope.open(clusters)
    points, groups = store.vectors(1), store.prompts["group"]
    result = basinscope.analyze_centroids(clusters, layer=1, by="GROUP")
    means = pd.DataFrame(points).groupby(groups).mean().to_numpy()
    assert result.rows["basin"].tolist() == ["a", "b", "c"] and result.rows["size"].tolist() == [30] * 3
    assert np.allclose(result.arrays["centroids"], means, atol=1e-5)
    assert result.rows["nearest_id"].tolist() == [str(row) for row in pairwise_distances(means, points).argmin(axis=1)]
    assert result.rows["radius"][0] == pytest.approx(pairwise_distances(means[:1], points[:30]).mean())
    assert result.summary["silhouette"] == pytest.approx(silhouette_score(points, groups), abs=1e-5)
    assert basinscope.analyze_centroids(clusters, layer=1).rows["groups"].map(list).tolist() == [["a"], ["b"], ["c"]]


def test_a_direction_is_the_unit_difference_of_means_at_every_layer(clusters):
    result = basinscope.analyze_direction(clusters, "group=a", ["group=b", "group=c"], name="a", layer=1)
    store = basinscope.open(clusters)
    for layer in 0, 1:
        points = store.vectors(layer).astype(np.float64)
        difference = points[:30].mean(axis=0) - points[30:].mean(axis=0)
        assert np.allclose(store.direction("a", layer), unit := difference / np.linalg.norm(difference), atol=1e-6)
    assert np.allclose(result.rows["score"], points @ unit)


def test_compare_matches_reordered_prompts_by_text(clusters, tmp_path):
    store, order = basinscope.open(clusters), np.random.default_rng(0).permutation(90)
    prompts = store.prompts.iloc[order][["text"]].reset_index(drop=True)
    basinscope.import_vectors(store.vectors(1)[order], tmp_path / "reordered", prompts=prompts)
    values = basinscope.analyze_compare(clusters, tmp_path / "reordered", layer=1, draws=0).rows["value"]
    assert values.tolist() == pytest.approx([1, 1, 1, 1])


def test_spelling_variants_of_a_label_are_reported(tmp_path):
    table = pd.DataFrame({"text": "x", "kind": ["Fact", "fact", "story", "story"] * 5})
    basinscope.import_vectors(make_clusters(0, count=20)[0], tmp_path / "s", prompts=table)
    assert "'Fact', 'fact'" in " ".join(basinscope.analyze_centroids(tmp_path / "s", by="kind").summary["notes"])


def test_length_alone_triggers_the_form_note(monkeypatch):
    scores = {"explained_by_length": 0.93, "explained_by_both": 0.55, "explained_by_form": 0.93}
    monkeypatch.setattr(basin_fit, "measure_confounds", lambda dataset, labels: scores)
    (note,) = basinscope.analyze_basins(make_clusters(0, std=0.3)[0]).summary["notes"]
    assert "lengths predict" in note and "analyze clusters" in note


@pytest.mark.slow
@pytest.mark.parametrize("method", ["layers", "basins", "centroids", "detours"])
def test_cached_result_equals_computed_result_and_is_keyed_by_parameters(clusters, method):
    analyze = getattr(basinscope, f"analyze_{method}")
    first = analyze(clusters, layer="all")
    modification_times = {path: path.stat().st_mtime_ns for path in clusters.glob("results/*")}
    assert analyze(clusters, layer="all").to_json() == first.to_json()
    assert {path: path.stat().st_mtime_ns for path in clusters.glob("results/*")} == modification_times
    assert analyze(clusters, layer=0, where="group=a").summary["prompts"] == 30


@pytest.mark.parametrize("method", ["layers", "basins", "centroids", "detours"])
@pytest.mark.parametrize("points", [np.ones((20, 4)), np.arange(20.0)[:, None]], ids=["all equal", "one column"])
def test_degenerate_data_gives_result_and_figure(method, points):
    result = getattr(basinscope, f"analyze_{method}")(points)
    assert len(result.rows)
    assert_figure_shows(result)


@pytest.mark.parametrize("points", [np.full((9, 2), np.nan), np.ones(9), np.array([["a"]])])
def test_invalid_array_raises_input_error(points):
    with pytest.raises(InputError, match="finite numbers"):
        basinscope.analyze_basins(points, draws=0)
