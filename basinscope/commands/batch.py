"""`batch`: many commands in one process, which share the loaded model and the open stores."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, TyperException

from basinscope.commands.groups import get_root_command, root_group
from basinscope.commands.invocation import Invocation
from basinscope.commands.registration import parse_only
from basinscope.commands.shell_words import split_commands
from basinscope.core.errors import BasinscopeError, InputError, summarize_error
from basinscope.core.outputs import check_output_paths, expand_user, resolve_path
from basinscope.model import ModelCache, current_model_cache

if TYPE_CHECKING:
    from basinscope import Result
    from basinscope.store.freshness import LatestReader
    from basinscope.store.reader import StoreReader

BatchSource = str | os.PathLike[str] | Iterable[str]
type ResultList = list[Result]  # evaluated lazily, so that `--help` does not import pandas

_SAE_LOADING_COMMANDS = {"sae encode", "sae train"}


@root_group.command(epilog="Example: basinscope batch commands.txt")
def batch(
    file: Annotated[str, Argument(metavar="FILE", help="One command per line. - is stdin.")],
) -> None:
    """Run many commands in one process. Validates every line first, and loads the model and the stores once."""
    for _ in _execute_batch(file, is_quiet=False):
        sys.stdout.flush()


def run_batch(source: BatchSource) -> ResultList:
    """Run command lines in this process, loading each model and store once.

    Parameters
    ----------
    source
        A UTF-8 file, `"-"` for stdin, or a list of lines. Each line is a command, with or without `basinscope`,
        quoted as in a POSIX shell. No shell runs it. Every line is validated before the first one runs.

    Returns
    -------
    list of Result
        Each command's result. Files such as `--csv` are written, and nothing is printed. The first failure is raised,
        with a note that gives its line number.

    Examples
    --------
    >>> basinscope.run_batch([f"inject sweep run.zarr --direction story --prompt Once --layer {n}" for n in range(12)])
    """
    return list(_execute_batch(source, is_quiet=True))


def _execute_batch(source: BatchSource, *, is_quiet: bool) -> Iterator[Result]:
    invocations = _parse_commands(_read_commands(source))
    planned_paths: list[Path] = []
    for line_number, invocation in invocations:
        with _annotate_errors(line_number):
            invocation.check_outputs(planned_paths)
            _check_inputs_exist(invocation, planned_paths)
            if isinstance(source, str | os.PathLike):
                check_output_paths(invocation.outputs, [source])
        planned_paths += map(resolve_path, invocation.outputs.values())
    stores, models = _StoreCache(), ModelCache()
    try:
        for line_number, invocation in invocations:
            uses_cluster = invocation.options.get("workers") or invocation.options.get("scheduler")
            if uses_cluster or invocation.command_name in _SAE_LOADING_COMMANDS:
                models.unload()  # the command needs the memory that it would have in its own process
            with _annotate_errors(line_number), current_model_cache.set(models):
                result = invocation.run(stores.get_store, is_quiet=is_quiet)
            yield result
    finally:
        models.unload()


def _read_commands(source: BatchSource) -> list[tuple[int, list[str]]]:
    """Each command's line number, counted from 1, and its arguments."""
    if not isinstance(source, str | os.PathLike):
        return [
            (number, arguments)
            for number, line in enumerate(source, 1)
            for _, arguments in split_commands(line, number)
        ]
    try:
        content = sys.stdin.buffer.read() if source == "-" else Path(expand_user(source)).read_bytes()
        text = "\n".join(line.decode("utf-8-sig") for line in content.splitlines())
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {source} ({summarize_error(error)}). Give a UTF-8 file of commands.") from error
    return list(split_commands(text))


def _parse_commands(commands: Sequence[tuple[int, list[str]]]) -> list[tuple[int, Invocation]]:
    root_command, invocations = get_root_command(), []
    for line_number, words in commands:
        with _annotate_errors(line_number), parse_only.set(True):
            arguments = words[1:] if words[0] == "basinscope" and len(words) > 1 else words
            if arguments[0] == "batch" or arguments[0].startswith("-"):
                raise InputError(f"A line cannot start with {arguments[0]!r}. Start with a command, such as analyze.")
            try:
                invocation = root_command.main(arguments, "basinscope", standalone_mode=False, help_option_names=[])
                invocations.append((line_number, invocation))
            except TyperException as error:
                raise InputError(error.format_message().strip().partition("\n")[0]) from error
    if not invocations:
        raise InputError("The batch has no commands. Write one per line, such as: info run.zarr")
    return invocations


def _check_inputs_exist(invocation: Invocation, planned_paths: Sequence[Path]) -> None:
    for path in invocation.required_inputs:
        if "://" in str(path) or Path(path).exists():
            continue
        if not any(map(resolve_path(path).is_relative_to, planned_paths)):
            raise InputError(f"{path} does not exist, and no earlier line writes it. Check the path.")


@contextmanager
def _annotate_errors(line_number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, BasinscopeError):
            error.shows_flags = True  # the caller wrote a command line
        error.add_note(f"(Batch line {line_number}.)")
        raise


class _StoreCache:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, bool], LatestReader] = {}

    def get_store(self, name: str, *, allow_partial: bool) -> StoreReader:
        from basinscope.store.freshness import LatestReader

        if entry := self._entries.get((name, allow_partial)):
            entry.check_all()
        else:
            entry = self._entries[name, allow_partial] = LatestReader(name, allow_partial=allow_partial)
        for other_entry in self._entries.values():
            if other_entry is not entry:
                other_entry.reader.memory_cache.clear()  # it can hold a distance matrix of gigabytes
        return entry.reader
