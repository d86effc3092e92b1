"""False-positive rates and power of the default p-values, on seeded datasets with and without structure.

Each cell is the count of p <= 0.05 over the count of tests. `p_shuffle` is the published statistic and has no valid
level.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from common import show
from error_rate_models import simulate_comparison, simulate_direction_tests, simulate_rank_tests, simulate_return_test
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.metrics import adjusted_rand_score

import basinscope
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.projection import compute_main_components
from basinscope.analysis.voids import run_void_tests

LabeledPoints = tuple[np.ndarray, np.ndarray | None]
ARI, HORSESHOE = "mean ARI", "horseshoe, 2-d"
_SIMULATIONS_PER_DATASET = 10


def sample_unimodal(scales: np.ndarray, rng: np.random.Generator, kind: str = "normal") -> LabeledPoints:
    shape = (int(rng.integers(40, 400)), len(scales))
    samplers = {"normal": rng.standard_normal, "uniform": rng.random, "heavy": partial(rng.standard_t, 3)}
    samplers["log-normal"] = partial(rng.lognormal, 0, 1)
    return samplers[kind](shape) * scales, None


def sample_uniform_ball(width: int, rng: np.random.Generator) -> LabeledPoints:
    points = sample_unimodal(np.ones(width), rng)[0]
    return points / np.linalg.norm(points, axis=1, keepdims=True) * rng.random((len(points), 1)) ** (1 / width), None


def sample_uniform_triangle(rng: np.random.Generator) -> LabeledPoints:
    return rng.dirichlet(np.ones(3), rng.integers(40, 400)), None


def sample_multivariate_t(width: int, rng: np.random.Generator) -> LabeledPoints:
    """3 degrees of freedom, and a decaying spectrum."""
    points = sample_unimodal(1 / np.sqrt(np.arange(1, width + 1)), rng)[0]
    return points / np.sqrt(rng.chisquare(3, (len(points), 1)) / 3), None


def sample_clusters(sizes: list[int], width: int, separation: float, rng: np.random.Generator) -> LabeledPoints:
    """Unit Gaussians whose centers are pairwise `separation` apart."""
    labels = np.repeat(range(len(sizes)), sizes)
    centers = np.linalg.qr(rng.standard_normal((width, len(sizes))))[0].T * separation / np.sqrt(2)
    return centers[labels] + rng.standard_normal((len(labels), width)), labels


def sample_sparse_codes(top_k: bool, rng: np.random.Generator) -> LabeledPoints:
    """About 20 of 1,000 features are active, by rank or above a threshold."""
    activations = sample_unimodal(1 / np.sqrt(np.arange(1, 65)), rng)[0] @ rng.standard_normal((64, 1_000))
    return activations * (activations > np.quantile(activations, 0.98, axis=1 if top_k else None, keepdims=True)), None


CLOUDS: dict[str, Callable[[np.random.Generator], LabeledPoints]] = {
    "round Gaussian, 768-d": partial(sample_unimodal, np.ones(768)),
    "round Gaussian, 2-d": partial(sample_unimodal, np.ones(2)),
    "stretched Gaussian, 50-d": partial(sample_unimodal, np.r_[12, np.ones(49)]),
    "decaying spectrum, 300-d": partial(sample_unimodal, 1 / np.arange(1, 301)),
    "heavy tails, 5-d": partial(sample_unimodal, np.ones(5), kind="heavy"),
    "uniform bar, 10-d": partial(sample_unimodal, np.r_[40, np.ones(9)], kind="uniform"),
    "uniform square, 2-d": partial(sample_unimodal, np.ones(2), kind="uniform"),
    "2 x 80, 8 apart, 3-d": partial(sample_clusters, [80, 80], 3, 8),
    "5 x 40, 30 apart, 768-d": partial(sample_clusters, [40] * 5, 768, 30),
    "8 + 56, 20 apart, 100-d": partial(sample_clusters, [8, 56], 100, 20),
    "8 + 56, 12 apart, 20-d": partial(sample_clusters, [8, 56], 20, 12),
    "150 + 40 + 12, 12 apart, 16-d": partial(sample_clusters, [150, 40, 12], 16, 12),
    "TopK codes of a Gaussian": partial(sample_sparse_codes, True),
    "JumpReLU codes of a Gaussian": partial(sample_sparse_codes, False),
    # No constant was tuned on these shapes.
    "uniform ball, 3-d": partial(sample_uniform_ball, 3),
    "uniform triangle, 2-d": sample_uniform_triangle,
    "log-normal, 4-d": partial(sample_unimodal, np.ones(4), kind="log-normal"),
    "multivariate t, 100-d": partial(sample_multivariate_t, 100),
}


def create_partitions(points: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Labels fitted to the data that is then tested, which is the worst case for the void test's level."""
    scores = compute_main_components(points - points.mean(axis=0), 1)[:, 0]
    return [
        KMeans(rng.integers(2, 6), n_init=3, random_state=0).fit_predict(points),
        AgglomerativeClustering(3).fit_predict(points),
        (scores > np.quantile(scores, rng.uniform(0.5, 0.88))).astype(int),
    ]


def measure_tuned_basins(points: np.ndarray, scan: list[dict], rng: np.random.Generator) -> dict[str, list[float]]:
    """Tests the basins at a random `eps` that splits the data, as for a user who tunes `--eps`."""
    if not (candidates := [step["eps"] for step in scan if step["basins"] > 1]):
        return {}
    eps = float(rng.choice(candidates))
    return {
        "p_valley, tuned eps": [basinscope.analyze_basins(points, eps=eps, draws=0).summary["p_valley"]],
        "any void, tuned eps": [basinscope.analyze_voids(points, eps=eps).rows["p_adjusted"].min()],
    }


