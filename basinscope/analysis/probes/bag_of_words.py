"""A predictor from the prompts' words alone, as the baseline that a probe has to beat."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from basinscope.analysis.algorithms.text.words import count_words

_MAX_SVM_CLASSES = 256
"""An SVM fits a dense weight vector on every row for each class, so more classes use their sparse centroids."""
_BLOCK_ROWS = 256


def predict_from_text(
    texts: Sequence[str], labels: np.ndarray, folds: np.ndarray, is_training: np.ndarray
) -> np.ndarray | None:
    """Predict each fold from the other folds' training rows, with TF-IDF and a linear model. None without text.

    Integer `labels` are classes, and floats are the values of a regression.
    """
    counts, words = count_words(texts)
    if not words:
        return None
    from sklearn.feature_extraction.text import TfidfTransformer

    is_numeric = labels.dtype.kind == "f"
    classify = _classify_by_svm if labels.max() < _MAX_SVM_CLASSES else _classify_by_centroid
    predict = _predict_by_ridge if is_numeric else classify
    predictions = np.empty_like(labels)
    for fold in np.unique(folds):
        training, test = is_training & (folds != fold), folds == fold
        vocabulary = np.unique(counts[training].indices)
        if not len(vocabulary) or len(np.unique(labels[training])) == 1:
            predictions[test] = labels[training].mean() if is_numeric else np.bincount(labels[training]).argmax()
            continue
        features = counts[:, vocabulary]
        features = csr_array(TfidfTransformer().fit(features[training]).transform(features))
        predictions[test] = predict(features[training], labels[training], features[test])
    return predictions


def _predict_by_ridge(features: csr_array, values: np.ndarray, test_features: csr_array) -> np.ndarray:
    from sklearn.linear_model import Ridge

    return Ridge().fit(features, values).predict(test_features)


def _classify_by_svm(features: csr_array, labels: np.ndarray, test_features: csr_array) -> np.ndarray:
    from sklearn.svm import LinearSVC

    # A rare class has a large weight, with which the solver can need more than its default of 1,000 iterations.
    classifier = LinearSVC(class_weight="balanced", max_iter=100_000, random_state=0)
    return classifier.fit(features, labels).predict(test_features)


def _classify_by_centroid(features: csr_array, labels: np.ndarray, test_features: csr_array) -> np.ndarray:
    """The class whose centroid has the highest cosine."""
    from sklearn.preprocessing import normalize

    centroids = normalize(csr_array((np.ones(len(labels)), (labels, np.arange(len(labels))))) @ features).T.tocsr()
    starts = range(0, test_features.shape[0], _BLOCK_ROWS)
    return np.concatenate([(test_features[row : row + _BLOCK_ROWS] @ centroids).toarray().argmax(1) for row in starts])
