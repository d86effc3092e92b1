"""The analyses compared with scikit-learn and networkx, on seeded clusters of width 768, without null tests."""

import tempfile
from collections.abc import Iterator

import networkx as nx
import numpy as np
import pandas as pd
from common import Row, run_command, time_alternately, time_command_best_of_three
from sklearn.cluster import DBSCAN, KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import silhouette_score
from sklearn.neighbors import kneighbors_graph

import basinscope
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.layer_scan import compute_shuffle_p_value


def compare_methods(count: int, directory: str, names: tuple[str, ...]) -> Iterator[Row]:
    points, groups = make_blobs(count, 768, centers=6, cluster_std=np.linspace(4, 7, 6), random_state=count)
    points = points.astype(np.float32)
    pair = np.flatnonzero(groups == 0)[:2].tolist()
    eps = basinscope.analyze_basins(points, draws=0).summary["eps"]

    def run_reference_layers() -> float:
        return max(silhouette_score(points, KMeans(k, n_init=10).fit_predict(points)) for k in range(2, 11))

    def run_reference_centroids() -> float:
        labels = DBSCAN(eps).fit_predict(points)
        pd.DataFrame(points).groupby(labels).mean()
        return silhouette_score(points[labels >= 0], labels[labels >= 0])

    def run_reference_detour() -> float:
        graph = nx.from_scipy_sparse_array(kneighbors_graph(points, 8, mode="distance"))
        return nx.shortest_path_length(graph, *pair, weight="weight")

    methods = {
        "layers": (
            lambda: basinscope.analyze_layers(points, shuffles=0, draws=0).rows["silhouette"][0],
            run_reference_layers,
            ["--shuffles", 0, "--draws", 0],
        ),
        "basins": (
            lambda: basinscope.analyze_basins(points, eps=eps, draws=0).rows["basin"],
            lambda: DBSCAN(eps).fit_predict(points),
            ["--draws", 0],
        ),
        "centroids": (
            lambda: basinscope.analyze_centroids(points, eps=eps).summary["silhouette"],
            run_reference_centroids,
            ["--eps", eps],
        ),
        "detours": (
            lambda: basinscope.analyze_detours(points, [pair], draws=0).rows["geodesic"][0],
            run_reference_detour,
            ["--pair", *pair, "--draws", 0],
        ),
    }
    basinscope.import_vectors(points, store := f"{directory}/{count}.zarr")
    for name in names:
        (ours, peer, options), outputs = methods[name], []
        runs = {
            side: lambda run=run, outputs=outputs: outputs.append(run())
            for side, run in [("ours", ours), ("peer", peer)]
        }
        seconds = time_alternately(runs, repeats=1 if name == "layers" else 2)
        assert np.allclose(*outputs[:2], rtol=1e-4), name
        title = f"{'Silhouettes of k-means' if name == 'layers' else name.title()}, {count:,} × 768"
        reference_name = "scikit-learn" + (" and networkx" if name == "detours" else "")
        yield Row(
            title, seconds["ours"], reference_name, seconds["peer"], run_command("analyze", name, store, *options)
        )


def compare_shuffles() -> Row:
    """At the basin study's size, with the distances precomputed for both sides."""
    points, labels = make_blobs([26, 181], 5_376, cluster_std=200, random_state=0)
    distances, rng = PairwiseDistances(points), np.random.default_rng(0)
    matrix = distances.get_matrix()

    def run_sklearn() -> None:
        for _ in range(1_000):
            silhouette_score(matrix, rng.permutation(labels), metric="precomputed")

    seconds = time_alternately(
        {"ours": lambda: compute_shuffle_p_value(distances, labels, 1_000, rng), "peer": run_sklearn}, 3
    )
    return Row("1,000 label shuffles, 207 × 5,376", seconds["ours"], "scikit-learn, precomputed", seconds["peer"])


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield from compare_methods(1_000, directory, ("basins", "detours"))
        yield from compare_methods(10_000, directory, ("layers", "basins", "centroids", "detours"))
    yield compare_shuffles()
    yield Row("`--help`", command=time_command_best_of_three("--help"))
