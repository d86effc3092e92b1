"""`analyze basins --name` saves labels as a column, and `--by` groups by any column."""

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope import InputError


def test_saved_basins_drive_other_analyses_without_the_unselected_prompts(clusters):
    basinscope.analyze_basins(clusters, where=["group=a", "group=c"], name="basin", draws=0)
    assert basinscope.open(clusters).prompts["basin"].tolist() == ["0"] * 30 + ["-1"] * 30 + ["1"] * 30
    centroids = basinscope.analyze_centroids(clusters, by="basin").rows
    assert centroids[["basin", "size"]].to_numpy().tolist() == [["0", 30], ["1", 30]]
    assert basinscope.analyze_voids(clusters, by="basin").rows["verdict"].tolist() == ["void"]
    assert basinscope.analyze_detours(clusters, by="basin").rows["kind"].tolist() == ["across", "within", "within"]
    assert basinscope.analyze_project(clusters, by="basin").rows["group"].nunique() == 2
    assert basinscope.analyze_layers(clusters, by="basin", draws=0).rows["group_accuracy"].tolist() == [1, 1]


def test_replacing_the_column_invalidates_results_even_on_a_cache_hit(clusters):
    basinscope.analyze_basins(clusters, draws=0)
    basinscope.analyze_basins(clusters, eps=1e3, name="basin", draws=0)
    assert np.isnan(basinscope.analyze_layers(clusters, layer=1, by="basin", draws=0).rows["group_accuracy"][0])
    basinscope.analyze_basins(clusters, name="basin", draws=0)
    assert basinscope.analyze_layers(clusters, layer=1, by="basin", draws=0).rows["group_accuracy"][0] == 1


def test_captured_column_is_replaced_only_with_overwrite(clusters):
    with pytest.raises(InputError, match="overwrite"):
        basinscope.analyze_basins(clusters, name="group", draws=0)
    assert set(basinscope.open(clusters).prompts["group"]) == set("abc")
    basinscope.analyze_basins(clusters, name="group", overwrite=True, draws=0)
    assert set(basinscope.open(clusters).prompts["group"]) == set("012")


def test_name_requires_a_store_and_one_layer(clusters):
    for source, layer in (clusters, "all"), (np.eye(10), None):
        with pytest.raises(InputError, match="one label per prompt"):
            basinscope.analyze_basins(source, layer=layer, name="basin", draws=0)


def test_layer_scan_by_a_captured_column_keeps_minus_one_as_a_group(tmp_path):
    signs = np.repeat([-1, 1], 20)
    vectors = 20 * signs[:, None] + np.random.default_rng(0).standard_normal((40, 4))
    basinscope.import_vectors(vectors, tmp_path, prompts=pd.DataFrame({"sign": signs, "group": np.arange(40) % 2}))
    by_sign, by_group = (basinscope.analyze_layers(tmp_path, by=by, draws=0).rows for by in ("SIGN", None))
    assert by_sign["group_accuracy"][0] == 1 and by_group["group_accuracy"][0] < 0.7


def test_groups_of_a_saved_column_are_in_numeric_order(tmp_path):
    rng = np.random.default_rng(0)
    sizes = range(20, 32)  # the first rows are in the smallest cluster, which has the highest number
    vectors = 50 * np.repeat(np.eye(12), sizes, axis=0) + rng.normal(size=(sum(sizes), 12))
    basinscope.import_vectors(vectors, store := tmp_path / "run.zarr")
    basinscope.analyze_clusters(store, space="raw", draws=0)
    rows = basinscope.analyze_centroids(store, by="cluster").rows
    assert rows["basin"].tolist() == list(map(str, range(12)))
    assert rows["size"].tolist() == list(reversed(sizes))
