"""Gaussian controls of a dataset. They are drawn as raw vectors, and each is transformed as the data is."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.distances import PairwiseDistances
from basinscope.analysis.algorithms.points import compute_mean
from basinscope.analysis.algorithms.projection import compute_principal_coordinates
from basinscope.analysis.algorithms.sampling import iterate_gaussian_samples
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import FullDataset
from basinscope.analysis.data.transforms import transform_dataset
from basinscope.store.schema.manifest import ActivationKey

_MAX_NULL_POINTS = 3_000


def supports_gaussian_null(dataset: Dataset) -> bool:
    """False for codes, which are sparse, and where a control with as many points costs too much."""
    return not dataset.codes and dataset.space != "umap" and len(dataset) <= _MAX_NULL_POINTS


def compute_space_distances(space: str, vectors: np.ndarray) -> PairwiseDistances:
    """Fit the transform of `space` on the raw `vectors`, and return their distances in it."""
    rows = np.arange(len(vectors))
    dataset = Dataset(FullDataset(pd.DataFrame(index=rows), rows, vectors), ActivationKey("last", 0), [], None)
    return transform_dataset(space, dataset, seed=0).distances


def iterate_null_distances(space: str, vectors: np.ndarray, rng: np.random.Generator) -> Iterator[PairwiseDistances]:
    """Yield, without end, the distances in `space` of Gaussian samples with the covariance of the raw `vectors`."""
    if space == "raw" and vectors.shape[1] > len(vectors):  # the same distances in fewer dimensions
        vectors = compute_principal_coordinates(vectors - compute_mean(vectors))
    return (compute_space_distances(space, sample) for sample in iterate_gaussian_samples(vectors, rng))
