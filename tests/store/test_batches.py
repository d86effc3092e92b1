import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import basinscope
from basinscope.core.errors import InputError


@pytest.fixture(scope="module")
def numbered_store(tmp_path_factory):
    """Every coordinate of a vector is its row number."""
    path = tmp_path_factory.mktemp("batches") / "run.zarr"
    basinscope.import_vectors(np.arange(700.0)[:, None].repeat(4, axis=1), path)
    return basinscope.open(path)


@given(batch_size=st.integers(1, 800), buffer_bytes=st.integers(0, 16 * 800))
def test_each_vector_is_yielded_once_with_its_row(numbered_store, batch_size, buffer_bytes):
    batches = list(numbered_store.iter_batches(batch_size, buffer_bytes=buffer_bytes, return_rows=True))
    vectors, rows = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(rows) == list(range(700)) and (vectors == rows[:, None]).all()
    assert all(len(batch) == batch_size for batch, _ in batches[:-1])


def test_order_is_shuffled_and_seeded(numbered_store):
    first, repeated, other = (next(numbered_store.iter_batches(100, seed=seed))[:, 0] for seed in (0, 0, 1))
    assert first.tolist() == repeated.tolist() != other.tolist()
    assert np.histogram(first, 4, (0, 700))[0].min() > 12


@pytest.mark.slow
def test_memory_is_bounded_by_the_buffer(tmp_path):
    basinscope.import_vectors(np.ones((16_384, 512), np.float32), tmp_path / "run.zarr")  # 32 MiB
    batches = basinscope.open(tmp_path / "run.zarr").iter_batches(128, buffer_bytes=2 << 20)
    tracemalloc.start()
    row_count, peak_bytes = sum(map(len, batches)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 16_384 and peak_bytes < 8 << 20


def test_token_vectors_can_skip_each_first_token(tmp_path, prompts, llama, small_windows):
    basinscope.capture_prompts(prompts, llama, tmp_path / "run.zarr", layer=1, tokens="all")
    store = basinscope.open(tmp_path / "run.zarr")
    batches = store.iter_batches(7, where="group=b", skip_first_token=True, return_rows=True, buffer_bytes=0)
    actual = [(row, *vector) for vectors, rows in batches for vector, row in zip(vectors, rows, strict=True)]
    assert sorted(actual) == sorted((row, *vector) for row in range(4, 8) for vector in store.vectors(rows=[row])[1:])


def test_invalid_arguments_raise_before_iteration(numbered_store):
    with pytest.raises(InputError, match="batch_size"):
        numbered_store.iter_batches(0)
