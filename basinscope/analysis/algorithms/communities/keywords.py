"""Keywords of each cluster's texts, by class-based TF-IDF."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

_KEYWORD_COUNT = 5
_MIN_TEXT_COUNT = 2
_WORD_PATTERN = r"(?<!\w['\u2019])\b\w\w+\b(?!['\u2019]t\b)"
"""Excludes the fragments of contractions, such as "didn" and "ve", which the stop list lacks."""


def extract_keywords(
    texts: Iterable[str], labels: np.ndarray, distances: np.ndarray, cluster_count: int
) -> list[list[str]]:
    """Rank words by the number of a cluster's texts that contain them, times their inverse document frequency.

    A word in every text, such as one of a template, scores 0 and is omitted. If no other word occurs in two of a
    cluster's texts, its keywords come from the text with the smallest of the centroid `distances`.
    """
    from sklearn.feature_extraction.text import CountVectorizer

    vectorizer = CountVectorizer(stop_words="english", token_pattern=_WORD_PATTERN, binary=True)
    try:
        occurrences = csr_array(vectorizer.fit_transform(texts))
    except ValueError:  # the vocabulary is empty, as for vectors imported without text
        return [[] for _ in range(cluster_count)]
    words = vectorizer.get_feature_names_out()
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
