"""False-positive rates and power of the default p-values, on seeded datasets with and without structure.

Each cell is the count of p <= 0.05 over the count of tests. A split into basins or clusters counts as p = 0.
"""

import argparse
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import MODELS, get_data_path, show
from error_rate_models import simulate_comparison, simulate_direction_tests, simulate_rank_tests, simulate_return_test
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.metrics import adjusted_rand_score

import basinscope
from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.projection import compute_main_components
from basinscope.analysis.voids import run_void_tests

LabeledPoints = tuple[np.ndarray, np.ndarray | None]
Sampler = Callable[[np.random.Generator], LabeledPoints]
PValues = dict[str, float | list[float] | None]

ARI, HORSESHOE = "mean ARI", "horseshoe, 2-d"
_ROW_COUNT_RANGE = 40, 200
_ACTIVATION_MODELS = {
    "GPT-2": (MODELS["GPT-2"], (1, 7, 11)),
    "Pythia-160M": ("EleutherAI/pythia-160m", (1, 7, 11)),
    "SmolLM2": (MODELS["SmolLM2"], (5, 19, 29)),
}
"""Three layers of each model: the default for clusters, the default for basins, and the last."""
_ACTIVATION_TOKENS = ("mean", "last", "last")


def sample_unimodal(scales: np.ndarray, rng: np.random.Generator, kind: str = "normal") -> LabeledPoints:
    shape = (int(rng.integers(*_ROW_COUNT_RANGE)), len(scales))
    samplers = {"normal": rng.standard_normal, "uniform": rng.random, "heavy": partial(rng.standard_t, 3)}
    samplers["log-normal"] = partial(rng.lognormal, 0, 1)
    return samplers[kind](shape) * scales, None


def sample_uniform_ball(width: int, rng: np.random.Generator) -> LabeledPoints:
    points = sample_unimodal(np.ones(width), rng)[0]
    return points / np.linalg.norm(points, axis=1, keepdims=True) * rng.random((len(points), 1)) ** (1 / width), None


def sample_uniform_triangle(rng: np.random.Generator) -> LabeledPoints:
    return rng.dirichlet(np.ones(3), rng.integers(*_ROW_COUNT_RANGE)), None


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


def sample_mixed_gaussian(scales: np.ndarray, width: int, rng: np.random.Generator) -> LabeledPoints:
    """A Gaussian of rank `len(scales)`, mapped into `width` columns by a random matrix."""
    return sample_unimodal(scales, rng)[0] @ rng.standard_normal((len(scales), width)), None


def sample_horseshoe(rng: np.random.Generator) -> LabeledPoints:
    """The alternative for detours: the two ends of an arc are close, and the path between them is long."""
    angles = np.linspace(0, 1.8 * np.pi, rng.integers(100, 400))
    points = np.c_[np.cos(angles), np.sin(angles)] + 0.02 * rng.standard_normal((len(angles), 2))
    return points, np.zeros(len(points), dtype=int)


@cache
def load_activations(directory: Path, model_name: str, layer: int, tokens: str) -> np.ndarray:
    """The states of 308 banking77 queries and 100 Wikipedia sentences. `directory` caches their stores."""
    if not (store := directory / f"{model_name}.zarr").exists():
        queries = pd.read_csv(get_data_path("banking77_test.csv"))
        sentences = get_data_path("wikipedia_sentences.txt").read_text().splitlines()
        texts = queries[queries["text"].str.len() < 70].groupby("category").head(4)["text"].tolist()
        texts += [sentence for sentence in sentences if 30 < len(sentence) < 70][:100]
        model, layers = _ACTIVATION_MODELS[model_name]
        basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, store, layer=layers, tokens=["last", "mean"])
    return basinscope.open(store).vectors(layer=layer, tokens=tokens)


def sample_activation_gaussian(load: Callable[[], np.ndarray], rng: np.random.Generator) -> LabeledPoints:
    """A Gaussian with the mean and the covariance of real activations."""
    vectors = load()
    weights = sample_unimodal(np.full(len(vectors), len(vectors) ** -0.5), rng)[0].astype(np.float32)
    return weights @ (vectors - vectors.mean(axis=0)) + vectors.mean(axis=0), None


def list_activation_shapes(directory: Path) -> dict[str, Sampler]:
    return {
        f"{name} covariance, layer {layer}, {tokens}": partial(
            sample_activation_gaussian, partial(load_activations, directory, name, layer, tokens)
        )
        for name, (_, layers) in _ACTIVATION_MODELS.items()
        for layer, tokens in zip(layers, _ACTIVATION_TOKENS, strict=True)
    }


SHAPES: dict[str, Sampler] = {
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
    HORSESHOE: sample_horseshoe,
    "uniform ball, 3-d": partial(sample_uniform_ball, 3),
    "uniform triangle, 2-d": sample_uniform_triangle,
    "log-normal, 4-d": partial(sample_unimodal, np.ones(4), kind="log-normal"),
    "multivariate t, 100-d": partial(sample_multivariate_t, 100),
    # No constant was tuned on these shapes, or on those of `list_activation_shapes`.
    "steep spectrum 1/i, 128-d": partial(sample_mixed_gaussian, 1 / np.arange(1, 41), 128),
    "steep spectrum 1/i^2, 128-d": partial(sample_mixed_gaussian, 1 / np.arange(1, 41) ** 2, 128),
    "low rank 2, 128-d": partial(sample_mixed_gaussian, np.ones(2), 128),
    "low rank 8, 128-d": partial(sample_mixed_gaussian, np.ones(8), 128),
}


