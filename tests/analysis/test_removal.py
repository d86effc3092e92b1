import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score, pairwise_distances
from sklearn.neighbors import NearestCentroid

import basinscope
from basinscope.analysis.data.removal import Removal
from basinscope.analysis.probes import linear_system
from basinscope.core.errors import InputError
from tests.analysis.test_probe import fit_reference, import_store


def remove_reference(vectors, column, is_fitted=slice(None)):
    column = pd.Series(column)
    design = (column.to_frame() if column.dtype.kind == "f" else pd.get_dummies(column)).to_numpy(float)
    regression = LinearRegression().fit(design[is_fitted], vectors[is_fitted])
    return vectors - regression.predict(design) + vectors[is_fitted].mean(axis=0)


@pytest.fixture
def data(tmp_path):
    """The ending and the length have larger effects than the topic."""
    rng = np.random.default_rng(0)
    topics, endings, lengths = np.arange(180) % 3, rng.integers(4, size=180), rng.uniform(1000, 1010, 180)
    vectors = 1.2 * rng.standard_normal((3, 24))[topics] + 8 * rng.standard_normal((4, 24))[endings]
    vectors += rng.standard_normal((180, 24)) + np.outer(lengths - 1005, 0.05 * rng.standard_normal(24))
    columns = {"topic": np.take(list("abc"), topics), "ending": np.take(list(".?!;"), endings), "length": lengths}
    return import_store(tmp_path, vectors, **columns), vectors, columns


@pytest.mark.parametrize(("column", "max_points"), [("ending", 20_000), ("length", 20_000), ("ending", 100)])
def test_distances_are_those_of_the_residuals(data, column, max_points):
    store, vectors, columns = data
    residuals = remove_reference(vectors, columns[column])
    rows = basinscope.analyze_nearest(store, 0, k=179, remove=column.title(), max_points=max_points).rows
    np.testing.assert_allclose(
        rows["distance"], np.sort(pairwise_distances(residuals[:1], residuals)[0])[1:], atol=1e-3
    )
    if max_points > 180:
        result = basinscope.analyze_project(store, by="topic", remove=column)
        np.testing.assert_allclose(result.rows["x"].abs(), np.abs(PCA(1).fit_transform(residuals)[:, 0]), atol=1e-2)


def test_clusters_keep_the_removal_for_later_commands(data, tmp_path):
    store, vectors, columns = data
    assert (
        adjusted_rand_score(basinscope.analyze_clusters(store, draws=0, space="raw").rows["cluster"], columns["topic"])
        < 0.4
    )
    result = basinscope.analyze_clusters(store, draws=0, remove="ending")
    assert adjusted_rand_score(labels := result.rows["cluster"], columns["topic"]) > 0.95
    assert basinscope.analyze_centroids(store, by="cluster").parameters["remove"] == "ending"
    rows = np.flatnonzero(columns["ending"] == "?")
    basinscope.import_vectors(vectors[rows], other := tmp_path / "other")
    with pytest.raises(InputError, match="removes column 'ending'"):
        basinscope.analyze_score(other, "cluster", from_store=store)
    basinscope.annotate(other, pd.DataFrame({"id": range(len(rows)), "ending": "?"}))
    scored = basinscope.analyze_score(other, "cluster", from_store=store).rows
    assert scored["label"].tolist() == labels[rows].tolist()
    np.testing.assert_allclose(
        scored["distance"], basinscope.analyze_score(store, "cluster").rows["distance"][rows], atol=1e-3
    )
    basinscope.annotate(store, pd.DataFrame({"id": [0], "ending": "x"}), overwrite=True)
    assert basinscope.results(store).rows.set_index("name")["reason"]["cluster"] == "column 'ending' has changed"


