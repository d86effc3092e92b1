"""Declares the parameters that name a column or a saved direction. A test checks them against the commands' options."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from basinscope.core.errors import InputError
from basinscope.prompts.fields import find_field
from basinscope.prompts.selection import split_condition
from basinscope.store.schema.token_choices import get_span_column

COLUMN_PARAMETERS = (
    "by",
    "train_by",
    "test_by",
    "group_by",
    "remove",
    "target_column",
    "against_column",
    "source_column",
    "source_text_column",
    "source_span_column",
)
TOKEN_PARAMETERS = ("at", "position")
"""Their value may be a span, which names a column."""
CONDITION_PARAMETERS = ("where", "toward", "away", "train", "calibrate")


def list_read_columns(parameters: Mapping[str, Any], columns: Collection[str]) -> list[str]:
    """Return those of `columns` that `parameters` name. An unknown name, as of a prompt file's column, is ignored."""
    names = []
    for parameter in (*COLUMN_PARAMETERS, *CONDITION_PARAMETERS):
        for text in _iterate_strings(parameters.get(parameter)):
            with suppress(InputError):
                is_condition = parameter in CONDITION_PARAMETERS
                names.append(split_condition(text, columns)[0] if is_condition else find_field(columns, text).column)
    for parameter in TOKEN_PARAMETERS:
        for column in filter(None, map(get_span_column, _iterate_strings(parameters.get(parameter)))):
            with suppress(InputError):
                names.append(find_field(columns, column).column)
    return list(dict.fromkeys(names))


def list_read_directions(parameters: Mapping[str, Any]) -> list[str]:
    """The names of saved directions and of files. `fingerprints` has a key for each of several directions."""
    return [*_iterate_strings(parameters.get("direction")), *(parameters.get("fingerprints") or ())]


def list_read_fits(parameters: Mapping[str, Any]) -> list[str]:
    """The names of the probes, directions, clusters and files that a result scores with."""
    return [*_iterate_strings(parameters.get("using")), *_iterate_strings(parameters.get("score"))]


def _iterate_strings(value: object) -> Iterator[str]:
    return (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))
