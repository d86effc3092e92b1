"""Selects the columns of the prompt table that the page embeds, and encodes them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.result import Result
from basinscope.prompts.columns import NonNumericColumnError, flag_missing, is_analysis_column, read_numbers
from basinscope.prompts.selection import find_column
from basinscope.report.explorer.encoding import encode_array
from basinscope.report.explorer.lens import find_group_lens
from basinscope.store.reader import StoreReader

_REQUIRED_COLUMNS = ("id", "text")
_MAX_LABEL_LENGTH, _MAX_MEAN_LABEL_LENGTH = 100, 40
_MAX_INTEGER_CATEGORIES = 1_000


@dataclass(frozen=True)
class ColumnSelection:
    """The columns other than `id` and `text`, which are always embedded."""

    embedded: list[str]
    omitted: list[str]


def select_columns(store: StoreReader, requested: str | Sequence[str] | None, by: str | None) -> ColumnSelection:
    """`requested` is `all`, `none` or column names. None selects all but free text. `by` is always selected."""
    prompts = store.prompts
    available = [name for name in prompts.columns if name not in _REQUIRED_COLUMNS]
    if requested is None:
        selected = {name for name in available if name == "group" or not _is_free_text(prompts[name])}
    else:
        selected = set()
        for item in [requested] if isinstance(requested, str) else requested:
            for name in [item] if item in prompts else map(str.strip, item.split(",")):
                if name in ("all", "none") and name not in prompts:
                    selected.update(available if name == "all" else ())
                else:
                    selected.add(find_column(prompts.columns, name))
    embedded = [name for name in available if name in selected or name == by]
    if by in _REQUIRED_COLUMNS:
        embedded.append(by)
    return ColumnSelection(embedded, [name for name in available if name not in embedded])


def _is_free_text(values: pd.Series) -> bool:
    lengths = values[~flag_missing(values)].drop_duplicates().str.len()
    return bool(len(lengths)) and (lengths.max() > _MAX_LABEL_LENGTH or lengths.mean() > _MAX_MEAN_LABEL_LENGTH)


def encode_column(
    values: pd.Series, by: str | None, clusters: Mapping[str, Result], results: Sequence[Result]
) -> dict[str, Any]:
    """`clusters` has the result of each column that `analyze_clusters` wrote."""
    name = str(values.name)
    codes, distinct = pd.factorize(values)
    distinct_values, numbers = values.drop_duplicates(), np.empty(0)
    with suppress(NonNumericColumnError):
        numbers = read_numbers(distinct_values)
    is_numeric = not is_analysis_column(values) and bool(np.count_nonzero(~np.isnan(numbers)) > 1)
    finite = numbers[np.isfinite(numbers)]
    may_be_labels = is_numeric and len(finite) <= _MAX_INTEGER_CATEGORIES and bool((finite % 1 == 0).all())
    each_cluster = clusters[name].summary["each_cluster"] if name in clusters else ()
    return {
        "name": name,
        "values": distinct.tolist(),
        "codes": encode_array(codes),
        "numbers": encode_array(numbers, "Float64") if len(numbers) else None,
        "isNumeric": is_numeric,
        "isCategorical": not is_numeric or may_be_labels or name in (by, "group"),
        "isAnalysisColumn": is_analysis_column(values),
        "unlabeledValues": distinct_values[flag_missing(distinct_values)].tolist(),
        "keywords": [[str(cluster["cluster"]), cluster["keywords"]] for cluster in each_cluster],
        "lens": find_group_lens(results, name),
    }
