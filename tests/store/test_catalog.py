"""Saved items keep their origin, belong to their own store, and survive failed saves."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import basinscope
from basinscope import InputError, Result
from basinscope.commands.groups import root_group
from basinscope.core import limits
from basinscope.core.methods import Method
from basinscope.store.catalog.options import COLUMN_PARAMETERS, CONDITION_PARAMETERS
from basinscope.store.opening import open_store
from tests.support.stores import save_labels

FIXTURES = Path(__file__).parents[1] / "fixtures"
LABELS = pd.DataFrame({"id": range(90), "label": np.tile(["x", "y"], 45)})


def get_reasons(store):
    """Why each saved item is outdated, or an empty string."""
    return basinscope.results(store).rows.query("kind != 'result'").set_index("name")["reason"].to_dict()


def import_again(path, seed, **columns):
    prompts = pd.DataFrame({"text": [f"prompt {n}" for n in range(90)], **columns})
    vectors = np.random.default_rng(seed).standard_normal((90, 2, 16))
    return basinscope.import_vectors(vectors, path, prompts=prompts, overwrite=True)


def test_every_option_that_names_a_column_is_declared():
    names, commands = set(), [get_command(root_group)]
    while commands:
        command = commands.pop()
        commands += getattr(command, "commands", {}).values()
        if command.name != "capture":  # its columns are those of the prompt file
            names |= {option.name for option in command.params if (option.metavar or "").startswith("COLUMN")}
    saved_columns = {"name", "predictions"}
    assert "train_by" in names and names - saved_columns <= {*COLUMN_PARAMETERS, *CONDITION_PARAMETERS}


def test_only_the_columns_that_options_name_are_dependencies(clusters):
    basinscope.annotate(clusters, pd.DataFrame({"id": range(90), "last": "x", "score": range(90)}))
    basinscope.analyze_direction(clusters, "score>=45", "score<45", name="d", tokens="last")
    basinscope.annotate(clusters, pd.DataFrame({"id": [0], "last": "y"}), overwrite=True)
    assert set(basinscope.results(clusters).rows["status"]) == {"current"}
    basinscope.annotate(clusters, pd.DataFrame({"id": [0], "score": 99}), overwrite=True)
    assert get_reasons(clusters)["d"] == "column 'score' has changed"
    assert basinscope.analyze_direction(clusters, "score>=45", "score<45").summary["toward_prompts"] == 46


def test_open_store_sees_later_saves_deletions_and_replacements(clusters):
    store = basinscope.open(clusters)
    basinscope.annotate(store, LABELS.assign(private="secret"))
    assert basinscope.analyze_centroids(store, by="label").rows["size"].tolist() == [45, 45]
    basinscope.annotate(clusters, LABELS.head(10).assign(label="x"), overwrite=True)
    basinscope.results(clusters, delete="private")
    assert basinscope.analyze_centroids(store, by="label").rows["size"].tolist() == [50, 40]
    assert "private" not in store.prompts
    import_again(clusters, 1)
    np.testing.assert_array_equal(store.vectors(), basinscope.open(clusters).vectors())


def test_batch_lines_see_the_changes_of_earlier_lines(clusters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    basinscope.annotate(clusters, LABELS.assign(private="secret"))
    LABELS.head(10).assign(label="x").to_csv("fix.csv", index=False)
    centroids = "analyze centroids clusters.zarr --by label"
    edits = ["annotate clusters.zarr fix.csv --overwrite", "results clusters.zarr --delete private"]
    results = basinscope.run_batch([centroids, *edits, centroids, "pack clusters.zarr s.zip"])
    assert [results[index].rows["size"].tolist() for index in (0, 3)] == [[45, 45], [50, 40]]
    assert list(basinscope.open("s.zip").prompts) == ["id", "text", "group", "label"]


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_users_columns_follow_their_archive_and_not_its_path(clusters, tmp_path, suffix):
    basinscope.pack(clusters, path := tmp_path / f"run{suffix}")
    basinscope.annotate(path, LABELS)
    moved = path.rename(tmp_path / f"moved{suffix}")
    import_again(clusters, 1)
    basinscope.pack(clusters, path)
    basinscope.annotate(path, LABELS.rename(columns={"label": "other"}))
    assert (get_reasons(moved), get_reasons(path), get_reasons(clusters)) == ({"label": ""}, {"other": ""}, {})


def test_users_columns_move_into_a_directory_that_becomes_writable(clusters, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda *_: False)
        basinscope.annotate(clusters, LABELS)
    assert get_reasons(shutil.copytree(clusters, tmp_path / "before")) == {}
    basinscope.annotate(clusters, LABELS.rename(columns={"label": "other"}))
    assert list(get_reasons(shutil.copytree(clusters, tmp_path / "after"))) == ["label", "other"]
    basinscope.results(clusters, delete="label")
    assert list(get_reasons(clusters)) == ["other"]


def test_direction_loses_no_layer_without_overwrite(clusters):
    options = {"name": "p", "where": "group!=c"}
    for layer in 1, "all", "all":
        basinscope.analyze_probe(clusters, "group", layer=layer, **options)
    with pytest.raises(InputError, match=r"would lose layer\(s\) 0"):
        basinscope.analyze_probe(clusters, "group", layer=1, **options)
    assert basinscope.open(clusters).direction("p", 0).shape == (16,)


def test_command_does_not_replace_its_own_input(clusters):
    expected = basinscope.analyze_clusters(clusters, draws=0).rows["cluster"].astype(str).tolist()
    with pytest.raises(InputError, match="reads column 'cluster'"):
        basinscope.analyze_clusters(clusters, where="Cluster=0", draws=0)
    with pytest.raises(InputError, match="reads column 'cluster'"):
        basinscope.analyze_basins(clusters, where="cluster!=1", name="cluster", draws=0)
    assert basinscope.open(clusters).prompts["cluster"].tolist() == expected


def test_failed_delete_deletes_nothing(clusters, tmp_path):
    basinscope.annotate(clusters, LABELS)
    basinscope.analyze_direction(clusters, "group=a", "group=b", name="inside")
    basinscope.pack(clusters, archive := tmp_path / "s.zip")
    basinscope.annotate(archive, LABELS.rename(columns={"label": "mine"}))
    expected = basinscope.results(archive).rows
    for name in "inside", "label", "scores":
        with pytest.raises(InputError, match="Nothing was deleted"):
            basinscope.results(archive, delete=["mine", name])
    pd.testing.assert_frame_equal(basinscope.results(archive).rows, expected)


@pytest.mark.parametrize("command", ["import", "merge"])
def test_old_column_does_not_hide_a_new_one(clusters, tmp_path, command):
    basinscope.annotate(clusters, LABELS)
    basinscope.analyze_basins(clusters, name="basin", draws=0)
    labels = ["x", "new", *[""] * 88]
    if command == "import":
        result = import_again(clusters, 1, label=labels)
    else:
        import_again(first := tmp_path / "first", 1, label=labels)
        basinscope.import_vectors(np.ones((1, 2, 16)), tmp_path / "second", prompts=pd.DataFrame({"id": ["z"]}))
        result = basinscope.merge([first, tmp_path / "second"], clusters, overwrite=True)
    assert basinscope.open(clusters).prompts["label"].head(3).tolist() == ["x", "new", "x"]
    assert any("'label' is outdated: 1 value(s) conflict" in note for note in result.summary["notes"])
    assert {name: bool(reason) for name, reason in get_reasons(clusters).items()} == {"label": True, "basin": True}


def test_corrected_column_keeps_its_origin_and_estimator(clusters, tmp_path):
    estimator = {"centroids": np.eye(2, dtype=np.float32), "scale": np.array(2.0)}
    save_labels(clusters, "cluster", [0, 1], [0, 1], estimator=estimator)
    basinscope.annotate(clusters, pd.DataFrame({"id": [2], "cluster": 1}), overwrite=True)
    basinscope.pack(clusters, tmp_path / "all.h5")
    basinscope.pack(clusters, tmp_path / "part.zip", where="group=a")
    for name, expected in ("all.h5", estimator), ("part.zip", {}):  # an estimator derives from the excluded prompts
        catalog = open_store(tmp_path / name).catalog
        np.testing.assert_equal(catalog.read_estimator(catalog.find_item("column", "cluster")), expected)
        assert basinscope.analyze_centroids(tmp_path / name, by="cluster").rows["size"].tolist() == [1, 2]


def test_current_basins_are_listed_and_deleted(clusters):
    basinscope.analyze_basins(clusters, eps=1000, draws=0)
    assert len(basinscope.analyze_centroids(clusters).rows) == 1
    basinscope.results(clusters, delete=list(get_reasons(clusters)))
    assert len(basinscope.analyze_centroids(clusters).rows) == 3


def test_outdated_direction_is_exported(clusters, tmp_path):
    basinscope.analyze_direction(clusters, "group=a", "group=b", name="d")
    expected = basinscope.open(clusters).direction("d", 1)
    import_again(clusters, 1)
    (note,) = basinscope.direction_export(clusters, "d", tmp_path / "d.npy", layer=1).summary["notes"]
    assert "outdated" in note and np.array_equal(np.load(tmp_path / "d.npy"), expected)


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_result_larger_than_a_file_is_read_back(clusters, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 20_000)
    store, numbers = open_store(clusters), np.arange(20_000)
    rows = pd.DataFrame({"id": numbers.astype(str), "zero": 0.0, "score": numbers / 7, "flag": numbers % 2 == 0})
    result = Result("example", rows, {}, arrays={"matrix": np.array([[np.nan, 1.0]]), "empty": np.empty((0, 2))})
    origin = store.results.create_origin(Method("example"), {}, store.manifest.activation_keys)
    store.results.write_result(origin, [], result)
    assert basinscope.verify(clusters).summary["ok"]
    basinscope.pack(clusters, archive := tmp_path / f"s{suffix}", layer="all")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 40_000)  # an HDF5 file's chunks of vectors are limited too
    actual = open_store(archive).results.read_result(origin, [])
    pd.testing.assert_frame_equal(actual.rows, rows)
    np.testing.assert_equal(actual.arrays, result.arrays)


@pytest.mark.parametrize("version", [3, 4])
def test_interrupted_save_leaves_the_old_items_or_the_new(tmp_path, monkeypatch, version):
    """The first renames in turn find the disk full. A copy from just before a rename is what SIGKILL would leave."""
    shutil.unpack_archive(FIXTURES / "release-0.3.0.zip", tmp_path)
    shutil.unpack_archive(tmp_path / "saved.zip", path := tmp_path / "run.zarr")
    if version == 4:
        basinscope.results(path, delete="imported")
    old, names, snapshots = basinscope.open(path).prompts, set(get_reasons(path)), []

    def take_snapshot():
        snapshots.append(shutil.copytree(path, tmp_path / str(len(snapshots))))

    def replace(source, target, replace=os.replace):
        if next(rename_counter) == fault_index:
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault_index is None:
            take_snapshot()
        replace(source, target)

    def save():
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            basinscope.annotate(path, pd.DataFrame({"id": range(36), "label": "z", "new": "n"}), overwrite=True)

    for fault_index in range(3):  # noqa: B007 (`replace` reads it)
        rename_counter = itertools.count()
        with pytest.raises(OSError, match="No space"):
            save()
        take_snapshot()
    fault_index = None
    save()
    for snapshot in snapshots:
        assert basinscope.open(snapshot).prompts.equals(old) and set(get_reasons(snapshot)) == names
    assert basinscope.open(path).prompts.equals(old.assign(label="z", new="n"))
    assert len(snapshots) >= 6 and all(basinscope.verify(store).summary["ok"] for store in (snapshots[-1], path))
