import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.core.errors import InputError
from tests.support.tiny_saes import save_sae


@pytest.fixture
def analyzed(clusters):
    basinscope.annotate(clusters, pd.DataFrame({"id": [0], "ab": "x"}))
    for layer in 0, 1:
        basinscope.analyze_direction(clusters, "group=a", "group=b", name="ab", layer=layer)
    return clusters


def list_methods(store):
    return basinscope.results(store).rows["method"].tolist()


def test_entries_are_listed_and_deleted(cli, analyzed):
    rows = cli("results", analyzed, "--json").json["rows"]
    assert [row["method"] for row in rows] == ["annotate", "direction", "scores", "scores"]
    assert {row["status"] for row in rows} == {"current"}

    assert cli("results", analyzed, "--delete", rows[2]["name"], "--json").json["rows"] == [*rows[:2], rows[3]]
    assert cli("results", analyzed, "--delete", "scores", "--delete", "direction:ab", "--json").json["rows"] == rows[:1]
    assert basinscope.info(analyzed).summary["directions"] == []
    assert basinscope.results(analyzed, delete="ab").rows.empty and basinscope.verify(analyzed).summary["ok"]


@pytest.mark.parametrize(("name", "message"), [("ab", "ambiguous"), ("../zarr.json", "no result"), ("", "no result")])
def test_invalid_name_deletes_nothing(cli, analyzed, name, message):
    assert message in cli("results", analyzed, "--delete", "scores", "--delete", name).get_error_line()
    assert len(list_methods(analyzed)) == 4


def test_corrupt_result_is_listed_and_deleted_but_a_users_file_is_not(analyzed):
    next(analyzed.glob("results/scores-*.result")).write_text("{")
    (user_file := analyzed / "results" / "scores-mine.json").write_text("{}")
    assert basinscope.results(analyzed).rows["status"].tolist().count("corrupt") == 1
    basinscope.results(analyzed, delete="scores")
    assert user_file.exists() and basinscope.verify(analyzed).summary["ok"]


@pytest.mark.parametrize("suffix", [".zip", ".h5"])
def test_read_only_store_deletes_only_the_users_entries(analyzed, tmp_path, suffix):
    basinscope.pack(analyzed, packed := tmp_path / f"packed{suffix}")
    basinscope.analyze_direction(packed, "group=a", "group=c", name="mine")
    basinscope.analyze_centroids(packed, by="group")
    basinscope.results(packed, delete=["mine", "centroids"])
    assert basinscope.info(packed).summary["directions"] == ["ab"] and "centroids" not in list_methods(packed)
    with pytest.raises(InputError, match="read-only"):
        basinscope.results(packed, delete="direction:ab")


def test_entries_of_replaced_sae_codes_are_outdated(tmp_path):
    table = pd.DataFrame({"text": [f"prompt {n}" for n in range(40)], "group": ["a", "b"] * 20})
    vectors = np.random.default_rng(0).standard_normal((40, 32))
    basinscope.import_vectors(vectors, store := tmp_path / "run.zarr", prompts=table, layer=1)
    save_sae(sae := tmp_path / "sae", "standard")
    basinscope.sae_encode(store, sae)

    def analyze_codes():
        basinscope.analyze_clusters(store, space="codes", draws=0)
        basinscope.analyze_basins(store, space="codes", draws=0)
        basinscope.analyze_probe(store, "group", space="codes", predictions="predicted")
        assert basinscope.analyze_probe(store, "group", sae=sae).parameters["sae"] == "sae"
        return basinscope.results(store).rows

    assert set((rows := analyze_codes())["status"]) == {"current"}
    basinscope.pack(store, tmp_path / "before.zip")
    assert basinscope.results(tmp_path / "before.zip").rows["status"].tolist() == ["current"] * len(rows)
    raw_key = basinscope.analyze_centroids(store, by="group").cache_key
    save_sae(sae, "standard", seed=1)
    basinscope.sae_encode(store, sae, overwrite=True)
    current = basinscope.results(store).rows.query("status == 'current' and method != 'outliers'")
    assert [raw_key.startswith(name) for name in current["name"]] == [True]
    assert (analyze_codes()["status"] == "current").sum() == len(rows) + 1
