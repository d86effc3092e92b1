"""Batches of a store's vectors in bounded memory, for training."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from basinscope.core.errors import require_at_least
from basinscope.prompts.selection import RowCondition, select_rows
from basinscope.store.schema.manifest import ActivationKey

if TYPE_CHECKING:
    from basinscope.store.reader import StoreReader

type Batch = tuple[np.ndarray, np.ndarray]
"""Float32 vectors, and the row in the prompt table of each."""


def iter_batches(
    store: StoreReader,
    key: ActivationKey,
    where: RowCondition | None,
    batch_size: int,
    *,
    seed: int,
    buffer_bytes: int,
    skip_first_token: bool,
) -> Iterator[Batch]:
    """Validate the arguments at once, and return an iterator that reads each window once, in random order."""
    require_at_least("batch_size", batch_size, 1)
    require_at_least("seed", seed, 0)
    rng = np.random.default_rng(seed)
    rows = select_rows(store.prompts.iloc[: store.get_readable_prompts(key)], where)
    vector_counts = store.tokens.lengths if key.tokens == "all" else np.ones(rows[-1] + 1, dtype=np.int64)
    windows = np.split(rows, np.flatnonzero(np.diff(rows // store.manifest.window_rows)) + 1)

    def read_window(index: int) -> Batch:
        window = windows[index]
        vectors, prompt_rows = store.read_rows(key, window), window.repeat(vector_counts[window])
        row_mask = store.get_default_rows(key, window) if skip_first_token else slice(None)
        return vectors[row_mask], prompt_rows[row_mask]

    width = store.manifest.get_array_spec(key).shape[1]
    capacity = min(int(vector_counts[rows].sum()), max(batch_size, buffer_bytes // (4 * width)))
    blocks = map(read_window, rng.permutation(len(windows)))
    return _shuffle_blocks(blocks, np.empty((capacity, width), np.float32), min(batch_size, capacity), rng)


def _shuffle_blocks(
    blocks: Iterable[Batch], buffer: np.ndarray, batch_size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Whenever `buffer` is full, emit a random batch from it and refill those slots."""
    buffer_rows, free_slots = np.empty(len(buffer), np.int64), np.arange(len(buffer))
    for vectors, rows in blocks:
        while len(rows):
            if not len(free_slots):
                free_slots = rng.choice(len(buffer), batch_size, replace=False)
                yield buffer[free_slots], buffer_rows[free_slots]
            count = min(len(rows), len(free_slots))
            buffer[free_slots[:count]], buffer_rows[free_slots[:count]] = vectors[:count], rows[:count]
            vectors, rows, free_slots = vectors[count:], rows[count:], free_slots[count:]
    remaining_slots = rng.permutation(np.delete(np.arange(len(buffer)), free_slots))
    for start in range(0, len(remaining_slots), batch_size):
        slots = remaining_slots[start : start + batch_size]
        yield buffer[slots], buffer_rows[slots]
