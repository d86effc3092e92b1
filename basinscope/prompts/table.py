"""Builds the prompt table from prompt files: `id`, `text` and the user's other columns, all as text."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core import limits
from basinscope.core.errors import InputError, format_choices
from basinscope.prompts.conversations import CONVERSATION_COLUMNS, Message, parse_messages
from basinscope.prompts.fields import FieldTemplate, list_field_names
from basinscope.prompts.generated_rows import GENERATED_TEMPLATE, convert_generated_rows, has_generated_rows
from basinscope.prompts.header_detection import Records, is_blank
from basinscope.prompts.readers import read_records
from basinscope.prompts.selection import describe_spelling_variants, find_column
from basinscope.prompts.typed_records import HuggingFaceDataset, convert_data_frame, convert_dataset

type PromptSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | pd.DataFrame | HuggingFaceDataset

_TEXT_NAMES = ("text", "prompt")
_KNOWN_NAMES = ("id", "group", "messages", *_TEXT_NAMES)
_NO_FIELD_ERROR = '--template names no column. Put one in braces, as in "The capital of {country} is".'
_INVISIBLE_PATTERNS = {
    "ends in a space or tab": r"[ \t]\n?\Z",
    "has a no-break space, zero-width space or control character": "[\xa0\u200b\ufeff\\x00-\\x08\\x0e-\\x1f]",
}


@dataclass
class PromptTable:
    table: pd.DataFrame
    chats: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    """The messages of each prompt that is a conversation, by row index."""
    chat_columns: set[str] = field(default_factory=set)
    """The columns that `chats` were read from."""
    json_columns: set[str] = field(default_factory=set)
    """The columns whose lists and objects `table` holds as JSON."""
    is_legacy: bool = False
    """Whether rows are rendered as in releases up to 0.3.0, for a store that one of them started."""
    has_ids: bool = False
    is_subset: bool = False
    """Whether rows were selected. Without `has_ids`, each keeps its row number in the file as its id."""
    empty_rows: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def stored_chat_columns(self) -> list[str]:
        """The columns of `table` that hold `chats` as JSON. It renames a source column `text`."""
        return sorted("source_text" if name == "text" else name for name in self.chat_columns)

    def uses_other_text_column(self, text_column: str | None) -> bool:
        """Whether `text_column`, or the column of `chats`, is not `text`."""
        return any(name.strip().casefold() not in ("", "text") for name in (*self.chat_columns, text_column or ""))


def read_prompts(
    source: PromptSource,
    *,
    text_column: str | None = None,
    template: str | None = None,
    chat: bool = False,
    needs_text: bool = True,
    is_legacy: bool = False,
) -> PromptTable:
    if template is not None and text_column is not None:
        raise InputError("--template builds the text from columns, so it cannot be combined with --text-column.")
    if template is not None and not list_field_names(template):
        raise InputError(_NO_FIELD_ERROR)
    text_names = [text_column] if text_column else [*_TEXT_NAMES, *CONVERSATION_COLUMNS]
    if template:
        text_names = list_field_names(template)
    header_names = {name.strip().casefold() for name in (*text_names, *(() if needs_text else _KNOWN_NAMES))}
    header_names |= set(_TEXT_NAMES if template else ())  # a file may have text instead of the template's columns
    files = _read_sources(source, header_names)
    prompts = PromptTable(pd.DataFrame(), is_legacy=is_legacy)
    tables, fallback_stems, text_columns = list[pd.DataFrame](), dict[int, str](), set[str]()
    uses_template = [bool(template) and _has_any_column(records, text_names) for records in files]
    for records, has_template_column in zip(files, uses_template, strict=True):
        name = records.source_name
        if not records.rows:
            raise InputError(f"{name} holds no prompts. Add at least one.")
        # If another file has the template's columns, a file with only text is not templated.
        if is_plain_text := any(uses_template) and not has_template_column and _has_any_column(records, _TEXT_NAMES):
            prompts.notes.append(
                f"{records.file_name} has none of the template's columns, so its text is used as it is."
            )
        file_template = None if is_plain_text else template
        if needs_text and not is_legacy and has_generated_rows(records):
            is_default = file_template is None and text_column is None
            convert_generated_rows(records, as_messages=is_default and chat)
            file_template = GENERATED_TEMPLATE if is_default and not chat else file_template
        try:
            builder = _TableBuilder(records, text_column, file_template, chat, needs_text, is_legacy)
            table = builder.build()
        except InputError as error:
            raise type(error)(f"{name}: {error}") from error
        start = sum(map(len, tables))
        if builder.chats:
            prompts.chats |= {start + index: messages for index, messages in builder.chats.items()}
            prompts.chat_columns.add(str(builder.text_column))
        if "id" not in table:
            table["id"] = pd.RangeIndex(start, start + len(table)).astype(str)
            fallback_stems[len(tables)] = records.file_stem
        if len(files) > 1:
            table["group"] = table["group"].replace("", records.file_stem) if "group" in table else records.file_stem
        tables.append(table)
        text_columns |= builder.text_columns
        prompts.json_columns |= builder.json_columns
        prompts.has_ids |= "id" in builder.columns
        prompts.empty_rows += records.empty_rows
        prompts.notes += [f"{records.file_name}: {note}" for note in records.notes]
        if builder.has_list_cells:
            prompts.notes.append(
                f"Used the first item of each list in column {builder.text_column!r} of {records.file_name}."
            )
    if prompts.empty_rows:
        prompts.notes.append(f"Skipped {prompts.empty_rows:,} empty row(s).")
    prompts.table = _concatenate_tables(tables, fallback_stems)
    if len(duplicate_ids := prompts.table["id"][prompts.table["id"].duplicated()].unique()):
        raise InputError(
            f"Duplicate ids: {format_choices(duplicate_ids, 5)}. Give each prompt a unique id, or drop the id column."
        )
    other_columns = prompts.json_columns | prompts.chat_columns | text_columns
    label_columns = [name for name in prompts.table if name not in other_columns]
    prompts.notes += describe_spelling_variants(prompts.table, label_columns)
    prompts.notes += describe_invisible_characters(prompts.table)
    return prompts


def _concatenate_tables(tables: list[pd.DataFrame], fallback_stems: Mapping[int, str]) -> pd.DataFrame:
    """`fallback_stems` has a prefix for each table whose ids are row numbers, in case another table uses one."""
    table = pd.concat(tables, ignore_index=True).fillna("")
    stems = pd.Series(np.repeat([fallback_stems.get(index) for index in range(len(tables))], list(map(len, tables))))
    if (is_numbered := stems.notna()).any() and table["id"][is_numbered].isin(table["id"][~is_numbered]).any():
        table.loc[is_numbered, "id"] = stems[is_numbered] + "-" + table["id"][is_numbered]
    return table[list(dict.fromkeys(["id", "text", *table]))]


def describe_invisible_characters(table: pd.DataFrame) -> list[str]:
    """Notes on characters that change a prompt's tokens, but that an editor does not show."""
    notes = []
    for description, pattern in _INVISIBLE_PATTERNS.items():
        if len(ids := table["id"][table["text"].str.contains(pattern)]):
            notes.append(
                f"The text of {len(ids):,} prompt(s) {description}, and is used as it is: ids {format_choices(ids, 3)}."
            )
    return notes


