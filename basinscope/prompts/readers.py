"""Reads each format of prompt file, from a path or a URL, into records, without changing any text."""

import gzip
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Collection
from datetime import datetime, time
from functools import partial
from io import BytesIO, TextIOWrapper
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote, urlsplit

from basinscope.core import limits
from basinscope.core.buffers import BoundedBuffer
from basinscope.core.errors import InputError, format_choices, summarize_error
from basinscope.prompts.header_detection import (
    Records,
    convert_rows_to_records,
    find_header,
    find_header_separator,
    is_blank,
    split_delimited,
)
from basinscope.prompts.json_records import parse_json_document, parse_json_lines
from basinscope.prompts.typed_records import convert_arrow_table


def read_records(source: str | os.PathLike[str], header_names: Collection[str]) -> Records:
    """`header_names` are lower-case column names, any of which marks a row as the header."""
    location = display_name = os.fspath(source)
    path = PurePath(location)
    if "://" in location:
        from basinscope.core.remote import redact_url

        display_name, path = redact_url(location), PurePath(unquote(urlsplit(location).path))
    elif not Path(location).expanduser().is_file():
        raise InputError(f"There is no prompt file at {display_name}.")
    is_gzipped = path.suffix.lower() == ".gz"
    inner_path = PurePath(path.stem) if is_gzipped else path
    if (reader := _READERS.get(inner_path.suffix.lower())) is None:
        raise InputError(
            f"The format of {display_name} is unknown. Its name must end in {', '.join(_READERS)}, "
            "optionally followed by .gz."
        )
    try:
        content = _read_url(location) if "://" in location else _read_path(Path(location).expanduser())
        records = reader(_decompress(content) if is_gzipped else content, header_names)
    except FileNotFoundError:
        raise InputError(f"There is no prompt file at {display_name}.") from None
    except InputError as error:
        raise InputError(f"{display_name}: {error}") from error
    records.source_name, records.file_name, records.file_stem = display_name, path.name, inner_path.stem
    return records


def _create_size_error() -> InputError:
    return InputError(f"it holds over {limits.MAX_PROMPT_FILE_BYTES >> 30} GiB. Split it, and use --append.")


def _require_size(size: int) -> None:
    if size > limits.MAX_PROMPT_FILE_BYTES:
        raise _create_size_error()


def _read_path(path: Path) -> bytes:
    _require_size(path.stat().st_size)
    return path.read_bytes()


def _read_url(url: str) -> bytes:
    from basinscope.core.remote import create_client

    return create_client(url).read("", limits.MAX_PROMPT_FILE_BYTES, _create_size_error())


def _decompress(content: bytes) -> bytes:
    buffer = BoundedBuffer(limits.MAX_PROMPT_FILE_BYTES, _create_size_error())
    try:
        shutil.copyfileobj(gzip.GzipFile(fileobj=BytesIO(content)), buffer)
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"it is not a valid gzip file ({summarize_error(error)}).") from error
    return buffer.getvalue()


def _decode_text(content: bytes) -> str:
    try:
        text = TextIOWrapper(BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError("it holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        raise InputError("its first and last lines are a Markdown code fence (```). Remove them.")
    return text


def _read_text(content: bytes, header_names: Collection[str]) -> Records:
    text = _decode_text(content)
    # str.splitlines would also split a prompt at form feeds and Unicode separators.
    lines = text.removesuffix("\n").split("\n")
    separator = find_header_separator(text, header_names)
    if separator == "\t":  # Excel saves tab-delimited tables as .txt
        return _read_delimited("\t", content, header_names)
    filled_lines = [line for line in lines if line.strip()]
    if separator or (len(filled_lines) > 1 and all("\t" in line.strip() for line in filled_lines)):
        raise InputError(
            f"it looks like a table whose cells are separated by {separator or '\t'!r}. If it is one, give it a header "
            "and end its name in .csv or .tsv. If each line is one prompt, save the lines as a .json list."
        )
    records = Records()
    for number, line in enumerate(lines, start=1):
        records.add(f"line {number}", line)
    if filled_lines and filled_lines[0].strip().casefold() in header_names:
        records.notes.append(f"read {filled_lines[0]!r} as a prompt, since a .txt file has no header.")
    return records


def _read_delimited(default_separator: str, content: bytes, header_names: Collection[str]) -> Records:
    rows = split_delimited(_decode_text(content), default_separator, header_names)
    return convert_rows_to_records(rows, header_names, "line")


def _read_json(content: bytes, header_names: Collection[str]) -> Records:
    return parse_json_document(_decode_text(content), header_names)


def _read_json_lines(content: bytes, header_names: Collection[str]) -> Records:
    return parse_json_lines(_decode_text(content), header_names)


def _read_parquet(content: bytes, _: Collection[str]) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        _require_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        return convert_arrow_table(file.read(columns))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"it is not a valid Parquet file ({summarize_error(error)}).") from error


def _read_xlsx(content: bytes, header_names: Collection[str]) -> Records:
    import openpyxl

    try:
        with zipfile.ZipFile(BytesIO(content)) as archive:
            _require_size(sum(member.file_size for member in archive.infolist()))
        sheets = {}
        for sheet in openpyxl.load_workbook(BytesIO(content), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs write a wrong size, which would drop rows
            rows = [
                (number, list(map(_get_displayed_value, row))) for number, row in enumerate(sheet.iter_rows(), start=1)
            ]
            if sheet.sheet_state == "visible" and any(not is_blank(cell) for _, row in rows for cell in row):
                sheets[sheet.title] = rows
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it is not a valid xlsx workbook ({summarize_error(error)}).") from error
    sheets_with_header = {title: rows for title, rows in sheets.items() if find_header(rows, header_names) is not None}
    if len(candidates := sheets_with_header or sheets) > 1:
        raise InputError(
            f"the sheets {format_choices(candidates)} could each hold the prompts. Save each as its own file."
        )
    return convert_rows_to_records(next(iter(candidates.values()), []), header_names, "row")


def _get_displayed_value(cell: Any) -> Any:
    """A cell's value, with the leading zeros that a format such as 000 shows, and a date without a midnight time."""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    if isinstance(cell.value, datetime) and cell.value.time() == time() and "h" not in cell.number_format.lower():
        return cell.value.date()
    return cell.value


_READERS: dict[str, Callable[[bytes, Collection[str]], Records]] = {
    ".csv": partial(_read_delimited, ","),
    ".tsv": partial(_read_delimited, "\t"),
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".txt": _read_text,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
}
