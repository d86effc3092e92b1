"""Tokenizes a batch of texts. With a BPE tokenizer, each distinct word of a large batch is tokenized once.

BPE merges across a position only if a token of the vocabulary spans it. Where no token can, a text's tokens are the
concatenation of its words' tokens. Any other text is tokenized whole.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from basinscope.core.ragged import compute_offsets, concatenate_ranges

if TYPE_CHECKING:
    from tokenizers import Tokenizer

type TokenizedText = tuple[list[int], np.ndarray]
"""A text's token ids, and the int32 character offset at which each token ends. The offsets never decrease."""

_MIN_CHARACTERS = 50_000
_CHECKED_TEXTS = 4


class _Tokens(NamedTuple):
    """The tokens of text `i` are at `offsets[i] : offsets[i + 1]`."""

    ids: np.ndarray
    ends: np.ndarray
    offsets: np.ndarray

    def split(self) -> list[TokenizedText]:
        # One running maximum serves all texts, since the high bits hold the text's index.
        high_bits = np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int64) << 32, np.diff(self.offsets))
        ids, ends = self.ids.tolist(), np.maximum.accumulate(high_bits + self.ends).astype(np.int32)
        return [(ids[start:stop], ends[start:stop]) for start, stop in pairwise(self.offsets.tolist())]


class _WordRules(NamedTuple):
    boundary_ids: np.ndarray
    """The tokens that cannot merge with a following space."""
    anchor: str
    """One letter to put before a word's space, if the tokenizer treats the start of its input differently."""


def tokenize_batch(tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool) -> list[TokenizedText]:
    """Tokenize `texts` on all cores, without the padding or truncation that a tokenizer.json may configure."""
    if tokenizer.padding or tokenizer.truncation:  # a setter raises while another thread is tokenizing
        tokenizer.no_padding()
        tokenizer.no_truncation()
    is_large = len(texts) > 2 * _CHECKED_TEXTS and sum(map(len, texts)) >= _MIN_CHARACTERS
    if is_large and not add_special_tokens and (joined := _tokenize_words_once(tokenizer, texts)):
        # A normalizer or a pre-tokenizer can be any rule, so evenly spaced texts are checked.
        sample = slice(None, None, len(texts) // _CHECKED_TEXTS)
        pairs = zip(joined[sample], _encode(tokenizer, texts[sample]).split(), strict=True)
        if all(actual[0] == expected[0] and np.array_equal(actual[1], expected[1]) for actual, expected in pairs):
            return joined
    return _encode(tokenizer, texts, add_special_tokens).split()


def _encode(tokenizer: Tokenizer, texts: Sequence[str], add_special_tokens: bool = False) -> _Tokens:
    encodings = tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
    ids = np.fromiter(chain.from_iterable(map(attrgetter("ids"), encodings)), np.int64)
    ends = np.fromiter(map(itemgetter(1), chain.from_iterable(map(attrgetter("offsets"), encodings))), np.int64)
    return _Tokens(ids, ends, compute_offsets(list(map(len, encodings))))


def _tokenize_words_once(tokenizer: Tokenizer, texts: list[str]) -> list[TokenizedText] | None:
    """Return None if the tokenizer does not allow it."""
    if not (rules := _find_word_rules(tokenizer, tokenizer.get_vocab_size())):
        return None
    distinct_words, indices, word_offsets = _split_into_words(texts)

    # These arrays have an item for each distinct word.
    has_space = np.array([word[0] == " " for word in distinct_words])
    anchor_counts = len(rules.anchor) * has_space
    word_lengths = np.array(list(map(len, distinct_words)))
    words = _encode(tokenizer, [rules.anchor + word if word[0] == " " else word for word in distinct_words])
    starts, token_counts = words.offsets[:-1] + anchor_counts, np.diff(words.offsets) - anchor_counts
    if token_counts.min() < 1:
        return None
    ends_at_boundary = np.isin(words.ids[words.offsets[1:] - 1], rules.boundary_ids)
    ends_at_boundary &= [not word[-1].isspace() for word in distinct_words]

    # These have an item for each word of each text.
    text_rows = np.repeat(np.arange(len(texts)), np.diff(word_offsets))
    is_first, is_last = np.diff(text_rows, prepend=-1) > 0, np.diff(text_rows, append=len(texts)) > 0
    is_joinable = (ends_at_boundary[indices] | is_last) & ~(has_space[indices] & is_first)
    character_offsets = compute_offsets(word_lengths[indices])
    shifts = character_offsets[:-1] - character_offsets[word_offsets[text_rows]] - anchor_counts[indices]

    token_rows = concatenate_ranges(starts[indices], token_counts[indices])
    ends = words.ends[token_rows] + np.repeat(shifts, token_counts[indices])
    joined = _Tokens(words.ids[token_rows], ends, compute_offsets(token_counts[indices])[word_offsets]).split()
    other_rows = np.unique(text_rows[~is_joinable]).tolist()
    for row, tokens in zip(other_rows, _encode(tokenizer, [texts[row] for row in other_rows]).split(), strict=True):
        joined[row] = tokens
    return joined


def _split_into_words(texts: list[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the distinct words, the index of each word of `texts` among them, and each text's offset in those indices.

    A word starts at the start of a text, or at a space that follows neither a space nor a control character.
    """
    import pyarrow

    encoded = list(map(str.encode, texts))
    content, text_starts = np.frombuffer(b"".join(encoded), np.uint8), compute_offsets(list(map(len, encoded)))
    is_start = np.pad((content[1:] == ord(" ")) & (content[:-1] > ord(" ")), 1)
    is_start[text_starts] = True
    starts = np.flatnonzero(is_start).astype(np.int64)
    words = pyarrow.LargeStringArray.from_buffers(len(starts) - 1, *map(pyarrow.py_buffer, (starts, content)))
    words = words.dictionary_encode()
    return words.dictionary.to_pylist(), words.indices.to_numpy().astype(np.int64), starts.searchsorted(text_starts)


@lru_cache(1)
def _find_word_rules(tokenizer: Tokenizer, _vocabulary_size: int) -> _WordRules | None:
    """`_vocabulary_size` invalidates the cache when a token is added."""
    added_tokens = tokenizer.get_added_tokens_decoder()
    pair = tokenizer.encode("a a", add_special_tokens=False)
    if type(tokenizer.model).__name__ != "BPE" or len(pair) < 2 or pair.offsets[0][1] != 1:
        return None
    if any(re.search(r"\S ", token.content) for token in added_tokens.values()):
        return None
    space, vocabulary = pair.tokens[1][0], tokenizer.get_vocab()
    merging_characters = {space, *re.findall(f"(.)(?={re.escape(space)})", "\0".join(vocabulary), re.DOTALL)}
    # An added token can strip the space after it, and SentencePiece adds a space there.
    ids = {index for token, index in vocabulary.items() if token[-1:] not in merging_characters} - added_tokens.keys()
    if pair.ids[0] not in ids:
        return None
    # The space before NUL is a token of its own, whose offsets may depend on whether it is the first.
    bare, anchored = _encode(tokenizer, [" \0 a", "a \0 a"]).split()
    needs_anchor = bare[0] != anchored[0][1:] or not np.array_equal(bare[1] + 1, anchored[1][1:])
    return _WordRules(np.array(list(ids)), "a" if needs_anchor else "")
