"""Keywords of each cluster's texts, by class-based TF-IDF."""

from collections.abc import Iterable

import numpy as np

from basinscope.analysis.algorithms.text.words import count_words, split_graphemes

_KEYWORD_COUNT = 5
_MIN_TEXT_COUNT = 2
_CONTRACTION_SUFFIXES = {"ve", "ll", "re"}


def extract_keywords(
    texts: Iterable[str], labels: np.ndarray, distances: np.ndarray, cluster_count: int
) -> list[list[str]]:
    """Rank words by the number of a cluster's texts that contain them, times their inverse document frequency.

    A word in every text, such as one of a template, scores 0 and is omitted. If no other word occurs in two of a
    cluster's texts, its keywords come from the text with the smallest of the centroid `distances`.
    """
    word_counts, vocabulary = count_words(texts)
    columns = np.flatnonzero(_flag_content_words(vocabulary))
    words, occurrences = np.array(vocabulary, dtype=object)[columns], word_counts[:, columns] > 0
    inverse_frequencies = np.log(len(labels) / occurrences.sum(axis=0))
    keywords = []
    for label in range(cluster_count):
        members = np.flatnonzero(labels == label)
        counts = occurrences[members].sum(axis=0)
        scores = np.where(counts >= _MIN_TEXT_COUNT, counts * inverse_frequencies, 0)
        if not scores.any():
            scores = occurrences[members[distances[members].argsort()[:1]]].sum(axis=0) * inverse_frequencies
        best = np.argsort(-scores, kind="stable")[:_KEYWORD_COUNT]
        keywords.append(words[best[scores[best] > 0]].tolist())
    return keywords


def _flag_content_words(words: list[str]) -> list[bool]:
    """False for English stop words, contractions and single graphemes, which include punctuation marks."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    stop_words = ENGLISH_STOP_WORDS | _CONTRACTION_SUFFIXES
    return [word not in stop_words and "'" not in word and len(split_graphemes(word)) > 1 for word in words]
