"""`analyze trajectories`: the motion of the residual stream during decoding."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.dbscan import NOISE
from basinscope.analysis.algorithms.sampling import compute_permutation_p_value, create_rng
from basinscope.analysis.data.current_basins import Groups, resolve_column_groups
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import iterate_datasets, merge_layer_results
from basinscope.analysis.data.selection import ALL_POINTS, Selection
from basinscope.analysis.data.sources import get_trajectory_checksum, iterate_trajectories
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import require_at_least
from basinscope.core.layers import LayerChoice
from basinscope.core.methods import Method
from basinscope.core.result import Result
from basinscope.core.types import VectorSpace
from basinscope.prompts.columns import read_labels
from basinscope.prompts.selection import RowCondition
from basinscope.store.directions import DirectionSource, find_direction
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum

TRAJECTORIES = Method(
    "trajectories",
    version=2,
    title="Trajectories",
    description="Velocity and curvature of the residual stream during decoding.",
    report_order=120,
    plot="geometry:draw_trajectories",
    command="analyze trajectories STORE",
)

_MIN_CORRELATION_SIZE = 4


@document_parameters
def analyze_trajectories(
    store: StoreLike,
    *,
    layer: LayerChoice | None = None,
    direction: DirectionSource | None = None,
    by: str | None = None,
    draws: int = 999,
    seed: int = 0,
    space: VectorSpace | None = None,
    where: RowCondition | None = None,
    keep_outliers: bool = False,
) -> Result:
    """Measure the velocity and curvature of each prompt's decoding, in a store captured with `generate`.

    Parameters
    ----------
    direction
        Add scores along this direction, and their correlation with velocity.
    by
        The column by which the summary averages. None selects `group`.
    draws
        The number of random directions in the control. 0 skips it.
    space
        The space of velocity and curvature, fitted on the prompts' last tokens. Scores always use the raw vectors.

    Returns
    -------
    Result
        One row per layer and prompt, with the columns `layer`, `id`, `steps`, `velocity`, `curvature`, `text` and,
        if there are groups, `group`. A direction adds `score`, `decoding_score` and `gap`.

    Examples
    --------
    >>> basinscope.analyze_trajectories("run.zarr", direction="fact").summary["r"]
    """
    require_at_least("--draws", draws, 0)
    store, results = open_store(store), []
    layers = store.resolve_generated_layers(layer)
    resolved = None if direction is None else find_direction(store, direction)
    selection = Selection(layers, "last", where, space, max_points=ALL_POINTS, keep_outliers=keep_outliers)
    for dataset in iterate_datasets(store, selection.require_vectors("A trajectory")):
        groups = resolve_column_groups(dataset, by)
        column, unit, group_distance = groups.column if groups else None, None, np.nan
        parameters: dict[str, Any] = {"direction": None, "by": column, "draws": draws, "seed": seed, "fingerprints": {}}
        if resolved:
            unit, group_distance = resolved.get_unit_vector(dataset.layer), resolved.get_group_distance(dataset.layer)
            parameters |= {"direction": resolved.name, "fingerprints": {resolved.name: resolved.fingerprint}}
        inputs = [get_trajectory_checksum(store, dataset.layer), compute_checksum(unit), group_distance]
        compute = partial(_measure_trajectories, store, dataset, groups, unit, group_distance, draws, seed)
        context = dataset.create_context(column)
        results.append(get_or_compute_result(TRAJECTORIES, context, parameters, compute, depends_on=inputs))
    return merge_layer_results(results, store, layer is None)


def measure_motion(path: np.ndarray) -> dict[str, float]:
    """Return the mean step length, and the mean angle between steps in radians. NaN if `path` is too short."""
    steps = np.diff(path.astype(np.float64), axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    is_nonzero = lengths > 1e-5 * np.linalg.norm(path[1:], axis=1)  # a rounding error has no direction
    units = steps[is_nonzero] / lengths[is_nonzero, None]
    angles = np.arccos(np.clip((units[1:] * units[:-1]).sum(axis=1), -1, 1))
    return {
        "steps": len(path),
        "velocity": lengths.mean() if len(lengths) else np.nan,
        "curvature": angles.mean() if len(angles) else np.nan,
    }


def _measure_trajectories(
    store: StoreReader,
    dataset: Dataset,
    groups: Groups | None,
    unit: np.ndarray | None,
    group_distance: float,
    control_count: int,
    seed: int,
) -> Result:
    records = []
    for path in iterate_trajectories(store, dataset.layer, dataset.rows):
        record = measure_motion(dataset.transform.apply(path) if dataset.transform else path)
        if unit is not None:
            scores = path.astype(np.float64) @ unit
            decoding_score = scores[1:].mean() if len(scores) > 1 else np.nan
            record |= {"score": scores[0], "decoding_score": decoding_score, "gap": scores[0] - decoding_score}
        records.append(record)
    rows, notes = pd.DataFrame(records), []
    summary: dict[str, Any] = {"mean_velocity": rows["velocity"].mean(), "mean_curvature": rows["curvature"].mean()}
    names = pd.Series("all", rows.index)
    if groups:
        names = dataset.prompts[groups.column].where(groups.labels[dataset.point_indices] != NOISE)
    means = rows.drop(columns="steps").groupby(names.to_numpy(), sort=False).mean()
    has_velocity = rows["velocity"].notna().to_numpy()
    if not has_velocity.all():
        notes.append(f"{(~has_velocity).sum():,} prompt(s) decoded only one step, so they have no velocity.")
    if unit is not None:
        means["gap_in_group_gaps"] = means["gap"] / group_distance
        vectors = dataset.untransformed.vectors[has_velocity]
        summary |= measure_correlation(
            rows[has_velocity], names[has_velocity], vectors, control_count, create_rng(seed)
        )
        if summary["r"] is None:
            notes.append(f"A correlation needs {_MIN_CORRELATION_SIZE} prompts whose scores and velocities vary.")
    means.insert(0, "prompts", names.value_counts())
    rows.insert(0, "id", dataset.ids)
    if groups:
        rows.insert(1, "group", read_labels(dataset.prompts[groups.column]))
    rows["text"] = store.read_continuations(dataset.rows)
    each_group = means.reset_index(names="group").to_dict("records")
    return Result(TRAJECTORIES.name, rows, {**summary, "each_group": each_group, "notes": notes})


def measure_correlation(
    rows: pd.DataFrame, groups: pd.Series, vectors: np.ndarray, control_count: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Return Pearson's r of score and velocity, with two controls: r within groups, and r along random directions."""
    from scipy.stats import pearsonr

    values = rows[["score", "velocity"]]
    if len(rows) < _MIN_CORRELATION_SIZE or not (values.std() > 1e-5 * values.abs().mean()).all():
        return dict.fromkeys(("r", "p_value", "r_interval"))
    test = pearsonr(values["score"], values["velocity"])
    summary = {"r": test.statistic, "p_value": test.pvalue, "r_interval": list(test.confidence_interval())}
    residuals = values - values.groupby(groups.to_numpy()).transform("mean")
    if 1 < groups.nunique() <= groups.count() - _MIN_CORRELATION_SIZE and (residuals.std() > 1e-5 * values.std()).all():
        summary["r_within_groups"] = residuals["score"].corr(residuals["velocity"])
    if control_count:
        directions = rng.standard_normal((vectors.shape[1], control_count), dtype=np.float32)
        controls = pearsonr((vectors - vectors.mean(axis=0)) @ directions, values[["velocity"]].to_numpy(), axis=0)
        summary["p_random_direction"] = compute_permutation_p_value(abs(test.statistic), np.abs(controls.statistic))
    return summary
