"""Stores that each format version wrote remain fully readable."""

import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import basinscope
from basinscope.core.directories import get_cache_directory

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=[".zip", ".h5"])
def open_fixture(request):
    def open_and_verify(version):
        store = basinscope.open(FIXTURES / f"format-{version}{request.param}")
        assert basinscope.verify(store).summary["ok"] and basinscope.info(store).summary["format"] == version
        return store, json.loads((FIXTURES / f"format-{version}.json").read_text())

    return open_and_verify


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 3])
def test_prompts_vectors_codes_and_direction_are_read(open_fixture, version):
    store, expected = open_fixture(version)
    assert store.prompts.to_dict("list") == expected["prompts"]
    assert store.token_ids(4) == expected["token_ids_of_row_4"]
    for tokens, sums in expected["row_sums_of_layer_1"].items():
        assert np.allclose(store.vectors(1, tokens).sum(axis=1), sums, atol=1e-4)
    assert np.allclose(store.codes(1).sum(axis=1).flat, expected["row_sums_of_codes"], atol=1e-3)
    assert np.allclose(store.direction("ab", 1), expected["direction_at_layer_1"], atol=1e-5)


@pytest.mark.parametrize("version", [2, 3])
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
