"""The explorer's neighbors and extended layout, against scikit-learn."""

import numpy as np
from sklearn.datasets import make_blobs
from sklearn.neighbors import NearestNeighbors

import basinscope
from basinscope.analysis.data.pipeline import load_dataset
from basinscope.analysis.data.selection import Selection
from basinscope.report.explorer.neighbors import extend_cluster_layout, find_page_neighbors


def find_reference_neighbors(vectors):
    return NearestNeighbors(n_neighbors=5).fit(vectors).kneighbors(return_distance=False)


def test_exact_neighbors_skip_outliers_and_points_outside_page():
    vectors = np.random.default_rng(0).standard_normal((60, 6))
    vectors[4] *= 1_000
    neighbors, is_exact = find_page_neighbors(load_dataset(vectors, Selection(0)), np.arange(0, 60, 2))
    inliers = np.delete(np.arange(30), 2)
    assert is_exact and (neighbors[2] == -1).all()
    assert np.array_equal(neighbors[inliers], inliers[find_reference_neighbors(vectors[::2][inliers])])


def test_approximate_neighbors_have_high_recall_and_exclude_query():
    vectors = make_blobs(3_000, 12, centers=20, random_state=0)[0]
    neighbors, is_exact = find_page_neighbors(load_dataset(vectors, Selection(0, max_points=1_000)), np.arange(3_000))
    is_found = (neighbors[:, :, None] == find_reference_neighbors(vectors)[:, None]).any(axis=1)
    assert not is_exact and is_found.mean() > 0.98 and (neighbors != np.arange(3_000)[:, None]).all()


def test_extended_layout_draws_each_point_among_its_cluster():
    vectors, labels = make_blobs(400, 8, centers=4, random_state=0)
    clusters = basinscope.analyze_clusters(vectors, draws=0)
    clusters.arrays = {name: array[:100] for name, array in clusters.arrays.items()}
    coordinates, fitted_count = extend_cluster_layout(load_dataset(vectors, Selection(0, space="whitened")), clusters)
    nearest = NearestNeighbors(n_neighbors=1).fit(coordinates[:100]).kneighbors(coordinates)[1][:, 0]
    assert fitted_count == 100 and (labels[nearest] == labels).all() and len(np.unique(coordinates, axis=0)) == 400
