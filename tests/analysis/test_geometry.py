"""Projections, stability, voids, local geometry and comparisons, against libraries and shapes with known answers."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from scipy.stats import ortho_group
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import make_blobs, make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid, NearestNeighbors, kneighbors_graph

import basinscope
from basinscope.analysis.algorithms import distances
from basinscope.analysis.algorithms.attraction import BasinGeometry, compute_monotonic_fraction
from basinscope.analysis.algorithms.group_statistics import compute_adjusted_rand_index
from basinscope.analysis.data import transforms
from tests.support.figures import assert_figure_shows


def create_labeled_store(path, points, labels):
    basinscope.import_vectors(points, path, prompts=pd.DataFrame({"text": "x", "group": labels}), overwrite=True)
    return basinscope.open(path)


def embed_isometrically(points, width=30):
    return np.pad(points, ((0, 0), (0, width - points.shape[1]))) @ ortho_group.rvs(width, random_state=0)


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 3)), min_size=1, max_size=30))
def test_ari_matches_sklearn(pairs):
    a, b = np.array(pairs).T
    assert compute_adjusted_rand_index(a, b) == pytest.approx(adjusted_rand_score(a, b))


def test_the_layer_scan_compares_layers_and_counts_components():
    points, _ = make_blobs(90, 12, centers=3, random_state=0)
    layers = np.stack([points, 5 * points[:, ::-1], default_rng(0).standard_normal(points.shape)], axis=1)
    result = basinscope.analyze_layers(layers, draws=0, shuffles=0)
    labels = [result.arrays[f"labels/{layer}"] for layer in range(3)]
    assert np.allclose(result.arrays["ari"], [[adjusted_rand_score(a, b) for a in labels] for b in labels])
    assert result.rows["ari_with_previous"].tolist() == pytest.approx([np.nan, 1, 0], abs=0.1, nan_ok=True)
    assert result.rows["components_90"].tolist() == [PCA(0.9).fit(layers[:, i]).n_components_ for i in range(3)]


def test_projection_matches_sklearn_pca(clusters):
    result, pca = basinscope.analyze_project(clusters), PCA(2)
    assert np.allclose(
        abs(result.rows[["x", "y"]]), abs(pca.fit_transform(basinscope.open(clusters).vectors())), atol=1e-3
    )
    assert result.summary["shares_of_variance"] == pytest.approx(pca.explained_variance_ratio_, abs=1e-4)


@pytest.mark.slow
def test_umap_preserves_clusters_is_cached_and_does_not_split_a_gaussian(clusters, monkeypatch):
    assert (
        basinscope.analyze_basins(default_rng(0).standard_normal((150, 40)), space="umap", draws=0).summary["basins"]
        == 1
    )
    first = basinscope.analyze_project(clusters, space="umap")
    monkeypatch.setattr(transforms, "compute_umap_layout", None)
    basins = basinscope.analyze_basins(clusters, space="umap")
    assert basins.summary["ari_with_groups"] == 1 and assert_figure_shows(basins).axes[0].get_xlabel() == "UMAP 1"
    assert basinscope.analyze_project(clusters, space="umap").rows.equals(first.rows)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"space": "pca"}, {"method": "hdbscan"}])
def test_pca_and_hdbscan_recover_clusters_and_do_not_split_a_gaussian(clusters, options):
    assert basinscope.analyze_basins(clusters, **options).summary["ari_with_groups"] == 1
    for width in 2, 100:
        assert basinscope.analyze_basins(default_rng(1).standard_normal((200, width)), **options).summary["basins"] == 1


def test_hdbscan_matches_sklearn():
    points, _ = make_blobs(200, 5, centers=4, cluster_std=[0.2, 0.5, 1, 2], random_state=3)
    actual = basinscope.analyze_basins(points, method="hdbscan").rows["basin"]
    assert adjusted_rand_score(actual, HDBSCAN(5, copy=True).fit_predict(points)) == 1


def test_true_clusters_are_stable_and_uniform_fragments_are_not(clusters):
    real = basinscope.analyze_basins(clusters).summary
    assert real["resampled_ari"] > 0.95 and min(basin["stability"] for basin in real["each_basin"]) > 0.95
    assert real["stable_eps"][1] > 3 * real["stable_eps"][0]
    fragments = basinscope.analyze_basins(default_rng(0).random((300, 2)), eps=0.055).summary
    assert fragments["basins"] > 5 and fragments["resampled_ari"] < 0.7
    assert fragments["stable_eps"][1] < 1.2 * fragments["stable_eps"][0]
    assert "resampled_ari" not in basinscope.analyze_basins(clusters, draws=0).summary


def make_small_clusters(cluster_count, cluster_size):
    labels = np.repeat(np.arange(cluster_count), cluster_size)
    return 30 * default_rng(0).standard_normal((cluster_count, 8))[labels] + default_rng(1).standard_normal(
        (len(labels), 8)
    )


@pytest.mark.slow
def test_many_small_clusters_are_stable():
    summary = basinscope.analyze_basins(make_small_clusters(300, 10), draws=1).summary
    assert summary["basins"] == 300 and summary["resampled_ari"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("cluster_count", "cluster_size"), [(20, 5), (600, 10)])
def test_stability_is_null_if_subsamples_cannot_retain_the_basins(cluster_count, cluster_size):
    summary = basinscope.analyze_basins(make_small_clusters(cluster_count, cluster_size), eps=9).summary
    assert summary["basins"] == cluster_count and summary["resampled_ari"] is None


def test_last_token_confound_is_reported(tmp_path, llama):
    texts = ["".join(default_rng(n).choice(list("abcdefg"), 3 + n % 7)) + ".?"[n % 2] for n in range(60)]
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), llama, tmp_path / "s", layer="embed")
    summary = basinscope.analyze_basins(tmp_path / "s", layer="embed").summary
    assert summary["basins"] == 2 and summary["explained_by_last_token"] == summary["explained_by_both"] == 1
    assert summary["explained_by_length"] < 0.3 and "last tokens" in summary["notes"][0]


def test_methods_share_one_set_of_distances(clusters, monkeypatch):
    store, computed, compute_block = basinscope.open(clusters), [], distances.PairwiseDistances._compute_block
    monkeypatch.setattr(
        distances.PairwiseDistances, "_compute_block", lambda *args: computed.append(1) or compute_block(*args)
    )
    for method in "basins", "detours", "local", "layers":
        getattr(basinscope, f"analyze_{method}")(store, layer=1, draws=0)
    basinscope.analyze_voids(store, layer=1)
    assert len(computed) == 1


def test_graphml_matches_sklearn_graph_and_escapes_text(tmp_path):
    points, table = default_rng(0).standard_normal((40, 5)), pd.DataFrame({"text": ["<a>&\x1b"] * 40})
    basinscope.import_vectors(points, tmp_path / "s", prompts=table)
    (row,) = basinscope.analyze_detours(tmp_path / "s", [(0, 7)], k=4, graphml=tmp_path / "g.xml").rows.itertuples()
    graph = nx.read_graphml(tmp_path / "g.xml")
    expected = kneighbors_graph(points, 4, mode="distance")
    assert np.allclose(nx.to_numpy_array(graph, list(map(str, range(40)))), expected.maximum(expected.T).toarray())
    assert nx.shortest_path(graph, "0", "7", weight="weight") == row.route and graph.nodes["0"]["text"] == "<a>&\\x1b"
    for k, ratio in row.ratio_by_k.items():
        other = basinscope.neighbour_graph(points, k=int(k))
        length = nx.shortest_path_length(other, "0", "7", weight="weight") if nx.has_path(other, "0", "7") else None
        assert ratio == (length and pytest.approx(length / row.linear, rel=1e-5))


def test_detour_is_significant_for_an_arc_but_not_a_gaussian():
    angles = np.linspace(0, 1.8 * np.pi, 200)
    arc = np.c_[np.cos(angles), np.sin(angles)] + 0.01 * default_rng(0).standard_normal((200, 2))
    (row,) = basinscope.analyze_detours(arc, [(0, 199)]).rows.itertuples()
    assert row.ratio > 8 and row.similar_ratio < 1.2 and max(row.p_similar, row.p_gaussian) < 0.05
    gaussian_rows = basinscope.analyze_detours(
        default_rng(1).standard_normal((200, 500)), np.arange(200).reshape(-1, 2).tolist()
    ).rows
    assert (gaussian_rows["ratio"] > 2.5).any() and (gaussian_rows["p_gaussian"] <= 0.05).mean() <= 0.1


def test_a_plane_is_flat_and_a_sphere_is_curved():
    plane = basinscope.analyze_local(embed_isometrically(default_rng(0).random((1500, 2)))).summary
    ball = default_rng(0).standard_normal((1500, 3))
    sphere = basinscope.analyze_local(embed_isometrically(ball / np.linalg.norm(ball, axis=1, keepdims=True))).summary
    for shape in plane, sphere:
        assert (shape["median_dimension"], shape["twonn_dimension"]) == pytest.approx((2, 2), abs=0.2)
    # A cap with a share s of the sphere has height 2s, so its variance is s²/3 across and about 2s along it.
    assert plane["median_curvature"] < 1e-6 and sphere["median_curvature"] == pytest.approx(21 / 1500 / 6, rel=0.3)


def test_local_dimensions_match_levina_bickel_on_a_swiss_roll():
    points = make_swiss_roll(2000, random_state=0)[0]
    result, lengths = (
        basinscope.analyze_local(points, k=12),
        NearestNeighbors(n_neighbors=12).fit(points).kneighbors()[0],
    )
    assert np.allclose(result.rows["dimension"], 11 / np.log(lengths[:, -1:] / lengths).sum(axis=1), rtol=1e-3)
    assert result.summary["twonn_dimension"] == pytest.approx(2, abs=0.1)
    assert result.summary["gaussian_twonn_dimension"] == pytest.approx(3, abs=0.2)
    repeated = basinscope.analyze_local(np.vstack([points, points[:500]]), k=12, draws=0).rows["dimension"]
    assert np.allclose(repeated, np.r_[result.rows["dimension"], result.rows["dimension"][:500]], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("scales", "k"), [([1] * 200, 2), ([10] + [1] * 9, 4), ([1, 1], 5)])
@pytest.mark.parametrize("distribution", ["standard_normal", "random"])
def test_partitions_of_unimodal_data_have_no_void(tmp_path, scales, k, distribution):
    p_values = []
    for seed in range(10):
        points = getattr(default_rng(seed), distribution)((150, len(scales))) * scales
        store = create_labeled_store(tmp_path / "s", points, KMeans(k, random_state=0).fit_predict(points))
        p_values += basinscope.analyze_voids(store, by="group").rows["p_value"].tolist()
    assert len(p_values) == 10 * k * (k - 1) / 2 and np.mean(np.array(p_values) <= 0.05) <= 0.1


def test_void_is_detected_for_8_against_56_and_smaller_groups_are_inconclusive(tmp_path):
    labels = np.repeat(["large", "small", "tiny"], [56, 8, 3])
    points = default_rng(0).standard_normal((67, 100)) + 15 * np.eye(3, 100)[pd.factorize(labels)[0]]
    rows = basinscope.analyze_voids(create_labeled_store(tmp_path / "s", points, labels), by="group").rows
    assert rows[["a", "b", "verdict"]].to_numpy().tolist() == [
        ["large", "small", "void"],
        ["large", "tiny", "too small to tell"],
        ["small", "tiny", "too small to tell"],
    ]
    assert rows["p_value"].isna().tolist() == [False, True, True]


@pytest.mark.slow
def test_compare_is_invariant_to_rotation_and_row_order(tmp_path):
    points, labels = make_blobs(120, 20, centers=3, random_state=0)
    first, order = create_labeled_store(tmp_path / "a", points, labels), default_rng(0).permutation(120)
    table = pd.DataFrame({"id": order, "text": "x"})
    basinscope.import_vectors(7 * embed_isometrically(points, 50)[order] + 3, tmp_path / "b", prompts=table)
    rows = basinscope.analyze_compare(first, tmp_path / "b").rows.set_index("measure")
    assert (
        np.allclose(rows["value"], 1, atol=1e-4) and (rows["p_value"] <= 0.05)[["cka", "procrustes", "basin_ari"]].all()
    )
    assert rows["null"].tolist() == pytest.approx([0, 0, 1 / 3, 0], abs=0.12)


def test_compare_of_independent_data_is_not_significant():
    x, y = default_rng(0).standard_normal((80, 300)), default_rng(1).standard_normal((80, 200))
    result = basinscope.analyze_compare(x, y)
    rows, x, y = result.rows.set_index("measure"), x - x.mean(axis=0), y - y.mean(axis=0)
    norm = np.linalg.norm
    assert rows["value"]["cka"] == pytest.approx(norm(x.T @ y) ** 2 / norm(x.T @ x) / norm(y.T @ y))
    assert rows["value"]["cka"] > 0.6 and rows["value"]["procrustes"] < 0.05 and not (rows["p_value"] <= 0.05).any()
    assert rows["value"].isna().tolist() == [False, False, True, True] and len(result.summary["notes"]) == 2


@pytest.mark.parametrize(
    ("process", "is_attractor"), [("attractor", True), ("random walk", False), ("stationary", False)]
)
def test_return_test_detects_an_attractor_but_monotonic_fraction_does_not(process, is_attractor):
    rng, centers = default_rng(0), 20 * np.eye(3, 10)
    basins = BasinGeometry.from_groups([center + rng.standard_normal((50, 10)) for center in centers[:2]])
    source_basins, paths = [0, 1] * 12, []
    for basin in source_basins:
        path = [basins.compute_displaced_state(basin, centers[basin] + rng.standard_normal(10))]
        for _ in range(200):
            target = {"attractor": centers[basin], "random walk": path[-1], "stationary": centers[2]}[process]
            path.append((path[-1] + target) / 2 + 0.6 * rng.standard_normal(10))
        paths.append(np.array(path))
    actual = basins.run_return_test(source_basins, paths)
    assert (actual["p_return"] < 0.001, actual["returned"] > 0.9) == (is_attractor, is_attractor) and actual[
        "reached_decoy"
    ] < 0.1
    fractions = [
        compute_monotonic_fraction(np.linalg.norm(path - centers[basin], axis=1))
        for basin, path in zip(source_basins, paths, strict=True)
    ]
    assert np.mean(fractions) == pytest.approx(0.5, abs=0.1)


EDGE_CASES = {
    "one basin": default_rng(0).standard_normal((40, 6)),
    "constant": np.ones((40, 6)),
    "duplicates": np.tile(default_rng(0).standard_normal((2, 6)), (20, 1)),
    "equally far apart": np.eye(40),
    "one column": default_rng(0).standard_normal((40, 1)),
    "split": np.vstack([default_rng(0).standard_normal((20, 6)), 1e3 + default_rng(1).standard_normal((20, 6))]),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", EDGE_CASES)
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("project", {}),
        ("basins", {"space": "pca"}),
        ("basins", {"method": "hdbscan"}),
        ("basins", {"eps": 1e-9}),
        ("detours", {}),
        ("local", {}),
        ("voids", {}),
        ("voids", {"by": "group"}),
        ("compare", {"other": EDGE_CASES["split"]}),
    ],
)
def test_edge_cases_give_result_and_figure_or_input_error(tmp_path, name, method, options):
    store = create_labeled_store(tmp_path / "s", EDGE_CASES[name], np.arange(40) // 20)
    if (method, name) in [("local", "constant"), ("local", "duplicates"), ("compare", "constant")]:
        with pytest.raises(basinscope.InputError, match=r"distinct|all equal"):
            getattr(basinscope, f"analyze_{method}")(store, **options)
        return
    result = getattr(basinscope, f"analyze_{method}")(store, **options)
    assert_figure_shows(result)
    assert "NaN" not in result.to_json()
    assert not result.rows.isna().any(axis=None) or result.summary["notes"] or method == "detours"
    if method == "voids":
        assert result.summary["voids"] == (name == "split")


def test_two_class_probe_transfer_is_significant_for_a_rotated_copy():
    points = make_blobs(200, 30, centers=2, random_state=0)[0]
    assert (basinscope.analyze_compare(points, embed_isometrically(points)).rows["p_value"] == 0.01).all()


def test_group_accuracy_matches_sklearn_nearest_centroid(tmp_path):
    points, labels = make_blobs([30, 20, 6], 10, cluster_std=8, random_state=0)
    layers = [default_rng(0).permutation(points), points]
    store = tmp_path / "s"
    basinscope.import_vectors(np.stack(layers, axis=1), store, prompts=pd.DataFrame({"group": labels}))
    result = basinscope.analyze_layers(store, draws=0)
    split = PredefinedSplit(basinscope.analyze_probe(store, "group").arrays["folds"])
    predictions = [cross_val_predict(NearestCentroid(), layer, labels, cv=split) for layer in layers]
    expected = [balanced_accuracy_score(labels, predicted) for predicted in predictions]
    assert result.rows["group_accuracy"].tolist() == pytest.approx(expected)
    assert result.summary["best_layer_for_groups"] == np.argmax(expected) == 1
