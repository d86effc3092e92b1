"""Saves a clustering's labels as a column of its store."""

from collections.abc import Mapping
from typing import Any

from basinscope.core.result import Result
from basinscope.store.catalog.catalog import Estimator
from basinscope.store.reader import StoreReader


def save_labels(
    store: StoreReader,
    name: str,
    result: Result,
    label_column: str,
    *,
    overwrite: bool,
    settings: Mapping[str, Any] | None = None,
    estimator: Estimator | None = None,
) -> None:
    """`result` must be of one layer, with one row per prompt. It receives the notes."""
    parameters = result.parameters
    key = store.resolve_activation_key(parameters["layer"], parameters["tokens"], parameters.get("site", "resid"))
    # The labels are only compared with the column `by`.
    origin = store.catalog.create_origin(
        result.method, parameters, [key], result=result.cache_key, unused_parameters=["by"]
    )
    ids, labels = result.rows["id"], result.rows[label_column]
    result.summary["notes"] += store.catalog.save_column(
        name, ids, labels, origin, settings=settings, estimator=estimator, overwrite=overwrite
    )
