"""Corruption is reported, never returned as data, and repaired."""

import numpy as np
import pytest

import basinscope
from basinscope import BasinscopeError, DamagedStoreError
from tests.store.manifests import update_manifest
from tests.support.reference_model import compute_relative_error

ARRAY = "vectors/last/blocks.2.hook_resid_post"


def flip_bit(path, fraction=0.5):
    content = bytearray(path.read_bytes())
    content[int(fraction * len(content))] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete_file(path):
    path.unlink()


CORRUPTIONS = [flip_bit, truncate_file, delete_file]


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_chunk_is_reported_and_only_its_window_is_recomputed(store, prompts, llama, cli, corrupt_file):
    expected = basinscope.open(store).vectors(2)
    assert cli("analyze", "basins", store, "--layer", 2).code == 0  # a cached result must not hide the corruption
    corrupt_file(store / ARRAY / "c.1.0")
    assert ARRAY in cli("verify", store).get_error_line(1)
    assert basinscope.verify(store).rows[["part", "window"]].to_numpy().tolist() == [[ARRAY, 1]]
    assert ARRAY in cli("analyze", "basins", store, "--layer", 2).get_error_line(1)
    assert ARRAY in cli("pack", store, store.with_suffix(".zip")).err
    assert not store.with_suffix(".zip").exists()

    other_mtimes = {
        path: path.stat().st_mtime_ns for path in store.glob("vectors/*/*/c.*") if path != store / ARRAY / "c.1.0"
    }
    assert basinscope.capture_prompts(prompts, llama, store, layer="1,2").summary["prompts_run"] == 4
    assert {path: path.stat().st_mtime_ns for path in other_mtimes} == other_mtimes
    assert cli("verify", store).code == 0
    assert compute_relative_error(basinscope.open(store).vectors(2), expected) < 1e-5


@pytest.mark.parametrize(
    "corrupt_file", [flip_bit, *(pytest.param(function, marks=pytest.mark.slow) for function in CORRUPTIONS[1:])]
)
def test_corruption_of_any_file_is_detected_and_repaired(store, prompts, llama, corrupt_file):
    paths = [path for path in sorted(store.rglob("*")) if path.name.startswith(("c.", "zarr.json"))]
    assert len(paths) > 30
    for path in set(paths) - {store / "zarr.json"}:
        corrupt_file(path)
        assert not basinscope.verify(store).summary["ok"], path
        basinscope.capture_prompts(prompts, llama, store, layer="1,2")
        assert basinscope.verify(store).summary["ok"], path


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_manifest_is_an_error_and_deletes_no_chunk(store, prompts, llama, cli, corrupt_file):
    corrupt_file(store / "zarr.json")
    assert "manifest" in cli("verify", store).get_error_line(1)
    assert "manifest" in cli("analyze", "basins", store).get_error_line(1)
    with pytest.raises(DamagedStoreError):
        basinscope.capture_prompts(prompts, llama, store, layer="1,2")
    assert (store / ARRAY / "c.1.0").exists()


def test_valid_chunk_at_wrong_index_is_detected(store):
    (store / ARRAY / "c.1.0").write_bytes((store / ARRAY / "c.0.0").read_bytes())
    with pytest.raises(DamagedStoreError, match="window 1"):
        basinscope.open(store).vectors(2)


def test_missing_chunk_is_not_read_as_zeros(tmp_path):
    basinscope.import_vectors(np.zeros((300, 4)), tmp_path / "s", layer=2)
    assert not basinscope.open(tmp_path / "s").vectors().any()
    delete_file(tmp_path / "s" / ARRAY / "c.1.0")
    with pytest.raises(DamagedStoreError, match=r"c\.1\.0 is missing"):
        basinscope.open(tmp_path / "s").vectors()


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
@pytest.mark.slow
def test_bit_flip_in_archive_never_returns_wrong_data(store, suffix):
    archive, expected = store.with_suffix(suffix), basinscope.open(store)
    basinscope.pack(store, archive)
    content, detected_count = archive.read_bytes(), 0
    for fraction in np.random.default_rng(0).random(60):
        corrupt_archive = archive.with_stem(f"at{fraction}")
        corrupt_archive.write_bytes(content)
        flip_bit(corrupt_archive, fraction)
        try:
            opened = basinscope.open(corrupt_archive)
            assert all(np.array_equal(opened.vectors(layer), expected.vectors(layer)) for layer in (1, 2))
            assert opened.prompts.equals(expected.prompts)
        except BasinscopeError:
            detected_count += 1
    assert detected_count > 5


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_truncated_archive_is_an_error(store, cli, suffix):
    basinscope.pack(store, archive := store.with_suffix(suffix))
    truncate_file(archive)
    for command in ["verify"], ["analyze", "basins"]:
        assert "fresh copy" in cli(*command, archive).get_error_line(1)


def test_modified_cached_result_is_reported_and_recomputed(clusters):
    expected = basinscope.analyze_basins(clusters).rows
    (result_file,), (data_file,) = (clusters.glob(f"results/basins-*.{suffix}") for suffix in ("result", "data"))
    data_file.write_bytes(data_file.read_bytes().replace(b"prompt", b"PROMPT", 1))
    assert basinscope.verify(clusters).rows["part"].tolist() == [f"results/{result_file.name}"]
    assert basinscope.analyze_basins(clusters).rows.equals(expected)
    assert basinscope.verify(clusters).summary["ok"]


def test_missing_commit_record_is_a_fault_only_in_a_finished_store(store):
    delete_file(store / "commits/c.2")
    assert basinscope.verify(store).rows[["part", "window"]].to_numpy().tolist() == [["commits", 2]]
    update_manifest(store, site_checksums=None)
    assert basinscope.verify(store).rows.empty
    truncate_file(store / "commits/c.1")
    assert basinscope.verify(store).rows[["part", "window"]].to_numpy().tolist() == [["commits", 1]]


def test_conflict_suggests_append_only_where_it_can_succeed(store, clusters, prompts, llama, cli, tmp_path):
    prompts.to_csv(file := tmp_path / "p.csv", index=False)
    capture = ["capture", file, "--model", llama.name, "--out", store]
    assert "--append" in cli(*capture, "--layer", 3).get_error_line()
    np.save(tmp_path / "v.npy", np.ones((3, 4)))
    for command in [
        [*capture, "--dtype", "bfloat16", "--append"],
        [*capture, "--dtype", "bfloat16"],
        ["import", tmp_path / "v.npy", "--out", clusters],
    ]:
        message = cli(*command).get_error_line()
        assert "--overwrite" in message and "--append" not in message
