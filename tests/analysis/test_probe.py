import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import basinscope
from basinscope.analysis.probes.discriminant import RELATIVE_PENALTIES, cross_validate
from basinscope.analysis.probes.folds import assign_folds, find_groups
from basinscope.core.errors import InputError
from basinscope.store.directions import find_direction
from basinscope.store.opening import open_store


def import_store(directory, vectors, **columns):
    table = pd.DataFrame({"text": [f"prompt{row}" for row in range(len(vectors))], **columns})
    basinscope.import_vectors(vectors, directory / "probe.zarr", prompts=table)
    return basinscope.open(directory / "probe.zarr")


def sample_classes(row_count, width, class_count, separation=0.35):
    """Imbalanced classes, with correlated features whose scales and offsets differ by orders of magnitude."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(row_count) % (class_count + 1) % class_count)
    vectors = separation * rng.normal(size=(class_count, width))[labels] + rng.normal(size=(row_count, width))
    vectors += rng.normal(size=(row_count, 1))
    return ((vectors + 20 * rng.normal(size=width)) * np.geomspace(0.01, 100, width)).astype(np.float32), labels


def fit_reference(vectors, labels, is_training, penalty):
    """scikit-learn's LDA: the scores of all rows under equal priors, and the weights in input coordinates."""
    scaler = StandardScaler().fit(vectors[is_training].astype(np.float64))
    points, labels = scaler.transform(vectors.astype(np.float64)), labels[is_training]
    variance = (points[is_training] - pd.DataFrame(points[is_training]).groupby(labels).transform("mean")).pow(2)
    shrinkage = penalty / (penalty + variance.mean(axis=None))
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(points[is_training], labels)
    scores, log_priors = lda.decision_function(points), np.log(lda.priors_)
    if len(log_priors) == 2:
        scores = np.column_stack([0 * scores, scores]) + log_priors[0]
    return (scores - log_priors) * (1 - shrinkage), lda.coef_ / scaler.scale_


def cross_validate_reference(vectors, labels, folds):
    penalties = np.array(RELATIVE_PENALTIES) * vectors.shape[1] / len(vectors)
    scores = np.empty((len(labels), labels.max() + 1))
    for fold in range(5):
        criteria = np.zeros((len(penalties), 2))
        for inner in (fold - 1) % 5, (fold + 1) % 5:
            for index, penalty in enumerate(penalties):
                inner_scores = fit_reference(vectors, labels, ~np.isin(folds, [fold, inner]), penalty)[0]
                pairs = zip(inner_scores[folds == inner], labels[folds == inner], strict=True)
                margins = np.array([row[label] - np.delete(row, label).max() for row, label in pairs])
                accuracy = balanced_accuracy_score(labels[folds == inner], inner_scores[folds == inner].argmax(axis=1))
                criteria[index] += accuracy, margins.mean() / margins.std()
        penalty = max(zip(criteria.round(9).tolist(), penalties, strict=True))[1]
        scores[folds == fold] = fit_reference(vectors, labels, folds != fold, penalty)[0][folds == fold]
    return scores


@pytest.mark.parametrize(
    ("row_count", "width", "class_count"), [(150, 12, 2), (60, 90, 2), (160, 20, 4), (80, 100, 3), (200, 4, 7)]
)
def test_scores_equal_scikit_learn_on_the_same_folds(tmp_path, row_count, width, class_count):
    vectors, labels = sample_classes(row_count, width, class_count)
    result = basinscope.analyze_probe(import_store(tmp_path, vectors, label=labels), "label")
    folds, row = result.arrays["folds"], result.rows.iloc[0]
    expected = cross_validate_reference(vectors, labels, folds)

    actual = cross_validate(vectors, labels[None], folds, folds >= 0)
    margins = [scores[label] - np.delete(scores, label).max() for scores, label in zip(expected, labels, strict=True)]
    np.testing.assert_allclose(actual.margins, margins, rtol=1e-3, atol=2e-3)
    assert 1 / class_count + 0.05 < row["accuracy"] < 1
    assert row["accuracy"] == pytest.approx(balanced_accuracy_score(labels, expected.argmax(axis=1)))
    assert (row["test"], row["prompts"]) == ("all", row_count)
    if class_count == 2:
        aucs = [roc_auc_score(labels[folds == fold], expected[folds == fold, 1]) for fold in range(5)]
        pair_counts = [np.bincount(labels[folds == fold]).prod() for fold in range(5)]
        assert row["auc"] == pytest.approx(np.average(aucs, weights=pair_counts))
    else:
        assert np.isnan(row["auc"])


