"""A parsed command line: its validation, and its execution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import basinscope
from basinscope.core.errors import InputError
from basinscope.core.outputs import check_output_paths, expand_user, resolve_path
from basinscope.core.progress import show_status

if TYPE_CHECKING:
    from basinscope import Result
    from basinscope.store.reader import StoreReader

_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_OUTPUT_OPTIONS = ("out", "csv", "plot", "graphml")
# Options of type `Path` are inputs too. These may be of type `str`, since they can also be a URL or a name.
_REQUIRED_INPUT_OPTIONS = {
    "store",
    "stores",
    "from_store",
    "other",
    "file",
    "vectors",
    "prompts",
    "prompt_file",
    "kl_prompts",
}
_NAMED_INPUT_OPTIONS = {"model", "other_model", "adapter", "sae", "direction", "directions", "using", "score"}


@dataclass
class Invocation:
    command_name: str
    """Includes the group, as in `analyze voids`."""
    function: Callable[..., Result]
    parameter_names: Sequence[str]
    """The keywords of `function`. `run` handles the other options."""
    options: dict[str, Any]
    print_result: Callable[[Result, bool, Path | None, Path | None], None]
    check_result: Callable[[Result], None] | None

    def __post_init__(self) -> None:
        self.options |= {name: _expand_paths(self.options[name]) for name in self._find_path_options()}

    @property
    def outputs(self) -> dict[str, Any]:
        return {f"--{name}": self.options[name] for name in _OUTPUT_OPTIONS if self.options.get(name) is not None}

    @property
    def inputs(self) -> list[Any]:
        """Every value that may be the path of an input."""
        values = [self.options[name] for name in self._find_path_options() if name not in _OUTPUT_OPTIONS]
        return values + [direction for direction, *_ in self.options.get("pushes") or ()]

    @property
    def required_inputs(self) -> list[str | Path]:
        """The inputs that are always a path or a URL."""
        names = set(self._find_path_options()) - {*_OUTPUT_OPTIONS, *_NAMED_INPUT_OPTIONS}
        values = (value for name, value in self.options.items() if name in names)
        return [path for value in values for path in (value if isinstance(value, list) else [value])]

    def check_outputs(self, planned_paths: Sequence[Path] = ()) -> None:
        """Validate the output paths. `planned_paths` are the resolved outputs of commands that will run earlier."""
        if (plot := self.options.get("plot")) and plot.suffix.lower() not in _FIGURE_SUFFIXES:
            raise InputError(f"--plot {plot} must end in one of {', '.join(_FIGURE_SUFFIXES)}.")
        check_output_paths(self.outputs, self.inputs)
        for path in filter(None, map(self.options.get, ("csv", "plot", "graphml"))):
            is_planned = any(planned.is_relative_to(resolve_path(path.parent)) for planned in planned_paths)
            if path.is_dir() or not (path.parent.is_dir() or is_planned):
                raise InputError(f"Cannot write {path}. Give a file name in a directory that exists.")

    def run(self, opener: Callable[..., StoreReader] | None = None, *, is_quiet: bool = False) -> Result:
        """Call the function and write the requested files. `opener` replaces `open_store`."""
        self.check_outputs()
        options = {**self.options, "progress": not is_quiet}
        csv, plot = options["csv"], options.get("plot")
        if "allow_partial" in options:
            from basinscope.store.opening import open_store

            options["store"] = (opener or open_store)(options["store"], allow_partial=options["allow_partial"])
            check_output_paths(self.outputs, [options["store"]])  # it also names its model's directory
        with basinscope.on_cluster(options.get("scheduler"), workers=options.get("workers")):
            result = self.function(**{name: options[name] for name in self.parameter_names})
        if csv is not None:
            result.to_csv(csv)
        if plot is not None:
            with show_status("Drawing the figure", not is_quiet):
                result.plot(plot)
        if not is_quiet:
            self.print_result(result, options["as_json"], csv, plot)
        if self.check_result:
            self.check_result(result)
        return result

    def _find_path_options(self) -> Iterator[str]:
        for name, value in self.options.items():
            if value is None or (name == "prompts" and self.command_name.startswith("inject ")):  # those are texts
                continue
            is_path_type = isinstance(value[0] if isinstance(value, list) and value else value, Path)
            if is_path_type or name in (*_REQUIRED_INPUT_OPTIONS, *_NAMED_INPUT_OPTIONS, *_OUTPUT_OPTIONS):
                yield name


def _expand_paths(value: Any) -> Any:
    """Expand `~`. A shell does not expand it in `--csv=~/rows.csv`, and a batch file has no shell."""
    return list(map(_expand_paths, value)) if isinstance(value, list) else type(value)(expand_user(value))
