"""`analyze score` beside reading its vectors, and a regression probe beside `RidgeCV`. Times are CPU seconds.

BASINSCOPE_SCORED_ROWS sets the number of scored rows.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from common import MODELS, Row, run_command
from large import create_store
from probes import load_prompts
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import basinscope

_BLOCK_ROWS = 20_480


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def read_vectors(path: str) -> None:
    store = basinscope.open(path)
    for start in range(0, len(store), _BLOCK_ROWS):
        store.vectors(rows=np.arange(start, min(start + _BLOCK_ROWS, len(store))))


def measure_scoring(row_count: int) -> Row:
    """The probe predicts a column that the scored store lacks, as a monitor's does."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as training_directory:
        training, path = create_store(2_000, training_directory), create_store(row_count, directory)
        prompts = basinscope.open(training).prompts
        basinscope.annotate(training, prompts[["id"]].assign(is_first=prompts["group"] == "0"))
        basinscope.analyze_probe(training, "is_first", name="monitor")
        basinscope.direction_export(training, "monitor", file := Path(directory, "monitor.safetensors"))
        seconds = []
        for _ in range(2):
            peer_seconds = time_call(lambda: read_vectors(path))[1]
            seconds.append((time_call(lambda: basinscope.analyze_score(path, file))[1], peer_seconds))
            basinscope.results(path, delete="score")
        command = run_command("analyze", "score", path, "--using", file)
    ours, peer = np.min(seconds, axis=0)
    return Row(f"`analyze score`, {row_count:,} × 768", ours, "reading those vectors", peer, command, "CPU time")


def measure_regression() -> Row:
    """It predicts each prompt's number of characters. Unlike `analyze probe`, the peer runs no control."""
    with tempfile.TemporaryDirectory() as directory:
        prompts, path = load_prompts(), Path(directory) / "banking.zarr"
        values = prompts["text"].str.len().to_numpy()
        basinscope.capture_prompts(prompts.assign(characters=values), MODELS["GPT-2"], path, tokens="last")
        store, pipeline = basinscope.open(path), make_pipeline(StandardScaler(), RidgeCV(np.geomspace(0.1, 1e5, 7)))
        result, seconds = time_call(lambda: basinscope.analyze_probe(store, "characters", task="regression"))
        split = PredefinedSplit(result.arrays["folds"])
        predictions, peer_seconds = time_call(
            lambda: [cross_val_predict(pipeline, store.vectors(layer), values, cv=split) for layer in store.layers]
        )
    actual, expected = result.rows["r2"], np.array([r2_score(values, predicted) for predicted in predictions])
    remark = (
        f"CPU time. Mean R² {actual.mean():.3f}, beside {expected.mean():.3f}; by layer "
        f"{(actual - expected).min():+.3f} to {(actual - expected).max():+.3f}"
    )
    return Row(
        f"Regression, {len(values):,} prompts at {len(actual)} layers",
        seconds,
        "`RidgeCV`",
        peer_seconds,
        remark=remark,
    )


def generate_rows() -> Iterator[Row]:
    yield measure_scoring(int(os.environ.get("BASINSCOPE_SCORED_ROWS", "1000000")))
    yield measure_regression()
