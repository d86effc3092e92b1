import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import confusion_matrix, mean_absolute_error, r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import basinscope
from basinscope.analysis.probes.regression import RegressionTask
from tests.analysis.test_probe import cross_validate_reference, import_store, sample_classes


@pytest.mark.parametrize(("row_count", "width", "noise"), [(200, 12, 1), (200, 12, 0.01), (80, 150, 1)])
def test_regression_equals_scikit_learn_on_the_same_folds(tmp_path, row_count, width, noise):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, 5))
    vectors = factors @ rng.standard_normal((5, width)) + noise * rng.standard_normal((row_count, width))
    vectors = ((vectors + 20) * np.geomspace(0.01, 100, width)).astype(np.float32)
    years = 1900 + 50 * factors[:, 0] + 10 * noise * rng.standard_normal(row_count)
    store = import_store(tmp_path, vectors, year=years)
    result = basinscope.analyze_probe(store, "year", task="regression", name="p", predictions="predicted")
    folds, is_training = result.arrays["folds"], np.ones(row_count, bool)
    task = RegressionTask([], None, years[None], None, folds, is_training, None, [], [])
    expected, points = np.empty(row_count), vectors.astype(float)
    for fold, penalty in task.cross_validate(vectors).penalties.items():
        pipeline = make_pipeline(StandardScaler(), Ridge(penalty * (folds != fold).sum()))
        predictions = pipeline.fit(points[folds != fold], years[folds != fold]).predict(points)
        expected[folds == fold] = predictions[folds == fold]
    np.testing.assert_allclose(store.prompts["predicted"].astype(float), expected, atol=0.01)
    scored = basinscope.analyze_score(store, "p")
    np.testing.assert_allclose(scored.rows["score"], predictions, atol=0.02)
    assert scored.summary["r2"] == pytest.approx(r2_score(years, predictions), abs=1e-4)

    (row,) = result.rows.to_dict("records")
    assert "accuracy" not in row and -0.2 < row["shuffled"] < 0.05 and row["text_baseline"] < 0.05
    assert (row["r2"], row["mae"]) == pytest.approx(
        (r2_score(years, expected), mean_absolute_error(years, expected)), abs=1e-3
    )
    peer = make_pipeline(StandardScaler(), RidgeCV(np.geomspace(1e-3, 1e4, 15)))
    assert row["r2"] > r2_score(years, cross_val_predict(peer, points, years, cv=PredefinedSplit(folds))) - 0.01
    assert result.summary["largest_errors"][0]["id"] == str(np.abs(expected - years).argmax())
    for figure in result.plot(), scored.plot():
        np.testing.assert_allclose(figure.subfigs[0].axes[-1].collections[0].get_offsets()[:, 0], years)


def test_regression_has_controls_transfer_and_missing_values(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 4, 90)
    cells = np.where(np.arange(90) < 6, "NA", values.astype(str))
    table = pd.DataFrame({"text": [f"n{value} p{row}" for row, value in enumerate(values)], "value": cells})
    basinscope.import_vectors(
        rng.standard_normal((90, 2, 6)), tmp_path / "s", prompts=table.assign(part=["a", "b"] * 45)
    )
    result = basinscope.analyze_probe(tmp_path / "s", "value", task="regression", test_by="part")
    assert (result.rows["text_baseline"] > 0.5).all() and (result.rows["r2"] < 0.1).all()
    assert "Left out 6" in result.summary["notes"][0] and "does not clearly beat chance" in result.summary["notes"][-1]
    assert len(result.plot().subfigs[0].axes) == 4


def test_predictions_are_held_out_and_find_planted_errors(tmp_path):
    vectors, labels = sample_classes(150, 20, 3, separation=1.5)
    planted = [3, 50, 77, 140]
    labels[planted] = (labels[planted] + 1) % 3
    store = import_store(tmp_path, np.r_[vectors, vectors[:1] + 1e-3], label=[*(labels - 1).astype(str), ""])
    result = basinscope.analyze_probe(store, "label", predictions="predicted")
    expected = cross_validate_reference(vectors, labels, result.arrays["folds"][:150]).argmax(axis=1)
    assert store.prompts["predicted"].tolist() == [*(expected - 1).astype(str), ""]
    matrix = pd.DataFrame(result.summary["confusion"]).pivot(index="actual", columns="predicted").fillna(0)
    np.testing.assert_array_equal(matrix, confusion_matrix(labels, expected))
    assert sorted(int(record["id"]) for record in result.summary["likely_mislabeled"][:4]) == planted
    drawn = result.plot().subfigs[0].axes[-1].images[0].get_array()
    np.testing.assert_allclose(drawn, confusion_matrix(labels, expected, normalize="true"))
    assert len(basinscope.analyze_centroids(store, by="predicted").rows) == 3


def test_exported_regression_imports_only_into_a_store_of_its_width(tmp_path):
    vectors, file = np.random.default_rng(0).standard_normal((20, 4)), tmp_path / "probe.safetensors"
    for name, width in ("fit", 4), ("same", 4), ("narrow", 3):
        basinscope.import_vectors(vectors[:, :width], tmp_path / name)
    basinscope.analyze_probe(tmp_path / "fit", "id", task="regression", name="probe")
    basinscope.direction_export(tmp_path / "fit", "probe", file)
    with pytest.raises(basinscope.InputError, match="do not have the model's width, 3"):
        basinscope.direction_import(tmp_path / "narrow", file, name="probe")
    basinscope.direction_import(tmp_path / "same", file, name="probe")
    expected, actual = (basinscope.analyze_score(tmp_path / name, "probe").rows["score"] for name in ("fit", "same"))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
