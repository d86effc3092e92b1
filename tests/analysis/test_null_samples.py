"""Null samples, and the defaults of `analyze_clusters` that depend on them."""

from itertools import islice

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.stats import kstest, norm
from sklearn.metrics import adjusted_rand_score

import basinscope
from basinscope.analysis.algorithms.communities.fit import fit_clusters
from basinscope.analysis.algorithms.sampling import iterate_gaussian_samples
from tests.analysis.test_communities import create_mixture, predict_labels


@pytest.mark.parametrize("shape", [(30, 4), (30, 29), (30, 80), (2, 3)])
def test_null_sample_has_the_mean_and_covariance_of_the_data(shape):
    rng = np.random.default_rng(0)
    vectors = rng.lognormal(size=shape) + 100
    sample = next(iterate_gaussian_samples(vectors, rng))
    np.testing.assert_allclose(sample.mean(axis=0), vectors.mean(axis=0), atol=1e-3)
    np.testing.assert_allclose(np.cov(sample.T), np.cov(vectors.T), atol=1e-3)


def test_every_row_of_a_null_sample_is_gaussian():
    rng = np.random.default_rng(0)
    vectors = rng.lognormal(size=(100, 1))
    first_rows = [sample[0, 0] for sample in islice(iterate_gaussian_samples(vectors, rng), 300)]
    assert kstest(first_rows, norm(vectors.mean(), vectors.std()).cdf).pvalue > 0.01


def test_gaussian_with_a_steep_spectrum_is_one_cluster():
    for rng in map(np.random.default_rng, range(4)):
        vectors = (rng.normal(size=(500, 40)) / np.arange(1, 41)) @ rng.normal(size=(40, 128))
        assert basinscope.analyze_clusters(vectors).summary["clusters"] == 1


@pytest.mark.parametrize(("sizes", "column_count"), [([150, 150], 2), ([160, 40], 1), ([60, 60, 60], 2)], ids=str)
def test_blobs_that_differ_in_few_coordinates_are_found(sizes, column_count):
    labels = np.repeat(range(len(sizes)), sizes)
    vectors = np.random.default_rng(0).standard_normal((len(labels), 768))
    vectors[:, :column_count] += 14 / np.sqrt(column_count) * labels[:, None]
    result = basinscope.analyze_clusters(vectors, draws=3)
    assert adjusted_rand_score(labels, result.rows["cluster"]) == 1
    assert (result.summary["p_null_test"], result.summary["space"]) == ("valley", "raw")


def test_fragments_of_a_cluster_are_named_as_unstable():
    vectors, labels = create_mixture([200, 30], separation=16)
    result = basinscope.analyze_clusters(vectors, resolution=1, draws=5)
    stable = [cluster["cluster"] for cluster in result.summary["each_cluster"] if cluster["stable"]]
    assert stable == np.unique(result.rows["cluster"][labels == 1]).tolist()
    cluster_count, notes = result.summary["clusters"], " ".join(result.summary["notes"])
    assert f"{cluster_count - 1} of the {cluster_count} clusters are not reproduced" in notes


@pytest.mark.parametrize(("separation", "expected_count"), [(0, 1), (8, 6)])
def test_sparse_codes_are_tested_on_the_vectors_that_they_encode(separation, expected_count):
    vectors = create_mixture([30] * 6, separation=separation)[0]
    activations = vectors @ np.random.default_rng(1).standard_normal((32, 1_000))
    codes = csr_array(activations * (activations > np.quantile(activations, 0.98, axis=1, keepdims=True)))
    fit = fit_clusters(codes, "whitened", None, sample_count=3, seed=0, sae_inputs=vectors)
    assert predict_labels(fit).max() + 1 == expected_count


@pytest.mark.parametrize("space", ["cosine", "whitened"])
def test_gaussian_control_is_transformed_as_the_data_is(space):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((300, 4)) @ rng.standard_normal((4, 32))
    summary = basinscope.analyze_local(vectors, space=space).summary
    # Row normalization leaves a 3-sphere of the 4 dimensions.
    assert summary["median_dimension"] == pytest.approx(3, abs=0.3)
    assert summary["gaussian_median_dimension"] == pytest.approx(3, abs=0.3)


def test_layer_scan_reports_no_significant_p_value_for_noise():
    rows = basinscope.analyze_layers(np.random.default_rng(0).standard_normal((60, 20))).rows
    assert not (rows[["p_shuffle", "p_null"]].astype(float) <= 0.05).any(axis=None)
