"""Formats values for the page."""

from typing import Any

from basinscope.core.text import escape_control_characters, format_value


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_text(value: Any, max_length: int) -> str:
    return escape_control_characters(format_value(value), max_length)