def measure_horseshoe(rng: np.random.Generator) -> dict[str, list[float]]:
    """The alternative for detours: the two ends of an arc are close, and the path between them is long."""
    angles = np.linspace(0, 1.8 * np.pi, rng.integers(100, 400))
    points = np.c_[np.cos(angles), np.sin(angles)] + 0.02 * rng.standard_normal((len(angles), 2))
    rows = basinscope.analyze_detours(points, [(0, len(points) - 1)]).rows
    return {name: rows[name].tolist() for name in ("p_gaussian", "p_similar")}


def measure_dataset(name: str, is_layers_only: bool, rng: np.random.Generator) -> dict[str, list[float]]:
    """Returns each test's p-values on one dataset. A split into basins is encoded as 0, and no split as 1."""
    if name == HORSESHOE:
        return {} if is_layers_only else measure_horseshoe(rng)
    (points, labels), is_sparse = CLOUDS[name](rng), "codes" in name
    p_values = {}
    if not is_sparse and (labels is None or not is_layers_only):
        row = basinscope.analyze_layers(points, shuffles=99).rows.iloc[0]
        p_values = {"p_shuffle": [row["p_shuffle"]], "p_null": [row["p_null"]]}
    if is_layers_only:
        return p_values
    basins = basinscope.analyze_basins(points, draws=0)
    summaries = {
        "split": basins.summary,
        "split by HDBSCAN": basinscope.analyze_basins(points, method="hdbscan", draws=0).summary,
        "split in PCA": basinscope.analyze_basins(points, space="pca", draws=0).summary,
    }
    p_values |= {test: [float(summary["basins"] < 2)] for test, summary in summaries.items()}
    if labels is None:
        p_values |= measure_tuned_basins(points, basins.summary["eps_scan"], rng)
    else:
        p_values["p_valley"] = [basins.summary["p_valley"] or float(basins.summary["basins"] < 2)]
        p_values[ARI] = [adjusted_rand_score(labels, basins.rows["basin"])]
    labelings = create_partitions(points, rng) if labels is None else [labels]
    tests = [run_void_tests(PairwiseDistances(points), y, y.max() + 1, rng)["p_value"] for y in labelings]
    p_values["voids p_value"] = pd.concat(tests).tolist()
    if is_sparse:
        return p_values
    if labels is None:
        pairs = np.arange(20).reshape(-1, 2).tolist()
        rows = basinscope.analyze_detours(points, pairs, keep_outliers=True).rows
        p_values |= {test: rows[test].tolist() for test in ("p_gaussian", "p_similar")}
    simulated = [
        simulate_direction_tests(points, labels, rng) | {"p_return": simulate_return_test(points, labels, rng)}
        for _ in range(_SIMULATIONS_PER_DATASET if labels is None else 1)
    ]
    simulated.append(simulate_comparison(points, labels is not None, rng))
    return p_values | pd.DataFrame(simulated).to_dict("list")


def measure_comparison(name: str, rng: np.random.Generator) -> dict[str, float]:
    if "codes" in name:
        return {}
    points, labels = CLOUDS[name](rng)
    return simulate_comparison(points, labels is not None, rng)


def measure_rank_tests(name: str, rng: np.random.Generator) -> dict[str, float | None]:
    return {} if "codes" in name else simulate_rank_tests(*CLOUDS[name](rng), rng)


def measure_clusters(name: str, rng: np.random.Generator) -> dict[str, float]:
    return {"split by clusters": float(basinscope.analyze_clusters(CLOUDS[name](rng)[0]).summary["clusters"] < 2)}


def summarize_test(test: str, values: pd.Series) -> str:
    return f"{values.mean():.3f}" if test == ARI else f"{(values <= 0.05).sum()}/{len(values)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clouds", type=int, default=100, help="datasets of each kind for the geometric tests")
    parser.add_argument("--null-clouds", type=int, default=0, help="further ones for p_null")
    parser.add_argument("--model-clouds", type=int, default=100, help="further ones for analyze compare")
    parser.add_argument("--rank-clouds", type=int, default=100, help="further ones for boundary, walls and alignment")
    parser.add_argument("--cluster-clouds", type=int, default=100, help="further ones for analyze clusters")
    parser.add_argument("--seed", type=int, default=2028)
    parser.add_argument("--only", default="", help="run the kinds whose name contains this text")
    options = parser.parse_args()
    rows = []
    for index, name in enumerate([*CLOUDS, HORSESHOE]):
        if options.only in name:
            rng = np.random.default_rng([options.seed, index])
            model_rng, cluster_rng, rank_rng = rng.spawn(3)
            repeats = range(options.clouds + options.null_clouds)
            records = [measure_dataset(name, repeat >= options.clouds, rng) for repeat in repeats]
            if name != HORSESHOE:
                records += [measure_comparison(name, model_rng) for _ in range(options.model_clouds)]
                records += [measure_rank_tests(name, rank_rng) for _ in range(options.rank_clouds)]
                records += [measure_clusters(name, cluster_rng) for _ in range(options.cluster_clouds)]
            p_values = {test: values.explode().dropna().astype(float) for test, values in pd.DataFrame(records).items()}
            rows.append({"dataset": name} | {test: summarize_test(test, values) for test, values in p_values.items()})
    show(pd.DataFrame(rows).fillna("").to_dict("records"))
    print(f"{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
