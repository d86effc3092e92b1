import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import basinscope
from basinscope.analysis import clusters as clusters_module
from basinscope.core.errors import InputError
from tests.analysis.test_communities import create_mixture

SIZES = [30, 50, 40]
WORDS = np.array(["violin", "planet", "contract"])
EXPECTED_LABELS = np.repeat([2, 0, 1], SIZES)


def import_mixture(path, vectors=None, **columns):
    default_vectors, labels = create_mixture(SIZES, separation=16)
    table = pd.DataFrame({"text": [f"About the {word} n{row}" for row, word in enumerate(WORDS[labels])], **columns})
    basinscope.import_vectors(default_vectors if vectors is None else vectors, path, prompts=table.assign(group=labels))
    return path


@pytest.fixture
def mixture(tmp_path):
    return import_mixture(tmp_path / "mixture.zarr")


def test_command_describes_clusters_and_saves_their_column(cli, mixture):
    output = cli("analyze", "clusters", mixture, "--draws", 3, "--json").json
    summary, rows = output["summary"], pd.DataFrame(output["rows"])
    np.testing.assert_array_equal(rows["cluster"], EXPECTED_LABELS)
    assert (summary["clusters"], summary["ari_with_groups"], summary["space"]) == (3, 1, "whitened")
    assert [cluster["keywords"] for cluster in summary["each_cluster"]] == [["planet"], ["contract"], ["violin"]]
    assert summary["each_cluster"][0]["central_ids"] == rows[rows["cluster"] == 0].nsmallest(3, "distance").id.tolist()
    assert any("no mean vectors" in note for note in summary["notes"])
    assert basinscope.open(mixture).prompts["cluster"].tolist() == list(map(str, EXPECTED_LABELS))
    assert sorted(basinscope.analyze_centroids(mixture, by="cluster").rows["size"]) == sorted(SIZES)


def test_cached_result_is_saved_under_another_name(mixture, monkeypatch):
    basinscope.analyze_clusters(mixture, draws=0)
    monkeypatch.setattr(clusters_module, "fit_clusters", lambda *_: pytest.fail("the result was not cached"))
    basinscope.analyze_clusters(mixture, draws=0, name="topic")
    assert basinscope.open(mixture).prompts["topic"].tolist() == list(map(str, EXPECTED_LABELS))


def test_next_run_replaces_the_column_and_labels_unselected_rows_minus_one(mixture):
    basinscope.analyze_clusters(mixture, draws=0)
    basinscope.analyze_clusters(mixture, draws=0, where=["group=1", "group=2"])
    assert basinscope.open(mixture).prompts["cluster"].tolist() == np.repeat(["-1", "0", "1"], SIZES).tolist()


def test_captured_column_is_replaced_only_with_overwrite(cli, tmp_path):
    store = import_mixture(tmp_path / "store.zarr", cluster="mine")
    assert "--overwrite" in cli("analyze", "clusters", store).get_error_line()
    assert set(basinscope.open(store).prompts["cluster"]) == {"mine"}
    basinscope.analyze_clusters(store, draws=0, overwrite=True)
    assert set(basinscope.open(store).prompts["cluster"]) == {"0", "1", "2"}


def test_by_compares_with_that_column(tmp_path):
    parity = np.arange(sum(SIZES)) % 2
    result = basinscope.analyze_clusters(import_mixture(tmp_path / "store.zarr", parity=parity), by="parity", draws=0)
    assert result.summary["ari_with_groups"] == pytest.approx(adjusted_rand_score(parity, EXPECTED_LABELS))


@pytest.mark.parametrize("max_points", [100, 20_000])
def test_points_outside_the_sample_are_assigned_and_outliers_are_excluded(tmp_path, max_points):
    vectors, expected = create_mixture(SIZES, separation=16)[0], EXPECTED_LABELS.copy()
    vectors[7], expected[7] = 1_000 * vectors[7], -1
    store = import_mixture(tmp_path / "store.zarr", vectors)
    result = basinscope.analyze_clusters(store, draws=0, max_points=max_points)
    np.testing.assert_array_equal(result.rows["cluster"], expected)
    assert result.summary.get("approximate", False) == (max_points == 100)


