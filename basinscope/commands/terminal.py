"""Prints results to stdout, and their notes to stderr."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from basinscope.core.progress import create_console
from basinscope.core.text import escape_control_characters, format_value

if TYPE_CHECKING:
    from basinscope.core.result import Result

_MAX_ROWS = 40


def emit_result(
    result: Result,
    as_json: bool,
    csv: Path | None,
    plot: Path | None = None,
    *,
    table: bool = True,
    hidden: Sequence[str] = (),
) -> None:
    """Print `result`. Unless `as_json`, omit the `hidden` columns and summary keys, and the rows unless `table`."""
    if as_json:
        print(result.to_json())
    else:
        if table and csv is None:
            rows = result.rows.head(_MAX_ROWS).drop(columns=list(hidden), errors="ignore")
            print_table(rows.to_dict("records"), len(result.rows))
        _print_summary({key: value for key, value in result.summary.items() if key not in hidden or key in result.rows})
    for note in *result.summary.get("notes", ()), *(f"Wrote {path}" for path in (csv, plot) if path):
        print(escape_control_characters(note), file=sys.stderr)


def print_table(records: Sequence[Mapping[str, Any]], row_count: int | None = None, max_rows: int = _MAX_ROWS) -> None:
    """Print the first `max_rows` records. `row_count` is the length of the table that `records` was taken from."""
    from rich import box
    from rich.table import Table

    if not records:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in records[0]:
        is_numeric = all(isinstance(record[name], int | float | None) for record in records)
        heading = escape_control_characters(name)
        table.add_column(heading, justify="right" if is_numeric else "left", overflow="fold", no_wrap=is_numeric)
    for record in records[:max_rows]:
        table.add_row(*(escape_control_characters(format_value(value), 200) for value in record.values()))
    console = create_console()
    console.print(table)
    if (omitted_count := (row_count or len(records)) - table.row_count) > 0:
        console.print(f"… and {omitted_count:,} more rows; --csv FILE or --json gives all.", style="dim")
    console.print()


def _print_summary(summary: Mapping[str, Any]) -> None:
    for key, value in summary.items():
        if key == "notes" or value in (None, [], {}):
            continue
        if key == "by_layer":
            scalar_keys = [name for name, item in value[0].items() if not isinstance(item, list | dict)]
            value = [{name: layer.get(name) for name in scalar_keys} for layer in value]
        if isinstance(value, list) and isinstance(value[0], dict):
            print(f"\n{escape_control_characters(key)}:")
            print_table(value)
        else:
            text = f"{value:,} ({value / 1e9:,.3f} GB)" if key.endswith("bytes") else format_value(value)
            if key.startswith("example") or key == "options":  # a backslash and an n must not look like a line break
                text = text.replace("\\", "\\\\")
            print(escape_control_characters(f"{key}: {text}", 1_500 if key.startswith("example") else 200))
