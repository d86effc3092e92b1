"""Fills the fields of `--template`, `--system` and `--prefill`, such as `{city}` or `{choices[0]}`, from a row."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from basinscope.core.errors import InputError, format_choices
from basinscope.prompts.conversations import parse_messages
from basinscope.prompts.selection import find_column

_PATH_STEP = re.compile(r"""\.([\w-]+)|\[['"]?([\w -]+)['"]?\]""")
_NAME_AND_PATH = re.compile(rf"([^\W\d][\w -]*)((?:{_PATH_STEP.pattern})*)")
_NAME_AND_FORMAT_SPEC = re.compile(r"(\w+)(![rsa]|:[\w.,<>^+%-]+)")
_SPECIAL_TEXT = re.compile(r"\{\\n\}|\\\\n|\\n[a-z]*|\{\{|\{(?P<name>[^{}]*)\}|[{}]")
_ESCAPES = {r"{\n}": "\n", r"\n": "\n", r"\\n": r"\n"}
_LATEX_COMMAND = re.compile(
    r"\\n(e|eq|i|u|eg|ot|otin|abla|atural|[lg]eq|mid|exists|sim|cong|parallel|su[bp]seteq|ew(line|page|command)"
    r"|o(indent|number|rm))"
)
_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_LEGACY_PREFILL_FIELD = re.compile(r"\{([^{}]+)\}")


class UnknownFieldError(InputError):
    """A field that names no column."""


@dataclass(frozen=True)
class Field:
    name: str
    """The text between the braces."""
    column: str
    path: tuple[str, ...] = ()
    """The keys and list indices inside the column's value."""

    def read_value(self, row: Mapping[str, Any], location: str) -> Any:
        value = row.get(self.column)
        for step in self.path:
            container = decode_json(value)
            if isinstance(container, dict) and step in container:
                value = container[step]
            elif isinstance(container, list) and _is_index(step, len(container)):
                value = container[int(step)]
            else:
                keys = f", only {format_choices(container)}" if container and isinstance(container, dict) else ""
                raise InputError(f"{location} has no {step!r} in {{{self.name}}}{keys}. Correct the field or the row.")
        return value


@dataclass(frozen=True)
class FieldTemplate:
    """The parsed value of one of the three options."""

    option: str
    parts: tuple[str | Field, ...]
    is_legacy: bool

    @classmethod
    def parse(cls, option: str, text: str, columns: Collection[str], *, is_legacy: bool = False) -> FieldTemplate:
        """`is_legacy` selects the syntax and the rendering of releases up to 0.3.0, in which the options differed."""
        return cls(option, tuple((_parse_legacy if is_legacy else _parse)(option, text, columns)), is_legacy)

    @property
    def fields(self) -> list[Field]:
        return [part for part in self.parts if isinstance(part, Field)]

    @property
    def literal_text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def prefix(self) -> str:
        """The text before the first field."""
        return "".join(map(str, self.parts[: self.parts.index(self.fields[0]) if self.fields else None]))

    def fill(self, row: Mapping[str, Any], location: str) -> str:
        """`location` names the row in an error."""
        return "".join(part if isinstance(part, str) else self.format_field(part, row, location) for part in self.parts)

    def format_field(self, field: Field, row: Mapping[str, Any], location: str) -> str:
        value = field.read_value(row, location)
        if not self.is_legacy:
            text = format_value(value, field.name, location, is_answer=self.option == "--prefill")
        elif isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            text = value[0]
        else:
            text = value if isinstance(value, str) else format_value(value, field.name, location)
        if self.option == "--prefill" and not text.strip():
            raise InputError(
                f"{location} has no value in column {field.name!r}, which --prefill names. Fill it in, or remove the "
                "row."
            )
        return text


def escape_fields(text: str) -> str:
    """The value of an option that renders as `text`."""
    return text.replace("{", "{{").replace("}", "}}").replace(r"\n", r"\\n")


def uses_legacy_rendering(provenance: Mapping[str, Any]) -> bool:
    """Whether a release up to 0.3.0 started the store. Later runs keep the first run's `versions`."""
    versions = provenance.get("versions")
    return not isinstance(versions, dict) or versions.get("basinscope") in (None, "0.1.0", "0.2.0", "0.2.1", "0.3.0")


def list_field_names(text: str) -> list[str]:
    """The columns that `text` may name, for reading a file whose header is not known yet."""
    names = [name.strip() for name in _TEMPLATE_FIELD.findall(text) if name]
    return names + [match[1] for name in names if (match := _NAME_AND_PATH.fullmatch(name)) and match[2]]


def resolve_field(name: str, columns: Collection[str]) -> Field | None:
    """A column, in any letter case, or a path inside one. None if `name` is neither."""
    if (column := _match_column(name, columns)) is not None:
        return Field(column, column)
    if (match := _NAME_AND_PATH.fullmatch(name.strip())) and (column := _match_column(match[1], columns)):
        return Field(match[0], column, tuple(key or index for key, index in _PATH_STEP.findall(match[2])))
    return None


def format_value(value: Any, name: str, location: str, *, is_answer: bool = False) -> str:
    """The text of a value: a message's content, or a list's items with commas between them.

    With `is_answer`, a conversation that ends with the assistant gives that last message.
    """
    if messages := parse_messages(value, location):
        if len(messages) == 1 or (is_answer and messages[-1]["role"] == "assistant"):
            return messages[-1]["content"]
        raise InputError(f"{location} has {len(messages)} messages in {name!r}. Choose one, as in {{{name}[-1]}}.")
    if isinstance(value, dict):
        raise InputError(
            f"{location} has an object in {name!r}, with the keys {format_choices(value)}. Choose one, as in "
            f"{{{name}.{next(iter(value), 'KEY')}}}."
        )
    if isinstance(value, list):
        return ", ".join(format_value(item, f"{name}[{index}]", location) for index, item in enumerate(value))
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def read_answer(row: Mapping[str, Any], field: Field, location: str) -> str:
    """The answer in a row of text cells. A list must hold messages or one text, since several are ambiguous."""
    value = field.read_value(row, location)
    items = decode_json(value)
    if isinstance(items, list) and items and all(isinstance(item, str) for item in items):
        if len(items) > 1:
            raise InputError(f"{location} has {len(items)} answers in {field.name!r}. Choose one: {field.name}[0].")
        value = items
    return format_value(value, field.name, location, is_answer=True)


def find_field(columns: Collection[str], name: str) -> Field:
    """Like `resolve_field`, but raises the error of an unknown column."""
    return resolve_field(name, columns) or Field(name, find_column(columns, name))


def decode_json(value: Any) -> Any:
    """The list or object that a text cell holds as JSON, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RecursionError, ValueError):
            return json.loads(value)
    return value


def _is_index(step: str, length: int) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", step) is not None and -length <= int(step) < length


def _match_column(name: str, columns: Collection[str]) -> str | None:
    matches = [column for column in columns if column.casefold() == name.strip().casefold()]
    return name.strip() if name.strip() in matches else matches[0] if len(matches) == 1 else None


def _parse(option: str, text: str, columns: Collection[str]) -> Iterator[str | Field]:
    """`{{` and `}}` are one brace each, except that a `}` that closes a single `{`, as in JSON, is never doubled."""
    offset, open_braces = 0, list[str]()
    while match := _SPECIAL_TEXT.search(text, offset):
        yield text[offset : match.start()]
        token, offset = match[0], match.end()
        if token in _ESCAPES:
            yield _ESCAPES[token]
        elif token.startswith("\\"):
            if not _LATEX_COMMAND.fullmatch(token):
                raise InputError(
                    f"{option} has {token}, which may start with a line break. For one, write {{\\n}}{token[2:]}, "
                    f"and for a backslash \\{token}."
                )
            yield token
        elif match["name"] and (field := _parse_field(option, match["name"], columns)):
            yield field
        elif token == "}":
            is_single = bool(open_braces) and open_braces.pop() == "{"
            offset += not is_single and text.startswith("}", offset)
            yield "}"
        else:
            open_braces.append("{{" if token == "{{" else "{")
            offset = match.start() + len(open_braces[-1])
            yield "{"
    yield text[offset:]


def _parse_field(option: str, name: str, columns: Collection[str]) -> Field | None:
    """None if the braces around `name` are literal text."""
    if field := resolve_field(name, columns):
        return field
    if (match := _NAME_AND_FORMAT_SPEC.fullmatch(name)) and _match_column(match[1], columns):
        raise InputError(f"{option} has {{{name}}}, and a field takes no format. Write {{{match[1]}}}.")
    if _NAME_AND_PATH.fullmatch(name.strip()):
        raise _create_unknown_field_error(option, name, columns)
    return None


def _parse_legacy(option: str, text: str, columns: Collection[str]) -> Iterator[str | Field]:
    """`--system` had no fields, `--prefill` no escapes or unknown fields, and `--template` no literal names."""
    offset, pattern = 0, _TEMPLATE_FIELD if option == "--template" else _LEGACY_PREFILL_FIELD
    for match in () if option == "--system" else pattern.finditer(text):
        yield text[offset : match.start()]
        offset = match.end()
        if match[1] is None:
            yield match[0][0]
        elif (column := _match_column(match[1], columns)) and (option == "--template" or match[1] == match[1].strip()):
            yield Field(match[1], column)
        elif option == "--template":
            raise _create_unknown_field_error(option, match[1], columns)
        else:
            yield match[0]
    yield text[offset:]


def _create_unknown_field_error(option: str, name: str, columns: Collection[str]) -> UnknownFieldError:
    return UnknownFieldError(
        f"{option} has the field {{{name}}}, and there is no column {name!r}. The columns are "
        f"{format_choices(columns, 30)}. For literal braces, write {{{{{name}}}}}."
    )
