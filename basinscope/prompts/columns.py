"""Interprets the cells of the prompt table, which are text: which are missing, and what numbers they hold."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.core.text import NUMBER_PATTERN

EXCLUDED_LABEL = "-1"
"""What an analysis writes for noise, outliers and the prompts that it did not select."""

_ANALYSIS_COLUMNS = "analysis_columns"
_MISSING_NUMBERS = ("na", "n/a", "nan", "none", "null")


class NonNumericColumnError(InputError):
    """A column has a value that is neither missing nor a number."""


def mark_analysis_columns(prompts: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Record the columns in which `EXCLUDED_LABEL` is missing. pandas copies `attrs` to each slice and column."""
    prompts.attrs[_ANALYSIS_COLUMNS] = list(names)
    return prompts


def is_analysis_column(values: pd.Series) -> bool:
    return values.name in values.attrs.get(_ANALYSIS_COLUMNS, ())


def flag_missing(values: pd.Series) -> np.ndarray:
    """A mask of the cells that are blank, or that are `EXCLUDED_LABEL` in a column that an analysis wrote."""
    markers = ["", EXCLUDED_LABEL] if is_analysis_column(values) else [""]
    return values.fillna("").str.strip().isin(markers).to_numpy()


def read_labels(values: pd.Series) -> pd.Series:
    """`values` with NaN for missing cells, which `factorize`, `groupby`, `nunique` and `value_counts` skip."""
    return values.mask(flag_missing(values))


def read_numbers(values: pd.Series) -> np.ndarray:
    """`values` as float64, with NaN for missing cells and for markers such as `NA`. Infinities are kept."""
    texts = values.str.strip().str.lower()
    is_present = ~(flag_missing(values) | texts.isin(_MISSING_NUMBERS).to_numpy())
    if len(invalid := values[is_present & ~texts.str.fullmatch(NUMBER_PATTERN).to_numpy(bool)]):
        raise NonNumericColumnError(
            f"Column {values.name!r} must hold numbers, and {len(invalid):,} cell(s) do not: "
            f"{format_choices(invalid.unique(), 3)}. Correct or blank them, or choose another column."
        )
    numbers = np.full(len(values), np.nan)
    numbers[is_present] = texts[is_present].astype(float)  # unlike pd.to_numeric, this rounds correctly
    return numbers
