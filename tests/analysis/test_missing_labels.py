"""Every analysis leaves a prompt with no label out of its groups."""

import numpy as np
import pandas as pd
import pytest

import basinscope

LABELS = np.repeat(list("abc"), 30)
IS_BLANK = np.arange(90) % 3 == 0


def import_groups(path, groups):
    rng = np.random.default_rng(0)
    vectors = 12 * rng.standard_normal((3, 16)).repeat(30, axis=0) + rng.standard_normal((90, 16))
    table = pd.DataFrame({"text": [f"prompt {n}" for n in range(90)], "group": groups, "size": np.arange(90)})
    basinscope.import_vectors(vectors, path, prompts=table)
    return path


@pytest.fixture(params=["", " "])
def blanked(request, tmp_path):
    return import_groups(tmp_path / "blanked.zarr", np.where(IS_BLANK, request.param, LABELS))


def test_blank_captured_cell_is_not_a_group(blanked):
    basins = basinscope.analyze_basins(blanked, draws=0).summary
    assert basins["ari_with_groups"] == 1
    assert [basin["groups"] for basin in basins["each_basin"]] == [{"a": 20}, {"b": 20}, {"c": 20}]
    assert basinscope.analyze_clusters(blanked).summary["ari_with_groups"] == 1
    assert basinscope.analyze_centroids(blanked, by="group").rows["size"].tolist() == [20, 20, 20]
    assert basinscope.analyze_probe(blanked, "group").summary["classes"] == list("abc")
    assert basinscope.analyze_project(blanked, by="group").rows["group"].isna().tolist() == IS_BLANK.tolist()


def test_comparisons_define_the_sides_of_a_direction(blanked):
    basinscope.analyze_direction(blanked, "group=a", ["group!=a", "size<60"], name="ab")
    vectors = basinscope.open(blanked).vectors(0)
    expected = vectors[(LABELS == "a") & ~IS_BLANK].mean(axis=0) - vectors[(LABELS == "b") & ~IS_BLANK].mean(axis=0)
    actual = basinscope.open(blanked).direction("ab", 0)
    np.testing.assert_allclose(actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-5)


def test_current_basins_are_kept_apart_by_operator(blanked):
    basinscope.analyze_basins(blanked, where="size<60", eps=1000, draws=0)
    assert basinscope.analyze_centroids(blanked, where="size<60").summary["basins"] == 1
    assert basinscope.analyze_centroids(blanked, where="size<=60").summary["basins"] > 1


def test_minus_one_stays_unlabeled_after_a_correction(clusters, tmp_path):
    basinscope.analyze_basins(clusters, where="group!=b", name="basin", draws=0)
    basinscope.annotate(clusters, pd.DataFrame({"id": [30], "basin": "0"}), overwrite=True)
    basinscope.pack(clusters, tmp_path / "packed.zip")
    for store in clusters, tmp_path / "packed.zip":
        assert basinscope.analyze_probe(store, "basin", where="group!=").summary["classes"] == ["0", "1"]
        assert len(basinscope.analyze_project(store, where="basin<1").rows) == 31


def test_changing_a_compared_column_outdates_the_result(clusters):
    for scores, expected in (np.arange(90), [30]), (np.arange(90) - 30, [30, 30]):
        basinscope.annotate(clusters, pd.DataFrame({"id": range(90), "score": scores}), overwrite=True)
        assert basinscope.analyze_centroids(clusters, by="group", where="score<30").rows["size"].tolist() == expected


def test_grouping_by_a_blank_column_is_an_error(tmp_path):
    store = import_groups(tmp_path / "blank.zarr", "")
    assert "ari_with_groups" not in basinscope.analyze_basins(store, draws=0).summary
    with pytest.raises(basinscope.InputError, match="No selected prompt has a label in column 'group'"):
        basinscope.analyze_centroids(store, by="group")
