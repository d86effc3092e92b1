"""Method declarations, from which a result's cache key, figure, report section and command line derive."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import basinscope

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

    from basinscope.core.result import Result

_registry: dict[str, Method] = {}


@dataclass(frozen=True)
class Method:
    """A kind of result. Creating one registers it, so declare it at the top level of the module that computes it."""

    name: str
    """The value of `Result.method`, and the prefix of its cache files: lowercase letters only, if it is cached."""
    _: KW_ONLY
    version: int = 1
    """Increment it when the output changes. Results of another version are neither served nor reported."""
    title: str | None = None
    """The heading of its report section. An intermediate result has none, and is not reported."""
    description: str = ""
    """The text below that heading."""
    report_order: int = 0
    """Report sections are sorted by this value."""
    plot: str | None = None
    """`module:function` in `basinscope.plots`. It is imported on first use, since `plots` imports the methods."""
    overview_plot: str | None = None
    """Like `plot`, for a panel that compares the layers of a multi-layer result. It precedes the layers' own panels."""
    plots_each_layer: bool = True
    """False if `plot` draws all layers of a multi-layer result in one panel."""
    command: str | None = None
    """The command and its arguments, such as `analyze voids STORE`. Its options come from `Result.parameters`."""
    override_options: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Maps `Result.parameters` to the option values that differ from the parameter of the same name."""

    def __post_init__(self) -> None:
        _registry[self.name] = self

    def load_plot(self) -> Callable[[SubFigure, Result], None]:
        return resolve_name(f"basinscope.plots.{self.plot}")

    def load_overview_plot(self) -> Callable[[SubFigure, Result], None]:
        return resolve_name(f"basinscope.plots.{self.overview_plot}")

    def format_command(self, result: Result, store_name: str) -> str | None:
        """Return the command line that reproduces `result`, quoted for a POSIX shell."""
        format_command = resolve_name("basinscope.commands.reproduction:format_command")
        return format_command(self, result, store_name) if self.command else None


def get_method(name: str) -> Method | None:
    """Return the declaration for a `Result.method`, or None if it has none, as for `info`."""
    if name not in _registry:
        _import_public_modules()
    return _registry.get(name)


def list_reported_methods(names: Iterable[str] | None = None) -> list[Method]:
    """Return the methods among `names` that have a report section, in report order. None imports every method."""
    if names is None:
        _import_public_modules()
    methods = (method for method in map(get_method, _registry if names is None else names) if method and method.title)
    return sorted(methods, key=lambda method: (method.report_order, method.name))


def _import_public_modules() -> None:
    for name in basinscope.__all__:
        getattr(basinscope, name)
