"""`p_null` and the basins' valley test, on seeded data with and without clusters."""

import numpy as np
import pytest

import basinscope
from basinscope.analysis.algorithms.dbscan import DensityTree
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.eps_scan import build_eps_grid
from basinscope.analysis.algorithms.unimodality import compute_basin_p_value

UNIMODAL_SAMPLERS = {
    "uniform square": lambda rng: rng.random((200, 2)),
    "uniform bar": lambda rng: rng.random((200, 5)) * [40, 1, 1, 1, 1],
    "heavy tails": lambda rng: rng.standard_t(3, (200, 5)),
    "log-normal": lambda rng: rng.lognormal(size=(200, 3)),
}


def compute_p_null(points):
    return basinscope.analyze_layers(points, shuffles=0).rows["p_null"][0]


def make_clusters(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    return 10 * np.eye(20)[labels] + np.random.default_rng(seed).standard_normal((len(labels), 20)), labels


@pytest.mark.parametrize("kind", UNIMODAL_SAMPLERS)
def test_p_null_holds_its_level_on_unimodal_data(kind):
    p_values = [compute_p_null(UNIMODAL_SAMPLERS[kind](np.random.default_rng(seed))) for seed in range(10)]
    assert sum(p_value > 0.05 for p_value in p_values) >= 9


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(8, 56), (30, 30, 30), (3, 50, 50, 40)])
def test_p_null_detects_clusters_of_unequal_sizes(sizes):
    assert compute_p_null(make_clusters(sizes, 0)[0]) == 0.025


def test_layers_with_different_outliers_are_compared_on_shared_points():
    layers = np.stack([make_clusters((30, 30), seed)[0] for seed in range(2)], axis=1)
    layers[0, 0, 0] = layers[[40, 50], 1, 0] = 3_000
    result = basinscope.analyze_layers(layers, shuffles=0, draws=0)
    assert result.summary["outliers"] == ["0", "40", "50"] and result.rows["ari_with_previous"][1] == 1
    assert result.rows["sizes"].tolist() == [[30, 29], [30, 28]]
    assert "outliers" not in basinscope.analyze_layers(layers, shuffles=0, draws=0, keep_outliers=True).summary


def test_duplicate_points_are_no_evidence_of_clusters():
    assert compute_p_null(np.repeat(np.random.default_rng(0).random((40, 2)), 8, axis=0)) > 0.05


@pytest.mark.parametrize("seed", range(3))
def test_no_eps_makes_fragments_of_uniform_data_significant(seed):
    distances = PairwiseDistances(np.random.default_rng(seed).random((150, 2)))
    tree = DensityTree(distances, 5)
    splits = [labels for labels in map(tree.compute_labels, build_eps_grid(tree)) if labels.max() > 0]
    max_basin_count = max(labels.max() for labels in splits) + 1
    assert min(compute_basin_p_value(distances, labels, max_basin_count) for labels in splits) > 0.05


def test_the_basin_p_value_depends_on_the_labels_under_test():
    points, labels = make_clusters((60, 60), 0)
    assert compute_basin_p_value(PairwiseDistances(points), labels, 2) < 1e-6
    assert compute_basin_p_value(PairwiseDistances(points), (points[:, 5] > 0).astype(int), 2) > 0.05
    assert np.isnan(compute_basin_p_value(PairwiseDistances(points), 0 * labels, 2))
