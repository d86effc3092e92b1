"""The transforms of `--space standardized`, `cosine` and `whitened`.

A transform is fitted once and then applied to any block of vectors. It is picklable, so Dask workers can apply it.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import diags_array, issparse

from basinscope.analysis.algorithms.points import Points, compute_mean, compute_squared_norms
from basinscope.analysis.algorithms.projection import fit_truncated_pca

TRANSFORMED_SPACES = ("standardized", "cosine", "whitened")

_COMPONENTS_PER_SQRT_ROW_COUNT = 2.5
_MIN_COMPONENTS, _MAX_COMPONENTS = 8, 128
_MAX_PCA_ROWS = 4_000
_ROUNDING_TOLERANCE = 1e-5
"""A standard deviation below this fraction of the values' magnitude is float32 rounding error."""
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class LinearProjection:
    """The map `vectors @ axes - offset`, optionally followed by normalization to length 1."""

    axes: np.ndarray
    offset: np.ndarray | float = 0.0
    normalizes_rows: bool = False

    def __call__(self, vectors: Points) -> np.ndarray:
        coordinates = (vectors @ self.axes - self.offset).astype(np.float32, copy=False)
        return normalize_rows(coordinates) if self.normalizes_rows else coordinates


@dataclass(frozen=True)
class SpaceTransform:
    """Standardizes, normalizes and projects, in that order. A step whose field is unset is skipped."""

    mean: np.ndarray | None = None
    """Unset for sparse codes, which centering would make dense."""
    inverse_std: np.ndarray | None = None
    """0 for a constant coordinate."""
    normalizes_rows: bool = False
    projection: LinearProjection | None = None

    def __call__(self, vectors: Points) -> Points:
        """Return float32 vectors. Sparse input stays sparse unless it is projected."""
        if issparse(vectors) or len(vectors) <= _BLOCK_ROWS:
            return self._transform_block(vectors)
        return np.concatenate([self._transform_block(block) for block in _split_rows(vectors)])

    def _transform_block(self, vectors: Points) -> Points:
        if self.mean is not None:
            vectors = vectors - self.mean
        vectors = vectors.astype(np.float32, copy=False)
        if self.inverse_std is not None:
            vectors = vectors @ diags_array(self.inverse_std) if issparse(vectors) else vectors * self.inverse_std
        if self.normalizes_rows:
            vectors = normalize_rows(vectors)
        return vectors if self.projection is None else self.projection(vectors)


def fit_space_transform(space: str, vectors: Points) -> SpaceTransform:
    """Fit one of `TRANSFORMED_SPACES` on `vectors`. It is the identity for `raw` and `codes`."""
    if space != "whitened":
        return _fit_scaling(space, vectors)
    transform = fit_pca_transform(space, vectors)
    assert transform.projection is not None
    weights = compute_whitening_weights(transform(vectors))
    axes, offset = transform.projection.axes * weights, transform.projection.offset * weights
    return replace(transform, projection=LinearProjection(axes, offset, normalizes_rows=True))


def fit_pca_transform(space: str, vectors: Points) -> SpaceTransform:
    """Fit the scaling of `space`, followed by a projection onto 2.5 sqrt(n) principal axes, from 8 to 128.

    It is fitted on a fixed sample of at most 4,000 rows. Axes without variance are dropped, except the first.
    """
    row_count = vectors.shape[0]
    if row_count > _MAX_PCA_ROWS:
        vectors = vectors[np.sort(np.random.default_rng(0).choice(row_count, _MAX_PCA_ROWS, replace=False))]
    scaling = _fit_scaling(space, vectors)
    vectors = scaling(vectors)
    component_count = round(np.clip(_COMPONENTS_PER_SQRT_ROW_COUNT * row_count**0.5, _MIN_COMPONENTS, _MAX_COMPONENTS))
    if issparse(vectors) and min(vectors.shape) <= component_count:
        vectors = vectors.toarray()
    pca = fit_truncated_pca(vectors, min(component_count, *vectors.shape))
    rank = max(1, int((pca.singular_values_ > _ROUNDING_TOLERANCE * pca.singular_values_[0]).sum()))
    axes = np.ascontiguousarray(pca.components_[:rank].T)
    return replace(scaling, projection=LinearProjection(axes, pca.mean_ @ axes))


def _fit_scaling(space: str, vectors: Points) -> SpaceTransform:
    """Fit the steps of `space` that precede a projection. It is the identity for `raw` and `codes`."""
    if space not in ("standardized", "whitened"):
        return SpaceTransform(normalizes_rows=space == "cosine")
    mean = compute_mean(vectors)
    std = np.sqrt(_compute_variances(vectors, mean))
    is_constant = std <= _ROUNDING_TOLERANCE * np.maximum(np.abs(mean), np.median(np.abs(mean)))
    inverse_std = (1 / np.where(is_constant, np.inf, std)).astype(np.float32)
    center = None if issparse(vectors) else mean.astype(np.result_type(vectors.dtype, np.float32))
    return SpaceTransform(center, inverse_std, normalizes_rows=space == "whitened")


def _compute_variances(vectors: Points, mean: np.ndarray) -> np.ndarray:
    if issparse(vectors):
        return np.maximum(compute_mean(vectors.multiply(vectors)) - mean**2, 0)
    return np.sum([compute_squared_norms((block - mean).T) for block in _split_rows(vectors)], axis=0) / len(vectors)


def _split_rows(vectors: np.ndarray) -> list[np.ndarray]:
    """Return views that bound the size of temporary arrays."""
    return [vectors[start : start + _BLOCK_ROWS] for start in range(0, len(vectors), _BLOCK_ROWS)]


def compute_whitening_weights(scores: np.ndarray) -> np.ndarray:
    """Return 1 / sqrt(standard deviation) of each column. Full whitening would weight noise as highly as signal."""
    std = scores.std(axis=0)
    return 1 / np.sqrt(np.where(std > 0, std, 1))


def normalize_rows(vectors: Points) -> Points:
    """Scale each row to length 1. A zero row stays zero."""
    norms = np.sqrt(compute_squared_norms(vectors))
    inverse_norms = 1 / np.where(norms > 0, norms, 1)
    return diags_array(inverse_norms) @ vectors if issparse(vectors) else vectors * inverse_norms[:, None]
