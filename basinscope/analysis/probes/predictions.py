"""`analyze probe --predictions`: saves the held-out predictions, and lists those that contradict their labels."""

from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.result import Result, to_jsonable
from basinscope.prompts.selection import select_rows
from basinscope.store.reader import StoreReader

_MAX_MISLABELED_PROMPTS, _MAX_LARGE_ERRORS = 40, 10


def save_predictions(store: StoreReader, result: Result, name: str, overwrite: bool) -> None:
    """`result` must have one training set and one vector per prompt. Its summary gains the tables and the notes."""
    parameters, arrays = result.parameters, result.arrays
    layer = result.summary["best_layer"]
    key = store.resolve_activation_key(layer, parameters["tokens"], parameters.get("site", "resid"))
    prompts = store.prompts.iloc[: store.get_readable_prompts(key)]
    table = prompts[["id", "text"]].iloc[select_rows(prompts, parameters["where"])]
    table = table.assign(actual=arrays["actual"], predicted=arrays["predicted"], margin=arrays["margins"])
    table = table[table["predicted"].notna()].sort_values("margin", kind="stable")
    tables: dict[str, Any]
    if classes := result.summary.get("classes"):
        table = table.assign(**{side: np.take(classes, table[side].astype(int)) for side in ("actual", "predicted")})
        tables = {
            "confusion": table.groupby(["actual", "predicted"]).size().reset_index(name="prompts").to_dict("records"),
            "likely_mislabeled": _list_prompts(table[table["margin"] < 0].head(_MAX_MISLABELED_PROMPTS)),
        }
        values = table["predicted"]
    else:
        tables = {"largest_errors": _list_prompts(table.drop(columns="margin").head(_MAX_LARGE_ERRORS))}
        values = table["predicted"].map(str)
    origin = store.catalog.create_origin(
        result.method, parameters | {"layer": layer}, [key], result=result.cache_key, unused_parameters=["test_by"]
    )
    notes = result.summary.pop("notes")
    notes += store.catalog.save_column(name, table["id"], values, origin, has_labels=False, overwrite=overwrite)
    if blank_count := len(arrays["predicted"]) - len(table):
        notes.append(f"Column {name!r} is empty for {blank_count:,} prompt(s) that the probe left out.")
    result.summary |= {"column": name, **to_jsonable(tables), "notes": notes}


def _list_prompts(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table[[*table.columns.drop("text"), "text"]].to_dict("records")
