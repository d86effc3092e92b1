"""Detects the separator and the header of CSV files and spreadsheets, and converts their rows to records."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any

from basinscope.core import limits
from basinscope.core.errors import InputError, format_choices

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_HEADER_SEARCH_ROWS = 30
_WORD = re.compile(r"[\w-]+")

Row = tuple[int, Sequence[Any]]
"""A line number and its cells."""


@dataclass
class Records:
    rows: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Each record's location, such as `line 3`, and its values by column."""
    empty_rows: int = 0
    notes: list[str] = field(default_factory=list)
    """How the file was interpreted. Each continues a sentence that starts with the file's name."""
    source_name: str = "The table"
    """The path, or the URL without credentials."""
    file_name: str = "The table"
    file_stem: str = "table"

    @classmethod
    def merge_splits(cls, splits: Mapping[str, Records]) -> Records:
        """Concatenate `splits`, with each key as the `split` column of its rows."""
        merged = cls(empty_rows=sum(split.empty_rows for split in splits.values()))
        merged.notes = list(dict.fromkeys(note for split in splits.values() for note in split.notes))
        merged.notes.append(f"read {format_choices(splits)} as values of the column 'split'.")
        for name, split in splits.items():
            for location, record in split.rows:
                if record.get("split") not in (None, name):
                    raise InputError(f"{location} of split {name!r} has another value in 'split'. Rename that column.")
                merged.rows.append((f"{location} of {name!r}", {**record, "split": name}))
        return merged

    def add(self, location: str, record: Any) -> None:
        record = record if isinstance(record, dict) else {"text": record}
        if all(map(is_blank, record.values())):
            self.empty_rows += 1
        else:
            self.rows.append((location, record))


def has_any_name(keys: Iterable[Any], names: Collection[str]) -> bool:
    """Whether a key is one of the lower-case `names`, ignoring case and surrounding whitespace."""
    return any(isinstance(key, str) and key.strip().casefold() in names for key in keys)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def split_delimited(text: str, default_separator: str, header_names: Collection[str]) -> list[Row]:
    """Split `text` into rows. Prefers the separator that yields a header, and then the one with the most columns."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))

    @cache
    def read_top_rows(separator: str) -> list[Row]:
        return list(islice(_split_rows(text, separator, strict=False), _HEADER_SEARCH_ROWS))

    def score_separator(separator: str) -> tuple[bool, int, bool]:
        header = find_header(top_rows := read_top_rows(separator), header_names)
        cells = next((row for _, row in top_rows[header:] if _count_filled(row)), [])
        return header is not None, len(cells), separator == default_separator

    separator = max(_SEPARATORS, key=score_separator)
    if score_separator(separator)[1] < 2:  # with one column, a comma in a line can only be part of its text
        return list(_split_rows(text, _NO_SEPARATOR))
    header_index = find_header(top_rows := read_top_rows(separator), header_names)
    header = top_rows[_infer_header(top_rows, "line") if header_index is None else header_index]
    rows = list(_split_rows(text, separator, skipinitialspace=_has_padded_separators(text, separator, header)))
    if separator == "\t":
        _require_balanced_quotes(text, rows, len(header[1]))
    return rows


def _has_padded_separators(text: str, separator: str, header: Row) -> bool:
    """Whether a space after `separator` belongs to it, as in the header `id, text`. Mixed usage is an error."""
    header_line, header_cells = header
    if not all(cell.startswith(" ") for cell in header_cells[1:] if cell):
        return False
    body = "".join(text.split("\n", header_line)[header_line:])
    # Matches a quoted cell, or the start of a non-empty unquoted cell with its padding as the group.
    pattern = rf'(?:^|[{separator}]) *+"(?:[^"]++|"")*+"|[{separator}]( *+)(?=[^{separator}\n])'
    first_offsets: dict[bool, int] = {}
    for match in re.finditer(pattern, body, re.MULTILINE):
        if match[1] is not None:
            first_offsets.setdefault(bool(match[1]), match.start())
    if len(first_offsets) > 1:
        padded, unpadded = (header_line + 1 + body.count("\n", 0, first_offsets[key]) for key in (True, False))
        raise InputError(
            f"a space follows {separator!r} in the header and in line {padded}, but not in line {unpadded}, so it may "
            "be part of a value. Use the space everywhere or nowhere, and quote a value that starts with one."
        )
    return True


def _require_balanced_quotes(text: str, rows: Sequence[Row], column_count: int) -> None:
    """Most TSV writers do not quote, so a text that starts with a quote would absorb the following rows."""
    lines = text.split("\n")
    for start, cells in rows:
        spanned_lines = lines[start - 1 : start + sum(cell.count("\n") for cell in cells)]
        filled_lines = [line for line in spanned_lines if line]
        if len(filled_lines) > 1 and all(line.count("\t") == column_count - 1 for line in filled_lines):
            raise InputError(
                f"line {start} opens a quote that closes on line {start + len(spanned_lines) - 1}, but each of those "
                'lines is a complete row. Quote text that holds quotes, and double them: "a ""b"" c". Or use .jsonl.'
            )


def find_header_separator(text: str, header_names: Collection[str]) -> str | None:
    """The separator that splits one of the first lines into a header of several columns, if there is one."""
    lines = [line for line in text.split("\n", _HEADER_SEARCH_ROWS)[:_HEADER_SEARCH_ROWS] if line.strip()]
    for separator in _SEPARATORS:
        rows = [(number, line.split(separator)) for number, line in enumerate(lines)]
        if (index := find_header(rows, header_names)) is not None and _count_filled(cells := rows[index][1]) > 1:
            is_table = all(len(row) >= len(cells) for _, row in rows[index : index + 2])
            # Prose has commas too, so only a first line of identifiers counts as a header for those.
            if separator == "\t" or (index == 0 and is_table and _are_identifiers(cells)):
                return separator
    return None


def _split_rows(text: str, separator: str, *, strict: bool = True, skipinitialspace: bool = False) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=strict, skipinitialspace=skipinitialspace)
    start = 1
    try:
        for cells in reader:
            yield start, tuple(cells)  # the garbage collector stops tracking a tuple of strings
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'line {start} cannot be read ({error}). Quote text that holds quotes, and double them: "a ""b"" c".'
        ) from error


def _to_name(cell: Any) -> str:
    return "" if cell is None else str(cell).strip().strip('"')


def _count_filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def find_header(rows: Sequence[Row], header_names: Collection[str]) -> int | None:
    """The index of the first row that contains one of `header_names`, if only title rows precede it."""
    top_rows = [cells for _, cells in rows[:_HEADER_SEARCH_ROWS]]
    matches = [index for index, cells in enumerate(top_rows) if has_any_name(map(_to_name, cells), header_names)]
    if not matches:
        return None
    filled_counts, header = list(map(_count_filled, top_rows)), matches[0]
    if len(matches) > 1 and filled_counts[header] == 1 < filled_counts[matches[1]]:  # a title such as "Prompt"
        header = matches[1]
    # Below another row of names, or directly below a full row, "text" is only a value.
    has_names_above = any(_are_identifiers(row) and len(row) == len(top_rows[header]) for row in top_rows[:header])
    has_full_row_above = header > 0 and filled_counts[header - 1] >= filled_counts[header] > 1
    return None if has_names_above or has_full_row_above else header


def _are_identifiers(cells: Sequence[Any]) -> bool:
    return len(cells) > 1 and all(re.fullmatch(r"[^\W\d][\w-]*", _to_name(cell)) for cell in cells)


def _infer_header(rows: Sequence[Row], unit: str) -> int:
    """The header's index if no row has a known column name: the first row of several cells, or a single word."""
    counts = {index: count for index, (_, cells) in enumerate(rows) if (count := _count_filled(cells))}
    header = next((index for index in islice(counts, _HEADER_SEARCH_ROWS) if counts[index] > 1), min(counts))
    number, cells = rows[header]
    if counts[header] == 1 and not _WORD.fullmatch(cell_text := next(filter(None, map(_to_name, cells)), "")):
        raise InputError(
            f"{unit} {number}, {cell_text[:40]!r}, may be a prompt or a title. Give the column the header text."
        )
    return header


