"""The headline's claims follow from the tests that were run."""

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.report.headline import build_cluster_headline, build_headline
from basinscope.store.opening import open_store


def import_groups(directory, sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    vectors = np.random.default_rng(0).normal(size=(len(labels), 8)) + 30 * np.eye(8)[labels]
    basinscope.import_vectors(vectors, directory / "s", prompts=pd.DataFrame({"label": labels}))
    return open_store(directory / "s")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([2] * 7, "The groups are too small to test for voids between them."),
        ([40, 40, 1], "between 1 of the 1 pair of groups that could be tested. The groups are too small in 2 other"),
        ([40, 40], "There is a void between 1 of the 1 pair of groups."),
    ],
)
def test_voids_are_counted_among_the_tested_pairs(tmp_path, sizes, expected):
    store = import_groups(tmp_path, sizes)
    assert expected in " ".join(build_headline(store, store.resolve_activation_key(None, None), 0, "label").sentences)


def test_headline_names_the_test_that_gave_the_p_value(tmp_path):
    clusters = basinscope.analyze_clusters(import_groups(tmp_path, [40, 40]))
    for test_name, other_name in ("valley", "modularity"), ("modularity", "valley"):
        clusters.summary["p_null_test"] = test_name
        sentence = build_cluster_headline(clusters, "cluster").sentences[1]
        assert test_name in sentence and other_name not in sentence
