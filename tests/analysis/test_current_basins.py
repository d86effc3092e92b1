"""Consumers use the last `analyze basins`. The expected labels come from scikit-learn's DBSCAN."""

import re
import shlex
from html import unescape

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import DBSCAN

import basinscope
from basinscope.analysis.data.current_basins import ignore_current_basins
from basinscope.core.methods import get_method
from basinscope.store.opening import open_store
from tests.support.tiny_saes import save_sae

COARSE_EPS, FINE_EPS = 45.0, 6.0


def create_nested_store(path, cluster_size=25):
    """Four clusters in two distant pairs: COARSE_EPS gives 2 basins, and the default gives 4."""
    centers = np.zeros((4, 8))
    centers[:, 0], centers[:, 1] = [-60, -60, 60, 60], [-20, 20, -20, 20]
    labels = np.repeat(range(4), cluster_size)
    vectors = centers[labels] + np.random.default_rng(0).standard_normal((len(labels), 8))
    table = pd.DataFrame({"text": [f"prompt {row}" for row in range(len(labels))], "group": labels})
    basinscope.import_vectors(np.stack([vectors, vectors], axis=1), path, prompts=table)
    return path


@pytest.fixture
def nested_store(tmp_path):
    return create_nested_store(tmp_path / "nested.zarr")


def count_basins(store, **options):
    return len(basinscope.analyze_centroids(store, **options).rows)


@pytest.mark.slow
def test_every_analysis_uses_the_current_basins(nested_store):
    assert basinscope.analyze_voids(nested_store).summary["groups"] == 4
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS, draws=0)
    expected = DBSCAN(COARSE_EPS).fit_predict(basinscope.open(nested_store).vectors())
    names = "centroids", "voids", "detours", "project"
    centroids, voids, detours, projection = (getattr(basinscope, f"analyze_{name}")(nested_store) for name in names)
    comparison = basinscope.analyze_compare(nested_store, nested_store, other_eps=FINE_EPS, draws=0)
    assert centroids.arrays["labels"].tolist() == projection.rows["basin"].tolist() == expected.tolist()
    assert voids.rows[["size_a", "size_b"]].to_numpy().tolist() == [[50, 50]]
    assert detours.rows["kind"].tolist() == ["across", "within", "within"]
    assert comparison.rows.set_index("measure")["value"]["basin_ari"] == pytest.approx(0.49, abs=0.01)
    for result in centroids, voids, detours, projection, comparison:
        assert result.parameters["eps"] == COARSE_EPS
        assert result.summary["basins_used"] == "2 by dbscan, eps 45, min_samples 5"
    basinscope.analyze_basins(nested_store, draws=0)
    assert basinscope.analyze_voids(nested_store).summary["groups"] == 4


def test_explicit_options_override_the_current_basins_without_replacing_them(nested_store, cli):
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS, draws=0)
    for options in ["--eps", FINE_EPS], ["--by", "group"], ["--method", "dbscan"]:
        assert cli("analyze", "voids", nested_store, *options, "--json").json["summary"]["groups"] == 4
    assert count_basins(nested_store) == 2


def test_current_basins_are_per_layer_space_and_selection(nested_store):
    basinscope.analyze_basins(nested_store, layer=0, eps=COARSE_EPS, where=["group=0", "group=1"], draws=0)
    assert count_basins(nested_store, layer=0, where=["GROUP=1", "group=0"]) == 1
    assert count_basins(nested_store, layer=1, where=["group=0", "group=1"]) == 2
    assert count_basins(nested_store, layer=0, where=["group=0", "group=1"], space="pca") == 2
    assert count_basins(nested_store, layer=0) == 4


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_current_basins_are_packed_and_can_be_replaced_on_a_read_only_copy(nested_store, tmp_path, suffix):
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS, draws=0)
    archive, second_archive = tmp_path / f"first{suffix}", tmp_path / "second.zip"
    basinscope.pack(nested_store, archive)
    assert count_basins(archive) == 2
    basinscope.analyze_basins(archive, eps=1_000, draws=0)
    basinscope.pack(archive, second_archive)
    assert [count_basins(store) for store in (archive, second_archive, nested_store)] == [1, 1, 2]


def test_current_basins_survive_an_append(store, prompts, llama, tmp_path):
    basinscope.analyze_basins(store, eps=1e-9, min_samples=1, draws=0)
    new_prompts = pd.DataFrame({"id": ["new"], "text": ["Another prompt"], "group": ["a"]})
    basinscope.capture_prompts(pd.concat([prompts, new_prompts]), llama, store, layer="1,2", append=True)
    basinscope.pack(store, tmp_path / "appended.zip")
    assert count_basins(tmp_path / "appended.zip") == count_basins(store) == 13


