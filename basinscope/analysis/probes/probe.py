"""`analyze probe`: cross-validated linear classifiers of a column, at every layer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Literal

import numpy as np
import pandas as pd

from basinscope.analysis.algorithms.points import to_dense
from basinscope.analysis.algorithms.sampling import create_rng
from basinscope.analysis.data.dataset import Dataset
from basinscope.analysis.data.pipeline import iterate_datasets, merge_layer_results
from basinscope.analysis.data.selection import MAX_POINTS, Selection
from basinscope.analysis.probes.discriminant import cross_validate, estimate_memory
from basinscope.analysis.probes.folds import compute_row_checksums, find_dependent_rows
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
    version=3,
    faulty_releases=("0.3.0",),
    title="Linear probe",
    description="How well a linear classifier reads a column from held-out prompts, beside two controls.",
    report_order=25,
    plot="probes:draw_probe",
    command="analyze probe STORE",
)

_MAX_TRAINING_SETS = 30
_UNUSED_FOLD = -2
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


@document_parameters
def analyze_probe(
    store: StoreLike,
    by: str,
    *,
    train: RowCondition | None = None,
    train_by: str | None = None,
    test_by: str | None = None,
    group_by: str | None = None,
    per_head: bool = False,
    name: str | None = None,
    toward: str | None = None,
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
    """Predict a column from each layer with a linear classifier, and score it on held-out prompts.

    Parameters
    ----------
    by
        The column to predict. Prompts with an empty value are left out.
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
        The class that the saved direction points to. None selects the later one in sorted order.
    overwrite
        Replace a different direction of the same `name`.
    layer
        `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list.
    space
        `"raw"` for the stored vectors, or `"codes"` for an SAE's codes. Either is standardized for the fit.

    Returns
    -------
    Result
        One row per layer, training set and test set, with the columns `layer`, `train`, `test`, `accuracy`
        (balanced), `auc` (two classes only), `shuffled`, `text_baseline`, `accuracy_se`, `text_margin_se` and
        `prompts`. With one training set, `arrays["folds"]` has each selected prompt's fold at the best layer:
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
    train_by, test_by, group_by = (
        column and find_column(opened.prompts.columns, column) for column in (train_by, test_by or train_by, group_by)
    )
    options = _ProbeOptions(
        find_column(opened.prompts.columns, by), parse_conditions(train), train_by, test_by, group_by, seed
    )
    if name is not None:
        check_direction_name(name)
        if train_by or selection.uses_codes:
            raise InputError("--name saves one probe of the raw vectors. Omit --train-by, --space codes and --sae.")
    elif toward is not None:
        raise InputError("--toward orients a saved direction. Pass --name too.")

    keys, code_sets = zip(*selection.resolve_activation_keys(opened), strict=True)
    for key in keys:
        opened.get_readable_prompts(key)  # rejects a partial store on a cache hit too
    parameters = {
        **asdict(options),
        "layer": [key.layer for key in keys],
        "tokens": keys[0].tokens,
        **keys[0].site_parameters,
        **({"per_head": True} if per_head else {}),
        "where": parse_conditions(where),
        "space": "codes" if selection.uses_codes else "raw",
        "sae": sae and str(sae),
        "max_points": max_points,
        "keep_outliers": bool(keep_outliers),
    }
    head_count = opened.manifest.heads.count if per_head and opened.manifest.heads else None
    check_classes = None if name is None else partial(find_positive_class, options.by, toward)
    result = get_or_compute_result(
        PROBE,
        ResultContext(opened.results, keys),
        parameters,
        partial(_probe_layers, opened, selection, options, head_count, check_classes, progress),
        depends_on=[codes.fingerprint for codes in code_sets if codes],
    )
    result.source = opened
    if name is not None:
        save_probe(opened, result, create_probe_fit(opened, result, name, toward), overwrite)
    return result


def _probe_layers(
    store: StoreReader,
    selection: Selection,
    options: _ProbeOptions,
    head_count: int | None,
    check_classes: Callable[[list[str]], object] | None,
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
                task_cache[key] = _plan_tasks(dataset.prompts, groups, options)
            _require_memory(dataset, max(len(task.classes) for task in task_cache[key].values()))
            if check_classes:
                check_classes(next(iter(task_cache[key].values())).classes)
            context = replace(dataset.create_context(options.by), cache=None)
            compute = partial(_probe_layer, dataset, vectors, task_cache[key])
            if head_count:
                compute = partial(_probe_heads, dataset, vectors, task_cache[key], head_count)
            results.append(get_or_compute_result(PROBE, context, {}, compute))
            progress_callback(1)
    merged = merge_layer_results(results, store, False)
    candidates, head_summary = results, {}
    if head_count:
        candidates = [replace(part, rows=rows) for part in results for _, rows in part.rows.groupby("head")]
    best, *others = sorted(candidates, key=lambda part: -part.rows["accuracy"].mean())
    if head_count:
        head_summary = {
            "best_head": best.rows["head"].iloc[0],
            "top_heads": [
                f"{part.summary['layer']}.{part.rows['head'].iloc[0]}" for part in [best, *others][:_TOP_HEAD_COUNT]
            ],
        }
    arrays = {}
    # The weights of many classes are large, so only those of the best layer are kept.
    for part in [] if head_count else results if len(best.summary["classes"]) <= 2 else [best]:
        names = part.arrays.keys() & {"direction", *ESTIMATOR_ARRAYS}
        arrays |= add_layer({name: part.arrays[name] for name in sorted(names)}, part.summary["layer"])
    if "folds" in best.arrays:
        arrays["folds"] = best.arrays["folds"]
    summary = {
        "best_layer": best.summary["layer"],
        **head_summary,
        **best.rows[["accuracy", "shuffled", "text_baseline"]].mean().to_dict(),
        **{key: value for key, value in best.summary.items() if key != "layer"},
        "notes": [*merged.summary["notes"], *_compare_with_controls(best, len(candidates))],
    }
    return Result(PROBE.name, merged.rows, summary, arrays=arrays)


def _require_memory(dataset: Dataset, class_count: int) -> None:
    row_count, width = dataset.vectors.shape
    purpose = f"Probing {row_count:,} × {width:,} values for {class_count:,} classes"
    limits.require_memory(estimate_memory(row_count, width, class_count), purpose, "Lower --max-points")


def _plan_tasks(prompts: pd.DataFrame, groups: np.ndarray, options: _ProbeOptions) -> dict[str, ProbeTask]:
    """A task for each training set, by name."""

    def get_labels(column: str) -> pd.Series:
        return read_labels(prompts[column]).fillna("")

    is_selected = np.isin(np.arange(len(prompts)), select_rows(prompts, options.train))
    test_names = get_labels(options.test_by).to_numpy(object) if options.test_by else np.full(len(prompts), "all")

    def plan(is_training: np.ndarray) -> ProbeTask:
        labels, rng = get_labels(options.by), create_rng(options.seed)
        return plan_task(labels, prompts, groups, is_training, test_names, rng, merge_neighbors=not options.group_by)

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


def _probe_layer(dataset: Dataset, vectors: np.ndarray, tasks: dict[str, ProbeTask]) -> Result:
    records, arrays = [], {}
    for train_name, task in tasks.items():
        task_vectors = vectors[task.rows]
        validation = cross_validate(task_vectors, task.label_sets, task.folds, task.is_training)
        records += [{"train": train_name, **record} for record in task.evaluate(validation, dataset.rows)]
        if len(tasks) > 1:
            continue
        arrays["folds"] = np.full(len(dataset.full_dataset), _UNUSED_FOLD)
        arrays["folds"][np.arange(len(dataset.full_dataset))[dataset.point_indices][task.rows]] = task.folds
        if dataset.codes is not None:
            continue
        arrays |= {"weights": validation.weights.astype(np.float32), "intercepts": validation.intercepts}
        if len(task.classes) == 2 and (weights := validation.weights[1] - validation.weights[0]).any():
            arrays["direction"] = scale_direction(weights, task_vectors, task)
    classes = sorted({name for task in tasks.values() for name in task.classes})
    summary = {
        "chance": 1 / len(classes),
        "classes": classes,
        "folds": min(int(task.folds.max()) + 1 for task in tasks.values()),
        "notes": [note for task in tasks.values() for note in task.notes],
    }
    return Result(PROBE.name, pd.DataFrame(records), summary, arrays=arrays)


def _probe_heads(dataset: Dataset, vectors: np.ndarray, tasks: dict[str, ProbeTask], head_count: int) -> Result:
    """The heads of a layer share their folds."""
    results = [_probe_layer(dataset, head_vectors, tasks) for head_vectors in np.split(vectors, head_count, axis=1)]
    for head, result in enumerate(results):
        result.rows.insert(0, "head", head)
    return replace(results[0], rows=pd.concat([result.rows for result in results], ignore_index=True))


def _compare_with_controls(result: Result, candidate_count: int) -> list[str]:
    """Notes on the test sets where the accuracy is not 2 standard errors above chance, or above the text baseline.

    `result` is the best of `candidate_count` layers or heads, so that threshold gets a Bonferroni correction.
    """
    rows, notes = result.rows, []
    threshold = -NormalDist().inv_cdf(NormalDist().cdf(-2) / candidate_count)
    location = f"layer, {result.summary['layer']}"
    if "head" in rows:
        location = f"head, {result.summary['layer']}.{rows['head'].iloc[0]}"
    is_at_chance = (
        rows["accuracy"] - result.summary["chance"] <= _CHANCE_DEVIATION_RATIO * threshold * rows["accuracy_se"]
    )
    is_at_baseline = rows["accuracy"] - rows["text_baseline"] <= threshold * rows["text_margin_se"]
    for mask, finding in (
        (is_at_chance, "does not clearly beat chance{}."),
        (is_at_baseline & ~is_at_chance, "does not clearly beat a bag of words{}: the text may explain its score."),
    ):
        if mask.any():
            scope = f" in {mask.sum()} of {len(rows)} tests" if len(rows) > 1 else ""
            notes.append(f"At its best {location}, the probe's accuracy {finding.format(scope)}")
    return notes
