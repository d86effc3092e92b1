"""Generates docs/cli.md from `--help`, and docs/api.md from the docstrings: python docs/write_reference.py"""

import inspect
import re
from collections import Counter
from pathlib import Path

from typer.main import get_command

import basinscope
from basinscope.commands.groups import root_group
from basinscope.core.docstrings import parse_entries

_MIN_SHARED_COUNT = 4
_OPTION_HEADER = "| Option | Meaning | Default |\n|---|---|---|"
_PARAMETER_HEADER = "| Parameter | Meaning |\n|---|---|"


def list_commands(group=None, path=()):
    """Return a dictionary from each full name, such as `analyze voids`, to its command."""
    commands = {}
    for name, command in (group or get_command(root_group)).commands.items():
        is_group = hasattr(command, "commands")
        commands |= list_commands(command, (*path, name)) if is_group else {" ".join((*path, name)): command}
    return commands


def parse_docstring(function):
    """Return a dictionary from each numpydoc heading to its text. The key of the summary is empty."""
    parts = re.split(r"\n\n(\w+)\n-{3,}\n", inspect.getdoc(function))
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


def _find_shared_rows(tables):
    """Map each first cell to its most common row, if that row is in at least `_MIN_SHARED_COUNT` tables."""
    shared_rows = {}
    for row, count in Counter(row for table in tables for row in table).most_common():
        if count >= _MIN_SHARED_COUNT:
            shared_rows.setdefault(row.split()[1], row)
    return shared_rows


def _format_table(header, rows, shared_rows):
    """Return the paragraphs: a table of the specific rows, and the names of the shared ones."""
    specific_rows = [row for row in rows if row not in shared_rows.values()]
    shared_names = [row.split()[1] for row in rows if row in shared_rows.values()]
    return [
        specific_rows and "\n".join([header, *specific_rows]),
        shared_names and f"Shared: {', '.join(shared_names)}.",
    ]


def _format_option_row(option):
    default = option.show_default if isinstance(option.show_default, str) else option.default
    default = "required" if option.required else "" if default is None or default is False else default
    choices = option.type_descriptor.choices
    meaning = f"{option.help} One of {', '.join(choices)}." if choices else option.help
    return (
        f"| `{'/'.join([*option.opts, *option.secondary_opts])}` | {meaning} | {'on' if default is True else default} |"
    )


def build_cli_page():
    commands = list_commands()
    tables = {
        name: [_format_option_row(option) for option in command.params if option.param_type_name == "option"]
        for name, command in commands.items()
    }
    shared_rows = _find_shared_rows(tables.values())
    paragraphs = [
        "# Commands",
        "`python docs/write_reference.py` generates this page from `--help`. `basinscope --install-completion` sets up "
        "shell completion.",
        "## Shared options",
        "\n".join([_OPTION_HEADER, *sorted(shared_rows.values())]),
    ]
    for name, command in commands.items():
        arguments = [item.metavar or item.name.upper() for item in command.params if item.param_type_name == "argument"]
        paragraphs += [f"## {' '.join([name, *arguments])}", " ".join(command.help.split())]
        paragraphs.append(f"```sh\n{command.epilog.removeprefix('Example: ')}\n```")
        paragraphs += _format_table(_OPTION_HEADER, tables[name], shared_rows)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _format_signature(name, function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=signature.empty) for parameter in signature.parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def build_api_page():
    functions = {name: value for name in basinscope.__all__ if inspect.isfunction(value := getattr(basinscope, name))}
    docstrings = {name: parse_docstring(function) for name, function in functions.items()}
    tables = {
        name: [
            f"| `{parameter}` | {' '.join(text.replace('|', r'\|').split())} |"
            for parameter, text in parse_entries(sections.get("Parameters", "")).items()
        ]
        for name, sections in docstrings.items()
    }
    shared_rows = _find_shared_rows(tables.values())
    paragraphs = [
        "# API reference",
        "`python docs/write_reference.py` generates this page from the docstrings. `help(basinscope.NAME)` also shows "
        "the types. [python.md](python.md) describes `Store`, `Result` and the errors.",
        "## Shared parameters",
        "\n".join([_PARAMETER_HEADER, *sorted(shared_rows.values())]),
    ]
    for name, sections in docstrings.items():
        paragraphs += [f"## {name}", f"`{_format_signature(name, functions[name])}`", sections[""]]
        paragraphs += _format_table(_PARAMETER_HEADER, tables[name], shared_rows)
        for heading in "Returns", "Yields":
            for type_name, text in parse_entries(sections.get(heading, "")).items():
                paragraphs.append(f"{heading} `{type_name}`. {' '.join(text.split())}")
        paragraphs.append(f"```pycon\n{sections.get('Examples', '')}\n```")
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("cli.md").write_text(build_cli_page(), "utf-8")
    Path(__file__).with_name("api.md").write_text(build_api_page(), "utf-8")