def create_partitions(points: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Labels fitted to the data that is then tested, which is the worst case for the void test's level."""
    scores = compute_main_components(points - points.mean(axis=0), 1)[:, 0]
    return [
        KMeans(rng.integers(2, 6), n_init=3, random_state=0).fit_predict(points),
        AgglomerativeClustering(3).fit_predict(points),
        (scores > np.quantile(scores, rng.uniform(0.5, 0.88))).astype(int),
    ]


def measure_clusters(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    summary = basinscope.analyze_clusters(points, seed=int(rng.integers(2**31))).summary
    return {"split into clusters": float(summary["clusters"] < 2)}


def measure_layers(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    return {"layers p_null": basinscope.analyze_layers(points, seed=int(rng.integers(2**31))).rows["p_null"][0]}


def measure_basins(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    basins = basinscope.analyze_basins(points, draws=0)
    p_values: PValues = {"split into basins": float(basins.summary["basins"] < 2)}
    if labels is not None:
        ari = adjusted_rand_score(labels, basins.rows["basin"])
        return p_values | {"p_valley": basins.summary["p_valley"] or p_values["split into basins"], ARI: ari}
    # A random `eps` that splits the data, as for a user who tunes `--eps`.
    if candidates := [step["eps"] for step in basins.summary["eps_scan"] if step["basins"] > 1]:
        eps = float(rng.choice(candidates))
        p_values["p_valley"] = basinscope.analyze_basins(points, eps=eps, draws=0).summary["p_valley"]
    return p_values


def measure_basin_options(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    options = {"split by HDBSCAN": {"method": "hdbscan"}, "split in PCA": {"space": "pca"}}
    return {
        test: float(basinscope.analyze_basins(points, draws=0, **keywords).summary["basins"] < 2)
        for test, keywords in options.items()
    }


def measure_voids(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    distances, labelings = PairwiseDistances(points), create_partitions(points, rng) if labels is None else [labels]
    tests = [run_void_tests(distances, each, each.max() + 1, rng)["p_value"] for each in labelings]
    return {"voids p_value": pd.concat(tests).tolist()}


def measure_detours(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    """Ten arbitrary pairs, or with `labels` the two ends of the horseshoe."""
    pairs = np.arange(20).reshape(-1, 2).tolist() if labels is None else [(0, len(points) - 1)]
    rows = basinscope.analyze_detours(points, pairs, keep_outliers=True, seed=int(rng.integers(2**31))).rows
    return {test: rows[test].tolist() for test in ("p_gaussian", "p_similar")}


def measure_directions(points: np.ndarray, labels: np.ndarray | None, rng: np.random.Generator) -> PValues:
    return simulate_direction_tests(points, labels, rng) | {"p_return": simulate_return_test(points, labels, rng)}


TESTS: dict[str, Callable[[np.ndarray, np.ndarray | None, np.random.Generator], PValues]] = {
    "clusters": measure_clusters,
    "layers": measure_layers,
    "basins": measure_basins,
    "basin-options": measure_basin_options,
    "voids": measure_voids,
    "detours": measure_detours,
    "directions": measure_directions,
    "compare": lambda points, labels, rng: simulate_comparison(points, labels is not None, rng),
    "ranks": simulate_rank_tests,
}


def is_applicable(shape: str, test: str) -> bool:
    if shape == HORSESHOE:
        return test == "detours"
    if "codes" in shape:
        return test in ("clusters", "basins", "basin-options", "voids")
    return test != "detours" or "apart" not in shape


def measure_shape(shape: str, sample: Sampler, test: str, draws: int, seed: int) -> dict[str, str]:
    """Each cell has its own seed, so it does not depend on which others run."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{shape} {test}".encode())])
    records = pd.DataFrame(TESTS[test](*sample(rng), rng) for _ in range(draws))
    columns = {name: values.explode().dropna().astype(float) for name, values in records.items()}
    return {
        name: f"{values.mean():.3f}" if name == ARI else f"{(values <= 0.05).sum()}/{len(values)}"
        for name, values in columns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200, help="datasets of each shape, for each test")
    parser.add_argument("--shapes", default="", help="a regular expression that selects shapes by name")
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS))
    parser.add_argument("--stores", type=Path, help="a directory that keeps the captured activations between runs")
    parser.add_argument("--seed", type=int, default=2028)
    parser.add_argument("--jobs", type=int, default=1, help="processes. Set OMP_NUM_THREADS=1 for more than one")
    options, rows = parser.parse_args(), defaultdict(dict)
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(options.jobs) as pool:
        futures = {}
        for shape, sample in (SHAPES | list_activation_shapes(options.stores or Path(directory))).items():
            if re.search(options.shapes, shape):
                sample(np.random.default_rng())  # captures the activations once, before the workers read them
                for test in filter(partial(is_applicable, shape), options.tests):
                    futures[pool.submit(measure_shape, shape, sample, test, options.draws, options.seed)] = shape
                    rows[shape]["dataset"] = shape
        for future in as_completed(futures):
            rows[futures[future]] |= future.result()
            print(futures[future], future.result(), flush=True)
    show(pd.DataFrame(rows.values()).fillna("").to_dict("records"))


if __name__ == "__main__":
    main()
