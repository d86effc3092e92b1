"""Formats values for the page."""

from typing import Any

from basinscope.core.text import escape_control_characters, format_value


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_text(value: Any, max_length: int) -> str:
    """Return one line. A line break becomes an arrow, which cannot be mistaken for a typed backslash and `n`."""
    return escape_control_characters(format_value(value).replace("\n", "↵"), max_length)


def format_lines(text: str, max_length: int) -> str:
    """Like `format_text`, for an element that shows line breaks."""
    lines = "\n".join(map(escape_control_characters, text.split("\n")))
    return lines if len(lines) <= max_length else f"{lines[: max_length - 1]}…"
