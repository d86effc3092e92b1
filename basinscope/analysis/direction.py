"""`analyze direction`: the unit difference of two groups' means, and each prompt's score along it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.points import Points
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import FullDataset
from basinscope.analysis.data.pipeline import analyze_each_layer, iterate_datasets
from basinscope.analysis.data.selection import Selection
from basinscope.analysis.data.sources import DataSource, list_stored_layers, open_source
from basinscope.analysis.probes.discriminant import compute_balanced_accuracy
from basinscope.analysis.probes.folds import (
    MAX_FOLDS,
    assign_folds,
    compute_row_checksums,
    find_dependent_rows,
    get_full_texts,
    merge_neighbor_groups,
)
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import FullSpace
from basinscope.prompts.selection import RowCondition, find_column, parse_conditions, select_rows
from basinscope.store.catalog.items import check_direction_name
from basinscope.store.catalog.options import list_read_columns
from basinscope.store.codes import SaeChoice
from basinscope.store.fits import FitSettings, add_layer
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum

SCORES = Method(
    "scores",
    version=2,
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
    group_by: str | None = None,
    layer: LayerChoice | None = None,
    space: FullSpace | None = None,
    sae: SaeChoice = None,
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    remove: str | None = None,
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
    group_by
        Keep prompts with the same value of this column in one fold of `held_out_accuracy`, as in `analyze_probe`.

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
    selection = Selection(
        layer, tokens, where, space, sae, keep_outliers=keep_outliers, site=site, remove=remove
    ).require_unprojected("A direction")
    if name is not None:
        check_direction_name(name)
        if not isinstance(source, StoreReader) or selection.uses_codes:
            raise InputError("Only a direction in a store's raw vectors can be saved. Omit --name.")

    fold_cache: dict[str, np.ndarray] = {}

    def analyze_layer(dataset: Dataset) -> Result:
        context = dataset.create_context(exact=not dataset.transform)
        column = group_by and find_column(dataset.full_dataset.prompts.columns, group_by)
        if dataset.removal and (removed := dataset.removal.coding.column) in list_read_columns(
            conditions, dataset.prompts.columns
        ):
            raise InputError(f"--remove {removed} would remove what --toward and --away select. Choose another column.")
        compute = partial(_compute_scores, dataset, conditions, column, fold_cache)
        return get_or_compute_result(SCORES, context, conditions | ({"group_by": column} if column else {}), compute)

    result = analyze_each_layer(analyze_layer, source, selection)
    if name is not None and isinstance(source, StoreReader):
        vectors, estimator, sides, coding = {}, dict[str, np.ndarray](), np.empty(0), None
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
                    if dataset.removal and dataset.removed_effects is not None:
                        estimator |= add_layer({"removal": dataset.removed_effects}, dataset.layer)
                        coding = dataset.removal.coding
            parameters |= dataset.outlier_parameters
        by_layer = {key.layer: vector for key, vector in vectors.items()}
        parameters |= {"tokens": default_key.tokens} | ({"remove": coding.column} if coding else {})
        origin = source.catalog.create_origin(SCORES.name, parameters, list(vectors), result=result.cache_key)
        scored_keys = [key for key, _ in selection.resolve_activation_keys(source)]
        fit = FitSettings.create(source, default_key if default_key in scored_keys else scored_keys[-1])
        if coding:
            fit.remove, fit.categories = coding.column, coding.categories
        settings = {"groups": parameters, "fit": fit.to_dict()}
        result.summary["notes"] += source.catalog.save_direction(
            name, by_layer, origin, site=default_key.site, settings=settings, estimator=estimator, overwrite=overwrite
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


def _fit_direction(dataset: Dataset, sides: np.ndarray) -> np.ndarray:
    """Return the unit direction."""
    if (difference := _subtract_means(dataset.full_dataset.compute_means(sides, 2))) is None:
        raise InputError(
            f"The two groups have the same mean at layer {dataset.layer}. Choose other groups or another layer."
        )
    return difference / np.linalg.norm(difference)


def _compute_scores(
    dataset: Dataset, conditions: dict[str, list[str]], group_by: str | None, fold_cache: dict[str, np.ndarray]
) -> Result:
    sides = np.where(dataset.is_inlier, _assign_sides(dataset, conditions), _OUTLIER)
    for side, option in (_TOWARD, "--toward"), (_AWAY, "--away"):
        if side not in sides:
            raise InputError(
                f"Every prompt of {option} is an outlier at layer {dataset.layer}. "
                "Choose another group, or pass --keep-outliers."
            )
    direction = _fit_direction(dataset, sides)
    scores = dataset.full_dataset.map_points(partial(_project, direction))
    toward, away = scores[sides == _TOWARD], scores[sides == _AWAY]
    folds = _plan_folds(dataset.full_dataset, sides, group_by, fold_cache)
    summary = {
        "toward_prompts": len(np.unique(dataset.full_dataset.rows[sides == _TOWARD])),
        "away_prompts": len(np.unique(dataset.full_dataset.rows[sides == _AWAY])),
        "toward_score": toward.mean(),
        "away_score": away.mean(),
        "gap": toward.mean() - away.mean(),
        "held_out_accuracy": _compute_held_out_accuracy(dataset, sides, folds),
    }
    if dataset.transform:
        direction = _fit_direction(dataset.untransformed, sides)
    rows = pd.DataFrame({"id": dataset.full_dataset.ids, "score": scores, "side": np.take(_SIDE_NAMES, sides)})
    return Result(SCORES.name, rows, summary, arrays={"direction": direction, **dataset.untransformed.feature_columns})


def _project(directions: np.ndarray, block: Points) -> np.ndarray:
    return block @ directions.T


def _plan_folds(
    points: FullDataset, sides: np.ndarray, group_by: str | None, cache: dict[str, np.ndarray]
) -> np.ndarray:
    """The probe's folds for the points whose `sides` is not negative. Layers share them through `cache`."""
    rows = np.flatnonzero(sides >= 0)
    prompts = points.prompts.iloc[rows]
    groups = find_dependent_rows(prompts, group_by, lambda: points.map_points(compute_row_checksums)[rows])
    if (key := compute_checksum(np.stack([rows, groups]))) not in cache:
        if not group_by:
            groups = merge_neighbor_groups(groups, get_full_texts(prompts), sides[rows])
        fold_count = min(MAX_FOLDS, pd.Series(groups).groupby(sides[rows]).nunique().min())
        cache[key] = assign_folds(sides[rows], groups, fold_count, create_rng(0))
    return cache[key]