def _read_sources(source: PromptSource, header_names: set[str]) -> list[Records]:
    if isinstance(source, pd.DataFrame):
        return [convert_data_frame(source)]
    if isinstance(source, HuggingFaceDataset):
        return [convert_dataset(source)]
    paths = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not paths:
        raise InputError("No prompt file was given.")
    if isinstance(source, Mapping) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("prompts must be a path or URL, a list of those, a DataFrame or a Hugging Face Dataset.")
    return [read_records(path, header_names) for path in paths]


def _has_any_column(records: Records, names: Sequence[str]) -> bool:
    columns = {str(key).strip().casefold() for _, record in records.rows for key in record}
    return any(name.strip().casefold() in columns for name in names)


class _TableBuilder:
    """Converts one file's records to a table, a column at a time."""

    def __init__(
        self,
        records: Records,
        text_column: str | None,
        template: str | None,
        chat: bool,
        needs_text: bool,
        is_legacy: bool,
    ) -> None:
        self._chat, self._needs_text, self._is_legacy = chat, needs_text, is_legacy
        self._locations = [location for location, _ in records.rows]
        self._records = [record for _, record in records.rows]
        names = {key: _normalize_column_name(key) for key in dict.fromkeys(chain.from_iterable(self._records))}
        if any(key != name for key, name in names.items()):
            self._records = [_rename_keys(record, names) for record in self._records]
        self.columns = list(dict.fromkeys(names.values()))
        if len(self.columns) > limits.MAX_COLUMNS:
            raise InputError(f"it has over {limits.MAX_COLUMNS:,} columns. Remove the unused ones.")
        self._template = None
        if template:
            self._template = FieldTemplate.parse("--template", template, self.columns, is_legacy=is_legacy)
        self._fields = self._template.fields if self._template else []
        if template and not self._fields:
            raise InputError(_NO_FIELD_ERROR)
        self.text_column = None if template else self._select_text_column(text_column)
        self.text_columns = {name for item in self._fields for name in (item.column, item.name)}
        self.text_columns |= {self.text_column} if self.text_column else set()
        self.json_columns = set[str]()
        self.has_list_cells = False
        self.chats: dict[int, list[Message]] = {}

    def _select_text_column(self, text_column: str | None) -> str | None:
        if text_column is not None:
            return find_column(self.columns, text_column)
        if self._chat and "messages" in self.columns:
            return "messages"
        text_names = [name for name in _TEXT_NAMES if name in self.columns]
        conversation_columns = [name for name in self.columns if name.casefold() in CONVERSATION_COLUMNS]
        if self._chat and conversation_columns and not text_names:
            return conversation_columns[0]
        if len(text_names) == 1 or (len(self.columns) == 1 and self.columns[0] not in ("id", "group")):
            return (text_names or self.columns)[0]
        if not text_names and not self._needs_text:
            return None
        hint = "--chat" if conversation_columns and not text_names else "--text-column, or build it with --template"
        raise InputError(
            f"cannot tell which of the columns {format_choices(self.columns, 30)} is the text. Choose it with {hint}."
        )

    def build(self) -> pd.DataFrame:
        columns = {name: self._convert_column(name) for name in self.columns}
        for location, prompt_id in zip(self._locations, columns.get("id", ()), strict=False):
            if is_blank(prompt_id):
                raise InputError(f"{location} has no id. Give it one, or drop the id column.")
        texts = [""] * len(self._records)
        if self._template:
            texts = self._fill_template(self._template, columns)
        elif (name := self.text_column) is not None:
            texts = [
                value if type(value := record.get(name)) is str and value and "[" not in value else self._read_text(row)
                for row, record in enumerate(self._records)
            ]
            if name in _TEXT_NAMES:  # the source column keeps only the cells that differ from the text
                cells = columns.pop(name) if columns[name][0] == texts[0] else columns[name]
                if cells != texts:
                    columns[name] = ["" if cell == text else cell for cell, text in zip(cells, texts, strict=True)]
        if "text" in columns:
            source_name = next(name for n in range(1, 99) if (name := "source_" * n + "text") not in columns)
            columns[source_name] = columns["text"]
        return pd.DataFrame(columns | {"text": texts})

    def _convert_column(self, name: str) -> list[str]:
        values: list[Any] = [record.get(name) for record in self._records]
        types = set(map(type, values))
        if any(issubclass(value_type, list | dict) for value_type in types):
            self.json_columns.add(name)
        if types == {str} and max(map(len, values)) <= limits.MAX_CELL_CHARACTERS:
            with suppress(UnicodeError):  # the loop below names the row
                "".join(values).encode()
                return values
        return list(map(_convert_to_text, values, self._locations, strict=True))

    def _fill_template(self, template: FieldTemplate, columns: dict[str, list[str]]) -> list[str]:
        """Return the texts, and add each field with a path to `columns`, where it serves `span:` and `--by` too."""
        rows = list(zip(self._records, self._locations, strict=True))
        for item in self._fields:
            # An optional field may be empty, but not absent.
            if location := next((location for record, location in rows if item.column not in record), None):
                raise InputError(f"{location} has no value in {item.column!r}. Fill it in, or remove the row.")
            if item.path:
                columns[item.name] = [template.format_field(item, *row) for row in rows]
        return [_convert_to_text(template.fill(record, location), location) for record, location in rows]

    def _read_text(self, row: int) -> str:
        """Return the text of a cell that may be empty, a list or a conversation. It adds a conversation to `chats`."""
        column, location = str(self.text_column), self._locations[row]
        value = self._records[row].get(column)
        if messages := self._parse_messages(value, location):
            self.chats[row] = messages
            user_messages = [item for item in messages if item["role"] == "user"]
            return _convert_to_text((user_messages or messages)[-1]["content"], location)
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            self.has_list_cells, value = self.has_list_cells or len(value) > 1, value[0]
        if isinstance(value, list | dict):
            raise InputError(
                f"{location} has a list or an object in {column!r}. Name the text inside it with --template, as in "
                f'"{{{column}.KEY}}", or give messages with a "role" and a "content", and --chat.'
            )
        text = _convert_to_text(value, location)
        if self._needs_text and not text:
            raise InputError(f"{location} has no value in {column!r}. Fill it in, or remove the row.")
        return text

    def _parse_messages(self, value: Any, location: str) -> list[Message] | None:
        if isinstance(value, str) and "[" not in value:
            return None
        is_conversation_column = str(self.text_column).casefold() in CONVERSATION_COLUMNS
        if isinstance(value, str) and not is_conversation_column and (self._is_legacy or not self._needs_text):
            return None
        messages = parse_messages(value, location, is_legacy=self._is_legacy)
        if messages is None and is_conversation_column and re.match(r"\s*\[\s*\{", _convert_to_text(value, location)):
            raise InputError(f'{location} needs a JSON list of messages, each with a "role" and a text "content".')
        if messages and not self._chat and self._needs_text:
            raise InputError(f"{location} has a conversation in {self.text_column!r}. Pass --chat.")
        return messages if self._chat else None


def _rename_keys(record: dict[Any, Any], names: Mapping[Any, str]) -> dict[str, Any]:
    renamed = {names[key]: value for key, value in record.items()}
    if len(renamed) < len(record):
        raise InputError(f"two of the columns {format_choices(record)} differ only in case or spaces. Rename one.")
    return renamed


def _normalize_column_name(key: object) -> str:
    name = str(key).strip()
    return name.casefold() if name.casefold() in _KNOWN_NAMES else name


def _convert_to_text(value: Any, location: str) -> str:
    if type(value) is str and value.isascii() and len(value) <= limits.MAX_CELL_CHARACTERS:
        return value
    try:
        if isinstance(value, list | dict | bool):
            value = json.dumps(value, ensure_ascii=False, default=str)
        text = "" if value is None else value.decode() if isinstance(value, bytes) else str(value)
        text.encode()
    except (RecursionError, UnicodeError) as error:
        raise InputError(f"{location} holds invalid Unicode, or is nested too deeply. Fix or remove it.") from error
    if len(text) > limits.MAX_CELL_CHARACTERS:
        raise InputError(f"{location} has a value of over {limits.MAX_CELL_CHARACTERS:,} characters. Shorten it.")
    return text
