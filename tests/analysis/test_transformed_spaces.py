"""An analysis in a transformed space equals the analysis of vectors that scikit-learn transformed."""

import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng
from sklearn.preprocessing import normalize, scale

import basinscope
from basinscope.analysis.algorithms.spaces import TRANSFORMED_SPACES
from tests.support.figures import assert_figure_shows

LABELS = np.repeat([0, 1], 60)
REFERENCE_TRANSFORMS = {"standardized": scale, "cosine": normalize}


@pytest.fixture(scope="module")
def vectors():
    """Two clusters, whose raw distances are dominated by the noise in one coordinate."""
    values = 5 + default_rng(0).standard_normal((120, 24))
    values[:, 1:] += 6 * LABELS[:, None]
    values[:, 0] = 500 * default_rng(1).uniform(1, 2, 120)
    return values.astype(np.float32)


def create_store(path, vectors):
    basinscope.import_vectors(vectors, path, prompts=pd.DataFrame({"text": "x", "group": LABELS}))
    return path


@pytest.mark.parametrize("space", REFERENCE_TRANSFORMS)
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("layers", {"shuffles": 10, "draws": 0}),
        ("basins", {"draws": 1}),
        ("centroids", {"by": "group"}),
        ("voids", {"by": "group"}),
        ("detours", {"draws": 0, "by": "group"}),
        ("local", {"draws": 0}),
        ("direction", {"toward": "group=0", "away": "group=1"}),
    ],
)
def test_results_match_those_of_sklearn_transformed_vectors(tmp_path, vectors, space, method, options):
    analyze, store = getattr(basinscope, f"analyze_{method}"), create_store(tmp_path / "raw", vectors)
    analyze(store, **options)  # a cached raw result must not be served
    actual = analyze(store, space=space, **options)
    transformed = REFERENCE_TRANSFORMS[space](vectors.astype(np.float64))
    expected = analyze(create_store(tmp_path / "transformed", transformed), **options)
    pd.testing.assert_frame_equal(actual.rows, expected.rows, rtol=2e-3, atol=1e-6)
    assert actual.parameters["space"] == space
    if space == "cosine":  # no figure distinguishes the transformed spaces
        assert_figure_shows(actual)


@pytest.mark.slow
@pytest.mark.parametrize("max_points", [100, 20_000])
@pytest.mark.parametrize("space", ["standardized", "whitened"])
def test_scaling_recovers_clusters_that_one_coordinate_hides(tmp_path, vectors, space, max_points):
    store = create_store(tmp_path, vectors)
    assert basinscope.analyze_basins(store, draws=0).summary["ari_with_groups"] < 0.3
    assert (
        basinscope.analyze_basins(store, space=space, max_points=max_points, draws=0).summary["ari_with_groups"] > 0.8
    )


def test_whitening_does_not_split_a_gaussian_with_one_dominant_axis():
    """Row normalization maps the two ends of that axis to two modes."""
    for seed in range(3):
        rng = default_rng(seed)
        points = 10 * rng.standard_normal((400, 1)) + rng.standard_normal((400, 6))
        assert basinscope.analyze_basins(points, space="whitened", draws=0).summary["basins"] == 1
        assert basinscope.analyze_layers(points, space="whitened", shuffles=0).rows["p_null"][0] > 0.05


@pytest.mark.parametrize("space", TRANSFORMED_SPACES)
def test_directions_are_in_raw_coordinates(tmp_path, vectors, space):
    store = create_store(tmp_path, vectors)
    result = basinscope.analyze_direction(store, "group=0", "group=1", space=space, name="d")
    means = np.array([vectors[label == LABELS].mean(axis=0, dtype=np.float64) for label in (0, 1)])
    (expected,) = normalize([means[0] - means[1]])
    assert np.allclose(basinscope.open(store).direction("d"), expected, atol=1e-6)
    assert np.allclose(result.arrays["direction"], expected, atol=1e-6)
    centroids = basinscope.analyze_centroids(store, by="group", space=space, direction="d")
    assert np.allclose(centroids.rows["mean_score"], means @ expected, rtol=1e-5)


def test_standardized_compare_is_invariant_to_coordinate_scales(vectors):
    rescaled = vectors * np.geomspace(1e-3, 1e3, 24)
    raw, standardized = (
        basinscope.analyze_compare(vectors, rescaled, space=space, draws=0).rows["value"]
        for space in ("raw", "standardized")
    )
    assert raw[0] < 0.5 and standardized.tolist() == pytest.approx([1, 1, 1, 1], abs=1e-4)


def test_cosine_trajectories_are_measured_between_unit_vectors(tmp_path, prompts, llama):
    basinscope.capture_prompts(prompts, llama, tmp_path / "s", layer=1, generate=4)
    paths = basinscope.open(tmp_path / "s").trajectories()
    expected = [pd.Series(np.linalg.norm(np.diff(normalize(path), axis=0), axis=1)).mean() for path in paths]
    actual = basinscope.analyze_trajectories(tmp_path / "s", space="cosine").rows["velocity"]
    assert np.allclose(actual, expected, rtol=1e-4, equal_nan=True) and actual.notna().any()


@pytest.mark.parametrize(
    ("space", "message"), [("whitend", "must be one of"), ("pca", "whole space"), ("codes", "not codes")]
)
def test_unsupported_space_raises_input_error(vectors, space, message):
    with pytest.raises(basinscope.InputError, match=message):
        basinscope.analyze_compare(vectors, vectors, space=space)
