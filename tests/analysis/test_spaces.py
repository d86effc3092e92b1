import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist
from sklearn.preprocessing import StandardScaler, normalize

from basinscope.analysis.algorithms.points import to_dense
from basinscope.analysis.algorithms.spaces import TRANSFORMED_SPACES, fit_space_transform


def create_vectors(row_count=600, width=12):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((row_count, width)) @ rng.standard_normal((width, width)) + 3).astype(np.float32)


def test_standardized_and_cosine_match_scikit_learn():
    vectors = create_vectors()
    standardized, cosine = (fit_space_transform(space, vectors)(vectors) for space in ("standardized", "cosine"))
    np.testing.assert_allclose(standardized, StandardScaler().fit_transform(vectors), atol=1e-5)
    np.testing.assert_allclose(cosine, normalize(vectors), atol=1e-6)


def test_whitened_distances_match_exact_svd():
    vectors = create_vectors()
    scaled = normalize(StandardScaler().fit_transform(vectors.astype(float)))
    left, singular_values, _ = np.linalg.svd(scaled - scaled.mean(axis=0), full_matrices=False)
    expected = normalize(left * np.sqrt(singular_values))
    np.testing.assert_allclose(pdist(fit_space_transform("whitened", vectors)(vectors)), pdist(expected), atol=1e-3)


@pytest.mark.parametrize(("row_count", "expected_width"), [(9, 8), (100, 25), (4_100, 128)])
def test_whitened_width_grows_with_square_root_of_row_count(row_count, expected_width):
    vectors = np.random.default_rng(0).standard_normal((row_count, 140))
    assert fit_space_transform("whitened", vectors)(vectors).shape == (row_count, expected_width)


@pytest.mark.parametrize("space", TRANSFORMED_SPACES)
def test_pickled_transform_of_one_block_equals_its_rows_of_the_full_output(space):
    vectors = create_vectors()
    original = vectors.copy()
    transform = fit_space_transform(space, vectors)
    actual = pickle.loads(pickle.dumps(transform))(vectors[500:530])
    np.testing.assert_allclose(actual, transform(vectors)[500:530], atol=1e-5)
    np.testing.assert_array_equal(vectors, original)


@pytest.mark.parametrize("space", ["standardized", "cosine"])
def test_sparse_input_gives_the_distances_of_dense_input(space):
    vectors = np.maximum(create_vectors(50) - 5, 0)
    sparse = csr_array(vectors)
    actual = to_dense(fit_space_transform(space, sparse)(sparse))
    np.testing.assert_allclose(pdist(actual), pdist(fit_space_transform(space, vectors)(vectors)), atol=1e-4)


def test_rounding_error_of_a_constant_coordinate_is_not_amplified():
    vectors = create_vectors()
    vectors[:, 0] = 100 + 1e-5 * vectors[:, 0]
    assert not fit_space_transform("standardized", vectors)(vectors)[:, 0].any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("space", TRANSFORMED_SPACES)
@pytest.mark.parametrize("row_count", [1, 20])
def test_zero_vectors_stay_zero(space, row_count):
    vectors = np.zeros((row_count, 5), dtype=np.float32)
    assert not fit_space_transform(space, vectors)(vectors).any()
