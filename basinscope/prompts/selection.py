"""Selects prompts by id, by `column=value`, or by row index."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices

RowCondition = str | Sequence[str] | Mapping[str, object]
type RowSelection = Sequence[int] | np.ndarray | pd.Series

_EXACT_COLUMNS = ("id", "text")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
_MAX_LABEL_COUNT = 1_000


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
            groups = _group_spellings(prompts[column]).values()
            if variants := [format_choices(group, 5) for group in groups if len(group) > 1]:
                notes.append(
                    f"Column {column!r} has values that differ only in spelling: {'; '.join(variants[:3])}. "
                    "They count as separate labels. If they are one label, use one spelling in the prompt file."
                )
    return notes


def select_rows(prompts: pd.DataFrame, where: RowCondition | None) -> np.ndarray:
    """The indices of the rows that match `where`. Conditions are ORed within a column and ANDed across columns."""
    requested: dict[str, list[tuple[str, bool]]] = defaultdict(list)
    for condition in parse_conditions(where):
        name, equals, value = condition.partition("=")
        if not equals:
            raise InputError(f"Cannot read {condition!r}. Select prompts as column=value, such as group=story.")
        column = find_column(prompts.columns, name)
        # In `column==value` the second sign is the exact-match operator, unless a stored value starts with it.
        is_exact = value.startswith("=") and not (prompts[column] == value).any()
        requested[column].append((value[1:] if is_exact else value, is_exact))
    mask = np.ones(len(prompts), dtype=bool)
    for column, values in requested.items():
        mask &= prompts[column].isin(_match_values(prompts[column], values)).to_numpy()
    if not mask.any():
        raise InputError(f"No prompt meets all of {format_choices(parse_conditions(where))}. Drop a condition.")
    return np.flatnonzero(mask)


def _match_values(column: pd.Series, requested: Sequence[tuple[str, bool]]) -> list[str]:
    """The stored values that match the `(value, is_exact)` pairs. An ambiguous match is an error."""
    spellings, requested_values, matches = _group_spellings(column), {value for value, _ in requested}, []
    for value, is_exact in requested:
        candidates = spellings.get(value if column.name in _EXACT_COLUMNS else normalize_label(value), [])
        if is_exact:
            candidates = [candidate for candidate in candidates if candidate == value]
        if not candidates:
            raise InputError(
                f"No prompt has {column.name}={value!r}. Its values are {format_choices(column.unique())}."
            )
        if len(candidates) > 1 and not requested_values.issuperset(candidates):
            raise InputError(
                f"{column.name}={value} matches several spellings: {format_choices(candidates)}. Repeat the option "
                f"for each spelling to select all of them, or write {column.name}==VALUE to select exactly one."
            )
        matches += candidates
    return matches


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