@pytest.mark.slow
def test_dask_workers_assign_the_same_labels(cli, mixture):
    output = cli("analyze", "clusters", mixture, "--max-points", 100, "--draws", 0, "--workers", 1, "--json").json
    assert [row["cluster"] for row in output["rows"]] == EXPECTED_LABELS.tolist()


def test_defaults_are_the_mean_at_a_fifth_of_the_depth(tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "run.zarr", tokens=["last", "mean"])
    result = basinscope.analyze_clusters(tmp_path / "run.zarr", draws=0)
    assert (result.parameters["tokens"], result.parameters["layer"]) == ("mean", 0)
    vectors = np.random.default_rng(0).standard_normal((20, 30, 4))
    assert basinscope.analyze_clusters(vectors, draws=0).summary["layer"] == 5


def test_several_layers_save_no_column(clusters):
    result = basinscope.analyze_clusters(clusters, layer="all", draws=0)
    assert [summary["clusters"] for summary in result.summary["by_layer"]] == [3, 3]
    assert "cluster" not in basinscope.open(clusters).prompts
    assert len(result.plot().subfigs) == 2


@pytest.mark.parametrize(("space", "follows_large_coordinate"), [("raw", True), ("standardized", False)])
def test_space_selects_the_distances(space, follows_large_coordinate):
    vectors, labels = create_mixture([60, 60], separation=16)
    parity = np.arange(len(labels)) % 2
    vectors[:, 0] = 300 * parity + 50 * np.random.default_rng(1).standard_normal(len(labels)) + 1_000
    result = basinscope.analyze_clusters(vectors, space=space, draws=0)
    assert (adjusted_rand_score(labels, result.rows["cluster"]) < 0.1) == follows_large_coordinate
    assert result.parameters["space"] == space


def test_higher_resolution_gives_more_clusters(mixture):
    low, high = (basinscope.analyze_clusters(mixture, resolution=value, draws=0).summary for value in (0.5, 8))
    assert low["clusters"] == 3 < high["clusters"]


def test_unimodal_distribution_is_one_cluster_with_a_note():
    result = basinscope.analyze_clusters(np.random.default_rng(0).standard_normal((100, 20)), draws=5)
    assert set(result.rows["cluster"]) == {0}
    assert "unimodal" in result.summary["notes"][0]


def test_reproduction_command_names_space_and_tokens(mixture):
    result = basinscope.analyze_clusters(mixture, space="raw", draws=0)
    assert "--space raw" in (command := clusters_module.CLUSTERS.format_command(result, "run.zarr"))
    assert shlex.split(command)[shlex.split(command).index("--tokens") + 1] == "last"


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (np.eye(9), {}, "at least 10 prompts"),
        (np.eye(4).repeat(10, axis=0), {}, "10 distinct vectors, and there are 4"),
        (np.ones((20, 3)), {}, "10 distinct vectors, and there are 1"),
        (np.eye(20), {"resolution": 0}, "`resolution`"),
        (np.eye(20), {"resolution": np.nan}, "`resolution`"),
        (np.eye(20), {"draws": -1}, "`draws`"),
        (np.eye(20), {"space": "umap"}, "umap"),
    ],
)
def test_invalid_input_raises_input_error(vectors, options, message):
    with pytest.raises(InputError, match=message):
        basinscope.analyze_clusters(vectors, **options)


def test_figure_shows_each_cluster_apart_with_its_keywords_and_size(mixture):
    map_axes, size_axes = basinscope.analyze_clusters(mixture, draws=0).plot().axes
    points = [collection.get_offsets() for collection in map_axes.collections]
    assert [len(part) for part in points] == [bar.get_width() for bar in size_axes.patches] == [50, 40, 30]
    assert [label.get_text() for label in size_axes.get_yticklabels()] == ["0: planet", "1: contract", "2: violin"]
    assert np.linalg.norm(points[0].mean(axis=0) - points[1].mean(axis=0)) > 4 * points[0].std(axis=0).max()
