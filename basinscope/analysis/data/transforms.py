"""Step 3 of loading a dataset: transforming it into the space that `--space` names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.points import Points
from basinscope.analysis.algorithms.projection import compute_main_components, compute_umap_layout, create_projector
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.algorithms.spaces import TRANSFORMED_SPACES, fit_space_transform
from basinscope.analysis.data.dataset import AppliedTransform, Dataset
from basinscope.analysis.data.full_dataset import NearestNeighborFinder
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum

UMAP = Method("umap", version=1)


def transform_dataset(space: str | None, dataset: Dataset, seed: int) -> Dataset:
    """Fit the transform on the dataset's fitted points. The other points are transformed per block, on demand."""
    parameters: dict[str, Any] = {"space": space}
    function: Callable[[Points], Points]
    linear_part = None
    if space in TRANSFORMED_SPACES:
        function = transform = fit_space_transform(space, dataset.vectors)
        vectors = transform(dataset.vectors)
        if projection := transform.projection:
            linear_part = replace(
                transform, normalizes_rows=False, projection=replace(projection, normalizes_rows=False)
            )
    elif space == "pca":
        vectors = compute_main_components(dataset.distances.points)
        function = create_projector(dataset.vectors, vectors)
    elif space == "umap":
        vectors = _get_or_compute_layout(dataset, seed)
        function = partial(_look_up_layout, NearestNeighborFinder(dataset.vectors), vectors)
        parameters |= {"seed": seed, "layout": compute_checksum(vectors)[:16]}
    else:
        return dataset
    points = dataset.full_dataset
    transformed = replace(
        dataset,
        full_dataset=replace(points, vectors=vectors) if dataset.is_complete else replace(points, transform=function),
        features=dataset.features if space in ("standardized", "cosine") else None,
        transform=AppliedTransform(dataset, parameters, function, linear_part, partial(transform_dataset, space)),
    )
    transformed.vectors = vectors
    return transformed


def _get_or_compute_layout(dataset: Dataset, seed: int) -> np.ndarray:
    """UMAP differs between machines, so the layout is cached, and its checksum is a parameter of later results."""

    def compute_layout() -> Result:
        layout = compute_umap_layout(dataset.distances, create_rng(seed))
        return Result(UMAP.name, pd.DataFrame(), {}, arrays={"layout": layout})

    return get_or_compute_result(UMAP, dataset.create_context(), {"seed": seed}, compute_layout).arrays["layout"]


def _look_up_layout(find_nearest: NearestNeighborFinder, layout: np.ndarray, block: Points) -> np.ndarray:
    return layout[find_nearest(block)[0]]
