import json
import shlex

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from sklearn.metrics import silhouette_score

import basinscope
from basinscope.analysis.algorithms.spaces import fit_space_transform
from basinscope.core.errors import InputError
from basinscope.core.methods import get_method
from tests.support.stores import import_token_choices

LABELS = np.repeat(range(3), 40)


@pytest.fixture
def vectors():
    """The groups differ only in the mean vectors."""
    rng = np.random.default_rng(0)
    means = 2 * rng.standard_normal((3, 5, 12))[LABELS] + rng.standard_normal((120, 5, 12))
    return {"last": rng.standard_normal((120, 5, 12)), "mean": means}


@pytest.fixture
def path(tmp_path, vectors):
    table = pd.DataFrame({"text": [f"prompt{row}" for row in range(120)], "topic": np.array(list("abc"))[LABELS]})
    return import_token_choices(tmp_path / "run.zarr", vectors, table)


def get_vector_options(result):
    return [result.parameters[name] for name in ("layer", "tokens", "space")]


def test_geometry_by_clusters_is_measured_in_their_space(path, vectors):
    labels = basinscope.analyze_clusters(path, draws=0).rows["cluster"]
    result, means = basinscope.analyze_centroids(path, by="cluster"), vectors["mean"][:, 0].astype(np.float32)
    expected = silhouette_score(fit_space_transform("whitened", means)(means), labels)
    assert result.summary["silhouette"] == pytest.approx(expected, abs=1e-4)
    assert result.summary["notes"] == [
        "Used the vectors that column 'cluster' came from: --layer 0 --tokens mean --space whitened."
    ]
    for function in basinscope.analyze_voids, basinscope.analyze_detours:
        assert get_vector_options(function(path, by="Cluster")) == [0, "mean", "whitened"]
    assert get_vector_options(basinscope.analyze_project(path, by="cluster")) == [0, "mean", "pca"]
    scan = basinscope.analyze_layers(path, by="cluster", draws=0, k=3)
    assert get_vector_options(scan) == [list(range(5)), "mean", "whitened"]
    assert "--tokens mean" in scan.summary["notes"][0]
    assert get_vector_options(basinscope.analyze_centroids(path, by="topic")) == [2, "last", "raw"]


def test_options_override_the_origin_and_are_in_the_reproducing_command(path, cli):
    basinscope.analyze_clusters(path, draws=0)
    assert get_vector_options(basinscope.analyze_centroids(path, by="cluster", layer=3)) == [3, "mean", "whitened"]
    result = basinscope.analyze_centroids(path, by="cluster", layer=2, tokens="last", space="raw")
    command = shlex.split(get_method(result.method).format_command(result, str(path)))
    assert cli(*command[1:], "--json").json["parameters"] == result.parameters


def test_subclusters_inherit_their_rows_and_a_pack_without_the_vectors_says_so(path, tmp_path):
    basinscope.analyze_clusters(path, where="topic!=a", draws=0)
    assert basinscope.analyze_centroids(path, by="cluster").parameters["where"] == ["topic!=a"]
    basinscope.pack(path, tmp_path / "last.zip", tokens="last")
    result = basinscope.analyze_centroids(tmp_path / "last.zip", by="cluster")
    assert get_vector_options(result) == [2, "last", "raw"] and "lacks the vectors" in result.summary["notes"][0]


@pytest.mark.parametrize("is_exported", [False, True])
def test_probe_scores_the_vectors_that_it_was_fitted_on(path, vectors, tmp_path, is_exported):
    basinscope.analyze_probe(path, "topic", where="topic!=c", tokens="mean", layer=1, name="p")
    basinscope.direction_export(path, "p", tmp_path / "p.safetensors")
    direction, unit = tmp_path / "p.safetensors" if is_exported else "p", basinscope.open(path).direction("p", 1)
    expected = {tokens: (array[:, 1] @ unit).reshape(3, -1).mean(axis=1) for tokens, array in vectors.items()}
    result = basinscope.analyze_centroids(path, by="topic", direction=direction)
    np.testing.assert_allclose(result.rows["mean_score"], expected["mean"], atol=1e-4)
    assert "--layer 1 --tokens mean" in result.summary["notes"][0]
    result = basinscope.analyze_centroids(path, by="topic", direction=direction, tokens="last")
    np.testing.assert_allclose(result.rows["mean_score"], expected["last"], atol=1e-4)

    basins = basinscope.analyze_basins(path, layer=4, eps=1e3, name="basin", draws=0)
    result = basinscope.analyze_centroids(path, by="basin", direction=direction)
    assert get_vector_options(result) == get_vector_options(basins)
    assert result.rows["mean_score"].tolist() == pytest.approx([expected["mean"].mean()], abs=1e-4)


def test_exported_probe_keeps_its_origin_through_an_import(path, vectors, tmp_path):
    basinscope.analyze_probe(path, "topic", where="topic!=c", tokens="mean", layer=1, name="p")
    basinscope.direction_export(path, "p", file := tmp_path / "p.safetensors")
    with safe_open(file, "np") as content:
        settings = json.loads(content.metadata()["basinscope_fit"])
    assert (settings["layer"], settings["tokens"], settings["classes"]) == (1, "mean", ["a", "b"])
    basinscope.import_vectors(vectors["last"], other := tmp_path / "other.zarr")
    basinscope.direction_import(other, file, name="theirs")
    with pytest.raises(InputError, match="came from `tokens` mean"):
        basinscope.analyze_centroids(other, direction="theirs")
