"""Saves a probe: its estimator, and for two classes its direction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from basinscope.analysis.probes.task import ProbeTask
from basinscope.core.errors import InputError
from basinscope.core.result import Result
from basinscope.prompts.selection import select_rows, split_condition
from basinscope.store.fits import Fit, FitSettings
from basinscope.store.reader import StoreReader

ESTIMATOR_ARRAYS = ("weights", "intercepts", "removal")


def scale_direction(weights: np.ndarray, vectors: np.ndarray, task: ProbeTask) -> np.ndarray:
    """Scale `weights` to the distance between the training classes' means along them, as saved directions are."""
    unit, is_positive = weights / np.linalg.norm(weights), task.label_sets[0] == 1
    scores = vectors @ unit
    return unit * (scores[task.is_training & is_positive].mean() - scores[task.is_training & ~is_positive].mean())


def find_positive_class(by: str, toward: str | None, classes: Sequence[str]) -> str | None:
    """The class that the probe points to. Only a probe of two classes has a default."""
    if toward is None:
        return classes[1] if len(classes) == 2 else None
    return classes[select_rows(pd.DataFrame({by: classes}), f"{by}={toward}")[0]]


def create_probe_fit(store: StoreReader, result: Result, name: str, toward: str | None) -> Fit:
    parameters, classes = result.parameters, result.summary.get("classes", [])
    key = store.resolve_activation_key(
        result.summary["best_layer"], parameters["tokens"], parameters.get("site", "resid")
    )
    toward = find_positive_class(parameters["by"], toward, classes)
    kind, remove = "classifier" if classes else "regression", parameters.get("remove")
    settings = FitSettings.create(
        store, key, kind=kind, by=parameters["by"], classes=classes, toward=toward, remove=remove
    )
    settings.categories = result.arrays["categories"].tolist() if "categories" in result.arrays else None
    estimator = {
        path: array.astype(np.float32) if path.startswith("weights") else array
        for path, array in result.arrays.items()
        if path.partition("/")[0] in ESTIMATOR_ARRAYS
    }
    vectors = {
        layer: result.arrays[path] * (1 if toward == classes[1] else -1)
        for layer in parameters["layer"]
        if (path := f"direction/{layer}") in result.arrays
    }
    if len(classes) == 2 and not vectors:
        raise InputError("The two classes have the same mean at every layer, so there is no direction to save.")
    fit = Fit(name, settings, vectors, estimator)
    return fit.select_layers(vectors) if vectors else fit


def save_probe(store: StoreReader, result: Result, fit: Fit, overwrite: bool) -> None:
    parameters, settings = result.parameters, fit.settings
    keys = store.resolve_activation_keys(list(fit.vectors or parameters["layer"]), settings.tokens, settings.site)
    origin = store.catalog.create_origin(
        result.method,
        parameters | {"toward": settings.toward} | ({"fpr": settings.fpr} if settings.fpr else {}),
        keys,
        result=result.cache_key,
        unused_parameters=["test_by", "toward"],
    )
    result.summary["notes"] += store.catalog.save_direction(
        fit.name,
        fit.vectors,
        origin,
        site=settings.site,
        settings={"groups": _build_definition(store, parameters, settings), "fit": settings.to_dict()},
        estimator=fit.estimator,
        overwrite=overwrite,
    )
    result.summary = {"name": fit.name, "toward": settings.toward, "saved_layers": len(fit.layers), **result.summary}


def _build_definition(store: StoreReader, parameters: dict[str, Any], settings: FitSettings) -> dict[str, Any]:
    """A later run replaces the probe only if this is equal."""
    by, columns = parameters["by"], store.prompts.columns
    names = "where", "group_by", "seed", "keep_outliers", "tokens", "site", "task", "calibrate", "remove"
    definition = {
        "is_probe": True,
        "fpr": settings.fpr,
        **{name: parameters[name] for name in names if name in parameters},
    }
    if len(settings.classes) != 2:
        return {"by": by, "train": parameters["train"], "class": settings.toward, **definition}
    # The `=` conditions on one column are alternatives, so those on `by` would merge the two classes.
    train = [condition for condition in parameters["train"] if split_condition(condition, columns)[:2] != (by, "=")]
    (away,) = set(settings.classes) - {settings.toward}
    return {"toward": [f"{by}=={settings.toward}", *train], "away": [f"{by}=={away}", *train], **definition}
