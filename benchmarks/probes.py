"""`analyze probe` at every layer of GPT-2, beside scikit-learn's `LogisticRegressionCV` on the same folds."""

import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import MODELS, Row, get_data_path
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import basinscope

INTENT_COUNT, PROMPTS_PER_INTENT = 10, 150


def load_prompts() -> pd.DataFrame:
    """Ten intents of banking77, and whether the intent's name mentions a card."""
    table = pd.read_csv(get_data_path("banking77_train.csv")).rename(columns={"category": "intent"})
    sizes = table["intent"].value_counts()
    intents = sorted(sizes.index[sizes >= PROMPTS_PER_INTENT])[::2][:INTENT_COUNT]
    table = table[table["intent"].isin(intents)].groupby("intent").head(PROMPTS_PER_INTENT)
    return table.assign(about_cards=table["intent"].str.contains("card"))


def score_with_scikit_learn(store: basinscope.Store, column: str, folds: np.ndarray) -> list[float]:
    """Each layer's held-out accuracy. Unlike `analyze probe`, this runs no control."""
    labels, split = store.prompts[column].to_numpy(object), PredefinedSplit(folds)
    pipeline = make_pipeline(StandardScaler(), LogisticRegressionCV(class_weight="balanced"))
    # The peer is timed with its defaults, which stop at 100 iterations for the weakest penalties.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return [
            balanced_accuracy_score(labels, cross_val_predict(pipeline, store.vectors(layer), labels, cv=split))
            for layer in store.layers
        ]


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "banking.zarr"
        basinscope.capture_prompts(load_prompts(), MODELS["GPT-2"], path, tokens="last")
        store = basinscope.open(path)
        for column in "about_cards", "intent":
            start = time.process_time()
            result = basinscope.analyze_probe(store, column)
            seconds, start = time.process_time() - start, time.process_time()
            expected = np.array(score_with_scikit_learn(store, column, result.arrays["folds"]))
            peer_seconds, actual = time.process_time() - start, result.rows["accuracy"].to_numpy()
            yield Row(
                f"Probe {len(store):,} prompts at {len(store.layers)} layers, {len(result.summary['classes'])} classes",
                seconds,
                "`LogisticRegressionCV`",
                peer_seconds,
                remark=f"CPU time. Mean accuracy {actual.mean():.3f}, beside {expected.mean():.3f}; by layer "
                f"{(actual - expected).min():+.3f} to {(actual - expected).max():+.3f}",
            )
