"""Datasets that are too large for exact distances, or for memory."""

import tracemalloc

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

import basinscope
from basinscope.analysis.algorithms import distances
from basinscope.store import lazy
from tests.support.figures import assert_figure_shows, get_scatter_points

SAMPLED = {"max_points": 600}


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    points, groups = make_blobs(3_000, 24, centers=4, random_state=0)
    path = tmp_path_factory.mktemp("large")
    basinscope.import_vectors(points, path, prompts=pd.DataFrame({"text": "x", "group": groups}))
    return path


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lazy, "_BLOCK_VALUES", 12_000)


@pytest.mark.slow
@pytest.mark.parametrize("max_cached_points", [10_240, 100])
def test_float32_distances_have_five_digits_in_compact_distant_clusters(monkeypatch, max_cached_points):
    monkeypatch.setattr(distances, "_MAX_CACHED_POINTS", max_cached_points)
    points = make_blobs(2_300, 40, centers=4, cluster_std=[1e-3, 0.1, 1, 5], random_state=0)[0] + 1e4
    points[5] = points[2_200]
    actual, expected = distances.PairwiseDistances(points), cdist(points, points)
    assert np.allclose(np.vstack([block for _, block in actual.iterate_blocks()]), expected, rtol=2e-5, atol=0)
    assert np.allclose(actual.find_neighbors(16)[1], np.sort(expected, axis=1)[:, 1:17], rtol=2e-5, atol=0)
    assert np.array_equal(
        basinscope.analyze_basins(points, eps=8, draws=0).rows["basin"], DBSCAN(8).fit_predict(points)
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"space": "pca"}, {"method": "hdbscan"}, {"where": ["group=0", "group=2"]}])
def test_sampled_basins_label_every_point_and_are_marked_approximate(large_store, options):
    exact, actual = (
        basinscope.analyze_basins(large_store, **options),
        basinscope.analyze_basins(large_store, **options, **SAMPLED),
    )
    assert (
        actual.rows["id"].equals(exact.rows["id"])
        and adjusted_rand_score(actual.rows["basin"], exact.rows["basin"]) > 0.97
    )
    assert (
        actual.summary["approximate"] and "approximate" not in exact.summary and "300 of" in actual.summary["notes"][-1]
    )
    sizes = actual.rows["basin"][actual.rows["basin"] >= 0].value_counts(sort=False).sort_index().tolist()
    assert [basin["size"] for basin in actual.summary["each_basin"]] == sizes
    assert_figure_shows(actual)


def test_an_outlier_outside_the_sample_is_noise():
    points = make_blobs(3_000, 24, centers=4, random_state=0)[0]
    points[1] += 100
    assert basinscope.analyze_basins(points, **SAMPLED).rows["basin"][1] == -1


def test_centroids_by_a_column_are_exact(large_store):
    exact, actual = (basinscope.analyze_centroids(large_store, by="group", **options) for options in ({}, SAMPLED))
    pd.testing.assert_frame_equal(actual.rows, exact.rows)
    assert np.allclose(actual.arrays["centroids"], exact.arrays["centroids"]) and "approximate" not in actual.summary
    assert actual.summary["silhouette"] == pytest.approx(exact.summary["silhouette"], abs=0.02)
    assert len(get_scatter_points(actual.plot().axes[0])) == 300 + 4  # the sample, and the centroids