def test_text_baseline_equals_scikit_learn_on_the_same_folds(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    texts = [" ".join(f"w{word}" for word in rng.integers(30, size=5) + 6 * label) for label in labels]
    store = import_store(tmp_path, rng.normal(size=(120, 8)) + 0.45 * labels[:, None], label=labels, text=texts)
    result = basinscope.analyze_probe(store, "label")
    pipeline = make_pipeline(TfidfVectorizer(), LinearSVC(class_weight="balanced"))
    predictions = cross_val_predict(pipeline, texts, labels, cv=PredefinedSplit(result.arrays["folds"]))
    assert 0.7 < result.summary["text_baseline"] == pytest.approx(balanced_accuracy_score(labels, predictions))
    assert any("does not clearly beat a bag of words" in note for note in result.summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("dependence", ["none", "text", "vector", "group"])
def test_noise_scores_at_chance(tmp_path, dependence):
    rng = np.random.default_rng(1)
    source = np.arange(400) if dependence == "none" else rng.permutation(400) // 4
    vectors = rng.normal(size=(400, 12, 150))[source]
    if dependence != "vector":
        vectors += 0.01 * rng.normal(size=vectors.shape)
    texts = {"text": [f"Text  {n}" if row % 2 else f"text {n}" for row, n in enumerate(source)], "vector": ""}
    columns = {"text": texts[dependence]} if dependence in texts else {}
    store = import_store(tmp_path, vectors, label=source % 2, source=source, **columns)
    rows = basinscope.analyze_probe(store, "label", group_by="source" if dependence == "group" else None).rows
    assert rows[["accuracy", "auc", "shuffled"]].mean().tolist() == pytest.approx([0.5] * 3, abs=0.04)
    assert 0.5 < rows["accuracy"].std() / rows["accuracy_se"].mean() < 2
    assert not (rows["text_baseline"] > 0.62).any()
    if dependence == "group":
        assert basinscope.analyze_probe(store, "label", layer=0).summary["accuracy"] > 0.9


def test_collinear_class_means_are_separated(tmp_path):
    """Least squares on class indicators never predicts the middle class here."""
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    store = import_store(tmp_path, 5.0 * labels[:, None] + rng.normal(size=(150, 6)), label=labels)
    assert basinscope.analyze_probe(store, "label").summary["accuracy"] == 1


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.none() | st.integers(0, 40)), min_size=1))
def test_rows_that_share_a_key_share_a_fold(records):
    labels, first_keys, second_keys = zip(*records, strict=True)
    groups = find_groups([first_keys, second_keys])
    folds = assign_folds(np.array(labels), groups, 5, np.random.default_rng(0))
    for keys in first_keys, second_keys:
        assert (pd.Series(folds).groupby(pd.Series(keys, dtype=float)).nunique() == 1).all()
    assert len(set(folds)) == min(5, len(set(groups)))


def test_folds_are_stratified():
    labels = np.repeat([0, 1, 2], [53, 11, 5])
    counts = pd.crosstab(assign_folds(labels, np.arange(69), 5, np.random.default_rng(0)), labels)
    assert (counts.max() - counts.min()).tolist() == [1, 1, 0]


@pytest.fixture
def datasets(tmp_path):
    """Layer 1 encodes `truth` along one axis in `a` and `b`, and reversed in `negated`. Layer 0 is constant."""
    rng, truth, names = np.random.default_rng(0), np.arange(180) % 2, np.repeat(["a", "b", "negated"], 60)
    vectors = rng.normal(size=(180, 2, 10))
    vectors[:, 1, 0] += 12 * (truth - 0.5) * np.where(names == "negated", -1, 1)
    vectors[:, 0] = 3.7
    return import_store(tmp_path, vectors, truth=truth == 1, dataset=names)


def test_transfer_scores_each_test_set(cli, datasets, tmp_path):
    options = "--by", "truth", "--train", "dataset=a", "--test-by", "dataset", "--plot", tmp_path / "probe.png"
    rows = pd.DataFrame(cli("analyze", "probe", open_store(datasets).location, *options, "--json").json["rows"])
    assert rows["test"].tolist() == ["a", "b", "negated"] * 2
    assert rows["accuracy"].tolist() == rows["auc"].tolist() == [0.5, 0.5, 0.5, 1, 1, 0]
    assert (tmp_path / "probe.png").stat().st_size


