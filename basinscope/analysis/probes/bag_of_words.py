"""A classifier of the prompts' words alone, as the baseline that a probe has to beat."""

import warnings
from collections.abc import Sequence

import numpy as np

# Each Chinese or Japanese character, each run of word characters, and each punctuation mark is a token.
TOKEN_PATTERN = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|[^\w\s]"


def predict_from_text(
    texts: Sequence[str], labels: np.ndarray, folds: np.ndarray, is_training: np.ndarray
) -> np.ndarray | None:
    """Predict each fold from the other folds' training rows, with TF-IDF and a linear SVM. None without text."""
    if not any(text.strip() for text in texts):
        return None
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
    from sklearn.svm import LinearSVC

    counts = CountVectorizer(token_pattern=TOKEN_PATTERN).fit_transform(texts)
    predictions = np.empty_like(labels)
    for fold in np.unique(folds):
        training, test = is_training & (folds != fold), folds == fold
        vocabulary = np.unique(counts[training].indices)
        if not len(vocabulary) or len(np.unique(labels[training])) == 1:
            predictions[test] = np.bincount(labels[training]).argmax()
            continue
        features = counts[:, vocabulary]
        features = TfidfTransformer().fit(features[training]).transform(features)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier = LinearSVC(class_weight="balanced", random_state=0).fit(features[training], labels[training])
        predictions[test] = classifier.predict(features[test])
    return predictions
