"""Statistics of integer labels."""

import numpy as np
from scipy.sparse import csr_array


def compute_adjusted_rand_index(a: np.ndarray, b: np.ndarray) -> float:
    """Noise counts as one more group. Faster than scikit-learn's, since scans call it thousands of times."""
    pairs_a, pairs_b, pairs_both = map(_count_same_label_pairs, (a, b, (a + 1) * (b.max() + 2) + b))
    if pairs_a == pairs_b == pairs_both:
        return 1.0
    expected = pairs_a * pairs_b / (len(a) * (len(a) - 1) // 2)
    return (pairs_both - expected) / ((pairs_a + pairs_b) / 2 - expected)


def _count_same_label_pairs(labels: np.ndarray) -> int:
    sizes = np.unique(labels, return_counts=True)[1]
    return int(sizes @ (sizes - 1)) // 2


def build_averaging_matrix(labels: np.ndarray, label_count: int) -> csr_array:
    """Return the matrix whose product with the points is each label's mean. Negative labels are ignored."""
    members = np.flatnonzero(labels >= 0)
    weights = 1 / np.bincount(labels[members])[labels[members]]
    return csr_array((weights, (labels[members], members)), shape=(label_count, len(labels)))
