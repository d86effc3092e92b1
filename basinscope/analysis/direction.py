"""`analyze direction`: the unit difference of two groups' means, and each prompt's score along it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.nearest_centroid import compute_nearest_centroid_accuracy
from basinscope.analysis.algorithms.points import Points, compute_distances_to
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import analyze_each_layer, iterate_datasets
from basinscope.analysis.data.selection import Selection
from basinscope.analysis.data.sources import DataSource, list_stored_layers, open_source
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import FullSpace
from basinscope.prompts.selection import RowCondition, parse_conditions, select_rows
from basinscope.store.codes import SaeChoice
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_direction_file_name, get_or_compute_result

SCORES = Method(
    "scores",
    title="Directions",
    description="Each prompt's score along the direction between two groups.",
    report_order=90,
    plot="charts:draw_scores",
    command="analyze direction STORE",
)

_TOWARD, _AWAY, _OUTLIER, _OTHER = 0, 1, -2, -1
_SIDE_NAMES = ["toward", "away", "outlier", "other"]


@document_parameters
def analyze_direction(
    store: DataSource,
    toward: RowCondition,
    away: RowCondition,
    *,
    name: str | None = None,
    overwrite: bool = False,
    layer: LayerChoice | None = None,
    space: FullSpace | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
) -> Result:
    """Score each prompt along the direction from one group's mean to another's.

    Scores are measured in `space`. The direction itself is always in the stored vectors' own coordinates, or in the
    codes' if it is one of codes. A saved direction records its `site`.

    Parameters
    ----------
    store
        A store's path or URL, an open `Store`, or an array of shape `[n, d]` or `[n, layers, d]`.
    toward
        Row filters of the form `"column=value"` for the group that the direction points to.
    away
        Row filters for the group that it points from.
    name
        Save the direction of every stored layer under this name.
    overwrite
        Replace a different direction of that name.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id`, `score` and `side`. The unit vector is in
        `arrays["direction"]`.

    Examples
    --------
    >>> basinscope.analyze_direction("run.zarr", "group=fact", "group=story", name="fact").summary["gap"]
    """
    source, conditions = open_source(store), {"toward": parse_conditions(toward), "away": parse_conditions(away)}
    selection = Selection(layer, tokens, where, space, sae, keep_outliers=keep_outliers, site=site).require_unprojected(
        "A direction"
    )
    if name is not None:
        get_direction_file_name(name)  # validates the name
        if not isinstance(source, StoreReader) or selection.uses_codes:
            raise InputError("Only a direction in a store's raw vectors can be saved. Omit --name.")

    def analyze_layer(dataset: Dataset) -> Result:
        context = dataset.create_context(exact=not dataset.transform)
        return get_or_compute_result(SCORES, context, conditions, partial(_compute_scores, dataset, conditions))

    result = analyze_each_layer(analyze_layer, source, selection)
    if name is not None and isinstance(source, StoreReader):
        vectors, sides = {}, np.empty(0)
        default_key = source.resolve_activation_key(None, tokens, site)
        parameters: dict[str, object] = {**conditions, "where": parse_conditions(where), **default_key.site_parameters}
        for dataset in iterate_datasets(
            source, replace(selection, layer=list_stored_layers(source, tokens, site), space=None)
        ):
            if len(sides) != len(dataset.full_dataset):  # a partial store's layers may differ in length
                sides = _assign_sides(dataset, conditions)
            inlier_sides = np.where(dataset.is_inlier, sides, _OUTLIER)
            if np.isin([_TOWARD, _AWAY], inlier_sides).all():
                # If all prompts end in one token, the means are equal at `embed`.
                difference = _subtract_means(dataset.full_dataset.compute_means(inlier_sides, 2))
                if difference is not None:
                    vectors[dataset.activation_key] = difference
            parameters |= dataset.outlier_parameters
        by_layer = {key.layer: vector for key, vector in vectors.items()}
        result.summary["notes"] += source.results.save_direction(
            name, by_layer, parameters, list(vectors), site=default_key.site, overwrite=overwrite
        )
        result.summary = {"name": name, "saved_layers": len(vectors), **result.summary}
    return result


def _assign_sides(dataset: Dataset, conditions: dict[str, list[str]]) -> np.ndarray:
    points = dataset.full_dataset
    toward, away = select_rows(points.prompts, conditions["toward"]), select_rows(points.prompts, conditions["away"])
    if len(overlap := np.intersect1d(toward, away)):
        raise InputError(
            f"Prompt {points.ids[overlap[0]]!r} meets both --toward and --away. Choose groups that do not overlap."
        )
    sides = np.full(len(points), _OTHER)
    sides[toward], sides[away] = _TOWARD, _AWAY
    return sides


def _subtract_means(means: np.ndarray) -> np.ndarray | None:
    """Return None if the means are equal up to rounding."""
    difference = means[_TOWARD] - means[_AWAY]
    return difference if np.linalg.norm(difference) > 1e-6 * np.linalg.norm(means[_TOWARD]) else None


def _fit_direction(dataset: Dataset, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit direction, and the two groups' means."""
    means = dataset.full_dataset.compute_means(sides, 2)
    if (difference := _subtract_means(means)) is None:
        raise InputError(
            f"The two groups have the same mean at layer {dataset.layer}. Choose other groups or another layer."
        )
    return difference / np.linalg.norm(difference), means


def _compute_scores(dataset: Dataset, conditions: dict[str, list[str]]) -> Result:
    sides = np.where(dataset.is_inlier, _assign_sides(dataset, conditions), _OUTLIER)
    for side, option in (_TOWARD, "--toward"), (_AWAY, "--away"):
        if side not in sides:
            raise InputError(
                f"Every prompt of {option} is an outlier at layer {dataset.layer}. "
                "Choose another group, or pass --keep-outliers."
            )
    direction, means = _fit_direction(dataset, sides)
    values = dataset.full_dataset.map_points(partial(_compute_scores_and_distances, direction, means))
    scores, distances = values[:, 0], values[:, 1:]
    toward, away = scores[sides == _TOWARD], scores[sides == _AWAY]
    # In high dimensions, any two groups are separated along a direction that was fitted to them.
    accuracy = compute_nearest_centroid_accuracy(distances**2, sides, leave_one_out=True)
    summary = {
        "toward_prompts": len(toward),
        "away_prompts": len(away),
        "toward_score": toward.mean(),
        "away_score": away.mean(),
        "gap": toward.mean() - away.mean(),
        "held_out_accuracy": accuracy if min(len(toward), len(away)) > 1 else np.nan,
    }
    if dataset.transform:
        direction = _fit_direction(dataset.untransformed, sides)[0]
    rows = pd.DataFrame({"id": dataset.full_dataset.ids, "score": scores, "side": np.take(_SIDE_NAMES, sides)})
    return Result(SCORES.name, rows, summary, arrays={"direction": direction, **dataset.untransformed.feature_columns})


def _compute_scores_and_distances(direction: np.ndarray, means: np.ndarray, block: Points) -> np.ndarray:
    return np.column_stack([block @ direction, *(compute_distances_to(block, mean) for mean in means)])
