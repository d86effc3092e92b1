"""Shared prefixes of token sequences. Needs no torch, so that a capture can be scheduled without a model."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

_BYTES_PER_KEY = 8
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1_536, 16_384


def get_pass_tokens(device_type: str) -> int:
    """The most distinct tokens in one forward pass. On a CPU, larger passes exceed the cache and run slower."""
    return _CPU_PASS_TOKENS if device_type == "cpu" else _GPU_PASS_TOKENS


def sort_by_prefix(sequences: Iterable[Sequence[int] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The lexicographic order of `sequences`, and the length of the prefix that each shares with its predecessor.

    Both arrays are in sorted order.
    """
    encoded = [np.asarray(sequence, dtype=">i8").tobytes() for sequence in sequences]
    order = sorted(range(len(encoded)), key=encoded.__getitem__)
    shared_bytes = [_count_shared_bytes(*pair) for pair in pairwise([b"", *(encoded[index] for index in order)])]
    return np.array(order, dtype=np.int64), np.array(shared_bytes, dtype=np.int64) // _BYTES_PER_KEY


def count_distinct_tokens(sequences: Sequence[Sequence[int] | np.ndarray]) -> int:
    """The number of nodes in the prefix tree of `sequences`."""
    return sum(map(len, sequences)) - int(sort_by_prefix(sequences)[1].sum())


def _count_shared_bytes(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (difference.bit_length() + 7) // 8
