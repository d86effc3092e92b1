import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import StandardScaler, normalize

import basinscope
from basinscope.store import lazy


@pytest.mark.parametrize(
    ("space", "transform", "max_points"),
    [
        ("raw", np.asarray, 20_000),
        ("raw", np.asarray, 100),
        ("cosine", normalize, 100),
        ("standardized", StandardScaler().fit_transform, 20_000),
    ],
)
def test_neighbors_equal_a_brute_force_search(tmp_path, space, transform, max_points):
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(600, 8)) * np.arange(1, 9) + 5).astype(np.float32)
    basinscope.import_vectors(vectors, tmp_path / "run.zarr")
    queries = [417, 3, 299]
    rows = basinscope.analyze_nearest(tmp_path / "run.zarr", queries, k=4, space=space, max_points=max_points).rows
    points = transform(vectors.astype(np.float64))
    distances = cdist(points[queries], points)
    assert rows["id"].astype(int).tolist() == np.repeat(queries, 4).tolist()
    assert rows["neighbor"].astype(int).tolist() == distances.argsort()[:, 1:5].ravel().tolist()
    np.testing.assert_allclose(rows["distance"], np.sort(distances)[:, 1:5].ravel(), rtol=1e-4)


def test_large_store_is_read_once_plus_the_blocks_of_the_queries(tmp_path, monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(1024, 4)).astype(np.float32)
    basinscope.import_vectors(vectors, tmp_path / "run.zarr")
    basinscope.analyze_nearest(tmp_path / "run.zarr", 0, max_points=100)  # caches the outliers
    read_vectors, first_rows = lazy.read_vectors, []

    def record_read(address, key, rows):
        first_rows.append(rows[0])
        return read_vectors(address, key, rows)

    monkeypatch.setattr(lazy, "_BLOCK_VALUES", 256 * 4)
    monkeypatch.setattr(lazy, "read_vectors", record_read)
    rows = basinscope.analyze_nearest(tmp_path / "run.zarr", [800, 300], k=1, max_points=100).rows
    assert sorted(first_rows) == [0, 256, 256, 512, 768, 768]
    assert rows["neighbor"].astype(int).tolist() == cdist(vectors[[800, 300]], vectors).argsort()[:, 1].tolist()


def test_duplicate_vector_is_a_neighbor_and_the_query_is_not():
    rows = basinscope.analyze_nearest(np.array([[1.0, 2], [1, 2], [4, 6]]), 1).rows
    assert rows[["neighbor", "distance"]].to_numpy().tolist() == [["0", 0], ["2", 5]]


def test_where_restricts_only_the_neighbors(cli, clusters, tmp_path):
    output = cli(
        "analyze", "nearest", clusters, "--id", 0, "--where", "group=b", "--plot", tmp_path / "a.png", "--json"
    )
    rows = pd.DataFrame(output.json["rows"])
    assert rows["label"].tolist() == ["b"] * 10 and (rows["text"] == "prompt " + rows["neighbor"]).all()
    assert (tmp_path / "a.png").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [("--id x", "no prompt with id 'x'"), ("--id 0 --k 0", "at least 1"), ("--id 0 --where id=0", "no neighbors")],
)
def test_invalid_input_is_rejected(cli, clusters, options, message):
    assert message in cli("analyze", "nearest", clusters, *options.split()).get_error_line()