def _compute_held_out_accuracy(dataset: Dataset, sides: np.ndarray, folds: np.ndarray) -> float:
    """The balanced accuracy of the nearer mean, fitted without the point's fold. NaN if one fold holds a whole side.

    In high dimensions, any two groups are separated along a direction that was fitted to them.
    """
    rows, is_toward = np.flatnonzero(sides >= 0), np.empty(len(folds), dtype=bool)
    if any(len(np.unique(folds[sides[rows] == side])) < 2 for side in (_TOWARD, _AWAY)):
        return np.nan
    if dataset.removal is None:
        is_toward = _predict_held_out(dataset.full_dataset, sides, folds)
    else:
        for fold in np.unique(folds):
            points = dataset.refit_removal(~np.isin(np.arange(len(sides)), rows[folds == fold]))
            is_toward[folds == fold] = _predict_held_out(points, sides, folds)[folds == fold]
    return compute_balanced_accuracy(sides[rows], np.where(is_toward, _TOWARD, _AWAY))


def _predict_held_out(points: FullDataset, sides: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """For each point of either side, whether it is nearer to the other folds' mean of `_TOWARD`."""
    rows, cell_count = np.flatnonzero(sides >= 0), 2 * (folds.max() + 1)
    cells = np.full(len(sides), -1)
    cells[rows] = 2 * folds + sides[rows]
    sizes = np.bincount(cells[rows], minlength=cell_count).reshape(-1, 2, 1)
    sums = points.compute_means(cells, cell_count).reshape(len(sizes), 2, -1) * sizes
    means = (sums.sum(axis=0) - sums) / (sizes.sum(axis=0) - sizes)
    directions = means[:, _TOWARD] - means[:, _AWAY]
    thresholds = np.einsum("fd,fd->f", directions, means.mean(axis=1))
    return points.map_points(partial(_project, directions))[rows, folds] > thresholds[folds]
