"""Parses JSON and JSON Lines prompt files: lists of rows, objects of columns and objects of splits."""

import json
from collections.abc import Collection
from typing import Any

from basinscope.core.errors import InputError, format_choices
from basinscope.prompts.conversations import CONVERSATION_COLUMNS, is_message
from basinscope.prompts.header_detection import Records, convert_rows_to_records, has_any_name

_SPLIT_NAMES = {"train", "test", "validation", "valid", "val", "dev", "eval"}


class _Number(float):
    """A float that prints as it was written, so that an id of 1.10 does not become 1.1."""

    def __init__(self, literal: str) -> None:
        self._literal = literal

    def __str__(self) -> str:
        return self._literal


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise InputError(f"an object has a key twice, among {format_choices(key for key, _ in pairs)}. Keep one.")
    return record


def _parse_constant(literal: str) -> _Number | None:
    return None if literal == "NaN" else _Number(literal)


_DECODER = json.JSONDecoder(parse_float=_Number, parse_constant=_parse_constant, object_pairs_hook=_build_object)


def _decode_first_value(text: str, first_line_number: int) -> tuple[Any, str]:
    """The first JSON value in `text`, and the text after it."""
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except json.JSONDecodeError as error:
        raise InputError(f"line {first_line_number + error.lineno - 1} is not valid JSON ({error.msg}).") from error
    except InputError:
        raise
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"the JSON from line {first_line_number} is nested too deeply, or a number is too long."
        ) from error
    return value, text[end:].strip()


def parse_json_lines(text: str, header_names: Collection[str]) -> Records:
    items = []
    # str.splitlines would also split a prompt at form feeds and Unicode separators.
    for number, line in enumerate(text.removesuffix("\n").split("\n"), start=1):
        if line.strip() in ("[", "{"):
            raise InputError("it holds indented JSON, not JSON Lines. If it is one value, end its name in .json.")
        item, remainder = _decode_first_value(line, number) if line.strip() else (None, "")
        if remainder:
            raise InputError(f"line {number} is not valid JSON ({remainder[:20]!r} follows its value).")
        items.append(item)
    values = [item for item in items if item is not None]
    if len(values) == 1 and isinstance(values[0], list) and not all(map(is_message, values[0])):
        raise InputError("it holds one JSON list, not JSON Lines. End its name in .json.")
    return _convert_rows(items, header_names, "line")


def parse_json_document(text: str, header_names: Collection[str]) -> Records:
    content, remainder = _decode_first_value(text, 1) if text.strip() else ([], "")
    if remainder and "\n" in text.strip().removesuffix(remainder).strip():
        raise InputError(f"{remainder[:20]!r} follows the JSON value. Put all the prompts in one list.")
    if remainder:
        return parse_json_lines(text, header_names)
    if isinstance(content, list):
        return _convert_rows(content, header_names, "item")
    if isinstance(content, dict) and content:
        return _convert_object(content, header_names)
    raise InputError("it must hold a list of prompts, an object of columns or an object of splits.")


def _convert_rows(items: list[Any], header_names: Collection[str], unit: str) -> Records:
    if items and all(isinstance(item, list | None) for item in items) and has_any_name(items[0] or (), header_names):
        return convert_rows_to_records(
            [(number, item or []) for number, item in enumerate(items, 1)], header_names, unit
        )
    records, has_list_rows = Records(), False
    for number, item in enumerate(items, start=1):
        if isinstance(item, list) and item and isinstance(item[0], dict):
            item = {"messages": item}
        elif isinstance(item, list) and item and isinstance(item[0], str):
            has_list_rows = True
            item = {f"column_{index + 1}" if index else "text": value for index, value in enumerate(item)}
        records.add(f"{unit} {number}", item)
    if has_list_rows:
        records.notes.append("used the first item of each list as the text, and kept the others from column_2 on.")
    return records


def _convert_object(content: dict[str, Any], header_names: Collection[str]) -> Records:
    values, has_text_key = list(content.values()), has_any_name(content, header_names)
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if any(value and is_message(value[0]) for key, value in lists.items() if key in CONVERSATION_COLUMNS):
        return _convert_rows([content], header_names, "item")
    if all(isinstance(value, dict) for value in values):
        if not has_text_key and has_any_name(values[0], header_names):  # rows by id, or pandas' orient="index"
            rows = [row if has_any_name(row, ["id"]) else {"id": key, **row} for key, row in content.items()]
        else:  # pandas' default, orient="columns"
            keys = dict.fromkeys(key for column in values for key in column)
            rows = [{name: column.get(key) for name, column in content.items()} for key in keys]
        return _convert_rows(rows, header_names, "item")
    named_lists = {key: items for key, items in lists.items() if has_any_name([key], header_names)}
    if len(lists) == len(content):
        return _convert_lists(content, header_names)
    if has_any_name(content.keys() - lists.keys(), header_names):
        return _convert_rows([content], header_names, "item")
    if named_lists or len(lists) == 1:  # the prompts, beside a description of the file
        length = len(next(iter((named_lists or lists).values())))
        columns = {key: items for key, items in lists.items() if key in named_lists or len(items) == length}
        records = _convert_lists(columns, header_names)
        ignored = [key for key in content if key not in columns]
        records.notes.append(f"read {format_choices(columns, 5)}, and ignored {format_choices(ignored, 5)}.")
        return records
    raise InputError(
        f"the values of {format_choices(content, 5)} have different types. Name the list of prompts with "
        "--text-column, or save only that list."
    )


def _convert_lists(content: dict[str, list[Any]], header_names: Collection[str]) -> Records:
    """An object whose values are all lists: pandas' orient="split", one wrapped list, columns or splits."""
    if content.keys() - {"index"} == {"columns", "data"} and all(isinstance(row, list) for row in content["data"]):
        return convert_rows_to_records(list(enumerate([content["columns"], *content["data"]])), header_names, "item")
    lengths = {len(items) for items in content.values()}
    item_types = {type(item) for items in content.values() for item in items if item is not None}
    if len(content) == 1 and (dict in item_types or not has_any_name(content, header_names)):
        return _convert_rows(next(iter(content.values())), header_names, "item")
    if has_any_name(content, header_names):
        if len(lengths) > 1:
            counts = format_choices(f"{name}: {len(items)}" for name, items in content.items())
            raise InputError(f"its columns differ in length ({counts}). Give each a value for every row.")
        rows = [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
        return _convert_rows(rows, header_names, "item")
    may_be_columns = len(lengths) == 1 and item_types == {str} and not has_any_name(content, _SPLIT_NAMES)
    if may_be_columns or len(item_types) > 1:
        raise InputError(
            f"the keys {format_choices(content, 5)} may be columns or splits. For columns, name the text with "
            '--text-column. For splits, make each item an object, as in {"text": "..."}.'
        )
    return Records.merge_splits({name: _convert_rows(items, header_names, "item") for name, items in content.items()})
