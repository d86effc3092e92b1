"""Stores that each format version wrote remain fully readable."""

import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.directories import get_cache_directory
from basinscope.store.opening import open_store

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=[".zip", ".h5"])
def open_fixture(request):
    def open_and_verify(version):
        store = basinscope.open(FIXTURES / f"format-{version}{request.param}")
        assert basinscope.verify(store).summary["ok"] and basinscope.info(store).summary["format"] == version
        return store, json.loads((FIXTURES / f"format-{version}.json").read_text())

    return open_and_verify


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 3, 4])
def test_prompts_vectors_codes_and_direction_are_read(open_fixture, version):
    store, expected = open_fixture(version)
    assert store.prompts.to_dict("list") == expected["prompts"]
    assert store.token_ids(4) == expected["token_ids_of_row_4"]
    for tokens, sums in expected["row_sums_of_layer_1"].items():
        assert np.allclose(store.vectors(1, tokens).sum(axis=1), sums, atol=1e-4)
    assert np.allclose(store.codes(1).sum(axis=1).flat, expected["row_sums_of_codes"], atol=1e-3)
    assert np.allclose(store.direction("ab", 1), expected["direction_at_layer_1"], atol=1e-5)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_generation_and_imported_direction_are_read(open_fixture, version):
    store, expected = open_fixture(version)
    assert store.continuations() == expected["continuations"]
    assert np.allclose([states.sum() for states in store.trajectories(1)], expected["sums_of_trajectories"], atol=1e-3)
    assert np.allclose(store.direction("imported", 1), 32**-0.5)


@pytest.mark.parametrize("version", [1, 2])
def test_direction_that_release_0_2_1_saved_in_the_cache_is_read(version):
    """That release named the directory by the SHA-256 of the manifest without its checksum."""
    with zipfile.ZipFile(FIXTURES / f"format-{version}.zip") as archive:
        manifest = json.loads(archive.read("zarr.json"))["attributes"]["basinscope"]
    del manifest["checksum"]
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    (directory := get_cache_directory() / "results" / digest / "results").mkdir(parents=True)
    with zipfile.ZipFile(FIXTURES / "format-2.zip") as archive:
        (directory / "direction-cached.json").write_bytes(archive.read("results/direction-imported.json"))
    assert np.allclose(basinscope.open(FIXTURES / f"format-{version}.zip").direction("cached", 1), 32**-0.5)


def test_report_of_format_1_names_the_results_that_it_leaves_out(tmp_path):
    summary = basinscope.write_report(FIXTURES / "format-1.zip", tmp_path / "page.html").summary
    assert not summary["notes"] and "outdated" in summary["left_out"][0]


def test_saved_items_of_format_4_are_read(open_fixture):
    store, expected = open_fixture(4)
    assert basinscope.results(store).rows.drop(columns="parameters").to_dict("records") == expected["results"]
    catalog = open_store(store).catalog
    estimator = catalog.read_estimator(catalog.find_item("column", "cluster"))
    assert {name: array.tolist() for name, array in estimator.items()} == expected["estimator"]


@pytest.fixture
def released(tmp_path):
    """What release 0.3.0 saved in an archive, and in the data directory for it. The archive has moved since."""
    shutil.unpack_archive(FIXTURES / "release-0.3.0.zip", tmp_path)
    shutil.copytree(tmp_path / "data", get_cache_directory(), dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    os.utime(tmp_path / "saved.zip", ns=(0, expected["modification_time_ns"]))
    return tmp_path / "saved.zip", expected


def assert_state(path, expected):
    store, rows = basinscope.open(path), basinscope.results(path).rows
    assert store.prompts.to_dict("list") == expected["prompts"]
    names = basinscope.info(path).summary["directions"]
    assert {name: store.direction(name, 1).tolist() for name in names} == expected["directions"]
    is_result = rows["kind"] == "result"
    assert set(rows["status"][~is_result]) == {"current"} and basinscope.verify(path).summary["ok"]
    assert set(rows["status"][is_result]) <= {"outdated"}


def test_data_directory_of_release_0_3_0_is_read_packed_and_converted(released, tmp_path):
    archive, expected = released
    assert_state(archive, expected["user"])
    assert sorted(basinscope.results(archive).rows.query("kind == 'result'")["method"]) == expected["user"]["results"]
    basinscope.pack(archive, tmp_path / "packed.h5")
    assert_state(tmp_path / "packed.h5", expected["user"])
    assert "eps 4," in basinscope.analyze_centroids(tmp_path / "packed.h5", layer=0).summary["basins_used"]

    basinscope.results(archive, delete="direction:mine")
    del expected["user"]["directions"]["mine"]
    assert_state(shutil.copy(archive, tmp_path / "copy.zip"), expected["user"])


def test_first_save_converts_a_store_of_release_0_3_0(released, tmp_path):
    archive, expected = released
    shutil.unpack_archive(archive, path := tmp_path / "run.zarr")
    shutil.rmtree(get_cache_directory() / "results")
    next(path.glob("results/scores-*.json")).write_text("{")  # it is never read, and no command would rewrite it
    assert_state(path, expected["store"])
    origins = basinscope.results(path).rows.set_index("name")["origin"]
    assert origins["basin"] == "basins, of unrecorded vectors"
    assert origins["p"] == "probe of last tokens at layers 0-1"
    assert not open_store(path).results.list_current_results()
    assert "scores" not in set(basinscope.results(path, delete="scores").rows.query("kind == 'result'")["method"])
    assert basinscope.info(path).summary["format"] == 3

    basinscope.annotate(path, pd.DataFrame({"id": range(36), "new": "n"}))
    expected["store"]["prompts"]["new"] = ["n"] * 36
    assert_state(path, expected["store"])
    assert basinscope.info(path).summary["format"] == 4  # release 0.3.0 would not see the items, so it must refuse
    assert not [file for prefix in ("annotation", "direction", "settings") for file in path.glob(f"results/{prefix}-*")]
    assert "eps 3," in basinscope.analyze_centroids(path, layer=1).summary["basins_used"]


def test_column_of_release_0_3_0_does_not_hide_a_later_capture(released, tmp_path):
    shutil.unpack_archive(released[0], path := tmp_path / "run.zarr")
    prompts = pd.DataFrame({"text": ["prompt 0", "prompt 1"], "label": ["new", ""]})
    basinscope.import_vectors(np.eye(2), path, prompts=prompts, overwrite=True)
    assert basinscope.open(path).prompts["label"].tolist() == ["new", "y"]
    assert basinscope.results(path).rows.set_index("name")["reason"]["basin"].startswith("the store now holds another")
