"""Converts tables with typed columns (DataFrames, Arrow tables and Hugging Face datasets) to records."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, summarize_error
from basinscope.prompts.header_detection import Records

_MAX_EXACT_INTEGER = 2**53


@runtime_checkable
class HuggingFaceDataset(Protocol):
    """A `datasets.Dataset` or `DatasetDict`, recognized without importing that library."""

    def with_format(self, type: str) -> Any: ...


def convert_data_frame(frame: pd.DataFrame) -> Records:
    """A named index, as `set_index("id")` makes, is a column."""
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    columns = [
        _convert_floats(column.to_numpy(na_value=np.nan))
        if column.dtype.kind == "f"
        else list(map(_convert_arrays, column.astype(object).where(column.notna(), None)))
        for _, column in frame.items()
    ]
    return _convert_columns(list(frame.columns), columns, first_row_number=0)


def convert_arrow_table(table: Any) -> Records:
    from pyarrow.types import is_floating

    columns = [
        _convert_floats(column.to_numpy())
        if is_floating(column.type)
        else _decode_json_cells(column.to_pylist(), column.type)
        for column in table.columns
    ]
    return _convert_columns(table.column_names, columns, first_row_number=1)


def _decode_json_cells(values: list[Any], arrow_type: Any) -> list[Any]:
    """Arrow gives text for its JSON type, which `datasets` uses at any depth for objects whose keys differ."""
    from pyarrow.types import is_struct

    def decode_value(value: Any, value_type: Any) -> Any:
        if value is not None and getattr(value_type, "extension_name", None) == "arrow.json":
            return json.loads(value)
        if value is not None and is_struct(value_type):
            return {field.name: decode_value(value[field.name], field.type) for field in value_type}
        if isinstance(value, list) and hasattr(value_type, "value_type"):
            return [decode_value(item, value_type.value_type) for item in value]
        return value

    try:
        return [decode_value(value, arrow_type) for value in values] if "arrow.json" in str(arrow_type) else values
    except (RecursionError, ValueError) as error:
        raise InputError(f"a column of Arrow's JSON type holds invalid JSON ({summarize_error(error)}).") from error


def convert_dataset(dataset: HuggingFaceDataset) -> Records:
    if isinstance(dataset, Mapping):
        return Records.merge_splits({str(name): convert_dataset(split) for name, split in dataset.items()})
    if not hasattr(dataset, "num_rows"):
        raise InputError("A streaming dataset has no length. Pass Dataset.from_list(list(dataset.take(N))).")
    return convert_arrow_table(dataset.with_format("arrow")[:])


def _convert_columns(names: Sequence[Any], columns: Sequence[list[Any]], first_row_number: int) -> Records:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The table has two columns named {duplicates[0]!r}. Rename one of them.")
    records = Records()
    for number, values in enumerate(zip(*columns, strict=True), first_row_number):
        records.add(f"row {number}", dict(zip(names, values, strict=True)))
    return records


def _convert_floats(values: np.ndarray) -> list[str | None]:
    """The shortest text of each value in its own precision. Undoes pandas' cast of integers with NaN to float."""
    missing = np.isnan(values)
    present = values[~missing].astype(np.float64)
    was_integer = missing.any() and (present == present.round()).all() and (abs(present) <= _MAX_EXACT_INTEGER).all()
    return [
        None if is_missing else str(int(value) if was_integer else value)
        for value, is_missing in zip(values, missing, strict=True)
    ]


def _convert_arrays(value: Any) -> Any:
    """`value` with NumPy arrays, which `read_parquet` gives for list cells, as lists."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_arrays(item) for key, item in value.items()}
    return list(map(_convert_arrays, value)) if isinstance(value, list) else value
