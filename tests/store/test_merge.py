import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.errors import InputError
from basinscope.store.opening import open_store
from basinscope.store.writing.writer import StoreWriter
from tests.support.stores import assert_same_data


@pytest.mark.slow
def test_merge_equals_one_capture_of_all_prompts(cli, tmp_path, prompts, llama, small_windows):
    paths = [tmp_path / f"{name}.zarr" for name in ("whole", "first", "second", "merged")]
    for path, table in zip(paths, (prompts, prompts[:5], prompts[5:]), strict=False):
        basinscope.capture_prompts(table, llama, path, layer="1,2", tokens=["last", "mean", "all"], generate=3)
    basinscope.pack(paths[2], tmp_path / "second.zip")
    rows = cli("merge", paths[1], tmp_path / "second.zip", "--out", paths[3], "--json").json["rows"]
    assert [(row["store"], row["first_row"]) for row in rows] == [("first", 0), ("second", 5)]

    expected, actual = basinscope.open(paths[0]), basinscope.open(paths[3])
    assert basinscope.verify(actual).summary["ok"]
    assert actual.prompts.to_dict() == prompts.assign(store=["first"] * 5 + ["second"] * 7).to_dict()
    assert [actual.token_ids(row) for row in range(12)] == [expected.token_ids(row) for row in range(12)]
    assert actual.continuations() == expected.continuations()
    for key in open_store(expected).manifest.activation_keys:
        location = key.layer, key.tokens
        np.testing.assert_allclose(actual.vectors(*location), expected.vectors(*location), rtol=1e-4, atol=1e-4)
    assert len(basinscope.inject_interpolate(actual, [("p0", "p11")], steps=3, max_new_tokens=1, model=llama).rows) == 3


def test_shared_ids_are_prefixed_and_user_columns_are_kept(clusters, tmp_path):
    vectors, other, out = np.arange(32.0).reshape(2, 16), tmp_path / "other.zarr", tmp_path / "out.zarr"
    basinscope.import_vectors(vectors, other, layer=1)
    basinscope.annotate(other, pd.DataFrame({"id": [1], "label": "x"}))
    open_store(other).annotations.save_labels("cluster", [0], [3], method="clusters")
    notes = " ".join(basinscope.merge([clusters, other], out).summary["notes"])
    assert "'cluster'" in notes and "1 array(s)" in notes and "share ids" in notes

    merged = basinscope.open(out)
    assert merged.layers == [1]
    assert merged.prompts.iloc[-1].to_dict() == {
        "id": "other/1",
        "text": "",
        "group": "",
        "label": "x",
        "store": "other",
    }
    np.testing.assert_array_equal(merged.vectors(), np.concatenate([basinscope.open(clusters).vectors(1), vectors]))


def test_incompatible_stores_are_rejected(store, clusters, tmp_path, prompts, llama, checkpoint):
    basinscope.capture_prompts(prompts, checkpoint("gpt2"), tmp_path / "gpt2.zarr", layer=1)
    basinscope.capture_prompts(prompts, llama, tmp_path / "layer0.zarr", layer=0)
    basinscope.import_vectors(np.eye(3), tmp_path / "narrow.zarr")
    for stores, message in [
        ([store, tmp_path / "gpt2.zarr"], "differ in model weights"),
        ([store, tmp_path / "layer0.zarr"], "share no layer"),
        ([store, clusters], "differ in origin"),
        ([clusters, tmp_path / "narrow.zarr"], "differ in width"),
        ([store, store], "given twice"),
        ([store], "at least 2"),
    ]:
        with pytest.raises(InputError, match=message):
            basinscope.merge(stores, tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


def test_merge_replaces_no_input_and_needs_overwrite_for_another_store(tmp_path):
    first, second, out = paths = [tmp_path / f"{name}.zarr" for name in ("first", "second", "out")]
    for scale, path in enumerate(paths, 1):
        basinscope.import_vectors(scale * np.eye(3), path)
    with pytest.raises(InputError, match="is the input"):
        basinscope.merge([first, second], first, overwrite=True)
    with pytest.raises(InputError, match="already holds"):
        basinscope.merge([first, second], out)
    basinscope.merge([first, second], out, overwrite=True)
    basinscope.merge([first, second], out)
    basinscope.import_vectors(5 * np.eye(3), second, overwrite=True)
    with pytest.raises(InputError, match="already holds"):
        basinscope.merge([first, second], out)
    assert basinscope.open(out).vectors().sum(axis=1).tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.slow
def test_interrupted_merge_resumes(tmp_path, prompts, llama, small_windows, monkeypatch):
    sources = [tmp_path / "first", tmp_path / "second"]
    for path, table in zip(sources, (prompts[:5], prompts[5:]), strict=True):
        basinscope.capture_prompts(table, llama, path, layer=1)
    basinscope.merge(sources, tmp_path / "expected")
    commit_window, committed_windows, failing_windows = StoreWriter.commit_window, [], {1}

    def commit_or_fail(writer, window, *arguments):
        if window in failing_windows:
            raise OSError("No space left on device")
        commit_window(writer, window, *arguments)
        committed_windows.append(window)

    monkeypatch.setattr(StoreWriter, "commit_window", commit_or_fail)
    with pytest.raises(OSError, match="No space"):
        basinscope.merge(sources, tmp_path / "actual")
    failing_windows.clear()
    basinscope.merge(sources, tmp_path / "actual")
    assert committed_windows == [0, 1, 2]
    assert_same_data(tmp_path / "actual", tmp_path / "expected")