def test_train_by_gives_the_transfer_matrix(datasets):
    result = basinscope.analyze_probe(datasets, "truth", train_by="dataset", layer=1)
    expected = [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    assert result.rows.pivot(index="train", columns="test", values="accuracy").to_numpy().tolist() == expected
    assert [image.get_array().tolist() for axes in result.plot().axes for image in axes.images] == [expected]


def test_transfer_matrix_shows_the_auc_where_a_shift_puts_accuracy_at_chance(tmp_path):
    truth, names = np.arange(180) % 2, np.repeat(["a", "negated", "shifted"], 60)
    vectors = np.random.default_rng(0).normal(size=(180, 4))
    vectors[:, 0] += 12 * truth * np.where(names == "negated", -1, 1) + 100 * (names != "a")
    store = import_store(tmp_path, vectors, truth=truth, dataset=names)
    result = basinscope.analyze_probe(store, "truth", train="dataset=a", test_by="dataset")
    axes = result.plot().axes[1]
    assert axes.images[0].get_array().tolist() == [[1, 0, 1]]
    assert [text.get_text() for text in axes.texts] == ["1.00\n(1.00)", "0.00\n(0.50)", "1.00\n(0.50)"]


def test_test_set_that_repeats_training_texts_is_cross_validated(tmp_path):
    rng, source = np.random.default_rng(0), np.tile(np.arange(100), 2)
    columns = {"text": source.astype(str), "label": source % 2, "split": np.repeat(["train", "copy"], 100)}
    store = import_store(tmp_path, rng.normal(size=(100, 200))[source], **columns)
    rows = basinscope.analyze_probe(store, "label", train="split=train", test_by="split").rows
    assert rows["accuracy"][0] == rows["accuracy"][1] < 0.65


def test_saved_direction_is_the_weight_vector_in_input_coordinates(tmp_path):
    vectors, labels = sample_classes(150, 12, 2)
    is_training = np.arange(150) < 100
    store = import_store(tmp_path, vectors, label=labels, training=is_training)
    result = basinscope.analyze_probe(store, "label", train="training=true", name="probe")
    penalty = cross_validate(vectors, labels[None], result.arrays["folds"], is_training).penalties[-1]
    expected = fit_reference(vectors, labels, is_training, penalty)[1][0]
    expected /= np.linalg.norm(expected)
    np.testing.assert_allclose(store.direction("probe"), expected, atol=1e-5)

    direction = find_direction(open_store(store), "probe")
    toward, away = direction.compute_calibration(open_store(store), 0)
    np.testing.assert_array_equal(toward, vectors[is_training & (labels == 1)])
    assert np.linalg.norm(direction.vectors[0]) == pytest.approx((toward.mean(0) - away.mean(0)) @ expected, rel=1e-4)

    with pytest.raises(InputError, match="another direction"):
        basinscope.analyze_probe(store, "label", train="training=true", name="probe", toward="0")
    basinscope.analyze_probe(store, "label", train="training=true", name="probe", toward="0", overwrite=True)
    np.testing.assert_allclose(store.direction("probe"), -expected, atol=1e-5)


def test_direction_of_separable_classes_is_the_planted_axis(datasets):
    result = basinscope.analyze_probe(datasets, "truth", where=["dataset=a", "dataset=b"], name="truth")
    assert result.summary["saved_layers"] == 1 and datasets.direction("truth", 1)[0] > 0.9
    with pytest.raises(InputError, match="same mean"):
        basinscope.analyze_probe(datasets, "truth", layer=0, name="constant")


def test_saved_direction_steers(store, llama):
    basinscope.analyze_probe(store, "group", where=["group=a", "group=b"], name="probe")
    rows = basinscope.inject_sweep(store, "probe", "Once upon", alphas=[0, 5], layer=1, model=llama).rows
    assert rows["value"][0] == pytest.approx(0, abs=1e-6) and rows["value"][1] > 1e-4


def test_tokens_of_a_prompt_share_a_fold(tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "run.zarr", layer=1, tokens="all")
    store = basinscope.open(tmp_path / "run.zarr")
    folds = basinscope.analyze_probe(store, "group").arrays["folds"]
    by_prompt = np.split(folds, np.cumsum([len(store.token_ids(row)) for row in range(11)]))
    assert all(part[0] == -2 and len(set(part[1:])) == 1 for part in by_prompt)


@pytest.mark.slow
def test_probe_of_codes_equals_a_probe_of_their_active_columns(tmp_path):
    from tests.support.tiny_saes import save_sae

    labels = np.arange(60) % 2
    vectors = np.random.default_rng(0).normal(size=(60, 8)) + labels[:, None]
    import_store(tmp_path / "codes", np.stack([vectors, vectors], axis=1), label=labels)
    save_sae(tmp_path / "sae", "topk", width=8, d_sae=256, k=4)
    basinscope.sae_encode(tmp_path / "codes" / "probe.zarr", tmp_path / "sae")
    store = basinscope.open(tmp_path / "codes" / "probe.zarr")
    codes = store.codes().toarray()
    expected = basinscope.analyze_probe(import_store(tmp_path, codes[:, codes.any(axis=0)], label=labels), "label")
    actual = basinscope.analyze_probe(store, "label", space="codes")
    pd.testing.assert_frame_equal(actual.rows.drop(columns="layer"), expected.rows.drop(columns="layer"))


@pytest.mark.slow
def test_report_shows_a_saved_probe_with_its_command(datasets, tmp_path):
    basinscope.analyze_probe(datasets, "truth", train="dataset=a", test_by="dataset")
    basinscope.write_report(datasets, tmp_path / "report.html")
    assert "--by truth --train dataset=a --test-by dataset" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_documented_examples_run(cli, tmp_path, monkeypatch):
    def read_example(page, language):
        text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
        return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]

    monkeypatch.chdir(tmp_path)
    vectors = np.random.default_rng(0).normal(size=(24, 2, 4))
    for name in "run", "cities", "animals":
        basinscope.import_vectors(vectors, f"{name}.zarr")
    basinscope.analyze_direction("run.zarr", "id=0", "id=1", name="doubt")
    labels = {"id": range(24), "truth": ["true", "false"] * 12, "dataset": np.repeat(["cities", "animals"], 12)}
    pd.DataFrame(labels).to_csv("labels.csv", index=False)
    for line in (read_example("stores.md", "sh") + read_example("probes.md", "sh")).splitlines():
        output = cli(*line.split()[1:])
        assert output.code == 0 and output.out, (line, output.err)


