import errno
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.errors import DamagedStoreError, InputError
from tests.support.stores import save_labels

LABELS = pd.DataFrame({"id": range(90), "label": np.tile(["x", "y"], 45)})


def read_column(path, name):
    return basinscope.open(path).prompts[name].tolist()


def test_columns_are_matched_by_id(cli, clusters, tmp_path):
    (tmp_path / "labels.csv").write_text("ID;label;Score\n7;seven;0.5\n2;=two;\n")
    rows = cli("annotate", clusters, tmp_path / "labels.csv", "--json").json["rows"]
    assert [(row["column"], row["added"]) for row in rows] == [("label", 2), ("Score", 1)]
    prompts = basinscope.open(clusters).prompts
    assert prompts["label"].tolist() == ["", "", "=two", "", "", "", "", "seven"] + [""] * 82
    assert basinscope.info(clusters).summary["columns"] == list(prompts) == ["id", "text", "group", "label", "Score"]
    assert basinscope.verify(clusters).summary["ok"]


def test_open_store_sees_its_new_column(clusters):
    store = basinscope.open(clusters)
    basinscope.analyze_centroids(store, by="group")
    basinscope.annotate(store, LABELS.set_index("id"))
    assert basinscope.analyze_centroids(store, by="label").rows["size"].tolist() == [45, 45]


def test_changing_a_value_requires_overwrite(clusters):
    table = pd.DataFrame({"id": [0, 1], "new": "n", "Group": ["a", "z"]})
    with pytest.raises(InputError, match="id '1' has 'a', not 'z'"):
        basinscope.annotate(clusters, table)
    assert "new" not in basinscope.open(clusters).prompts
    rows = basinscope.annotate(clusters, table, overwrite=True).rows
    assert rows.to_numpy().tolist() == [["new", 2, 0, 0], ["group", 0, 1, 1]]
    assert read_column(clusters, "group")[:3] == ["a", "z", "a"]

    basinscope.annotate(clusters, pd.DataFrame({"id": [1, 2], "new": "n"}))
    assert read_column(clusters, "new")[:4] == ["n", "n", "n", ""]
    basinscope.results(clusters, delete="group")
    assert read_column(clusters, "group")[:3] == ["a", "a", "a"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [0, 90], "label": "x"}, "no prompt for 1 id.*'90'"),
        ({"id": [0, 0], "label": ["x", "y"]}, "Duplicate ids: '0'"),
        ({"label": ["x"] * 90}, "no id column"),
        ({"label": ["x"] * 90, "other": "y"}, "no id column"),
        ({"id": [0]}, "no column to add"),
        ({"id": [0], "label": "x", "Label": "y"}, "differ only in case"),
        ({"text": ["prompt 1", "prompt 0"], "label": "x"}, "another text"),
    ],
)
def test_invalid_table_changes_nothing(clusters, columns, message):
    with pytest.raises(InputError, match=message):
        basinscope.annotate(clusters, pd.DataFrame(columns), overwrite=True)
    assert list(basinscope.open(clusters).prompts) == ["id", "text", "group"]


def test_prompt_file_without_ids_is_matched_by_row_and_text(clusters):
    basinscope.annotate(clusters, basinscope.open(clusters).prompts.drop(columns="id").assign(label=LABELS["label"]))
    assert read_column(clusters, "label") == LABELS["label"].tolist()


def test_float_ids_and_resaved_texts_match(tmp_path):
    prompts = pd.DataFrame({"id": ["1", "2", "2.0"], "text": ["Caf\xe9\nau lait", "=1+1", "x"]})
    basinscope.import_vectors(np.eye(3), tmp_path / "run.zarr", prompts=prompts)
    table = {"id": ["1.0", "2", "2.0"], "text": ["Cafe\u0301\r\nau lait", "'=1+1", "x"], "label": list("abc")}
    basinscope.annotate(tmp_path / "run.zarr", pd.DataFrame(table))
    assert read_column(tmp_path / "run.zarr", "label") == ["a", "b", "c"]


def test_failed_write_keeps_the_previous_columns(clusters, monkeypatch):
    store = basinscope.open(clusters)
    basinscope.annotate(store, LABELS)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", raise_disk_full)
        basinscope.annotate(store, LABELS.assign(label="z", other="z"), overwrite=True)
    for prompts in store.prompts, basinscope.open(clusters).prompts:
        assert prompts["label"].tolist() == LABELS["label"].tolist() and "other" not in prompts


def test_concurrent_writers_keep_every_column(clusters):
    tables = [LABELS.rename(columns={"label": f"column{index}"}) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(basinscope.annotate, [basinscope.open(clusters) for _ in tables], tables))
    assert len(basinscope.open(clusters).prompts.filter(like="column").columns) == 6


def test_analysis_replaces_its_own_column_but_not_the_users(clusters):
    save_labels(clusters, "cluster", ["0", "1"], [5, 6])
    save_labels(clusters, "cluster", ["1", "2"], [7, 8], method="basins")
    assert read_column(clusters, "cluster")[:4] == ["-1", "7", "8", "-1"]

    basinscope.annotate(clusters, pd.DataFrame({"id": [1], "cluster": "mine"}), overwrite=True)
    for name in "cluster", "GROUP":
        with pytest.raises(InputError, match="already has your column"):
            save_labels(clusters, name, ["0"], [1])
    with pytest.raises(InputError, match="cannot be the name"):
        save_labels(clusters, "Text", ["0"], [1], overwrite=True)


