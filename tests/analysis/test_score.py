import math

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.metrics import balanced_accuracy_score, pairwise_distances, recall_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

import basinscope
from basinscope.analysis.probes.calibration import compute_threshold
from basinscope.analysis.probes.discriminant import cross_validate
from basinscope.core.errors import InputError
from basinscope.core.methods import get_method
from tests.analysis.test_probe import fit_reference, sample_classes
from tests.support.stores import import_token_choices

WIDTH = 8


def create_monitor_store(path, seed, count=240, choices=("last", "mean", "all"), **options):
    """Prompts of 2 to 9 tokens. Layer 1 has the class, and the first token's norm is large."""
    rng = np.random.default_rng(seed)
    lengths, is_positive = rng.integers(2, 10, count), np.arange(count) % 2 == 1
    starts, tokens = np.cumsum(lengths) - lengths, rng.standard_normal((lengths.sum(), 2, WIDTH))
    tokens[is_positive.repeat(lengths), 1, :2] += 1
    tokens[starts] += 100
    prompts = np.split(tokens, starts[1:])
    vectors = {"last": tokens[starts + lengths - 1], "mean": np.stack([each[1:].mean(axis=0) for each in prompts])}
    vectors["all"] = tokens
    table = {
        "text": [" ".join(f"w{row}x{position}" for position in range(length)) for row, length in enumerate(lengths)],
        "topic": np.where(is_positive, "bank", "other"),
        "split": np.where(np.arange(count) < count // 2, "train", "held"),
        "conversation": np.arange(count) // 4,
        "turn": np.arange(count) % 4 + 1,
    }
    import_token_choices(path, {choice: vectors[choice] for choice in choices}, pd.DataFrame(table), **options)
    return path, vectors["mean"][:, 1], [each[1:, 1] for each in prompts], is_positive


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    """The store of a calibrated probe, its exported file, the fit's summary, and the file's decision function."""
    directory = tmp_path_factory.mktemp("monitor")
    path, means, tokens, is_positive = create_monitor_store(directory / "run.zarr", 0)
    options = {"tokens": "mean", "name": "monitor", "toward": "bank", "calibrate": "split=held", "fpr": 0.05}
    result = basinscope.analyze_probe(path, "topic", **options)
    basinscope.direction_export(path, "monitor", file := directory / "monitor.safetensors")
    tensors = load_file(file)

    def decide(vectors):
        return (vectors @ tensors["estimator.weights/1"].T + tensors["estimator.intercepts/1"]) @ [1, -1]

    negatives = np.flatnonzero(~is_positive)[60:]
    pooled = [decide(tokens[row]).max() for row in negatives]
    return path, file, result, decide, (np.sort(decide(means[negatives])), np.sort(pooled))


@pytest.mark.parametrize(("width", "class_count"), [(12, 2), (90, 2), (12, 4)])
def test_scores_of_another_store_equal_scikit_learn(tmp_path, width, class_count):
    vectors, labels = sample_classes(120, width, class_count)
    table = pd.DataFrame({"text": [f"prompt{row}" for row in range(120)], "label": labels})
    basinscope.import_vectors(vectors[:80], tmp_path / "a", prompts=table[:80])
    basinscope.import_vectors(vectors[80:], tmp_path / "b", prompts=table[80:])
    folds = basinscope.analyze_probe(tmp_path / "a", "label", name="p").arrays["folds"]
    penalty = cross_validate(vectors[:80], labels[None, :80], folds, np.ones(80, bool)).penalties[-1]
    expected = fit_reference(vectors, labels, np.arange(120) < 80, penalty)[0][80:]
    margins = expected[:, 1] - expected[:, 0] if class_count == 2 else np.diff(np.sort(expected))[:, -1]
    basinscope.direction_export(tmp_path / "a", "p", tmp_path / "p.safetensors")
    basinscope.direction_import(tmp_path / "b", tmp_path / "p.safetensors", name="theirs")
    for using, source in ("p", tmp_path / "a"), (tmp_path / "p.safetensors", None), ("theirs", None):
        result = basinscope.analyze_score(tmp_path / "b", using, from_store=source, name="s")
        np.testing.assert_allclose(result.rows["score"], margins, atol=2e-3)
        assert result.rows["label"].astype(int).tolist() == expected.argmax(axis=1).tolist()
    assert result.summary["accuracy"] == pytest.approx(balanced_accuracy_score(labels[80:], expected.argmax(axis=1)))
    prompts = basinscope.open(tmp_path / "b").prompts
    assert prompts["s"].astype(float).tolist() == result.rows["score"].tolist()
    assert ("s_label" in prompts) == (class_count > 2)


def test_thresholds_are_order_statistics_of_prompts_that_are_not_fitted(monitor):
    path, _, result, _, (negatives, pooled_negatives) = monitor
    index = math.ceil(61 * 0.95) - 1
    assert result.summary["calibration_negatives"] == 60
    assert result.summary["threshold"] == pytest.approx(negatives[index], abs=1e-4)
    assert result.summary["max_threshold"] == pytest.approx(pooled_negatives[index], abs=1e-4)
    alone = basinscope.analyze_probe(path, "topic", tokens="mean", where="split=train")
    np.testing.assert_allclose(result.arrays["weights/1"], alone.arrays["weights/1"], rtol=1e-5)
    assert result.rows["accuracy"].tolist() == alone.rows["accuracy"].tolist()


@pytest.mark.parametrize(("count", "fpr"), [(99, 0.01), (300, 0.01), (30, 0.1)])
def test_threshold_holds_its_rate_over_200_draws(count, fpr):
    # A uniform score exceeds a threshold with a probability of exactly 1 - threshold.
    rates = np.array([1 - compute_threshold(draw, fpr) for draw in np.random.default_rng(0).random((200, count))])
    margin = 3 * rates.std() / 200**0.5
    assert fpr - 1 / (count + 1) - margin < rates.mean() < fpr + margin


def test_exported_monitor_scores_prompts_and_tokens(monitor, tmp_path, cli):
    _, file, fit, decide, _ = monitor
    path, means, tokens, is_positive = create_monitor_store(tmp_path / "new.zarr", 1)
    output = cli("analyze", "score", path, "--using", file, "--json", "--plot", tmp_path / "scores.png").json
    rows, summary = pd.DataFrame(output["rows"]), output["summary"]
    np.testing.assert_allclose(rows["score"], decide(means), atol=1e-4)
    is_flagged = decide(means) > fit.summary["threshold"]
    assert rows["flagged"].tolist() == is_flagged.tolist()
    assert summary["auc"] == pytest.approx(roc_auc_score(is_positive, decide(means)))
    assert summary["recall"] == pytest.approx(recall_score(is_positive, is_flagged))
    lengths = np.array([len(each) + 1 for each in tokens])
    assert sum(record["negatives"] for record in summary["by_length"]) == 120
    for record in summary["by_length"]:
        low, high = map(int, record["tokens"].split("-"))
        assert record["false_positives"] == (is_flagged & ~is_positive & (low <= lengths) & (lengths <= high)).sum()

    rows = basinscope.analyze_score(path, file, tokens="all", where="topic=bank").rows
    np.testing.assert_allclose(rows["score"], decide(np.concatenate(tokens[1::2])), atol=1e-4)
    assert rows["token"].tolist() == [f" w{row}x{position}" for row, position in rows[["id", "position"]].to_numpy()]
    pooled, expected = basinscope.analyze_score(path, file, pool="max"), [decide(each).max() for each in tokens]
    np.testing.assert_allclose(pooled.rows["score"], expected, atol=1e-4)
    assert pooled.rows["flagged"].tolist() == (np.array(expected) > fit.summary["max_threshold"]).tolist()
    assert (pooled.rows["label"] == summary["toward"]).tolist() == pooled.rows["flagged"].tolist()
    assert summary["accuracy"] == pytest.approx(balanced_accuracy_score(is_positive, is_flagged))
    two = basinscope.analyze_score(path, file, where=[f"id={row}" for row in range(8)])
    legend = two.plot().subfigs[0].axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == two.rows["conversation"].unique().tolist()
    histogram, turns = pooled.plot().subfigs[0].axes
    assert histogram.lines[0].get_xdata()[0] == fit.summary["max_threshold"]
    np.testing.assert_allclose(turns.lines[-2].get_ydata(), np.reshape(expected, (-1, 4)).mean(axis=0), atol=1e-4)

    other = basinscope.analyze_score(path, file, tokens="last")
    assert "flagged" not in other.rows and "no threshold" in other.summary["notes"][0]
    assert "--tokens last" in get_method("score").format_command(other, "new.zarr")


def test_fit_applies_after_its_store_grows_and_its_scores_follow_it(tmp_path):
    path, *_ = create_monitor_store(tmp_path / "run.zarr", 0, 40)
    basinscope.analyze_direction(path, "topic=bank", "topic=other", tokens="mean", layer=1, name="d")
    unit_vector = basinscope.open(path).direction("d", 1)
    _, means, _, _ = create_monitor_store(path, 0, 60)
    result = basinscope.analyze_score(path, "d", name="s")
    np.testing.assert_allclose(result.rows["score"], means @ unit_vector, atol=1e-5)
    assert "applied as it was saved" in result.summary["notes"][0]

    def get_reasons():
        return basinscope.results(path).rows.query("method == 'score'")["reason"].tolist()

    assert get_reasons() == ["", ""]
    basinscope.analyze_direction(path, "topic=other", "topic=bank", tokens="mean", name="d", overwrite=True)
    assert get_reasons() == ["'d' was replaced"] * 2
    assert np.corrcoef(basinscope.analyze_score(path, "d", layer=1).rows["score"], result.rows["score"])[0, 1] < -0.8


def test_clusters_label_new_prompts_and_a_new_kind_stands_out(tmp_path):
    rng, labels = np.random.default_rng(0), np.r_[np.tile([0, 1, 1, 2, 2, 2], 120), np.full(60, 3)]
    vectors = 1.5 * rng.standard_normal((4, 64))[labels] + rng.standard_normal((len(labels), 64))
    basinscope.import_vectors(vectors[:240], source := tmp_path / "a")
    basinscope.import_vectors(vectors[240:], path := tmp_path / "b")
    fitted = basinscope.analyze_clusters(source, draws=0).rows
    again = basinscope.analyze_score(source, "cluster").rows
    assert again["label"].tolist() == fitted["cluster"].tolist()
    points = StandardScaler().fit_transform(vectors[:240])
    expected = pairwise_distances(points, pd.DataFrame(points).groupby(fitted["cluster"]).mean()).min(axis=1)
    np.testing.assert_allclose(again["distance"], expected, atol=1e-3)
    rows = basinscope.analyze_score(path, "cluster", from_store=source, name="novelty").rows
    assert rows["label"][:480].tolist() == (2 - labels[240:720]).tolist()
    assert rows["score"][:480].mean() == pytest.approx(0.5, abs=0.1) and rows["score"][480:].min() > 0.95
    assert basinscope.open(path).prompts["novelty_label"].astype(int).tolist() == rows["label"].tolist()
    with pytest.raises(InputError, match="would replace it"):
        basinscope.analyze_score(source, "cluster", name="cluster")


@pytest.mark.parametrize(
    ("store_options", "command", "message"),
    [
        ({"fingerprint": "other"}, "score --using {file} --name s", "another model"),
        ({"fingerprint": "other"}, "score --using monitor --from {source} --name s", "another model"),
        ({"choices": ["last"]}, "score --using {file} --name s", "capture --append --tokens mean --layer 1"),
        ({"choices": ["mean"]}, "score --using {file} --pool max", "capture --append --tokens all --layer 1"),
        ({}, "score --using {file} --layer 5 --name s", "5"),
        ({}, "score --using {file} --tokens all --name s", "--pool max"),
        ({}, "score --using {file} --name topic", "your column"),
        ({}, "score --using {truncated} --name s", "do not apply"),
        ({}, "score --using topic --name s", "no probe, direction or clusters"),
        ({}, "probe --by topic --name p --predictions s --calibrate split=held", "needs at least 99"),
        ({}, "probe --by topic --name p --calibrate split=held --fpr 1", "below 1"),
        ({}, "probe --by turn --name p --calibrate split=held --fpr 0.5", "--toward"),
        ({}, "probe --by topic --calibrate split=held", "--name"),
        ({}, "probe --by topic --name p --predictions s --task regression", "must hold numbers"),
        ({}, "probe --by topic --name p --predictions split", "your column"),
        ({}, "probe --by topic --name p --remove topic", "would remove"),
        ({}, "direction --toward topic=bank --away topic=other --name p --remove topic", "would remove"),
        ({}, "clusters --remove text", "would leave nothing"),
    ],
)
def test_bad_input_is_a_short_error_and_saves_nothing(monitor, tmp_path, cli, store_options, command, message):
    source, file, *_ = monitor
    path, *_ = create_monitor_store(tmp_path / "new.zarr", 1, 32, **store_options)
    with safe_open(file, "np") as content:
        tensors = load_file(file) | {"estimator.weights/1": np.ones((2, WIDTH - 1))}
        save_file(tensors, truncated := tmp_path / "truncated.safetensors", content.metadata())
    name, *options = command.format(file=file, source=source, truncated=truncated).split()
    assert message in cli("analyze", name, path, *options).get_error_line()
    assert basinscope.results(path).rows.empty


def test_true_labels_match_classes_in_any_letter_case(tmp_path):
    vectors, labels = sample_classes(120, 8, 2)
    table = pd.DataFrame({"text": [f"prompt{row}" for row in range(120)], "label": np.array(["other", "bank"])[labels]})
    basinscope.import_vectors(vectors, tmp_path / "a", prompts=table)
    basinscope.import_vectors(vectors, tmp_path / "b", prompts=table.replace("bank", "Bank"))
    basinscope.analyze_probe(tmp_path / "a", "label", toward="bank", name="p")
    summary = basinscope.analyze_score(tmp_path / "b", "p", from_store=tmp_path / "a").summary
    assert summary["positives"] == labels.sum() and summary["negatives"] == 120 - labels.sum()
