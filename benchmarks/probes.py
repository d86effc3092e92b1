"""`analyze probe` at every layer of GPT-2, beside `LogisticRegressionCV` and `RidgeCV` on the same folds."""

import tempfile
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from common import MODELS, Row, get_data_path, time_call
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import basinscope

INTENT_COUNT, PROMPTS_PER_INTENT = 10, 100
_CLASSIFIER_PEER_LAYERS = [6]


def load_prompts() -> pd.DataFrame:
    """Ten intents of banking77, with whether the intent's name mentions a card, and the number of characters."""
    table = pd.read_csv(get_data_path("banking77_train.csv")).rename(columns={"category": "intent"})
    sizes = table["intent"].value_counts()
    intents = sorted(sizes.index[sizes >= PROMPTS_PER_INTENT])[::2][:INTENT_COUNT]
    table = table[table["intent"].isin(intents)].groupby("intent").head(PROMPTS_PER_INTENT)
    return table.assign(about_cards=table["intent"].str.contains("card"), characters=table["text"].str.len())


def compare_classifier(store: basinscope.Store, column: str) -> Row:
    """Unlike `analyze probe`, the peer runs no control. Its time is extrapolated from `_CLASSIFIER_PEER_LAYERS`."""
    result, seconds = time_call(lambda: basinscope.analyze_probe(store, column))
    labels, split = store.prompts[column].to_numpy(object), PredefinedSplit(result.arrays["folds"])
    pipeline = make_pipeline(StandardScaler(), LogisticRegressionCV(class_weight="balanced"))
    # The peer is timed with its defaults, which stop at 100 iterations for the weakest penalties.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        predictions, peer_seconds = time_call(
            lambda: [cross_val_predict(pipeline, store.vectors(n), labels, cv=split) for n in _CLASSIFIER_PEER_LAYERS]
        )
    expected = np.mean([balanced_accuracy_score(labels, predicted) for predicted in predictions])
    actual = result.rows["accuracy"][result.rows["layer"].isin(_CLASSIFIER_PEER_LAYERS)].mean()
    title = f"Probe, {len(store):,} prompts, {len(store.layers)} layers, {len(result.summary['classes'])} classes"
    peer_seconds *= len(store.layers) / len(predictions)
    return Row(
        title, seconds, "`LogisticRegressionCV`", peer_seconds, remark=f"accuracy {actual:.3f}, peer {expected:.3f}"
    )


def compare_regression(store: basinscope.Store, column: str) -> Row:
    result, seconds = time_call(lambda: basinscope.analyze_probe(store, column, task="regression"))
    values, split = store.prompts[column].to_numpy(float), PredefinedSplit(result.arrays["folds"])
    pipeline = make_pipeline(StandardScaler(), RidgeCV(np.geomspace(0.1, 1e5, 7)))
    predictions, peer_seconds = time_call(
        lambda: [cross_val_predict(pipeline, store.vectors(layer), values, cv=split) for layer in store.layers]
    )
    differences = result.rows["r2"] - [r2_score(values, predicted) for predicted in predictions]
    remark = f"R² differs by {differences.min():+.3f} to {differences.max():+.3f}"
    title = f"Regression, {len(store):,} prompts, {len(store.layers)} layers"
    return Row(title, seconds, "`RidgeCV`", peer_seconds, remark=remark)


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        basinscope.capture_prompts(load_prompts(), MODELS["GPT-2"], directory, tokens="last")
        store = basinscope.open(directory)
        yield compare_regression(store, "characters")
        yield from (compare_classifier(store, column) for column in ("about_cards", "intent"))
