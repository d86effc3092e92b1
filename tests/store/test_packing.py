"""`pack`, and reading zip and HDF5 files."""

import getpass
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import basinscope
from basinscope import InputError
from basinscope.analysis import basins
from basinscope.store.opening import open_store

SUFFIXES = [".zip", ".h5"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_packed_store_equals_source(tmp_path, prompts, llama, small_windows, suffix):
    prompts["Odd / Name"] = "é"
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer="embed,2", tokens=["mean", "all"])
    basinscope.pack(tmp_path / "s", tmp_path / f"s{suffix}")
    basinscope.pack(tmp_path / "s", tmp_path / f"part{suffix}", layer=2, tokens="all", where=["group=a", "group=c"])
    source, full, subset = (basinscope.open(tmp_path / name) for name in ("s", f"s{suffix}", f"part{suffix}"))
    assert full.prompts.equals(source.prompts) and full.token_ids(7) == source.token_ids(7)
    for key in open_store(source).manifest.activation_keys:
        assert np.array_equal(full.vectors(key.layer, key.tokens), source.vectors(key.layer, key.tokens))
    rows = [0, 1, 2, 3, 8, 9, 10, 11]
    assert subset.prompts["id"].tolist() == [f"p{row}" for row in rows] and open_store(subset).manifest.vectors == {
        "all": [2]
    }
    assert np.array_equal(subset.vectors(), source.vectors(2, "all", rows))
    assert subset.token_ids(4) == source.token_ids(8)
    assert basinscope.verify(subset).summary["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_results_are_packed_and_archive_results_are_cached_externally(clusters, tmp_path, monkeypatch, suffix):
    basinscope.analyze_direction(clusters, "group=a", "group=b", name="ab")
    basinscope.pack(clusters, first := tmp_path / f"first{suffix}")
    before = first.read_bytes()
    expected = basinscope.analyze_basins(first).rows
    assert first.read_bytes() == before
    basinscope.pack(first, second := tmp_path / f"second{suffix}")
    monkeypatch.setenv("BASINSCOPE_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(basins.ClusteringConfig, "run", None)
    assert basinscope.analyze_basins(second).rows.equals(expected)
    assert np.array_equal(basinscope.open(second).direction("ab"), basinscope.open(clusters).direction("ab"))


def read_all_bytes(archive):
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as file:
            return b"".join(name.encode() + file.read(name) for name in file.namelist())
    datasets = []
    with h5py.File(archive) as file:
        file.visititems(lambda name, node: datasets.append(node[()] if isinstance(node, h5py.Dataset) else None))
    arrays = [dataset for dataset in datasets if dataset is not None]
    return archive.read_bytes() + b"".join(
        b"".join(array) if array.dtype == object else array.tobytes() for array in arrays
    )


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_archive_contains_no_token_user_name_path_or_excluded_prompt(
    tmp_path, prompts, llama, cli, monkeypatch, suffix
):
    monkeypatch.setenv("HF_TOKEN", "hf_secret_value")
    monkeypatch.setenv("LOGNAME", "private_login")  # a real name, such as "user", may be a word of the format
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    prompts.to_csv(tmp_path / "p.csv", index=False)
    assert cli("capture", tmp_path / "p.csv", "--model", llama.name, "--out", tmp_path / "s").code == 0
    basinscope.analyze_basins(tmp_path / "s")
    basinscope.inject_interpolate(tmp_path / "s", [("p0", "p4")], model=llama, steps=2)
    assert basinscope.pack(tmp_path / "s", tmp_path / f"all{suffix}").summary["results"] == 3
    content = read_all_bytes(tmp_path / f"all{suffix}")
    assert b"Once upon" in content
    for secret in "hf_secret", getpass.getuser(), str(tmp_path.parent):
        assert secret.encode() not in content
    basinscope.pack(tmp_path / "s", tmp_path / f"a{suffix}", where="group=a")
    assert b"Once upon" not in read_all_bytes(tmp_path / f"a{suffix}")


def test_pack_replaces_file_only_with_overwrite(store, tmp_path):
    (archive := tmp_path / "a.zip").write_text("mine")
    with pytest.raises(InputError, match="`overwrite`"):
        basinscope.pack(store, archive)
    assert archive.read_text() == "mine"


def test_hdf5_is_unpacked_again_only_after_change(store, tmp_path):
    def get_unpacked_mtimes():
        assert basinscope.open(tmp_path / "a.h5").vectors(1).any()
        return {
            path: path.stat().st_mtime_ns for path in Path(os.environ["BASINSCOPE_CACHE"]).glob("unpacked/*/zarr.json")
        }

    basinscope.pack(store, tmp_path / "a.h5")
    assert len(first := get_unpacked_mtimes()) == 1 and get_unpacked_mtimes() == first
    basinscope.pack(store, tmp_path / "a.h5", where="group=a", overwrite=True)
    assert len(basinscope.open(tmp_path / "a.h5")) == 4
