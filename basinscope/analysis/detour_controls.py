"""Controls for a detour ratio: pairs at a similar distance, the same in a Gaussian, and other values of k."""

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.sampling import compute_permutation_p_value, sample_rows
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.null_samples import iterate_null_distances, supports_gaussian_null
from basinscope.analysis.graph import compute_geodesics

_SIMILAR_FRACTION = 0.05
_MIN_SIMILAR_PAIRS = 20
_TIE_FACTOR = 0.95
"""In high dimensions, ratios concentrate at whole numbers of hops, and ratios of one hop count must tie."""
_MAX_SAMPLED_PAIRS = 4_000_000


def list_neighbor_counts(k: int, point_count: int) -> list[int]:
    """The values of k for `ratio_by_k`, in ascending order."""
    return sorted({min(max(1, round(k * factor)), point_count - 1) for factor in (0.5, 1, 2, 4)})


def compute_detour_controls(
    dataset: Dataset, pairs: np.ndarray, ratios: np.ndarray, k: int, source_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return one row per pair of point indices. A pair with no path counts as an infinite ratio."""
    distances, ratios = dataset.distances, np.nan_to_num(ratios, nan=np.inf)
    linear = distances.compute_pair_distances(*pairs.T)
    lengths, null_ratios = _sample_ratios(distances, k, source_count, rng)
    quantiles = np.searchsorted(lengths, linear) / max(1, len(lengths))
    columns: dict[str, object] = {}
    columns["similar_ratio"], columns["p_similar"] = _compare_with_null(null_ratios, quantiles, ratios)
    null_ratios = np.empty(0)
    # The Gaussian needs as many points as the data, since fewer points give shorter paths.
    if supports_gaussian_null(dataset):
        gaussian = next(iterate_null_distances(dataset.space, dataset.untransformed.vectors, rng))
        null_ratios = _sample_ratios(gaussian, k, source_count, rng)[1]
    columns["gaussian_ratio"], columns["p_gaussian"] = _compare_with_null(null_ratios, quantiles, ratios)

    ratios_by_k = {}
    sources, source_indices = np.unique(pairs[:, 0], return_inverse=True)
    for other_k in list_neighbor_counts(k, len(dataset)):
        geodesics = compute_geodesics(distances, other_k, sources)[source_indices, pairs[:, 1]]
        ratios_by_k[str(other_k)] = np.maximum(
            1, np.divide(geodesics, linear, out=np.ones(len(pairs)), where=linear > 0)
        )
    columns["ratio_by_k"] = pd.DataFrame(ratios_by_k).to_dict("records")
    return pd.DataFrame(columns)


def _sample_ratios(
    distances: PairwiseDistances, k: int, source_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Euclidean distances and the detour ratios from sampled points to all others, sorted by distance."""
    sources = sample_rows(len(distances), min(source_count, max(1, _MAX_SAMPLED_PAIRS // len(distances))), rng)
    lengths = np.concatenate([block for _, block in distances.iterate_blocks(sources)])
    is_distinct = (distances.first_copy[sources, None] != distances.first_copy) & (lengths > 0)
    lengths, geodesics = lengths[is_distinct], compute_geodesics(distances, k, sources)[is_distinct]
    order = lengths.argsort(kind="stable")
    return lengths[order], (geodesics / lengths)[order]


def _compare_with_null(null_ratios: np.ndarray, quantiles: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Return `[2, pairs]`: the median of the null ratios around each pair's distance quantile, and the p-value."""
    statistics, null_count = np.full((2, len(ratios)), np.nan), len(null_ratios)
    window_size = min(null_count, max(_MIN_SIMILAR_PAIRS, round(_SIMILAR_FRACTION * null_count)))
    for index in range(len(ratios) if window_size else 0):
        start = int(np.clip(quantiles[index] * null_count - window_size / 2, 0, null_count - window_size))
        window = null_ratios[start : start + window_size]
        statistics[:, index] = np.median(window), compute_permutation_p_value(ratios[index] * _TIE_FACTOR, window)
    return np.where(np.isfinite(statistics), statistics, np.nan)
