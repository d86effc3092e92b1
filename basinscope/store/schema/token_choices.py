"""The token names of `--tokens`, `--at` and `--position`, and their properties."""

import re
from collections.abc import Collection, Sequence

from basinscope.core.errors import InputError
from basinscope.prompts.selection import find_column
from basinscope.store.schema.checksums import compute_checksum

_PROMPT_TOKENS = r"last|last-user|response|-[1-9][0-9]{0,6}|span(-end)?:.+"
TOKEN_CHOICE = rf"^(mean|all|generated|{_PROMPT_TOKENS})$"
_POSITION_RANGE = re.compile(r"(-?[0-9]{1,9})(?:-(-?[0-9]{1,9}))?")


def parse_token_choice(value: str | int) -> str:
    """Parse `capture --tokens`."""
    return parse_prompt_tokens(value, "--tokens", ("mean", "all", "generated"))


def parse_prompt_tokens(value: str | int, option: str, other_names: Sequence[str] = ()) -> str:
    """Normalize a name of consecutive tokens in a prompt, or one of the `other_names` that `option` accepts."""
    kind, separator, column = str(value).strip().partition(":")
    choice = kind.lower() + separator + column.strip()
    if choice not in other_names and not re.fullmatch(_PROMPT_TOKENS, choice):
        names = ", ".join(["last", "-N (such as -2)", "last-user", *other_names, "response"])
        raise InputError(
            f"Unknown {option} {value!r}. Use {names}, span:COLUMN or span-end:COLUMN. A span may end in :first or "
            ":last."
        )
    return "last" if choice == "-1" else choice


def parse_named_position(value: str) -> str | None:
    """Normalize a `--position` that depends on each prompt's text. None for those of `parse_positions`."""
    return parse_prompt_tokens(value, "--position") if re.match(r"(?i)\s*(span|last-user|response)", value) else None


def parse_positions(choice: str, length: int) -> list[int]:
    """Parse `all`, `last`, `9`, `-1`, `5-9` or a list of those, and return ascending negative indices."""
    offsets = set[int]()
    for part in choice.lower().replace(" ", "").split(","):
        match = _POSITION_RANGE.fullmatch({"all": "0--1", "last": "-1"}.get(part, part))
        bounds = [int(match[1]), int(match[2] or match[1])] if match else []
        if not all(-length <= bound < length for bound in bounds):
            raise InputError(f"--position {part} is outside the target, which has positions 0-{length - 1}.")
        if not bounds or bounds[0] % length > bounds[1] % length:
            raise InputError(
                f"Cannot read --position {choice!r}. Use all, last, 9, -2, 5-9, 3,5,8, span:COLUMN or span-end:COLUMN."
            )
        offsets.update(range(bounds[0] % length - length, bounds[1] % length - length + 1))
    return sorted(offsets)


def replace_span_column(choice: str, column: str) -> str:
    """The same kind of span, and the same occurrence, in another column."""
    return choice.replace(f":{get_span_column(choice)}", f":{column}", 1)


def resolve_span_column(choice: str, columns: Collection[str]) -> str:
    """Spell a span's column as the prompt table does."""
    column = get_span_column(choice)
    return replace_span_column(choice, find_column(columns, column)) if column else choice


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