def test_unlabeled_prompts_and_rare_classes_are_left_out(datasets):
    labels = datasets.prompts["truth"].tolist()
    labels[:5] = ["", "", "", "rare", "rare"]
    basinscope.annotate(datasets, pd.DataFrame({"id": range(120), "label": labels[:120]}))
    result = basinscope.analyze_probe(datasets, "label", layer=1)
    assert (result.summary["classes"], result.rows["prompts"][0]) == (["false", "true"], 115)
    assert "63 prompt(s) with no label" in result.summary["notes"][0] and "'rare'" in result.summary["notes"][1]


def test_replaced_column_is_probed_again(datasets):
    table = datasets.prompts.query("dataset == 'a'").set_index("id")[["truth"]].rename(columns={"truth": "label"})
    basinscope.annotate(datasets, table)
    assert basinscope.analyze_probe(datasets, "label").summary["accuracy"] == 1
    basinscope.annotate(datasets, table.assign(label=np.arange(60) // 30), overwrite=True)
    assert basinscope.analyze_probe(datasets, "label").summary["accuracy"] < 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--by missing", "no column 'missing'"),
        ("--by dataset --where dataset=a", "at least 2 classes"),
        ("--by truth --train truth=true", "at least 2 classes"),
        ("--by id", "at least 3 independent"),
        ("--by dataset --group-by dataset", "at least 3 independent"),
        ("--by dataset --train-by dataset", "Training set 'a'"),
        ("--by truth --train-by id", "1 to 30 values"),
        ("--by truth --name d --toward maybe", "'maybe'"),
        ("--by truth --name d --train-by dataset", "one probe"),
    ],
)
def test_invalid_input_is_rejected(cli, datasets, options, message):
    assert message in cli("analyze", "probe", open_store(datasets).location, *options.split()).get_error_line()
    assert basinscope.info(open_store(datasets).location).summary["directions"] == []
