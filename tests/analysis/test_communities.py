import networkx as nx
import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.neighbors import NearestNeighbors

from basinscope.analysis.algorithms.communities import partitions
from basinscope.analysis.algorithms.communities.fit import fit_clusters
from basinscope.analysis.algorithms.communities.graph import NeighborGraph, build_jaccard_adjacency, find_distinct_rows
from basinscope.analysis.algorithms.communities.keywords import extract_keywords


def create_mixture(sizes, width=32, separation=12, seed=0):
    """Unit Gaussians whose centers are all `separation` apart."""
    rng, labels = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    centers = np.linalg.qr(rng.standard_normal((width, len(sizes))))[0].T * separation / np.sqrt(2)
    return (centers[labels] + rng.standard_normal((len(labels), width))).astype(np.float32), labels


def predict_labels(fit):
    return fit.model.assign_coordinates(fit.coordinates)[0]


def test_adjacency_is_the_jaccard_index_of_scikit_learn_neighborhoods():
    points = create_mixture([150, 150], separation=3)[0]
    neighborhoods = list(map(set, NearestNeighbors(n_neighbors=15).fit(points).kneighbors(points)[1]))
    expected = np.array([[len(a & b) / len(a | b) for a in neighborhoods] for b in neighborhoods])
    expected[(expected < 1 / 15) | np.eye(len(points), dtype=bool)] = 0
    np.testing.assert_allclose(build_jaccard_adjacency(points, 15).toarray(), expected)


def test_modularity_matches_networkx_and_leiden_reaches_its_optimum():
    graph = NeighborGraph(create_mixture([40] * 4, separation=5)[0], whiten=True)
    labels, reference = graph.run_leiden(1.0, seed=0), nx.from_scipy_sparse_array(graph.adjacency)
    expected = nx.community.modularity(reference, [np.flatnonzero(labels == label) for label in np.unique(labels)])
    assert graph.compute_modularity(labels) == pytest.approx(expected)
    assert expected >= nx.community.modularity(reference, nx.community.louvain_communities(reference, seed=0)) - 0.01


def test_silhouette_matches_scikit_learn():
    points, labels = create_mixture([30, 20, 1], separation=4)
    expected = silhouette_score(points, labels, metric="sqeuclidean")
    assert partitions.compute_squared_silhouette(points, labels) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("sizes", [[60, 60], [12, 12, 12], [80, 40, 30], [25] * 12], ids=str)
def test_separated_gaussians_are_recovered_and_stable(sizes):
    points, labels = create_mixture(sizes, separation=16)
    fit = fit_clusters(points, "whitened", None, sample_count=3, seed=0)
    assert adjusted_rand_score(labels, predict_labels(fit)) == 1
    assert fit.test.p_null <= 0.05
    assert fit.stability.ari > 0.9


def test_scan_of_aggregated_graph_recovers_the_same_clusters(monkeypatch):
    monkeypatch.setattr(partitions, "_MAX_DIRECT_SCAN_POINTS", 100)
    points, labels = create_mixture([100] * 6)
    assert adjusted_rand_score(labels, predict_labels(fit_clusters(points, "whitened", None, 0, 0))) == 1


@pytest.mark.parametrize(
    "sample",
    [
        lambda rng: rng.standard_normal((150, 60)) / np.arange(1, 61),
        lambda rng: rng.standard_normal((150, 3)),
        lambda rng: rng.random((150, 2)),
        lambda rng: rng.standard_t(3, (150, 5)),
        lambda rng: rng.lognormal(size=(150, 20)),
        lambda rng: rng.standard_normal((50, 20)).repeat(4, axis=0),
    ],
    ids=["gaussian", "gaussian-3d", "uniform", "heavy-tailed", "log-normal", "repeated"],
)
def test_unimodal_distribution_is_one_cluster_although_leiden_splits_it(sample):
    fit = fit_clusters(sample(np.random.default_rng(0)), "whitened", None, sample_count=5, seed=0)
    assert fit.partition.cluster_count > 1
    assert fit.test.p_null > 0.05
    assert not predict_labels(fit).any()


def test_modularity_test_detects_overlapping_clusters():
    points, labels = create_mixture([30] * 10, width=64, separation=6.5)
    fit = fit_clusters(points, "whitened", None, sample_count=5, seed=0)
    assert fit.test.modularity > fit.test.null_modularity + 0.1
    assert adjusted_rand_score(labels, predict_labels(fit)) > 0.7


def test_split_of_one_gaussian_is_less_stable_than_a_separate_cluster():
    points, labels = create_mixture([200, 30], separation=16)
    fit = fit_clusters(points, "whitened", 1.0, sample_count=5, seed=0)
    separate_cluster = fit.partition.labels[labels == 1][0]
    jaccard_indices = fit.stability.jaccard_indices
    assert jaccard_indices[separate_cluster] > 0.8 > np.delete(jaccard_indices, separate_cluster).max()


def test_labels_are_invariant_to_the_scale_and_offset_of_each_coordinate():
    points, _ = create_mixture([40] * 4, separation=6)
    rescaled = points.astype(float) * np.logspace(-2, 3, points.shape[1]) + 50
    expected, actual = (predict_labels(fit_clusters(x, "whitened", None, 0, 0)) for x in (points, rescaled))
    assert adjusted_rand_score(expected, actual) == 1


def test_rows_equal_up_to_rounding_are_one_distinct_row():
    rng = np.random.default_rng(0)
    originals = rng.integers(30, size=200)
    scores = rng.standard_normal((30, 8))[originals] + 1e-6 * rng.standard_normal((200, 8))
    assert sorted(originals[find_distinct_rows(scores)]) == sorted(set(originals))


def test_keywords_omit_template_words_stop_words_contractions_and_single_occurrences():
    texts = ["the cat purrs", "the cat naps", "a cat purrs", "we've a bond that didn't yield", "I've a bond, didn't I"]
    keywords = extract_keywords([f"Question: {text}" for text in texts], np.array([0, 0, 0, 1, 1]), np.ones(5), 2)
    assert keywords == [["purrs", "cat"], ["bond"]]
    assert extract_keywords(["", ""], np.array([0, 1]), np.ones(2), 2) == [[], []]


def test_keywords_fall_back_to_the_most_central_text():
    keywords = extract_keywords(["apples", "the soup", "bread"], np.zeros(3, dtype=int), np.array([2, 1, 3]), 1)
    assert keywords == [["soup"]]


@pytest.mark.parametrize("space", ["codes", "whitened"])
def test_sparse_codes_are_clustered(space):
    rng, labels = np.random.default_rng(0), np.repeat(range(3), 40)
    is_active = rng.random((120, 90)) < np.where(np.arange(90) // 30 == labels[:, None], 0.5, 0.02)
    fit = fit_clusters(csr_array(is_active * (1 + rng.random((120, 90)))), space, None, sample_count=3, seed=0)
    assert adjusted_rand_score(labels, predict_labels(fit)) == 1
