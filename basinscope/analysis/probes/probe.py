"""`analyze probe`: cross-validated linear classifiers or regressions of a column, at every layer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from basinscope.analysis.algorithms.points import to_dense
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.full_dataset import FullDataset
from basinscope.analysis.data.pipeline import iterate_datasets, merge_layer_results
from basinscope.analysis.data.removal import Removal
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.probes.calibration import (
    DEFAULT_FPR,
    calibrate_fit,
    require_negatives,
    select_calibration_labels,
)
from basinscope.analysis.probes.discriminant import estimate_memory
from basinscope.analysis.probes.folds import compute_row_checksums, find_dependent_rows
from basinscope.analysis.probes.linear_system import CrossValidation
from basinscope.analysis.probes.predictions import save_predictions
from basinscope.analysis.probes.regression import plan_regression_task
from basinscope.analysis.probes.saving import (
    ESTIMATOR_ARRAYS,
    create_probe_fit,
    find_positive_class,
    save_probe,
    scale_direction,
)
from basinscope.analysis.probes.task import ProbeTask, plan_task
from basinscope.core import limits
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.core.methods import Method
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.prompts.columns import read_labels
from basinscope.prompts.selection import RowCondition, find_column, parse_conditions, select_rows
from basinscope.store.catalog.items import check_direction_name
from basinscope.store.codes import SaeChoice
from basinscope.store.fits import add_layer
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_cache import ResultContext, get_or_compute_result
from basinscope.store.schema.checksums import compute_checksum

PROBE = Method(
    "probe",
    version=4,
    title="Linear probe",
    description="How well a linear model reads a column from held-out prompts, beside two controls.",
    report_order=25,
    plot="probes:draw_probe",
    command="analyze probe STORE",
)

_MAX_TRAINING_SETS = 30
_UNUSED_FOLD = -2
_MAX_SINGLE_THREAD_SIZE = 1_024
"""numpy and scipy each have a BLAS whose idle threads spin, so alternating small calls are faster on one thread."""
_TOP_HEAD_COUNT = 5
# Each fold also trains the other folds' classifiers, so at chance the accuracy varies more than `accuracy_se` implies.
_CHANCE_DEVIATION_RATIO = 1.3


@dataclass(frozen=True)
class _ProbeOptions:
    by: str
    train: list[str]
    train_by: str | None
    test_by: str | None
    group_by: str | None
    seed: int
    task: str | None
    """None for classification."""
    calibrate: list[str]
    remove: str | None

    def to_parameters(self) -> dict[str, Any]:
        optional_names = "task", "calibrate", "remove"
        return {name: value for name, value in asdict(self).items() if value or name not in optional_names}


@document_parameters
def analyze_probe(
    store: StoreLike,
    by: str,
    *,
    task: Literal["classification", "regression"] = "classification",
    train: RowCondition | None = None,
    train_by: str | None = None,
    test_by: str | None = None,
    group_by: str | None = None,
    per_head: bool = False,
    name: str | None = None,
    toward: str | None = None,
    calibrate: RowCondition | None = None,
    fpr: float | None = None,
    predictions: str | None = None,
    remove: str | None = None,
    overwrite: bool = False,
    layer: LayerChoice | None = "all",
    tokens: str | None = None,
    site: Site | None = None,
    where: RowCondition | None = None,
    space: Literal["raw", "codes"] | None = None,
    sae: SaeChoice = None,
    max_points: int = MAX_POINTS,
    keep_outliers: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> Result:
    """Predict a column from each layer with a linear model, and score it on held-out prompts.

    Parameters
    ----------
    by
        The column to predict. Prompts with an empty value are left out.
    task
        `"regression"` predicts the column's numbers with ridge regression.
    train
        Fit only on the prompts that meet these `"column=value"` conditions. All prompts are scored.
    train_by
        Fit one probe for each value of this column, which gives a transfer matrix.
    test_by
        Score each value of this column separately. None selects `train_by`.
    group_by
        Keep prompts with the same value of this column in one fold, as repeated texts always are. None keeps
        contrast pairs together: the prompts whose texts are mutual nearest neighbors.
    per_head
        Fit one probe for each attention head. It reads the site `"heads"`.
    name
        Save the probe under this name. One of two classes is also a direction.
    toward
        The class that the saved probe points to. For two classes, None selects the later one in sorted order.
    calibrate
        Do not fit or test on the prompts that meet these conditions. Their negatives set the saved threshold.
    fpr
        The false-positive rate of that threshold. None selects 0.01.
    predictions
        Save each prompt's held-out prediction at the best layer as this column. The summary gains `confusion` and
        `likely_mislabeled`, or for a regression `largest_errors`.
    remove
        Regress this column out of the vectors. The removal is fitted inside each fold.
    overwrite
        Replace a different probe or direction of the same `name`, or a captured or annotated column `predictions`.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list.
    space
        `"raw"` for the stored vectors, or `"codes"` for an SAE's codes. Either is standardized for the fit.

    Returns
    -------
    Result
        One row per layer, training set and test set, with the columns `layer`, `train`, `test`, `accuracy`
        (balanced), `auc` (two classes only), `shuffled`, `text_baseline`, `accuracy_se`, `text_margin_se` and
        `prompts`. A regression has `r2`, `mae` and `r2_se` in place of `accuracy`, `auc` and `accuracy_se`.
        With one training set, `arrays["folds"]` has each selected prompt's fold at the best layer:
        -1 if it is only tested, and -2 if it is left out. With `per_head`, there is one row per head too, with the
        column `head`, and the summary has `best_head` and `top_heads` (as `LAYER.HEAD`).

    Examples
    --------
    >>> basinscope.analyze_probe("run.zarr", "truth", train="dataset=cities", test_by="dataset").plot()
    """
    opened = open_store(store)
    if per_head:
        if site not in (None, "heads") or space == "codes" or sae is not None or name is not None:
            raise InputError(
                "--per-head scores the raw vectors of --site heads. Omit other sites, --sae, --space and --name."
            )
        site = "heads"
    selection = Selection(
        "all" if layer is None else layer, tokens, where, space, sae, seed, max_points, keep_outliers, site=site
    )
    if space not in (None, "raw", "codes"):
        raise InputError(f"--space must be raw or codes, not {space!r}: a probe standardizes its training rows itself.")
    if task not in ("classification", "regression"):
        raise InputError(f"--task must be classification or regression, not {task!r}.")
    by, is_regression = find_column(opened.prompts.columns, by), task == "regression"
    train_by, test_by, group_by, remove = (
        column and find_column(opened.prompts.columns, column)
        for column in (train_by, test_by or train_by, group_by, remove)
    )
    options = _ProbeOptions(
        by,
        parse_conditions(train),
        train_by,
        test_by,
        group_by,
        seed,
        task if is_regression else None,
        parse_conditions(calibrate),
        remove,
    )
    _check_options(options, selection, name, toward, fpr)
    fpr = DEFAULT_FPR if fpr is None else fpr

    keys, code_sets = zip(*selection.resolve_activation_keys(opened), strict=True)
    for key in keys:
        opened.get_readable_prompts(key)  # rejects a partial store on a cache hit too
    parameters = {
        **options.to_parameters(),
        "layer": [key.layer for key in keys],
        "tokens": keys[0].tokens,
        **keys[0].site_parameters,
        **({"per_head": True} if per_head else {}),
        "where": parse_conditions(where),
        "space": "codes" if selection.uses_codes else "raw",
        "sae": sae and code_sets[0] and code_sets[0].sae,  # `sae` may be a local path
        "max_points": max_points,
        "keep_outliers": bool(keep_outliers),
    }
    head_count = opened.manifest.heads.count if per_head and opened.manifest.heads else None
    if predictions is not None:
        if train_by or per_head or keys[0].tokens == "all":
            raise InputError("--predictions saves one value per prompt. Omit --train-by, --per-head and --tokens all.")
        opened.catalog.check_column_name(predictions, parameters, overwrite=overwrite)
    calibration_labels = select_calibration_labels(opened.prompts, parameters) if options.calibrate else None

    def check_classes(classes: list[str]) -> None:
        positive_class = find_positive_class(by, toward, classes)
        if calibration_labels is not None:
            require_negatives(calibration_labels, positive_class, fpr)

    result = get_or_compute_result(
        PROBE,
        ResultContext(opened.results, keys),
        parameters,
        partial(_probe_layers, opened, selection, options, head_count, check_classes, progress),
    )
    result.source = opened
    if name is not None:
        fit = create_probe_fit(opened, result, name, toward)
        if calibration_labels is not None:
            result.summary |= calibrate_fit(opened, fit, calibration_labels, fpr)
        save_probe(opened, result, fit, overwrite)
    if predictions is not None:
        save_predictions(opened, result, predictions, overwrite)
    return result


def _check_options(
    options: _ProbeOptions, selection: Selection, name: str | None, toward: str | None, fpr: float | None
) -> None:
    if name is not None:
        check_direction_name(name)
        if options.train_by or selection.uses_codes:
            raise InputError("--name saves one probe of the raw vectors. Omit --train-by, --space codes and --sae.")
    elif toward is not None:
        raise InputError("--toward orients a saved direction. Pass --name too.")
    elif options.calibrate:
        raise InputError("--calibrate sets the threshold of a saved probe. Pass --name too.")
    if options.task and (toward is not None or options.calibrate):
        raise InputError("--task regression has no classes, so it takes no --toward or --calibrate.")
    if fpr is not None and not (options.calibrate and 0 < fpr < 1):
        raise InputError(f"--fpr needs --calibrate, and a rate above 0 and below 1: it is {fpr}.")
    if options.remove == options.by:
        raise InputError(f"--remove {options.by} would remove what --by predicts. Choose another column.")
    if options.remove and selection.uses_codes:
        raise InputError("--remove needs the stored vectors. Omit --space codes and --sae.")


def _probe_layers(
    store: StoreReader,
    selection: Selection,
    options: _ProbeOptions,
    head_count: int | None,
    check_classes: Callable[[list[str]], None],
    progress: bool,
) -> Result:
    """With `head_count`, each head gets its own probe. `check_classes` may raise, and runs before the first fit."""
    results, task_cache = [], dict[str, dict[str, ProbeTask]]()
    with track_progress("Probing", len(selection.resolve_activation_keys(store)), progress) as progress_callback:
        for dataset in iterate_datasets(store, selection):
            _require_memory(dataset, class_count=2)
            vectors = to_dense(dataset.vectors)
            groups = find_dependent_rows(dataset.prompts, options.group_by, partial(compute_row_checksums, vectors))
            # Layers share their folds and text baseline, unless their outliers differ.
            if (key := compute_checksum(np.stack([dataset.rows, groups]))) not in task_cache:
                task_cache[key] = _plan_tasks(dataset, groups, options)
            _require_memory(dataset, max(len(task.classes) for task in task_cache[key].values()))
            check_classes(next(iter(task_cache[key].values())).classes)
            context = replace(dataset.create_context(options.by), cache=None)
            compute = partial(_probe_layer, dataset, vectors, task_cache[key], options.remove)
            if head_count:
                compute = partial(_probe_heads, dataset, vectors, task_cache[key], options.remove, head_count)
            results.append(get_or_compute_result(PROBE, context, {}, compute))
            progress_callback(1)
    merged = merge_layer_results(results, store, False)
    candidates, head_summary, metric = results, {}, "r2" if options.task else "accuracy"
    if head_count:
        candidates = [replace(part, rows=rows) for part in results for _, rows in part.rows.groupby("head")]
    best, *others = sorted(candidates, key=lambda part: -np.nan_to_num(part.rows[metric].mean(), nan=-1))
    if head_count:
        head_summary = {
            "best_head": best.rows["head"].iloc[0],
            "top_heads": [
                f"{part.summary['layer']}.{part.rows['head'].iloc[0]}" for part in [best, *others][:_TOP_HEAD_COUNT]
            ],
        }
    arrays: dict[str, np.ndarray] = {}
    # The weights of many classes are large, so only those of the best layer are kept.
    for part in [] if head_count else results if len(best.summary.get("classes", ())) <= 2 else [best]:
        names = part.arrays.keys() & {"direction", *ESTIMATOR_ARRAYS}
        arrays |= add_layer({name: part.arrays[name] for name in sorted(names)}, part.summary["layer"])
    arrays |= {name: array for name, array in best.arrays.items() if name not in ("direction", *ESTIMATOR_ARRAYS)}
    summary = {
        "best_layer": best.summary["layer"],
        **head_summary,
        **best.rows[[metric, *(["mae"] if options.task else []), "shuffled", "text_baseline"]].mean().to_dict(),
        **{key: value for key, value in best.summary.items() if key != "layer"},
        "notes": [*merged.summary["notes"], *_compare_with_controls(best, metric, len(candidates))],
    }
    return Result(PROBE.name, merged.rows, summary, arrays=arrays)


def _require_memory(dataset: Dataset, class_count: int) -> None:
    row_count, width = dataset.vectors.shape
    purpose = f"Probing {row_count:,} × {width:,} values for {class_count:,} classes"
    limits.require_memory(estimate_memory(row_count, width, class_count), purpose, "Lower --max-points")


def _plan_tasks(dataset: Dataset, groups: np.ndarray, options: _ProbeOptions) -> dict[str, ProbeTask]:
    """A task for each training set, by name."""
    prompts, is_calibration = dataset.prompts, np.zeros(len(dataset), dtype=bool)
    if options.calibrate and dataset.store is not None:
        is_calibration = np.isin(dataset.rows, select_rows(dataset.store.prompts, options.calibrate))

    def get_labels(column: str) -> pd.Series:
        return read_labels(prompts[column]).fillna("")

    is_selected = np.isin(np.arange(len(prompts)), select_rows(prompts, options.train))
    test_names = get_labels(options.test_by).to_numpy(object) if options.test_by else np.full(len(prompts), "all")
    # Calibration prompts must not affect the choice of the best layer either.
    is_selected[is_calibration], test_names = False, np.where(is_calibration, "", test_names)

    def plan(is_training: np.ndarray) -> ProbeTask:
        labels, rng = get_labels(options.by), create_rng(options.seed)
        function = plan_regression_task if options.task else plan_task
        return function(labels, prompts, groups, is_training, test_names, rng, merge_neighbors=not options.group_by)

    if not options.train_by:
        return {" and ".join(options.train) or "all": plan(is_selected)}
    train_names = get_labels(options.train_by)
    names = sorted(set(train_names[is_selected]) - {""})
    if not 0 < len(names) <= _MAX_TRAINING_SETS:
        raise InputError(
            f"--train-by needs 1 to {_MAX_TRAINING_SETS} values, and column {options.train_by!r} has {len(names):,}. "
            "Choose another column, or select values with --train."
        )
    tasks = {}
    for name in names:
        try:
            tasks[name] = plan(is_selected & (train_names == name).to_numpy())
        except InputError as error:
            raise InputError(f"Training set {name!r} (omit it with --train): {error.args[0]}") from error
    return tasks


def _probe_layer(dataset: Dataset, vectors: np.ndarray, tasks: dict[str, ProbeTask], remove: str | None) -> Result:
    records, arrays, notes = [], dict[str, np.ndarray](), [note for task in tasks.values() for note in task.notes]
    for train_name, task in tasks.items():
        points = FullDataset(dataset.prompts.iloc[task.rows], dataset.rows[task.rows], vectors[task.rows])
        removal = None if remove is None else Removal.create(points, remove)
        with threadpool_limits(1 if min(points.vectors.shape) <= _MAX_SINGLE_THREAD_SIZE else None, "blas"):
            validation = task.cross_validate(points.vectors, removal.compute_residuals if removal else None)
        records += [{"train": train_name, **record} for record in task.evaluate(validation, dataset.rows)]
        notes += removal.describe() if removal else []
        if len(tasks) == 1:
            arrays = _collect_predictions(dataset, task, validation)
            arrays |= {} if dataset.codes else _collect_estimator(points.vectors, task, validation, removal)
    classes = sorted({name for task in tasks.values() for name in task.classes})
    summary = {
        **({"chance": 1 / len(classes), "classes": classes} if classes else {"chance": 0.0}),
        "folds": min(int(task.folds.max()) + 1 for task in tasks.values()),
        "notes": notes,
    }
    return Result(PROBE.name, pd.DataFrame(records), summary, arrays=arrays)


def _collect_predictions(dataset: Dataset, task: ProbeTask, validation: CrossValidation) -> dict[str, np.ndarray]:
    """Arrays with an entry for each point of the full dataset."""
    point_count = len(dataset.full_dataset)
    indices = np.arange(point_count)[dataset.point_indices][task.rows]
    values = {"actual": task.label_sets[0], "predicted": validation.predictions[0], "margins": validation.margins}
    arrays = {"folds": np.full(point_count, _UNUSED_FOLD), **{name: np.full(point_count, np.nan) for name in values}}
    for name, array in (values | {"folds": task.folds}).items():
        arrays[name][indices] = array
    return arrays


def _collect_estimator(
    vectors: np.ndarray, task: ProbeTask, validation: CrossValidation, removal: Removal | None
) -> dict[str, np.ndarray]:
    arrays = {"weights": validation.weights.astype(np.float32), "intercepts": validation.intercepts}
    if removal:
        arrays["removal"] = removal.fit_effects(task.is_training)
        vectors = removal.subtract_effects(arrays["removal"]).vectors
        if removal.coding.categories is not None:
            arrays["categories"] = np.array(removal.coding.categories, object)
    if len(task.classes) == 2 and (weights := validation.weights[1] - validation.weights[0]).any():
        arrays["direction"] = scale_direction(weights, vectors, task)
    return arrays


def _probe_heads(
    dataset: Dataset, vectors: np.ndarray, tasks: dict[str, ProbeTask], remove: str | None, head_count: int
) -> Result:
    """The heads of a layer share their folds."""
    results = [_probe_layer(dataset, part, tasks, remove) for part in np.split(vectors, head_count, axis=1)]
    for head, result in enumerate(results):
        result.rows.insert(0, "head", head)
    rows, arrays = pd.concat([result.rows for result in results], ignore_index=True), results[0].arrays
    return replace(results[0], rows=rows, arrays={"folds": arrays["folds"]} if arrays else {})


def _compare_with_controls(result: Result, metric: str, candidate_count: int) -> list[str]:
    """Notes on the test sets where `metric` is not 2 standard errors above chance, or above the text baseline.

    `result` is the best of `candidate_count` layers or heads, so that threshold gets a Bonferroni correction.
    """
    rows, notes = result.rows, []
    threshold = -NormalDist().inv_cdf(NormalDist().cdf(-2) / candidate_count)
    location = f"layer, {result.summary['layer']}"
    if "head" in rows:
        location = f"head, {result.summary['layer']}.{rows['head'].iloc[0]}"
    is_at_chance = rows[metric] - result.summary["chance"] <= _CHANCE_DEVIATION_RATIO * threshold * rows[f"{metric}_se"]
    is_at_baseline = rows[metric] - rows["text_baseline"] <= threshold * rows["text_margin_se"]
    for mask, finding in (
        (is_at_chance, "does not clearly beat chance{}."),
        (is_at_baseline & ~is_at_chance, "does not clearly beat a bag of words{}: the text may explain its score."),
    ):
        if mask.any():
            scope = f" in {mask.sum()} of {len(rows)} tests" if len(rows) > 1 else ""
            notes.append(f"At its best {location}, the probe's {metric} {finding.format(scope)}")
    return notes
