"""Builds the command line that reproduces a result, from its parameters and the command's options."""

import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from basinscope.analysis.data.inheritance import read_column_options
from basinscope.commands.groups import get_root_command
from basinscope.core.errors import InputError
from basinscope.store.reader import StoreReader

if TYPE_CHECKING:
    from basinscope.core.methods import Method
    from basinscope.core.result import Result

_OMITTED_DEFAULTS = (("space", "raw"), ("tokens", "last"), ("site", "resid"), ("seed", 0), ("read_at", "output"))


def format_command(method: Method, result: Result, store_name: str) -> str:
    """Quote for a POSIX shell. Files are named without their directories, which results do not record."""
    words, command = str(method.command).split(), get_root_command()
    for word in words:
        command = getattr(command, "commands", {}).get(word, command)
    options = {option.name: option for option in command.params if option.param_type_name == "option"}
    values = dict(result.parameters)
    if method.override_options:
        values |= method.override_options(values)
    if values.get("kinds"):  # the pairs were derived from the groups that the other options select
        del values["pairs"]
    # A default must be written out where the column's origin would replace it.
    inherited = _read_inherited_options(result)
    omitted = [(name, value) for name, value in _OMITTED_DEFAULTS if inherited.get(name, value) == value]
    if inherited:
        values.setdefault("site", "resid")
    store_names = {"STORE": store_name, "OTHER": str(values.get("other", "OTHER"))}
    arguments = ["basinscope", *(store_names.get(word, word) for word in words)]
    for name, value in values.items():
        if name in options and value not in (None, []) and (name, value) not in omitted:
            arguments += _format_option(options[name], value)
    return shlex.join(arguments)


def _read_inherited_options(result: Result) -> dict[str, Any]:
    if isinstance(result.source, StoreReader) and (by := result.parameters.get("by")):
        with suppress(InputError):  # the column was deleted
            return read_column_options(result.source, by)
    return {}


def _format_option(option: Any, value: Any) -> list[str]:
    if option.is_flag:
        return [] if value == option.default else (option.opts if value else option.secondary_opts)[:1]
    arguments = []
    for item in value if option.multiple and isinstance(value, list) else [value]:
        words = list(map(str, item)) if isinstance(item, list) else [str(item)]
        arguments += [option.opts[0], *(words if option.nargs > 1 else [",".join(words)])]
    return arguments
