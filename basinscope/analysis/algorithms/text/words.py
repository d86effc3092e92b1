"""Splits texts into words, in any script."""

import unicodedata
from collections.abc import Iterable
from itertools import pairwise

import regex
from scipy.sparse import csr_array

# Chinese, Japanese, Thai, Lao, Khmer and Burmese have no spaces between words.
_UNSPACED = r"[\w&&[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Line_Break=Complex_Context}]]"
_UNSPACED_RUN = regex.compile(rf"({_UNSPACED}[{_UNSPACED}\p{{Mark}}]*)", regex.VERSION1)
# Unlike `re`, `regex` includes combining marks, such as vowel signs, in `\w`.
_WORD = regex.compile(r"\w+(?:'t\b)?|\S")
_GRAPHEME = regex.compile(r"\X")


def split_words(text: str) -> list[str]:
    """The lowercase words and punctuation marks. A script without spaces gives its graphemes and their bigrams."""
    if text.isascii():
        return _WORD.findall(text.lower())
    parts = _UNSPACED_RUN.split(unicodedata.normalize("NFC", text).lower().replace("\u2019", "'"))
    words = [word for part in parts[::2] for word in _WORD.findall(part)]
    for graphemes in map(split_graphemes, parts[1::2]):
        words += [*graphemes, *map("".join, pairwise(graphemes))]
    return words


def split_graphemes(text: str) -> list[str]:
    return _GRAPHEME.findall(text)


def count_words(texts: Iterable[str]) -> tuple[csr_array, list[str]]:
    """Return the counts `[texts, words]`, and the sorted words. There are no columns if every text is blank."""
    from sklearn.feature_extraction.text import CountVectorizer

    texts = list(texts)
    if not any(map(split_words, texts)):
        return csr_array((len(texts), 0)), []
    vectorizer = CountVectorizer(analyzer=split_words)
    return csr_array(vectorizer.fit_transform(texts)), vectorizer.get_feature_names_out().tolist()
