"""Selects prompts by id, by conditions such as `column=value` and `column>number`, or by row index."""

import math
import operator
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.prompts.columns import flag_missing, read_numbers

RowCondition = str | Sequence[str] | Mapping[str, object]
type RowSelection = Sequence[int] | np.ndarray | pd.Series

_EXACT_COLUMNS = ("id", "text")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
_MAX_LABEL_COUNT = 1_000
_OPERATOR = re.compile(r"!=|[<>]=?|=")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    column: str
    operator: str
    """`=`, `!=`, `<`, `<=`, `>` or `>=`. The second sign of `==` is part of `value`."""
    value: str


def find_column(columns: Iterable[str], name: str) -> str:
    """The column that matches `name`, ignoring case and surrounding whitespace."""
    columns = list(columns)
    matches = [column for column in columns if column.casefold() == name.strip().casefold()]
    if name in columns or len(matches) == 1:
        return name if name in columns else matches[0]
    raise InputError(f"There is no column {name!r}. The columns are {format_choices(columns, 30)}.")


def parse_conditions(where: RowCondition | None) -> list[str]:
    if isinstance(where, Mapping):
        return [
            f"{column}={value}"
            for column, values in where.items()
            for value in (values if isinstance(values, list | tuple) and values else [values])
        ]
    conditions = [] if where is None else [where] if isinstance(where, str) else list(where)
    if not all(isinstance(condition, str) for condition in conditions):
        raise InputError("A selection must be column=value strings, such as group=story, not a mask or row indices.")
    return conditions


def split_condition(condition: str, columns: Iterable[str]) -> Condition:
    """Split at the first operator, unless the text before the first `=` is one of `columns`, as in `age>30=yes`."""
    columns = list(columns)
    name, equals, value = condition.partition("=")
    if equals and name.strip().casefold() in {column.strip().casefold() for column in columns}:
        return Condition(find_column(columns, name), "=", value)
    if not (match := _OPERATOR.search(condition)):
        raise InputError(
            f"Cannot read {condition!r}. Select prompts as column=value, such as group=story, or with !=, <, <=, > "
            "or >=, quoted in a shell: 'score>0.5'."
        )
    return Condition(find_column(columns, condition[: match.start()]), match[0], condition[match.end() :])


def normalize_label(value: str) -> str | Decimal:
    """A key that ignores case, whitespace, Unicode form, a final period and number format."""
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    key = re.sub(r"(?<=\w)\.$", "", key)
    key = {"true": "1", "false": "0"}.get(key, key)
    return Decimal(key) if _NUMBER.fullmatch(key) else key


def _group_spellings(values: pd.Series) -> dict[str | Decimal, list[str]]:
    spellings = defaultdict(list)
    for value in values.unique().tolist():
        spellings[value if values.name in _EXACT_COLUMNS else normalize_label(value)].append(value)
    return spellings


