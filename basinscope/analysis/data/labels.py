"""Saves a clustering's labels as a column of its store."""

from basinscope.core.result import Result
from basinscope.store.reader import StoreReader


def save_labels(store: StoreReader, name: str, result: Result, label_column: str, *, overwrite: bool) -> None:
    """`result` must be of one layer, with one row per prompt. It receives the notes."""
    parameters = result.parameters
    key = store.resolve_activation_key(parameters["layer"], parameters["tokens"], parameters.get("site", "resid"))
    # The labels are only compared with the column `by`.
    origin = store.catalog.create_origin(
        result.method, parameters, [key], result=result.cache_key, unused_parameters=["by"]
    )
    result.summary["notes"] += store.catalog.save_column(
        name, result.rows["id"], result.rows[label_column], origin, overwrite=overwrite
    )
