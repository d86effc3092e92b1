"""User-facing errors. Each message is one line that names the cause and the fix."""

import re
from collections.abc import Iterable

# Quoted text matches first, so that a flag inside it is left unchanged.
_QUOTE_OR_FLAG = re.compile(
    r"""(?<!\w)(['"`])(?:\\.|.)*?\1|(?<![^\s(])--(?P<flag>[a-z][a-z-]*(?: [A-Z][A-Z=_]*\b)?)(?![\w/]|\.\w)"""
)
_IRREGULAR_KEYWORDS = {
    "chat-option": "chat_options",
    "feature": "features",
    "pair": "pairs",
    "prompt": "prompts",
    "prompts FILE": "prompt_file",
    "push": "pushes",
    "value": "values",
}


class BasinscopeError(Exception):
    """The base class of basinscope's errors, and a failure that invalid input did not cause."""

    exit_code = 1
    shows_flags = False
    """Messages are written with flags, such as `--max-points`. Unless this is true, `str` shows the keywords."""

    def __str__(self) -> str:
        return super().__str__() if self.shows_flags else _QUOTE_OR_FLAG.sub(_replace_flag, super().__str__())


class InputError(BasinscopeError, ValueError):
    """An invalid argument or input file."""

    exit_code = 2


class OutputConflictError(InputError):
    """An output path that is an input, another output, or a file that basinscope did not write."""


class DamagedStoreError(BasinscopeError):
    """A store whose contents are missing, incomplete or corrupt."""


def _replace_flag(match: re.Match[str]) -> str:
    if match["flag"] is None:
        return match[0]
    name = match["flag"].partition(" ")[0]
    return f"`{_IRREGULAR_KEYWORDS.get(match['flag']) or _IRREGULAR_KEYWORDS.get(name, name.replace('-', '_'))}`"


def format_choices(values: Iterable[object], max_count: int = 12) -> str:
    """Quote and join the first `max_count` values, for an error message."""
    quoted = [repr(str(value)[:60]) for value in values]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def summarize_error(error: BaseException) -> str:
    """Return the first line of the error's message, truncated for inclusion in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def require_at_least(option: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise InputError(f"{option} must be at least {minimum}, not {value}.")