def test_only_results_that_used_a_replaced_column_are_outdated(clusters):
    basinscope.annotate(clusters, LABELS.assign(other=LABELS["label"]))
    for column in "label", "other":
        basinscope.analyze_centroids(clusters, by=column)
        basinscope.analyze_direction(clusters, f"{column}=x", f"{column}=y", name=column)
    basinscope.annotate(clusters, pd.DataFrame({"id": [0], "label": "y"}), overwrite=True)

    rows = basinscope.results(clusters).rows.query("kind != 'column'")
    uses_label = rows["parameters"].astype(str).str.contains("'label")
    assert uses_label.sum() == 3 and ((rows["status"] == "outdated") == uses_label).all()
    assert sorted(basinscope.analyze_centroids(clusters, by="label").rows["size"]) == [44, 46]
    with pytest.raises(InputError, match="is outdated"):
        basinscope.open(clusters).direction("label")


def test_replacing_group_invalidates_results_that_read_it_implicitly(clusters):
    assert basinscope.analyze_centroids(clusters).rows["groups"].map(len).tolist() == [1, 1, 1]
    basinscope.annotate(clusters, LABELS.rename(columns={"label": "group"}), overwrite=True)
    assert basinscope.analyze_centroids(clusters).rows["groups"].tolist() == [{"x": 15, "y": 15}] * 3


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_columns_of_a_read_only_store_are_packed(clusters, tmp_path, suffix):
    first, second = tmp_path / f"first{suffix}", tmp_path / f"second{suffix}"
    basinscope.annotate(clusters, LABELS)
    basinscope.analyze_direction(clusters, "label=x", "label=y", name="xy")
    basinscope.pack(clusters, first)
    content = first.read_bytes()

    assert "read-only" in basinscope.annotate(first, LABELS.rename(columns={"label": "mine"})).summary["notes"][0]
    with pytest.raises(InputError, match="read-only"):
        basinscope.results(first, delete="label")
    assert first.read_bytes() == content
    basinscope.pack(first, second)
    assert read_column(second, "label") == read_column(second, "mine") == LABELS["label"].tolist()
    np.testing.assert_array_equal(basinscope.open(second).direction("xy"), basinscope.open(clusters).direction("xy"))
    basinscope.results(first, delete="mine")
    assert list(basinscope.open(first).prompts) == ["id", "text", "group", "label"]


def test_users_columns_survive_a_change_by_the_owner_of_a_read_only_directory(clusters, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda *_: False)
        basinscope.annotate(clusters, LABELS.rename(columns={"label": "mine"}))
    with monkeypatch.context() as patch:
        patch.setenv("BASINSCOPE_CACHE", str(tmp_path / "owner"))
        basinscope.annotate(clusters, LABELS)
        assert "mine" not in basinscope.open(clusters).prompts
    assert read_column(clusters, "mine") == read_column(clusters, "label")


def test_pack_omits_the_values_of_unselected_prompts(clusters, tmp_path):
    basinscope.annotate(clusters, LABELS.replace("y", "secret"))
    basinscope.pack(clusters, tmp_path / "part.zip", where="label=x")
    assert read_column(tmp_path / "part.zip", "label") == ["x"] * 45
    with zipfile.ZipFile(tmp_path / "part.zip") as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())


def test_columns_survive_resume_and_append(store, prompts, llama):
    basinscope.annotate(store, pd.DataFrame({"id": ["p0", "p11"], "group": "z", "label": "x"}), overwrite=True)
    basinscope.capture_prompts(prompts, llama, store, layer="1,2")
    added = pd.DataFrame({"id": ["new"], "text": "more", "label": "y"})
    basinscope.capture_prompts(added, llama, store, layer="1,2", append=True)
    assert read_column(store, "label") == ["x", *[""] * 10, "x", "y"]
    assert read_column(store, "group")[-3:] == ["c", "z", ""]


def test_other_prompts_with_the_same_ids_inherit_no_values(clusters):
    basinscope.annotate(clusters, LABELS)
    prompts = pd.DataFrame({"text": ["another prompt", "prompt 1"]})
    basinscope.import_vectors(np.eye(2), clusters, prompts=prompts, overwrite=True)
    assert read_column(clusters, "label") == ["", "y"]
    assert "89 value(s)" in basinscope.verify(clusters).summary["notes"][0]


def test_corrupt_annotations_are_reported_and_not_overwritten(clusters):
    basinscope.annotate(clusters, LABELS)
    path = clusters / "results" / "catalog.json"
    path.write_text(content := path.read_text().replace('"label"', '"other"', 1))
    assert "annotate" in basinscope.verify(clusters).summary["verdict"]
    for action in lambda: basinscope.open(clusters).prompts, lambda: basinscope.annotate(clusters, LABELS):
        with pytest.raises(DamagedStoreError, match="Restore that file"):
            action()
    assert path.read_text() == content


def test_column_with_corrupt_data_is_listed_and_can_be_deleted(clusters):
    basinscope.annotate(clusters, LABELS)
    (path,) = clusters.glob("results/catalog.*.data")
    basinscope.annotate(clusters, pd.DataFrame({"id": [0], "other": "z"}))
    path.write_bytes(path.read_bytes().replace(b'"x"', b'"y"', 1))
    assert basinscope.verify(clusters).rows["part"].tolist() == ["catalog/column:label"]
    with pytest.raises(DamagedStoreError, match="column 'label'"):
        basinscope.analyze_centroids(clusters, by="label")
    assert basinscope.results(clusters).rows["status"].tolist() == ["corrupt", "current"]
    basinscope.results(clusters, delete="label")
    assert read_column(clusters, "other")[0] == "z" and basinscope.verify(clusters).summary["ok"]
