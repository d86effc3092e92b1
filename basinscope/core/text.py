"""Escapes users' text for terminals, spreadsheets and XML, and formats values for display."""

import re
from collections.abc import Iterable
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INVALID_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FORMULA = re.compile(r"\s*[=+\-@]")
NUMBER_PATTERN = r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"
_NUMBER = re.compile(f" *{NUMBER_PATTERN} *", re.IGNORECASE | re.ASCII)


def escape_control_characters(text: object, width: int | None = None) -> str:
    """Return one line of at most `width` characters, with backslash escapes for control characters."""
    line = _CONTROL.sub(_escape_match, str(text))
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def shorten_labels(labels: Iterable[object], width: int) -> list[str]:
    """Escape `labels`, and shorten each to `width` characters. Labels that differ still differ.

    It keeps their starts, or else their ends, or else both. If none of those tells them apart, they stay whole.
    """
    lines = [escape_control_characters(label) for label in labels]
    for head_length in width - 1, 0, width // 2:
        tail_length = width - 1 - head_length
        shortened = [
            line if len(line) <= width else f"{line[:head_length]}…{line[len(line) - tail_length :]}" for line in lines
        ]
        if len(set(shortened)) == len(set(lines)):
            return shortened
    return lines


def escape_spreadsheet_formula(cell: object) -> object:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def escape_invalid_xml(text: str) -> str:
    """Replace the characters that XML forbids with backslash escapes."""
    return _INVALID_XML.sub(_escape_match, text)


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items() if item not in (None, {})) or "-"
    if isinstance(value, list):
        return ", ".join(map(format_value, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "-" if value != value else f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.4g}"
    return "-" if value is None else str(value)
