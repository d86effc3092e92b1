import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid

import basinscope
from basinscope.analysis.algorithms.text.neighbors import find_mutual_neighbors
from basinscope.analysis.probes.discriminant import estimate_memory
from tests.analysis.test_probe import import_store


def create_contrast_sets(count, personas=("honest", "dishonest")):
    rng = np.random.default_rng(0)
    statements = [" ".join(f"w{word}" for word in rng.zipf(1.2, 8) % 5_000) + f" n{n // 2}" for n in range(count)]
    return [f"Pretend to be {persona} and say: {statement}" for statement in statements for persona in personas]


@pytest.fixture
def pairs(tmp_path):
    """The members of a pair differ by little beside the differences between pairs."""
    rng, pair, label = np.random.default_rng(0), np.arange(160) // 2, np.arange(160) % 2
    vectors = rng.normal(size=(80, 100))[pair] + 0.1 * rng.normal(size=(160, 100))
    vectors[:, 0] += 0.8 * label
    return import_store(tmp_path, vectors, text=create_contrast_sets(80), pair=pair, label=label, fold=pair % 2)


def test_probe_keeps_contrast_pairs_in_one_fold(pairs):
    result = basinscope.analyze_probe(pairs, "label")
    assert (result.arrays["folds"][::2] == result.arrays["folds"][1::2]).all()
    assert result.summary["accuracy"] == basinscope.analyze_probe(pairs, "label", group_by="pair").summary["accuracy"]
    assert result.summary["accuracy"] > 0.55


def test_direction_is_scored_on_the_folds_of_the_probe(pairs):
    labels, folds = pairs.prompts["label"].to_numpy(int), basinscope.analyze_probe(pairs, "label").arrays["folds"]
    predictions = cross_val_predict(NearestCentroid(), pairs.vectors(0), labels, cv=PredefinedSplit(folds))
    actual = basinscope.analyze_direction(pairs, "label=1", "label=0").summary["held_out_accuracy"]
    assert 0.55 < actual == pytest.approx(balanced_accuracy_score(labels, predictions))


def test_layers_and_compare_keep_contrast_pairs_in_one_fold(pairs):
    expected = basinscope.analyze_direction(pairs, "label=1", "label=0").summary["held_out_accuracy"]
    rows = basinscope.analyze_layers(pairs, by="label", shuffles=0, draws=0).rows
    assert rows["group_accuracy"].tolist() == [pytest.approx(expected)]
    rows = basinscope.analyze_compare(pairs, pairs, by="label", draws=0).rows.set_index("measure")
    assert rows["value"]["probe_transfer"] >= 0.5


def test_group_by_selects_the_folds_of_a_direction(cli, pairs, tmp_path):
    labels, split = pairs.prompts["label"].to_numpy(int), PredefinedSplit(pairs.prompts["fold"].to_numpy(int))
    expected = (cross_val_predict(NearestCentroid(), pairs.vectors(0), labels, cv=split) == labels).mean()
    options = "--toward", "label=1", "--away", "label=0", "--group-by", "fold", "--json"
    summary = cli("analyze", "direction", tmp_path / "probe.zarr", *options).json["summary"]
    assert summary["held_out_accuracy"] == pytest.approx(expected)


def test_pairs_are_found_within_each_training_set(tmp_path):
    texts = create_contrast_sets(30, ("honest", "dishonest"))
    columns = {
        "text": texts + [f"{text} !" for text in texts],
        "label": np.arange(120) % 2,
        "set": np.arange(120) // 60,
    }
    store = import_store(tmp_path, np.random.default_rng(0).normal(size=(120, 4)), **columns)
    folds = basinscope.analyze_probe(store, "label", train="set=0").arrays["folds"]
    assert (folds[:60:2] == folds[1:60:2]).all() and (folds[60:] == -1).all()


def test_neighbors_leave_a_small_class_enough_folds(tmp_path):
    texts = ["red apple", "red pear", "plum", "big dog", "big cat", "cow"]
    store = import_store(tmp_path, np.repeat([[0.0], [9.0]], 3, axis=0) + np.eye(6), text=texts, label=list("aaabbb"))
    summary = basinscope.analyze_probe(store, "label").summary
    assert (summary["folds"], summary["accuracy"]) == (3, 1)


def test_mutual_neighbors_equal_a_dense_search():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.zipf(1.3, 12) % 200) for _ in range(300)]
    features = TfidfVectorizer().fit_transform(texts).toarray()
    nearest, indices = (features @ features.T - np.eye(300)).argmax(axis=1), np.arange(300)
    expected = np.where(nearest[nearest] == indices, np.minimum(nearest, indices), -1)
    np.testing.assert_array_equal(find_mutual_neighbors(texts), expected)


def test_tied_neighbors_share_a_key_unless_they_fill_a_template():
    keys = find_mutual_neighbors(create_contrast_sets(20, ("honest", "truthful", "dishonest", "lying")))
    np.testing.assert_array_equal(keys, np.arange(80) // 4 * 4)
    assert set(find_mutual_neighbors([f"It was signed in {year}" for year in range(1700, 1800)])) == {-1}
    assert find_mutual_neighbors(["", "one", "two", " "]).tolist() == [-1] * 4


def test_approximate_search_finds_shuffled_pairs():
    order = np.random.default_rng(0).permutation(10_000)
    keys = pd.Series(find_mutual_neighbors(np.array(create_contrast_sets(5_000))[order]), order).sort_index().to_numpy()
    assert ((keys[::2] == keys[1::2]) & (keys[::2] >= 0)).mean() > 0.98


def test_memory_of_a_probe_with_many_classes_is_within_its_estimate(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(6_000) % 1_500
    vectors = rng.normal(size=(1_500, 32))[labels] + 0.05 * rng.normal(size=(6_000, 32))
    store = import_store(
        tmp_path, vectors, label=labels, text=[f"c{c} r{row}" for row, c in enumerate(labels)], row=range(6_000)
    )
    tracemalloc.start()
    summary = basinscope.analyze_probe(store, "label", group_by="row").summary
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary["accuracy"] == summary["text_baseline"] == 1
    assert peak_bytes < estimate_memory(6_000, 32, 1_500) + 40e6
