"""Converts a two-class probe to a direction, and saves it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from basinscope.analysis.probes.task import ProbeTask
from basinscope.core.errors import InputError, format_choices
from basinscope.core.result import Result
from basinscope.prompts.selection import select_rows, split_condition
from basinscope.store.reader import StoreReader


def scale_direction(weights: np.ndarray, vectors: np.ndarray, task: ProbeTask) -> np.ndarray:
    """Scale `weights` to the distance between the training classes' means along them, as saved directions are."""
    unit, is_positive = weights / np.linalg.norm(weights), task.label_sets[0] == 1
    scores = vectors @ unit
    return unit * (scores[task.is_training & is_positive].mean() - scores[task.is_training & ~is_positive].mean())


def find_positive_class(by: str, toward: str | None, classes: Sequence[str]) -> int:
    """The index in `classes` of the one that the direction points to."""
    if len(classes) != 2:
        raise InputError(
            f"--name needs 2 classes, and column {by!r} has {len(classes):,}: {format_choices(classes, 5)}. "
            "Select two with --where."
        )
    return 1 if toward is None else int(select_rows(pd.DataFrame({by: classes}), f"{by}={toward}")[0])


def save_probe_direction(store: StoreReader, result: Result, name: str, toward: str | None, overwrite: bool) -> None:
    parameters, classes = result.parameters, result.summary["classes"]
    by = parameters["by"]
    positive = find_positive_class(by, toward, classes)
    keys = [
        key
        for key in store.resolve_activation_keys(
            parameters["layer"], parameters["tokens"], parameters.get("site", "resid")
        )
        if f"direction/{key.layer}" in result.arrays
    ]
    if not keys:
        raise InputError("The two classes have the same mean at every layer, so there is no direction to save.")
    vectors = {key.layer: result.arrays[f"direction/{key.layer}"] * (1 if positive else -1) for key in keys}
    # The `=` conditions on one column are alternatives, so those on `by` would merge the two classes.
    columns = store.prompts.columns
    train = [condition for condition in parameters["train"] if split_condition(condition, columns)[:2] != (by, "=")]
    definition = {
        "toward": [f"{by}=={classes[positive]}", *train],
        "away": [f"{by}=={classes[1 - positive]}", *train],
        "is_probe": True,
        **{key: parameters[key] for key in ("where", "group_by", "seed", "keep_outliers", "tokens")},
        **keys[0].site_parameters,
    }
    origin = store.catalog.create_origin(
        result.method,
        parameters | {"toward": classes[positive]},
        keys,
        result=result.cache_key,
        unused_parameters=["test_by", "toward"],
    )
    result.summary["notes"] += store.catalog.save_direction(
        name, vectors, origin, site=keys[0].site, settings={"groups": definition}, overwrite=overwrite
    )
    result.summary = {"name": name, "toward": classes[positive], "saved_layers": len(keys), **result.summary}