def test_probe_equals_scikit_learn_with_the_removal_inside_each_fold(data, monkeypatch):
    store, vectors, columns = data
    monkeypatch.setattr(linear_system.FoldedData, "scale_penalties", lambda *_: np.array([0.5]))
    is_selected = columns["topic"] != "c"
    vectors, endings, labels = vectors[is_selected], columns["ending"][is_selected], np.arange(120) % 2
    result = basinscope.analyze_probe(store, "topic", where="topic!=c", remove="ending", name="p")
    expected, folds = np.empty(120), result.arrays["folds"]
    for fold in *range(5), -1:
        residuals = remove_reference(vectors, endings, folds != fold)
        scores = fit_reference(residuals, labels, folds != fold, 0.5)[0] @ [-1, 1]
        expected[folds == fold] = scores[folds == fold]
    np.testing.assert_allclose(result.arrays["margins"] * (2 * labels - 1), expected, atol=1e-3)
    np.testing.assert_allclose(basinscope.analyze_score(store, "p", where="topic!=c").rows["score"], scores, atol=1e-3)


def test_removing_a_copy_of_the_label_leaves_chance_and_not_less(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    vectors = rng.standard_normal((200, 300)) + labels[:, None]
    store = import_store(tmp_path, vectors, label=labels, copy=np.take(["x", "y"], labels))
    assert 0.35 < basinscope.analyze_probe(store, "label", remove="copy").rows["auc"][0] < 0.65


def test_direction_is_that_of_the_residuals(data, tmp_path, monkeypatch):
    store, vectors, columns = data
    masks, fit_effects = [], Removal.fit_effects
    monkeypatch.setattr(Removal, "fit_effects", lambda self, mask: masks.append(mask) or fit_effects(self, mask))
    result = basinscope.analyze_direction(store, "topic=a", "topic=b", remove="ending", name="d")
    residuals, topics = remove_reference(vectors, columns["ending"]), columns["topic"]
    difference = residuals[topics == "a"].mean(axis=0) - residuals[topics == "b"].mean(axis=0)
    expected = residuals @ difference / np.linalg.norm(difference)
    np.testing.assert_allclose(result.rows["score"], expected, atol=1e-3)
    predictions, training_masks = np.full(180, "c"), [mask for mask in masks if not mask.all()]
    assert len(training_masks) == 5
    for mask in training_masks:
        points, is_training = remove_reference(vectors, columns["ending"], mask), mask & (topics != "c")
        predictions[~mask] = NearestCentroid().fit(points[is_training], topics[is_training]).predict(points[~mask])
    assert result.summary["held_out_accuracy"] == balanced_accuracy_score(
        topics[topics != "c"], predictions[topics != "c"]
    )
    basinscope.direction_export(store, "d", file := tmp_path / "d.safetensors")
    np.testing.assert_allclose(basinscope.analyze_score(store, file).rows["score"], expected, atol=1e-3)
    means = basinscope.analyze_centroids(store, by="ending", direction="d").rows["mean_score"]
    np.testing.assert_allclose(means, expected.mean(), atol=1e-3)


def test_scores_are_outdated_when_the_removed_column_changes(data, tmp_path):
    store, vectors, columns = data
    basinscope.analyze_direction(store, "topic=a", "topic=b", remove="ending", name="d")
    basinscope.direction_export(store, "d", file := tmp_path / "d.safetensors")
    basinscope.import_vectors(vectors, other := tmp_path / "other")
    basinscope.annotate(other, pd.DataFrame({"id": range(180), "Ending": columns["ending"]}))
    scores = basinscope.analyze_score(other, file, name="s").rows["score"]
    means = basinscope.analyze_centroids(other, by="ending", direction=file).rows["mean_score"]
    np.testing.assert_allclose(means, scores.mean(), atol=1e-3)
    basinscope.annotate(other, pd.DataFrame({"id": range(180), "ending": "?"}), overwrite=True)
    reasons = basinscope.results(other).rows.query("method == 'score'")["reason"]
    assert reasons.tolist() == ["column 'Ending' has changed"] * 2
    assert not np.allclose(basinscope.analyze_score(other, file).rows["score"], scores)