@pytest.mark.slow
def test_a_consumer_with_another_sample_gets_the_same_labels(tmp_path, cli):
    store = create_nested_store(tmp_path / "large.zarr", cluster_size=150)
    expected = basinscope.analyze_basins(store, eps=3.0, max_points=200, seed=3, draws=0).rows["basin"].tolist()
    assert expected != basinscope.analyze_centroids(store, eps=3.0).arrays["labels"].tolist()
    for options in {}, {"max_points": 400, "seed": 1}:
        result = basinscope.analyze_centroids(store, **options)
        assert result.arrays["labels"].tolist() == expected
    basinscope.analyze_basins(store, draws=0)
    arguments = shlex.split(get_method(result.method).format_command(result, str(store)))[1:]
    assert [row["size"] for row in cli(*arguments, "--json").json["rows"]] == result.rows["size"].tolist()


@pytest.mark.slow
def test_fragments_of_uniform_data_have_no_void(tmp_path):
    basinscope.import_vectors(np.random.default_rng(0).random((400, 2)), tmp_path / "uniform")
    for eps in 0.04, 0.045, 0.05, 0.055:
        summary = basinscope.analyze_basins(tmp_path / "uniform", eps=eps, draws=0).summary
        assert summary["basins"] > 1 and any("No density valley" in note for note in summary["notes"])
        assert basinscope.analyze_voids(tmp_path / "uniform").summary["voids"] == 0


@pytest.mark.slow
def test_no_basins_is_reported_by_each_consumer(nested_store, tmp_path):
    basinscope.analyze_basins(nested_store, eps=1e-6)
    assert count_basins(nested_store) == 0 and basinscope.analyze_voids(nested_store).summary["pairs"] == 0
    with pytest.raises(basinscope.InputError, match="no basin"):
        basinscope.analyze_detours(nested_store)
    assert basinscope.write_report(nested_store, tmp_path / "page.html").summary["findings"].startswith("0 basins")


def test_a_corrupt_record_is_an_error_until_analyze_basins_replaces_it(nested_store):
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS, draws=0)
    (item,) = (catalog := open_store(nested_store).catalog).list_items("basins")
    catalog.save_basins(item.name, {"radius": 1}, item.origin)
    with pytest.raises(basinscope.DamagedStoreError, match="analyze basins"):
        count_basins(nested_store)
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS, draws=0)
    assert count_basins(nested_store) == 2


def test_ignored_current_basins_are_neither_read_nor_replaced(nested_store):
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS, draws=0)
    with ignore_current_basins():
        basinscope.analyze_basins(nested_store, eps=1_000, draws=0)
        assert count_basins(nested_store) == 4
    assert count_basins(nested_store) == 2


@pytest.mark.slow
def test_the_report_uses_the_current_basins_and_its_commands_reproduce_its_results(nested_store, cli, monkeypatch):
    monkeypatch.chdir(nested_store.parent)
    basinscope.analyze_voids(nested_store)
    basinscope.analyze_basins(nested_store, eps=COARSE_EPS)
    summary = basinscope.write_report(nested_store, "page.html").summary
    assert summary["findings"].startswith("2 basins") and "eps 45" in summary["basins_used"]
    assert count_basins(nested_store) == 2
    basinscope.analyze_basins(nested_store, eps=1_000)
    page = (nested_store.parent / "page.html").read_text("utf-8")
    commands = re.findall(r"<pre>basinscope (analyze voids .*?)</pre>", page)
    counts = [cli(*shlex.split(unescape(command)), "--json").json["summary"]["groups"] for command in commands]
    assert sorted(counts) == [2, 4]


@pytest.mark.slow
def test_injections_and_the_atlas_use_the_current_basins(tmp_path, llama, cli):
    texts = [f"{number}{letter * 30}" for letter in "abc" for number in range(8)]
    store, sae = tmp_path / "run.zarr", tmp_path / "sae"
    save_sae(sae)
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), llama, store, sae=sae)
    layer = open_store(store).manifest.codes[0].layer
    basins = basinscope.analyze_basins(store, layer=layer, eps=1e-9, min_samples=1, draws=0)
    assert basins.summary["basins"] == 24
    options = {"layer": layer, "model": llama}
    boundary = basinscope.inject_boundary(store, between=(20, 21), **options)
    interpolation = basinscope.inject_interpolate(store, steps=2, max_new_tokens=1, **options)
    drift = basinscope.inject_drift(store, steps=2, draws=0, **options)
    atlas = basinscope.sae_atlas(store, layer=layer)
    assert boundary.rows[["a", "b"]].to_numpy().tolist() == [basins.rows["id"][20:22].tolist()]
    assert set(interpolation.rows["kind"]) == {"across"} and drift.rows["basin"].nunique() == 12
    assert len(atlas.summary["each_basin"]) == 24
    basinscope.analyze_basins(store, layer=layer, draws=0)
    for result in boundary, interpolation, drift, atlas:
        arguments = shlex.split(get_method(result.method).format_command(result, str(store)))[1:]
        assert result.summary["basins_used"].startswith("24 by dbscan")
        assert cli(*arguments, "--json").out.strip() == result.to_json()
