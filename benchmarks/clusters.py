"""`analyze clusters`: agreement with labels, and CPU time beside scanpy."""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from common import MODELS, get_data_path, run_command, show
from large import create_store
from sklearn.metrics import adjusted_rand_score

import basinscope

_SCANPY_SCRIPT = """
import json, sys, time, anndata, numpy, scanpy
scanpy.settings.n_jobs = 1
for path in sys.argv[1:]:
    data, started = anndata.AnnData(numpy.load(path)), time.process_time()
    scanpy.pp.pca(data, 50)
    scanpy.pp.neighbors(data)
    scanpy.tl.leiden(data, flavor="igraph", n_iterations=2)
    print(json.dumps({"seconds": time.process_time() - started, "labels": data.obs["leiden"].tolist()}))
"""


def run_scanpy(python: str | None, arrays: list[np.ndarray]) -> list[dict]:
    """Run PCA, neighbors and Leiden on each array, in one process of the interpreter `python`."""
    if python is None:
        return []
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.npy") for index in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
        return list(map(json.loads, subprocess.check_output([python, "-c", _SCANPY_SCRIPT, *paths]).splitlines()))


def load_prompt_sets() -> dict[str, pd.DataFrame]:
    """No constant was tuned on the sets marked as held out, which share no prompt with the first two."""

    def read_intents(name: str, intents: slice) -> pd.DataFrame:
        table = pd.read_csv(get_data_path(name)).rename(columns={"category": "group"})
        return table[table["group"].isin(sorted(table["group"].unique())[intents])].groupby("group").head(40)

    def read_emotions(scenarios: slice) -> pd.DataFrame:
        names = "anger", "disgust", "fear", "happiness", "sadness", "surprise"
        texts = {name: json.loads(get_data_path(f"emotions/{name}.json").read_text())[scenarios] for name in names}
        return pd.DataFrame([(text, name) for name in names for text in texts[name]], columns=["text", "group"])

    questions = pd.read_json(get_data_path("mt_bench.jsonl"), lines=True)
    tuning_emotions, other_emotions = read_emotions(slice(120)), read_emotions(slice(120, None))
    return {
        "banking77, 26 intents": read_intents("banking77_test.csv", slice(0, None, 3)),
        "emotions, first 120": tuning_emotions,
        "five kinds": pd.read_csv(get_data_path("five_kinds.csv")),
        "held out: 26 other intents": read_intents("banking77_train.csv", slice(1, None, 3)),
        "held out: 9 other intents": read_intents("banking77_train.csv", slice(2, None, 9)),
        "held out: other emotions": other_emotions[~other_emotions["text"].isin(tuning_emotions["text"])],
        "held out: MT-Bench": pd.DataFrame({"text": questions["turns"].str[0], "group": questions["category"]}),
        "held out: demo": pd.read_csv(files("basinscope.studies") / "data" / "topics.csv"),
    }


def measure_agreement(options: argparse.Namespace) -> Iterator[dict]:
    rows, means, groups = [], [], []
    for model_name, layer in ("GPT-2", 1), ("SmolLM2", 5):  # the default layer of each
        model = basinscope.load_model(MODELS[model_name])
        for set_name, prompts in load_prompt_sets().items():
            with tempfile.TemporaryDirectory() as directory:
                basinscope.capture_prompts(prompts, model, store := f"{directory}/store", layer=layer, tokens="mean")
                summary = basinscope.analyze_clusters(store).summary
                means.append(basinscope.open(store).vectors())
            groups.append(prompts["group"])
            row = {"prompts": set_name, "model": model_name, "n": len(prompts), "groups": groups[-1].nunique()}
            keys = "clusters", "resolution", "p_null", "resampled_ari", "explained_by_form", "ari_with_groups"
            rows.append(row | {key: summary[key] for key in keys})
    for row, expected, run in zip(rows, groups, run_scanpy(options.scanpy_python, means), strict=False):
        row["scanpy's ARI"] = adjusted_rand_score(expected, run["labels"])
    yield from rows


def measure_speed(options: argparse.Namespace) -> Iterator[dict]:
    """40 clusters in a 256-dimensional subspace with a decaying spectrum, plus noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(40, size=20_000)
    latent = (0.7 * rng.standard_normal((40, 256))[labels] + rng.standard_normal((20_000, 256))) / np.sqrt(
        range(1, 257)
    )
    vectors = latent.astype(np.float32) @ rng.standard_normal((256, 5_376), np.float32)
    vectors += rng.standard_normal(vectors.shape, np.float32)
    started = time.process_time()
    actual = basinscope.analyze_clusters(vectors, draws=0).rows["cluster"]
    seconds = time.process_time() - started
    yield {"work": "analyze_clusters(draws=0)", "CPU s": seconds, "ARI": adjusted_rand_score(labels, actual)}
    for run in run_scanpy(options.scanpy_python, [vectors]):
        yield {"work": "scanpy", "CPU s": run["seconds"], "ARI": adjusted_rand_score(labels, run["labels"])}
    with tempfile.TemporaryDirectory() as directory:
        basinscope.import_vectors(vectors, store := f"{directory}/store", prompts=_create_table(labels))
        for draws in 0, 10:
            yield {"work": f"command, --draws {draws}", **_measure_command(store, "--draws", draws)}


def measure_million_points(_: argparse.Namespace) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as directory:
        yield {"work": "command, 1,000,000 × 768", **_measure_command(create_store(1_000_000, directory))}


def _create_table(labels: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"text": [f"Prompt {row} is about topic{label}." for row, label in enumerate(labels)]}).assign(
        group=labels
    )


def _measure_command(store: str, *arguments: object) -> dict[str, float]:
    """Includes start-up, reading the store and saving the column."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = run_command("analyze", "clusters", store, *arguments)["peak (GB)"]
    after, prompts = resource.getrusage(resource.RUSAGE_CHILDREN), basinscope.open(store).prompts
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"CPU s": seconds, "ARI": adjusted_rand_score(prompts["group"], prompts["cluster"]), "peak (GB)": peak}


def main() -> None:
    suites = {
        "agreement": measure_agreement,
        "speed": measure_speed,
        "million": measure_million_points,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--scanpy-python", help="an interpreter that has scanpy and igraph")
    options = parser.parse_args()
    show(list(suites[options.suite](options)))


if __name__ == "__main__":
    main()