def convert_rows_to_records(rows: Sequence[Row], header_names: Collection[str], unit: str) -> Records:
    if not any(_count_filled(cells) for _, cells in rows):
        return Records()
    header = find_header(rows, header_names)
    is_named_header = header is not None
    header = _infer_header(rows, unit) if header is None else header
    names, body = list(map(_to_name, rows[header][1])), rows[header + 1 :]
    if len(names) > limits.MAX_COLUMNS:
        raise InputError(f"it has over {limits.MAX_COLUMNS:,} columns. Remove the unused ones.")
    if duplicates := [name for index, name in enumerate(names) if name and name in names[:index]]:
        raise InputError(f"the header names {duplicates[0]!r} twice. Rename one of them.")
    width = max(index for index, name in enumerate(names) if name) + 1
    columns = {
        index: name or f"column_{index + 1}"
        for index, name in enumerate(names[:width])
        if name or any(_count_filled(cells[index : index + 1]) for _, cells in body)
    }
    records = Records()
    if title_count := sum(_count_filled(cells) > 0 for _, cells in rows[:header]):
        is_single_title = title_count == 1 and not _WORD.fullmatch("".join(map(_to_name, rows[header - 1][1])))
        if len(columns) == 1 and _count_filled(rows[header - 1][1]) and not is_single_title:
            raise InputError(
                f"{unit} {rows[header][0]}, {names[width - 1]!r}, may be the header or a prompt. "
                "Put the header text in the first row, and remove any titles."
            )
        records.notes.append(f"skipped {title_count} title row(s) above the header.")
    if not is_named_header and len(columns) == 1:
        records.notes.append(
            f"used {unit} {rows[header][0]}, {names[width - 1][:40]!r}, as the header. "
            "If it is a prompt, add the header text above it."
        )
    for number, cells in body:
        if len(cells) > width and _count_filled(cells[width:]):
            raise InputError(
                f"{unit} {number} has more cells than the header has names. "
                "Name every column, and put text that holds the separator in quotes."
            )
        if len(columns) > 1 and cells == rows[header][1]:
            raise InputError(f"{unit} {number} repeats the header. Remove it, or give the parts as separate files.")
        records.add(f"{unit} {number}", {name: cells[i] if i < len(cells) else None for i, name in columns.items()})
    return records
