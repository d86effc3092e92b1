from contextlib import nullcontext
from datetime import datetime
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.errors import InputError
from basinscope.store.opening import open_store
from basinscope.store.writing.writer import StoreWriter
from tests.support.stores import assert_same_data, save_labels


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
    save_labels(other, "cluster", [0], [3])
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


def test_columns_that_differ_in_case_are_joined_and_duplicates_are_counted(tmp_path):
    tables = {"a": {"text": list("xyy"), "Label": list("123")}, "b": {"text": list("yzx"), "label": list("456")}}
    for name, table in tables.items():
        basinscope.import_vectors(np.eye(3), tmp_path / name, prompts=pd.DataFrame(table))
    result = basinscope.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    prompts = basinscope.open(tmp_path / "out").prompts
    assert prompts["Label"].tolist() == list("123456") and "label" not in prompts
    assert result.rows["duplicates"].tolist() == [0, 2]
    assert any("2 prompt(s) are duplicates" in note for note in result.summary["notes"])


def test_source_column_refers_to_its_own_store_after_ids_are_prefixed(tmp_path, llama):
    for name in "abc":
        table = pd.DataFrame({"text": [f"{name} x", f"{name} y"], "source": ["", "0"]})
        basinscope.capture_prompts(table, llama, tmp_path / name, layer=1)
    basinscope.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "ab")
    basinscope.merge([tmp_path / "a", tmp_path / "c"], tmp_path / "ac")
    basinscope.merge([tmp_path / "ab", tmp_path / "ac"], tmp_path / "out")
    options = {"model": llama, "layer": 1, "position": "last"}
    actual = basinscope.inject_patch(tmp_path / "out", source_column="source", **options)
    pairs = [(f"{prefix}/0", f"{prefix}/1") for prefix in ("ab/a", "ab/b", "ac/a", "ac/c")]
    assert actual.rows.equals(basinscope.inject_patch(tmp_path / "out", pairs, **options).rows)
    assert basinscope.open(tmp_path / "out").prompts["source"].tolist() == ["", "0"] * 4


@pytest.mark.parametrize(
    ("clock", "second_time", "is_accepted"),
    [
        ("{{ strftime_now('%d %b %Y') }}", "2026-03-11T18:00", True),
        ("{{ strftime_now('%d %b %Y') | upper }}", "2026-03-12T12:00", False),
        ("{{ strftime_now('%H:%M') }}", "2026-03-11T18:00", False),
        ("{% set form = '%H' %}{{ strftime_now(form) }}", "2026-03-11T18:00", False),
        ("{% if false %}{{ strftime_now('%d %b %Y') }}{% endif %}", "2026-03-12T12:00", True),
    ],
)
def test_chat_times_must_agree_as_the_template_shows_them(tmp_path, llama, clock, second_time, is_accepted):
    options = {"chat": True, "chat_options": {"chat_template": clock + "{{ messages[0].content }}"}, "layer": 1}
    for name, time in {"a": "2026-03-11T12:00", "b": second_time}.items():
        with mock.patch("basinscope.capture.planning.datetime") as clock_class:
            clock_class.now.return_value = datetime.fromisoformat(time)
            basinscope.capture_prompts(pd.DataFrame({"text": [name]}), llama, tmp_path / name, **options)
    with nullcontext() if is_accepted else pytest.raises(InputError, match="differ in chat_time"):
        basinscope.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    assert (tmp_path / "out").exists() == is_accepted
