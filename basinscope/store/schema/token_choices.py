"""The names that `--tokens` accepts, and their properties."""

import re

from basinscope.core.errors import InputError
from basinscope.store.schema.checksums import compute_checksum

TOKEN_CHOICE = r"^(last|last-user|mean|all|response|generated|-[1-9][0-9]{0,6}|span(-end)?:.+)$"


def parse_token_choice(value: str | int) -> str:
    kind, separator, column = str(value).strip().partition(":")
    choice = kind.lower() + separator + column.strip()
    if not re.fullmatch(TOKEN_CHOICE, choice):
        raise InputError(
            f"Unknown --tokens {value!r}. Use last, -N (such as -2), last-user, mean, all, response, generated, "
            "span:COLUMN or span-end:COLUMN. A span may end in :first or :last."
        )
    return "last" if choice == "-1" else choice


def get_span_column(choice: str) -> str | None:
    """The column of `span:COLUMN` or `span-end:COLUMN`."""
    column, occurrence = choice.partition(":")[2], get_span_occurrence(choice)
    return (column.removesuffix(f":{occurrence}") if occurrence else column) or None


def get_span_occurrence(choice: str) -> str | None:
    """The `first` or `last` of a span such as `span:COLUMN:last`, which selects one of several occurrences."""
    match = re.fullmatch(r"span(?:-end)?:.+:(first|last)", choice)
    return match[1] if match else None


def is_mean_choice(choice: str) -> bool:
    """Whether each vector of `choice` is a mean over tokens, and so is the state of no single token."""
    return choice in ("mean", "response", "generated") or choice.startswith("span:")


def has_stored_positions(choice: str) -> bool:
    """Whether the positions of `choice` depend on the prompt's text, so that the store records them."""
    return choice == "response" or get_span_column(choice) is not None


def get_choice_group_name(choice: str) -> str:
    """A name for `choice` that is safe on every file system, including case-insensitive ones."""
    kind, _, column = choice.partition(":")
    if not column:
        return choice
    is_safe = re.fullmatch(r"[a-z][a-z0-9_]{0,63}", column)
    return f"{kind}.{column}" if is_safe else f"{kind}.column-{compute_checksum(column)[:12]}"
