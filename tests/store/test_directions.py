"""Saving, exporting and importing directions."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

import basinscope
from basinscope import InputError
from basinscope.core.directories import get_data_directory
from basinscope.store.backends.documents import write_document
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.directions import find_direction
from basinscope.store.opening import open_store
from tests.support.tiny_models import WIDTH, save_checkpoint

VECTORS = np.random.default_rng(0).standard_normal((4, WIDTH)).astype(np.float32)
UNIT_VECTORS = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)


@pytest.fixture
def opened_store(store):
    basinscope.analyze_direction(store, "group=a", "group=b", name="ab")
    return basinscope.open(store)


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_exported_direction_is_readable_and_steers_like_original(opened_store, tmp_path, llama, suffix):
    basinscope.direction_export(opened_store, "ab", file := tmp_path / f"d{suffix}")
    second_vector = np.load(file)[1] if suffix == ".npy" else load_file(file)["blocks.2.hook_resid_post"]
    assert (
        np.array_equal(second_vector, opened_store.direction("ab", 2))
        and str(tmp_path).encode() not in file.read_bytes()
    )
    basinscope.direction_import(opened_store, file, name="back")
    values = [
        basinscope.inject_sweep(opened_store, direction, "x", alphas=4, layer="all", model=llama).rows["value"].tolist()
        for direction in ("ab", "back", file)
    ]
    assert len(values[0]) == 2 and values[1] == values[2] == pytest.approx(values[0], rel=1e-4)
    with pytest.raises(InputError, match="`overwrite`"):
        basinscope.direction_export(opened_store, "ab", file)
    with pytest.raises(InputError, match="`overwrite`"):
        basinscope.direction_import(opened_store, file, name="ab")


@pytest.mark.parametrize(
    "tensors",
    [
        {"anything": VECTORS[2]},
        {"anything": VECTORS},
        {"anything": VECTORS[2].reshape(1, 1, -1)},
        {"1": VECTORS[1], "2": VECTORS[2]},
        {"layer_1": VECTORS[1], "layers.2": VECTORS[2]},
        {"blocks.3.hook_resid_pre": VECTORS[2]},
    ],
)
def test_third_party_bfloat16_file_is_imported(opened_store, tmp_path, tensors):
    save_file({name: torch.tensor(vector).bfloat16() for name, vector in tensors.items()}, tmp_path / "d.safetensors")
    basinscope.direction_import(opened_store, tmp_path / "d.safetensors", name="imported")
    assert np.allclose(opened_store.direction("imported", 2), UNIT_VECTORS[2], atol=0.005)


def test_imported_direction_is_valid_after_append_and_pack(store, opened_store, tmp_path, prompts, llama):
    np.save(tmp_path / "d.npy", VECTORS[0])
    basinscope.direction_import(opened_store, tmp_path / "d.npy", name="imported", layer=1)
    basinscope.capture_prompts(prompts.assign(id=prompts["id"] + "x"), llama, store, append=True)
    basinscope.pack(store, tmp_path / "s.zip", where="group=a")
    packed = basinscope.open(tmp_path / "s.zip")
    assert np.allclose(packed.direction("imported", 1), UNIT_VECTORS[0])
    with pytest.raises(InputError, match="only at 1"):
        packed.direction("imported", 2)


def test_direction_of_other_model_with_same_width_is_rejected(opened_store, tmp_path, prompts):
    basinscope.capture_prompts(prompts, save_checkpoint("llama", tmp_path / "other", seed=1), tmp_path / "o")
    basinscope.direction_export(opened_store, "ab", file := tmp_path / "d.safetensors")
    with pytest.raises(InputError, match="another model"):
        basinscope.inject_sweep(tmp_path / "o", file, "x")
    assert (
        basinscope.direction_import(tmp_path / "o", file, name="ab", allow_other_model=True).summary["layers"] == "1-2"
    )


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(WIDTH), "is zero"),
        (np.ones(WIDTH + 1), "width 33"),
        (np.full(WIDTH, np.nan), "finite"),
        (np.ones((3, WIDTH)), "--layer"),
        (np.array([print], dtype=object), "Cannot read"),
        (VECTORS * [[1], [1], [0], [1]], "zero at layer 2"),
    ],
)
def test_invalid_direction_gives_one_line_error(store, tmp_path, cli, array, message):
    np.save(tmp_path / "d.npy", array)
    assert message in cli("inject", "sweep", store, "--direction", tmp_path / "d.npy", "--prompt", "x").get_error_line()


def test_imported_direction_is_not_replaced_without_overwrite(opened_store, tmp_path):
    np.save(tmp_path / "d.npy", VECTORS[0])
    basinscope.direction_import(opened_store, tmp_path / "d.npy", name="imported")
    with pytest.raises(InputError, match="`overwrite`"):
        basinscope.analyze_direction(opened_store, "group=a", "group=b", name="imported")
    assert np.allclose(opened_store.direction("imported", 1), UNIT_VECTORS[0])


@pytest.mark.slow
def test_steering_result_is_packed_with_its_layer_and_is_outdated_by_a_replaced_direction(
    opened_store, tmp_path, llama
):
    page = tmp_path / "p.html"
    basinscope.inject_sweep(opened_store, "ab", where="id=p3", layer=1, alphas=2, model=llama)
    basinscope.pack(opened_store, tmp_path / "one.zip", layer=1)
    assert "sweep" in basinscope.write_report(tmp_path / "one.zip", page).summary["sections"]
    assert "--where id=p3" in page.read_text("utf-8")
    assert (
        "2 cached result" in basinscope.pack(opened_store, tmp_path / "part.zip", where="group=a").summary["notes"][-1]
    )
    basinscope.analyze_direction(opened_store, "group=b", "group=a", name="ab", overwrite=True)
    sweep = basinscope.results(opened_store).rows.query("method == 'sweep'")
    assert sweep[["status", "reason"]].to_numpy().tolist() == [["outdated", "direction 'ab' was replaced"]]
    assert "sweep" not in basinscope.write_report(opened_store, page).summary["sections"]


def test_name_is_reused_only_for_same_definition_or_with_overwrite(clusters):
    for _ in range(2):
        basinscope.analyze_direction(clusters, "group=a", "group=b", name="d")
    expected = basinscope.open(clusters).direction("d")
    with pytest.raises(InputError, match="`overwrite`"):
        basinscope.analyze_direction(clusters, "group=b", "group=a", name="d")
    assert np.array_equal(basinscope.open(clusters).direction("d"), expected)
    basinscope.analyze_direction(clusters, "group=b", "group=a", name="d", overwrite=True)
    assert np.allclose(basinscope.open(clusters).direction("d"), -expected)


@pytest.mark.slow
@pytest.mark.parametrize("records_model", [True, False], ids=["current", "release 0.2.1"])
def test_imported_direction_is_kept_after_overwrite_and_applies_only_to_its_model(
    store, tmp_path, prompts, llama, records_model
):
    np.save(tmp_path / "d.npy", VECTORS[0])
    basinscope.direction_import(store, tmp_path / "d.npy", name="d")
    if not records_model:
        (store / "results" / "catalog.json").unlink()
        arrays = {"blocks.1.hook_resid_post": VECTORS[0].tolist()}
        document = {"method": "direction", "parameters": {}, "inputs": {"sites": {}}, "arrays": arrays}
        write_document(DirectoryBackend(store), "direction-d.json", document)
    basinscope.capture_prompts(prompts.head(5), llama, store, overwrite=True)
    assert np.allclose(basinscope.open(store).direction("d", 1), UNIT_VECTORS[0])
    basinscope.capture_prompts(prompts, save_checkpoint("llama", tmp_path / "other", seed=1), store, overwrite=True)
    with pytest.raises(InputError, match="another model"):
        basinscope.open(store).direction("d", 1)
    basinscope.direction_export(store, "d", tmp_path / "kept.npy", layer=1)
    assert np.allclose(np.load(tmp_path / "kept.npy"), UNIT_VECTORS[0])


def import_axis(store, axis, file):
    """Save the unit vector of one axis as the direction `d`."""
    np.save(file, np.eye(16)[axis])
    return basinscope.direction_import(store, file, name="d", overwrite=True)


def read_axis(store):
    return basinscope.open(store).direction("d").argmax()


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_direction_saved_for_archive_applies_only_to_that_archive(clusters, tmp_path, suffix):
    first, second, file = tmp_path / f"first{suffix}", tmp_path / f"second{suffix}", tmp_path / "d.npy"
    for axis, archive in (0, first), (1, second):
        import_axis(clusters, axis, file)
        basinscope.pack(clusters, archive)
    (note,) = import_axis(first, 2, file).summary["notes"]
    assert str(next(get_data_directory().glob("catalogs/*/results")).parent) in note
    copy = shutil.copy(first, tmp_path / f"copy{suffix}")
    assert [read_axis(store) for store in (clusters, first, copy, second)] == [1, 2, 2, 1]

    import_axis(clusters, 3, file)
    moved = first.rename(tmp_path / f"moved{suffix}")
    basinscope.pack(moved, second, overwrite=True)
    basinscope.pack(clusters, first)
    assert [read_axis(store) for store in (first, moved, second)] == [3, 2, 2]
    for axis in 4, 5:
        import_axis(first, axis, file)
        first.touch()  # an HDF5 file is now unpacked again
        assert (read_axis(first), read_axis(moved)) == (axis, 2)


def test_layer_option_overrides_tensor_names_and_must_match_the_metadata(opened_store, tmp_path):
    tensors = {"layer_0": torch.tensor(VECTORS[0]), "layer_1": torch.tensor(VECTORS[1])}
    save_file(tensors, file := tmp_path / "d.safetensors", {"layers": "[2, 3]"})
    for layer in None, "0,1":
        with pytest.raises(InputError, match="metadata"):
            basinscope.direction_import(opened_store, file, name="d", layer=layer)
    assert basinscope.direction_import(opened_store, file, name="d", layer="2,3").summary["layers"] == "2-3"
    assert np.allclose(opened_store.direction("d", 2), UNIT_VECTORS[0])


@pytest.mark.slow
def test_calibration_and_sae_training_exclude_norm_outliers(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((60, 8)).astype(np.float32)
    vectors[[3, 40], 0] += 3000
    table = pd.DataFrame({"text": list(map(str, range(60))), "group": np.repeat(["a", "b"], 30)})
    basinscope.import_vectors(vectors, tmp_path / "s", prompts=table)
    basinscope.analyze_direction(store := open_store(tmp_path / "s"), "group=a", "group=b", name="ab")
    toward, away = find_direction(store, "ab").compute_calibration(store, 0)
    assert np.array_equal(np.vstack([toward, away]), np.delete(vectors, [3, 40], axis=0))
    summary = basinscope.sae_train(store, tmp_path / "sae", k=2, steps=1).summary
    assert summary["outliers"] == ["3", "40"] and summary["vectors"] + summary["held_out_prompts"] == 58