def describe_spelling_variants(prompts: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """A note for each of `columns` that has several spellings of one label."""
    notes = []
    for column in columns:
        if column not in _EXACT_COLUMNS and prompts[column].nunique() <= _MAX_LABEL_COUNT:
            groups = _group_spellings(prompts[column][~flag_missing(prompts[column])]).values()
            if variants := [format_choices(group, 5) for group in groups if len(group) > 1]:
                notes.append(
                    f"Column {column!r} has values that differ only in spelling: {'; '.join(variants[:3])}. "
                    "They count as separate labels. If they are one label, use one spelling in the prompt file."
                )
    return notes


def select_rows(prompts: pd.DataFrame, where: RowCondition | None) -> np.ndarray:
    """The indices of the rows that meet all conditions, except that the `=` conditions on one column are ORed.

    A missing cell meets only `=` conditions.
    """
    mask, alternatives = np.ones(len(prompts), dtype=bool), defaultdict(list)
    for text in parse_conditions(where):
        condition = split_condition(text, prompts.columns)
        if condition.operator == "=":
            alternatives[condition.column].append(condition.value)
        elif condition.operator == "!=":
            mask &= _flag_unequal(prompts[condition.column], condition.value)
        else:
            mask &= _compare_numbers(prompts[condition.column], condition)
    for column, values in alternatives.items():
        mask &= _flag_equal(prompts[column], values)
    if not mask.any():
        raise InputError(f"No prompt meets all of {format_choices(parse_conditions(where))}. Drop a condition.")
    return np.flatnonzero(mask)


def _compare_numbers(column: pd.Series, condition: Condition) -> np.ndarray:
    try:
        bound = float(condition.value)
    except ValueError:
        bound = math.nan
    if math.isnan(bound):
        raise InputError(
            f"{column.name}{condition.operator} needs a number, not {condition.value!r}. To match a label that starts "
            f"with that sign, write {column.name}={condition.operator}{condition.value}."
        )
    return _COMPARISONS[condition.operator](read_numbers(column), bound)


def _flag_equal(column: pd.Series, values: Sequence[str]) -> np.ndarray:
    """A mask of the cells that match any of `values`. An unknown or ambiguous value is an error."""
    spellings = _group_spellings(column)
    requested = dict.fromkeys(_parse_value(column, value) for value in values)
    requested_texts, matches = {text for text, _ in requested}, []
    for text, is_exact in requested:
        if not (candidates := _list_spellings(column, spellings, text, is_exact)):
            raise _create_unknown_value_error(column, text)
        if text.strip() and len(candidates) > 1 and not requested_texts.issuperset(candidates):
            raise InputError(
                f"{column.name}={text} matches several spellings: {format_choices(candidates)}. Repeat the option "
                f"for each spelling to select all of them, or write {column.name}==VALUE to select exactly one."
            )
        matches += candidates
    return column.isin(matches).to_numpy()


def _flag_unequal(column: pd.Series, value: str) -> np.ndarray:
    """A mask of the cells that are not missing, and are no spelling of `value`. An unknown word is an error."""
    text, is_exact = _parse_value(column, value)
    candidates = _list_spellings(column, _group_spellings(column), text, is_exact)
    if not candidates and text.strip() and not isinstance(normalize_label(text), Decimal):
        raise _create_unknown_value_error(column, text)
    return ~(column.isin(candidates).to_numpy() | flag_missing(column))


def _parse_value(column: pd.Series, value: str) -> tuple[str, bool]:
    """The text to match, and whether exactly: a leading `=` asks for that, unless a stored value starts with it."""
    is_exact = value.startswith("=") and not (column == value).any()
    return value[1:] if is_exact else value, is_exact


def _list_spellings(
    column: pd.Series, spellings: Mapping[str | Decimal, list[str]], text: str, is_exact: bool
) -> list[str]:
    candidates = spellings.get(text if column.name in _EXACT_COLUMNS else normalize_label(text), [])
    return [candidate for candidate in candidates if candidate == text or not is_exact]


def _create_unknown_value_error(column: pd.Series, text: str) -> InputError:
    return InputError(f"No prompt has {column.name}={text!r}. Its values are {format_choices(column.unique())}.")


def resolve_row_indices(rows: RowSelection, row_count: int) -> np.ndarray:
    """Convert integer indices, or a boolean mask of length `row_count`, to validated int64 indices."""
    values = np.asarray(rows)
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
        raise InputError(
            f"rows must be a list of integer indices or a boolean mask, not {values.dtype} of shape {values.shape}. "
            'To select by id, pass store.prompts["id"].isin(ids).'
        )
    if values.dtype.kind == "b":
        if len(values) != row_count:
            raise InputError(f"The rows mask has length {len(values):,}, but the store has {row_count:,} rows.")
        if isinstance(rows, pd.Series) and rows.index.dtype.kind in "iu" and not rows.index.is_monotonic_increasing:
            raise InputError(
                "The rows mask has a reordered index. Pass mask.sort_index() to select by index, "
                "or mask.to_numpy() to select by position."
            )
        return np.flatnonzero(values)
    if ((values < 0) | (values >= row_count)).any():
        raise InputError(f"The store has rows 0 to {row_count - 1} only.")
    return values.astype(np.int64)


def find_rows_by_id(prompts: pd.DataFrame, ids: Sequence[object]) -> list[int]:
    rows = pd.Index(prompts["id"]).get_indexer([str(prompt_id) for prompt_id in ids]).tolist()
    if -1 in rows:
        raise InputError(
            f"There is no prompt with id {str(ids[rows.index(-1)])!r}. Ids are {format_choices(prompts['id'], 5)}."
        )
    return rows


def parse_id_pairs(pairs: Iterable[Sequence[object]] | None) -> list[list[str]]:
    pairs = list(pairs or ())
    if any(isinstance(pair, str | int) or len(pair) != 2 for pair in pairs):
        raise InputError("Give pairs as a list of two ids each, such as [('a', 'b')].")
    return [[str(a), str(b)] for a, b in pairs]