@pytest.mark.slow
def test_direction_is_exact_in_bounded_memory(tmp_path):
    points = np.random.default_rng(0).standard_normal((21_000, 400), dtype=np.float32)
    basinscope.import_vectors(points, tmp_path, prompts=pd.DataFrame({"text": "x", "group": np.arange(21_000) % 2}))
    basinscope.analyze_direction(tmp_path, "id=0", "id=1")  # warms up the imports
    tracemalloc.start()
    scores = basinscope.analyze_direction(tmp_path, "group=0", "group=1").rows["score"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    difference = points[::2].mean(axis=0, dtype=float) - points[1::2].mean(axis=0, dtype=float)
    assert np.allclose(scores, points @ difference / np.linalg.norm(difference)) and peak < points.nbytes / 2


@pytest.mark.slow
def test_sampled_pca_projects_every_point(large_store):
    exact, actual = (basinscope.analyze_project(large_store, **options).rows[["x", "y"]] for options in ({}, SAMPLED))
    assert np.corrcoef(cdist(exact[:300], exact[:300]).flat, cdist(actual[:300], actual[:300]).flat)[0, 1] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("method", ["layers", "local", "voids", "detours", "compare", "centroids"])
def test_every_analysis_runs_on_the_sample(large_store, method):
    options = {"detours": {"pairs": [(1, 2_999)]}, "compare": {"other": large_store, "draws": 0}}.get(method, {})
    result = getattr(basinscope, f"analyze_{method}")(large_store, **options, **SAMPLED)
    assert result.summary["approximate"] and result.summary["prompts"] == 3_000
    assert_figure_shows(result)
    assert method != "compare" or np.allclose(result.rows["value"], 1)


def test_corruption_outside_the_sample_raises(tmp_path):
    basinscope.import_vectors(np.random.default_rng(0).standard_normal((2_000, 8)), tmp_path)
    next(tmp_path.glob("vectors/last/*/c.5.0")).unlink()
    with pytest.raises(basinscope.DamagedStoreError, match=r"c\.5\.0"):
        basinscope.analyze_basins(tmp_path, max_points=100)


def test_sampled_graph_contains_the_requested_pair(large_store, tmp_path):
    basinscope.analyze_detours(large_store, [(1, 2_999)], graphml=tmp_path / "g.xml", **SAMPLED)
    assert {"1", "2999"} <= set(nx.read_graphml(tmp_path / "g.xml"))


def test_each_distance_between_wide_points_is_computed_once(monkeypatch):
    monkeypatch.setattr(distances, "_MAX_CACHED_POINTS", 200)
    monkeypatch.setattr(distances, "_TILE_SIZE", 30)
    block_sizes, compute_block = [], distances.PairwiseDistances._compute_block

    def record_block(*arguments):
        block_sizes.append((block := compute_block(*arguments)).size)
        return block

    monkeypatch.setattr(distances.PairwiseDistances, "_compute_block", record_block)
    points, labels = make_blobs(300, 2_048, centers=4, random_state=0)
    assert adjusted_rand_score(labels, basinscope.analyze_basins(points).rows["basin"]) > 0.95
    assert sum(block_sizes) == 300 * (300 + 30) / 2


@pytest.mark.parametrize("duplicate_count", [3, 600])
def test_neighbors_of_a_subset_equal_those_of_sklearn(duplicate_count):
    """The subset reuses its parent's neighbors. Few close pairs are recomputed singly, and many by whole rows."""
    rng = np.random.default_rng(duplicate_count)
    points = rng.standard_normal((2_200, 8))
    points[:duplicate_count] = points[-1] + 1e-3 * rng.standard_normal((duplicate_count, 8))
    parent, rows = distances.PairwiseDistances(points), np.sort(rng.choice(len(points), 2_100, replace=False))
    parent.find_neighbors(8)
    subset = parent.select_subset(rows)
    for count in 3, 8, 12:
        expected = NearestNeighbors(algorithm="kd_tree").fit(points[rows]).kneighbors(n_neighbors=count)[0]
        indices, lengths = subset.find_neighbors(count)
        np.testing.assert_allclose(lengths, expected, rtol=1e-4)
        np.testing.assert_allclose(np.linalg.norm(points[rows][indices] - points[rows, None], axis=2), expected, 1e-4)


def test_neighbors_of_a_subset_of_a_subset_equal_those_of_sklearn():
    points = np.random.default_rng(0).standard_normal((60, 4))
    parent = distances.PairwiseDistances(points)
    parent.find_neighbors(3)
    nested = parent.select_subset(np.arange(20, 60)).select_subset(np.arange(1, 40))
    expected = NearestNeighbors().fit(points[21:]).kneighbors(n_neighbors=3)[1]
    np.testing.assert_array_equal(nested.find_neighbors(3)[0], expected)
