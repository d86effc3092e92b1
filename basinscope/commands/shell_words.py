"""Splits the text of a batch into commands and their arguments, with a POSIX shell's quoting."""

import os
import re
from collections.abc import Iterator

from basinscope.core.errors import InputError

_BACKSLASH = r"(?!)" if os.name == "nt" else r"\\"  # on Windows it is the path separator
_PIECE = re.compile(
    rf"""(?P<continuation>{_BACKSLASH}\n)|(?P<space>[ \t\r\n])|{_BACKSLASH}(?P<escaped>.)|'(?P<single>[^']*)'"""
    rf"""|\$'(?P<dollar>(?:\\.|[^'\\])*+)'|"(?P<double>(?:{_BACKSLASH}.|[^"])*+)"|(?P<plain>[^'"])""",
    re.DOTALL,
)
_DOLLAR_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


def split_commands(text: str, first_line_number: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Yield each command's first line number and arguments. Quotes and a final backslash may span lines."""
    offset, line_number, start_line_number = 0, first_line_number, first_line_number
    arguments, is_in_word = list[str](), False
    text += "\n\n"
    while offset < len(text):
        if text[offset] == "#" and not is_in_word:
            offset = text.index("\n", offset)
        if not (match := _PIECE.match(text, offset)):
            raise InputError(f"A quote has no end. Close it. (Batch line {start_line_number}.)")
        offset, line_number = match.end(), line_number + match[0].count("\n")
        if match[0] == "\n":
            if arguments:
                yield start_line_number, arguments
            arguments, start_line_number = [], line_number
        if match.lastgroup != "continuation":
            if match.lastgroup != "space":
                arguments += [] if is_in_word else [""]
                arguments[-1] += _unquote(match, start_line_number)
            is_in_word = match.lastgroup != "space"


def _unquote(match: re.Match[str], line_number: int) -> str:
    def replace_dollar_escape(escape: re.Match[str]) -> str:
        if escape[1] not in _DOLLAR_ESCAPES:
            raise InputError(
                f"$'...' does not support {escape[0]}. Type the character itself. (Batch line {line_number}.)"
            )
        return _DOLLAR_ESCAPES[escape[1]]

    content = match[str(match.lastgroup)]
    if match.lastgroup == "dollar":
        return re.sub(r"\\(.)", replace_dollar_escape, content, flags=re.DOTALL)
    return re.sub(rf"""{_BACKSLASH}(?:\n|(["$`\\]))""", r"\1", content) if match.lastgroup == "double" else content
