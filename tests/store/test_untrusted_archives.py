"""Archives with external references or false declared sizes."""

import json
import stat
import struct
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

import basinscope
from basinscope import BasinscopeError, DamagedStoreError
from basinscope.store.schema.manifest import FORMAT_VERSION
from tests.store.manifests import update_manifest

ARRAY = "vectors/last/blocks.1.hook_resid_post"


def assert_rejected_in_bounded_memory(cli, path, message):
    for command in (
        ["verify", path],
        ["analyze", "basins", path, "--layer", 1],
        ["pack", path, path.with_name("out.zip")],
    ):
        tracemalloc.start()
        result = cli(*command)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.code == 1 and "TRACEBACK" not in result.err and peak_bytes < 50e6, (
            command,
            result.err,
            peak_bytes,
        )
        assert message in result.err, (command, result.err)


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside", "..\\outside", "C:\\outside", "link"])
def test_zip_entry_outside_archive_is_rejected(store, name):
    basinscope.pack(store, archive := store.with_suffix(".zip"))
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr(entry, "..")
    with pytest.raises(DamagedStoreError, match="resolves outside"):
        basinscope.open(archive)


def test_symlink_outside_store_is_neither_read_nor_written(store, tmp_path):
    (store / ARRAY).rename(tmp_path / "elsewhere")
    (store / ARRAY).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(DamagedStoreError, match="resolves outside"):
        basinscope.open(store).vectors(1)
    (store / "results").rename(tmp_path / "other results")
    (store / "results").symlink_to(tmp_path / "other results")
    with pytest.raises(DamagedStoreError, match="resolves outside"):
        basinscope.analyze_basins(store, layer=2)
    assert [path.name for path in (tmp_path / "other results").iterdir()] == ["zarr.json"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompts": 10**15}, "prompts"),
        ({"width": 10**9}, "width"),
        ({"window_rows": 0}, "window_rows"),
        ({"vectors": {"../../x": [1]}}, "vectors"),
        ({"prompts": 99_000_000}, "shape"),
        ({"width": 65_536}, "shape"),
    ],
)
def test_manifest_with_invalid_field_is_rejected(store, cli, fields, message):
    update_manifest(store, **fields)
    assert_rejected_in_bounded_memory(cli, store, message)


@pytest.mark.slow
def test_consistently_declared_size_without_chunks_is_rejected(store, cli):
    update_manifest(store, prompts=99_000_000)
    for file in store.rglob("*/zarr.json"):
        metadata = json.loads(file.read_text())
        if row_count := {12: 99_000_000, 13: 99_000_001, 3: 24_750_000}.get(metadata.get("shape", [0])[0]):
            file.write_text(json.dumps({**metadata, "shape": [row_count, *metadata["shape"][1:]]}))
    assert_rejected_in_bounded_memory(cli, store, "missing")


@pytest.mark.slow
@pytest.mark.parametrize(("key", "offset"), [(f"{ARRAY}/c.0.0", 4), ("prompts/text/c.0", 0)])
def test_chunk_with_oversized_header_is_rejected(store, cli, key, offset):
    content = bytearray((store / key).read_bytes())
    content[offset : offset + 4] = struct.pack("<I", 2**31 - 1)
    (store / key).write_bytes(content)
    assert_rejected_in_bounded_memory(cli, store, key)


@pytest.mark.slow
def test_archive_cannot_select_codec(store, cli):
    metadata = json.loads((store / ARRAY / "zarr.json").read_text())
    (store / ARRAY / "zarr.json").write_text(json.dumps({**metadata, "codecs": [{"name": "numcodecs.pickle"}]}))
    assert_rejected_in_bounded_memory(cli, store, "codecs")


@pytest.mark.slow
def test_zip_bomb_is_rejected(tmp_path, cli):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("zarr.json", b" " * 100_000_000)
    assert_rejected_in_bounded_memory(cli, tmp_path / "bomb.zip", "larger than the limit")


@pytest.mark.slow
def test_deeply_nested_manifest_is_rejected(store, cli):
    (store / "zarr.json").write_text("[" * 1_000_000)
    assert_rejected_in_bounded_memory(cli, store, "not valid JSON")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["link", "external", "huge"])
def test_external_or_oversized_hdf5_dataset_is_rejected(store, tmp_path, cli, kind):
    basinscope.pack(store, archive := tmp_path / "a.h5")
    basinscope.pack(store, tmp_path / "other.h5")
    basinscope.open(store).vectors(1).tofile(tmp_path / "raw")
    with h5py.File(archive, "a") as file:
        del file[ARRAY]
        if kind == "link":
            file[ARRAY] = h5py.ExternalLink(tmp_path / "other.h5", ARRAY)
        elif kind == "external":
            file.create_dataset(ARRAY, (12, 32), "f4", external=[(tmp_path / "raw", 0, 12 * 32 * 4)])
        else:
            file.create_dataset(ARRAY, (10**12, 32), "f4", chunks=(4, 32))
    assert_rejected_in_bounded_memory(cli, archive, ARRAY)


def test_pickled_array_is_not_imported(tmp_path):
    np.save(tmp_path / "v.npy", np.array([{"a": 1}], dtype=object))
    with pytest.raises(BasinscopeError, match=r"numpy\.save"):
        basinscope.import_vectors(tmp_path / "v.npy", tmp_path / "s")


def test_newer_format_is_rejected_with_upgrade_hint(store, cli):
    update_manifest(store, format=FORMAT_VERSION + 1, something_new=True, vectors="elsewhere")
    assert "Upgrade basinscope" in cli("info", store).get_error_line(2)
