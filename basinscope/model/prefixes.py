"""Shared prefixes of token sequences. Needs no torch, so that a capture can be scheduled without a model."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np

_BYTES_PER_KEY = 8
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1_536, 16_384
_MIN_PREFIX_TOKENS = 24
_OVERLAP_TOKENS = 2
# The last space between two words that at least 24 characters follow. No pre-token spans it and depends on later text.
_LAST_WORD_BOUNDARY = re.compile(r".*\w(?= \w.{24})", re.DOTALL)

type TokenizedText = tuple[list[int], np.ndarray]
"""A text's token ids, and the int32 character offset at which each token ends."""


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


def tokenize_prefix_once(tokenize: Callable[[list[str]], list[TokenizedText]], texts: list[str]) -> list[TokenizedText]:
    """Return `tokenize(texts)` for a BPE tokenizer, from the first text's tokens and the tokens of each text's tail.

    A token sequence is BPE's output if and only if each adjacent pair is, so two sequences that agree on some tokens
    can be joined there. A text whose tail disagrees with the first text around the word boundary is tokenized whole.
    """
    prefix = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
    if len(texts) < 3 or not (boundary := _LAST_WORD_BOUNDARY.match(prefix)):
        return tokenize(texts)
    ((ids, ends),) = tokenize(texts[:1])
    start = int(np.count_nonzero(ends <= boundary.end())) - _OVERLAP_TOKENS
    if start < _MIN_PREFIX_TOKENS:
        return tokenize(texts)
    # A tail's first tokens may differ, for example by SentencePiece's leading space, so it begins before `start`.
    cut = int(ends[start - 1 - _OVERLAP_TOKENS])
    tails = tokenize([text[cut:] for text in texts])
    first_ids, first_ends = tails[0]
    skipped = len(first_ids) - (len(ids) - start)
    if skipped < 1 or first_ids[skipped:] != ids[start:] or (first_ends[skipped:] + cut != ends[start:]).any():
        return tokenize(texts)
    stop = skipped + 2 * _OVERLAP_TOKENS
    head_ids, head_ends, expected_ids = ids[:start], ends[:start], first_ids[:stop]
    return [
        (head_ids + tail_ids[skipped:], np.concatenate([head_ends, tail_ends[skipped:] + cut]))
        if tail_ids[:stop] == expected_ids
        else tokenize([text])[0]
        for text, (tail_ids, tail_ends) in zip(texts, tails, strict=True)
    ]


def _count_shared_bytes(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (difference.bit_length() + 7) // 8
